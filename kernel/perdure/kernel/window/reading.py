"""The `read_spilled` tool, through which a model pages archived text back in."""

import functools
import re
from bisect import bisect_right

from perdure.kernel import events as e
from perdure.kernel.interfaces.tool import Tool, ToolContext, ToolOutput
from perdure.kernel.tools.functions import define_tool
from perdure.kernel.types.errors import ToolError
from perdure.kernel.types.messages import Message, ToolResultBlock
from perdure.kernel.types.text import shorten
from perdure.kernel.types.tokens import estimate_tokens
from perdure.kernel.types.view import HIDDEN
from perdure.kernel.window.archive import resolved, text_of
from perdure.kernel.window.room import Room
from perdure.kernel.window.turns import pinned_facts, size

_LOG_REFERENCE = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10}))?")
_PAGE_TOKENS_MIN, _PAGE_TOKENS_MAX = 50, 8_000


@functools.cache
def read_spilled_tool() -> Tool:
    return define_tool(read_spilled, retry_safe=True)


async def read_spilled(ctx: ToolContext, ref: str | int, offset: int = 0) -> ToolOutput:
    """Read a page of text that was moved out of this conversation, by the ref left in its place."""
    ref, view = str(ref).strip(), ctx.state.view
    if offset < 0:
        raise ToolError("offset counts characters from 0, and cannot be negative.")
    if ref in view.hidden_archives:
        return ToolOutput(HIDDEN)
    free = Room.of(ctx).at() - size(view.entries[index] for index in pinned_facts(view.entries))
    page_tokens = int(min(max(free / 5, _PAGE_TOKENS_MIN), _PAGE_TOKENS_MAX))
    for layer in ctx.plan.middleware:
        for archiver in getattr(layer, "archivers", ()):
            if (text := await resolved(archiver.get(ref))) is not None:
                return ToolOutput(_page(text, ref, offset, page_tokens))
    match, count = _LOG_REFERENCE.fullmatch(ref), len(ctx.state.view.source_seqs)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= count:
        raise ToolError(f"Nothing is archived under ref {shorten(ref, 80)!r}. Use a ref exactly as given.")
    if match[2]:
        return ToolOutput(await _page_of_messages(ctx, int(match[1]), int(match[2]), offset, page_tokens))
    message = await _read_message(ctx, int(ref))
    images = tuple(image for result in message.tool_results for image in result.images if not offset)
    fits = estimate_tokens(Message.user(*images)) <= free / 4
    return ToolOutput(_page(text_of(message), ref, offset, page_tokens), images=images if fits else ())


async def _page_of_messages(ctx: ToolContext, first: int, last: int, offset: int, tokens: int) -> str:
    """A page names the message at which the next begins, so none has to read the range from its start."""
    parts: list[str] = []
    for number in range(first, last + 1):
        message = await _read_message(ctx, number)
        text = f"#{number} {message.role}: {text_of(message)}\n"[offset:]
        if (needed := estimate_tokens(text)) > tokens:
            shown = "" if parts else start_of(text, tokens)
            return "".join(parts) + shown + _more(f"{number}-{last}", offset + len(shown))
        parts.append(text)
        tokens, offset = tokens - needed, 0
    return "".join(parts)


async def _read_message(ctx: ToolContext, number: int) -> Message:
    """Only what the model was once told can be read: the rest of the log is not its business."""
    seq = ctx.state.view.source_seqs[number - 1]
    if seq in ctx.state.view.hidden_seqs:
        return Message.user(HIDDEN)
    match await ctx.read_log(seq - 1, 1) if seq else ():
        case [e.MessageEvent(message=message) | e.Steer(message=message)]:
            return message
        case [e.ToolResult() as result]:
            return Message("tool", (ToolResultBlock(result.call_id, result.content, images=result.images),))
        case [e.BackgroundCompleted(content=text) | e.Repair(prompt=text)]:
            return Message.user(text)
    return Message.user("[Cancelled by a fork or a rewind.]")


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
