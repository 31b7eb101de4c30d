"""Where text goes when it leaves the view, and what is left in its place.

The default archive is the log itself, so nothing is stored twice. A reference to it is a message's
number, `12`, or a range of them, `12-340`.
"""

import hashlib
import inspect
from collections.abc import Awaitable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from perdure.kernel.types.documents import about, as_text, is_short_text
from perdure.kernel.types.messages import (
    DocumentBlock,
    ImageBlock,
    Message,
    TextBlock,
    ToolCall,
    ToolResultBlock,
)
from perdure.kernel.types.text import shorten
from perdure.kernel.types.tokens import estimate_tokens
from perdure.kernel.types.view import ORIGIN_OF_ROLE, Entry, Origin

MARKER_TOKENS = 40
"""About the most that a marker or a short preview takes."""

SHORT_PREVIEW_CHARS = 60
LONG_PREVIEW_CHARS = 400  # For what the model has not read at all.

_MARKER = "[Earlier turns were removed."
_T = TypeVar("_T")


class Archiver(Protocol):
    """Keeps text that has left the view, for `read_spilled`. Either method may be a coroutine.

    One archiver serves all of an agent's sessions, so its references must not be guessable.
    """

    def put(self, text: str, /) -> str | Awaitable[str]:
        """Keep `text` and return a short reference: the same one for the same text, or resumes differ."""

    def get(self, ref: str, /) -> str | Awaitable[str | None] | None:
        """Return the text kept under `ref`, or `None`."""


class SpillStore(Protocol):
    """An `Archiver` whose `put` is a plain function, as a pass needs."""

    def put(self, text: str, /) -> str: ...
    def get(self, ref: str, /) -> str | Awaitable[str | None] | None: ...


class MemorySpillStore:
    """A `SpillStore` and `Archiver` that lasts as long as the process. A reference is its text's digest."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def put(self, text: str, /) -> str:
        ref = "m" + hashlib.sha256(text.encode()).hexdigest()[:24]
        self._texts[ref] = text
        return ref

    def get(self, ref: str, /) -> str | None:
        return self._texts.get(ref)


memory_spill_store = MemorySpillStore


async def resolved(value: _T | Awaitable[_T]) -> _T:
    return await value if inspect.isawaitable(value) else value


def log_reference(entries: Iterable[Entry]) -> str:
    """Where the log holds these entries. Empty if it does not."""
    first, last = _span(number for entry in entries for number in (entry.number, entry.last_number))
    return "" if not first else str(first) if first == last else f"{first}-{last}"


def seq_range(entries: Iterable[Entry]) -> tuple[int, int]:
    return _span(seq for entry in entries for seq in (entry.seq, entry.last_seq))


def standing_for(entries: Collection[Entry], text: str, origin: Origin, ref: str = "") -> Entry:
    """One entry that takes the place of many."""
    numbers = _span(number for entry in entries for number in (entry.number, entry.last_number))
    return Entry(Message.user(text), origin, *seq_range(entries), ref, *numbers)


def _span(values: Iterable[int]) -> tuple[int, int]:
    known = [value for value in values if value]
    return min(known, default=0), max(known, default=0)


def text_of(message: Message) -> str:
    """A message as plain text. Reasoning and opaque blocks are left out."""
    parts: list[str] = []
    for block in message.content:
        match block:
            case TextBlock():
                parts.append(block.text)
            case ToolCall():
                parts.append(f"Called {block.name} {block.arguments}")
            case ToolResultBlock():
                parts += [block.content, *["[image]"] * len(block.images)]
            case ImageBlock():
                parts.append("[image]")
            case DocumentBlock():
                parts.append(as_text(block).text if is_short_text(block) else f"[{about(block)}]")
    return "\n".join(parts)


def transcript(messages: Iterable[Message]) -> list[str]:
    return [f"{message.role}: {text_of(message)}" for message in messages]


def preview(entry: Entry, ref: str, chars: int) -> Entry:
    """The entry with only the start of its text, and word of where the rest is."""
    text = text_of(entry.message)
    where = f": read_spilled ref {ref}" if ref else " were cut"
    return with_text(entry, f"{shorten(text, chars)}\n[{len(text)} chars{where}]", ref)


def with_text(entry: Entry, text: str, ref: str) -> Entry:
    results = [ToolResultBlock(old.call_id, text, old.is_error) for old in entry.message.tool_results]
    message = Message(entry.message.role, tuple(results) or (TextBlock(text),))
    return replace(entry, message=message, archive=ref)


def largest(entries: Sequence[Entry], among: Iterable[int], tokens: float, chars: int) -> list[int]:
    """The fewest of `among` whose previews of `chars` would free `tokens`, or all that would free any."""
    chosen = []
    for gain, index in sorted(((preview_gain(entries[i], chars), i) for i in among), reverse=True):
        if tokens <= 0 or not gain:
            break
        chosen.append(index)
        tokens -= gain
    return chosen


def preview_gain(entry: Entry, chars: int) -> int:
    """The tokens that a preview would free. Zero if that is not worth it, or the entry is a preview."""
    if entry.archive or entry.message.role == "assistant":
        return 0
    gain = estimate_tokens(entry.message) - estimate_tokens(preview(entry, "0" * 8, chars).message)
    return gain if gain > MARKER_TOKENS // 2 else 0


def is_marker(entry: Entry) -> bool:
    return entry.origin == "notice" and entry.message.text.startswith(_MARKER)


def with_markers(entries: Sequence[Entry], dropped: Collection[int]) -> list[int]:
    """`dropped` and any earlier marker, which the next one replaces. Empty if only markers would go."""
    markers = {index for index, entry in enumerate(entries) if is_marker(entry)}
    return sorted({*dropped, *markers}) if set(dropped) - markers else []


def without(entries: Sequence[Entry], dropped: Collection[int], ref: str | None = None) -> list[Entry]:
    """Take whole turns away, and leave one marker that refers to them: by `ref`, or else in the log."""
    if not (dropped := set(with_markers(entries, dropped))):
        return list(entries)
    gone = [entries[index] for index in dropped]
    ref = log_reference(gone) if ref is None else ref
    text = f"{_MARKER} To see them: read_spilled ref {ref}]" if ref else f"{_MARKER}]"
    return replaced(entries, dropped, standing_for(gone, text, "notice", ref))


def replaced(entries: Sequence[Entry], dropped: Collection[int], stand_in: Entry) -> list[Entry]:
    """The entries with `stand_in` at the place of the last of `dropped`, and none of the others."""
    last = max(dropped)
    before = [entry for index, entry in enumerate(entries[:last]) if index not in dropped]
    return [*before, stand_in, *entries[last + 1 :]]


def bare_entry(message: Message) -> Entry:
    """An entry for a message that no log holds."""
    notice = Entry(message, "notice")
    return notice if is_marker(notice) else Entry(message, ORIGIN_OF_ROLE[message.role])
