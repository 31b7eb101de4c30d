"""The `read_spilled` tool, through which a model pages archived text back in."""

import functools
import re
from bisect import bisect_right

from perdure.kernel import events as e
from perdure.kernel.context.archive import resolved, text_of
from perdure.kernel.context.room import Room
from perdure.kernel.context.turns import pinned_facts, size
from perdure.kernel.contexts import ToolContext
from perdure.kernel.errors import ToolError
from perdure.kernel.messages import Message, ToolResultBlock
from perdure.kernel.strategies import Tool
from perdure.kernel.text import shorten
from perdure.kernel.tokens import estimate_tokens
from perdure.kernel.tools import ToolOutput, define_tool

_LOG_REFERENCE = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10}))?")
_PAGE_TOKENS_MIN, _PAGE_TOKENS_MAX = 50, 8_000
_EVENTS_PER_READ = 100
_HIDDEN = "An operator hid this content."


@functools.cache
def read_spilled_tool() -> Tool:
    return define_tool(read_spilled, retry_safe=True)


async def read_spilled(ctx: ToolContext, ref: str | int, offset: int = 0) -> ToolOutput:
    """Read a page of text that was moved out of this conversation, by the ref left in its place."""
    ref, view = str(ref).strip(), ctx.state.view
    if offset < 0:
        raise ToolError("offset counts characters from 0, and cannot be negative.")
    if ref in view.hidden_archives:
        raise ToolError(_HIDDEN)
    free = Room.of(ctx).at() - size(view.entries[index] for index in pinned_facts(view.entries))
    page_tokens = int(min(max(free / 5, _PAGE_TOKENS_MIN), _PAGE_TOKENS_MAX))
    for layer in ctx.plan.middleware:
        for archiver in getattr(layer, "archivers", ()):
            if (text := await resolved(archiver.get(ref))) is not None:
                return ToolOutput(_page(text, ref, offset, page_tokens))
    if (match := _LOG_REFERENCE.fullmatch(ref)) and 1 <= (first := int(match[1])) <= ctx.state.seq:
        if match[2]:
            return ToolOutput(await _page_of_events(ctx, first, int(match[2]), offset, page_tokens))
        if first in ctx.state.view.hidden_seqs:
            raise ToolError(_HIDDEN)
        for event in await ctx.read_log(first - 1, 1):
            if message := _message_in(event):
                page = _page(text_of(message), ref, offset, page_tokens)
                images = event.images if isinstance(event, e.ToolResult) and not offset else ()
                fits = estimate_tokens(Message.user(*images)) <= free / 4
                return ToolOutput(page, images=images if fits else ())
    raise ToolError(f"Nothing is archived under ref {shorten(ref, 80)!r}. Use a ref exactly as it was given.")


async def _page_of_events(ctx: ToolContext, first: int, last: int, offset: int, tokens: int) -> str:
    """A page names the event at which the next begins, so none has to read the range from its start."""
    parts: list[str] = []
    while first <= last and (
        events := await ctx.read_log(first - 1, min(_EVENTS_PER_READ, last - first + 1))
    ):
        for event in events:
            message = None if event.seq in ctx.state.view.hidden_seqs else _message_in(event)
            if message is None:
                continue
            text = f"#{event.seq} {message.role}: {text_of(message)}\n"[offset:]
            if (needed := estimate_tokens(text)) > tokens:
                shown = "" if parts else start_of(text, tokens)
                return "".join(parts) + shown + _more(f"{event.seq}-{last}", offset + len(shown))
            parts.append(text)
            tokens, offset = tokens - needed, 0
        first += len(events)
    return "".join(parts) or "These events hold no conversation."


def _page(text: str, ref: str, offset: int, tokens: int) -> str:
    if offset and offset >= len(text):
        raise ToolError(f"ref {ref} has {len(text)} characters, so offset {offset} is past its end.")
    page = start_of(text[offset : offset + 4 * tokens], tokens)
    end = offset + len(page)
    return page + _more(ref, end) if end < len(text) else page


def start_of(text: str, tokens: int) -> str:
    """As much of `text` as fits in `tokens`."""
    lengths = range(1, min(len(text), 4 * tokens) + 1)
    return text[: bisect_right(lengths, tokens, key=lambda length: estimate_tokens(text[:length]))]


def _more(ref: str, offset: int) -> str:
    return f"\n[For more: read_spilled ref {ref} offset {offset}]"


def _message_in(event: e.StoredEvent) -> Message | None:
    """What an event told the model. The rest of the log is not the model's to read."""
    match event:
        case e.MessageEvent() | e.Steer():
            return event.message
        case e.ToolResult():
            return Message("tool", (ToolResultBlock(event.call_id, event.content, images=event.images),))
        case e.BackgroundCompleted():
            return Message("tool", (ToolResultBlock(event.id, event.content),))
        case e.Repair():
            return Message.user(event.prompt)
        case e.Rewound():
            return Message.user(f"[The conversation was rewound: all after #{event.to_seq} is void.]")
    return None
