"""The model's view of a session: the log's messages, as compactions and rewinds have left them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from perdure.kernel.types.frozen import frozen
from perdure.kernel.types.messages import Message, Role, ToolResultBlock
from perdure.kernel.types.tokens import estimate_tokens

Origin: TypeAlias = Literal["user", "agent", "model", "tool", "task", "notice", "summary"]

ORIGIN_OF_ROLE: dict[Role, Origin] = {"user": "user", "assistant": "model", "tool": "tool"}
INPUT_ORIGINS: tuple[Origin, ...] = ("user", "agent")  # A subagent's user is its parent agent.
HIDDEN = "[An operator hid this content.]"


@frozen
class Entry:
    """A message in the view, and the event that it came from.

    An entry that stands for many, such as a summary, covers `seq` to `last_seq`. `archive` is set
    when the message is only a preview, and is the reference under which the whole can be read.

    References count messages (`number` to `last_number`), not events: a resumed run logs an attempt
    more than an unbroken one, and the model must not be able to tell.
    """

    message: Message
    origin: Origin
    seq: int = 0
    last_seq: int = 0
    archive: str = ""
    number: int = 0
    last_number: int = 0


@frozen
class Splice:
    """One change to the view: `entries` take the place of those from index `start` up to `end`."""

    start: int
    end: int
    entries: tuple[Entry, ...] = ()


@dataclass(slots=True)
class View:
    """The entries that the next request will hold, with a running estimate of their size."""

    entries: list[Entry] = field(default_factory=list)
    working_state: str = ""
    estimated_tokens: int = 0
    overhead_tokens: int = 0  # The system prompt and the tool specs.
    archived: int = 0  # How many entries point into an archive.
    source_seqs: list[int] = field(default_factory=list)  # The event of each message, by its number.
    hidden_seqs: set[int] = field(default_factory=set)  # What must not be read back from an archive.
    hidden_archives: set[str] = field(default_factory=set)
    scale: float = 1.0  # Tokens that the provider counted, per token estimated, in the last request.
    _messages: list[Message] = field(default_factory=list, repr=False)  # Those of `entries`, quick to copy.

    @property
    def messages(self) -> tuple[Message, ...]:
        return tuple(self._messages)

    @property
    def tokens(self) -> int:
        """The size of the next request: the estimate, corrected by the provider's last reported usage."""
        return round((self.estimated_tokens + self.overhead_tokens) * self.scale)

    def calibrate(self, estimated: int, reported: int) -> None:
        # A short request is mostly the provider's own framing, so it says little about a long one.
        self.scale = min(max((reported + 200) / (estimated + 200), 0.5), 4.0)

    def add(self, entry: Entry) -> None:
        self.add_message(entry.message, entry.origin, entry.seq)

    def add_message(self, message: Message, origin: Origin, seq: int) -> None:
        self.source_seqs.append(seq)
        self.entries.append(Entry(message, origin, seq, number=len(self.source_seqs) if seq else 0))
        self._messages.append(message)
        self.estimated_tokens += estimate_tokens(message)

    def splice(self, splices: Iterable[Splice]) -> None:
        """Apply changes whose indexes all refer to the view as it is now."""
        for change in sorted(splices, key=lambda change: change.start, reverse=True):
            self._count(self.entries[change.start : change.end], -1)
            self.entries[change.start : change.end] = change.entries
            self._messages[change.start : change.end] = [entry.message for entry in change.entries]
            self._count(change.entries, 1)

    def _count(self, entries: Sequence[Entry], sign: int) -> None:
        self.estimated_tokens += sign * estimate_tokens([entry.message for entry in entries])
        self.archived += sign * sum(1 for entry in entries if entry.archive)

    def hide(self, seq: int) -> None:
        """Blank what event `seq` put here. No index moves, so a compaction under way stays valid."""
        self.hidden_seqs.add(seq)
        orphans: set[str] = set()
        for index, entry in enumerate(self.entries):
            results = entry.message.tool_results
            if entry.seq == seq:
                if entry.archive:
                    self.hidden_archives.add(entry.archive)
                orphans = {call.id for call in entry.message.tool_calls}
                blanks = [ToolResultBlock(result.call_id, HIDDEN, is_error=True) for result in results]
                message = Message(entry.message.role, tuple(blanks) or Message.user(HIDDEN).content)
                self.entries[index] = replace(entry, message=message)
            elif results and results[0].call_id in orphans:
                message = Message.user(f"[Result of a hidden tool call]\n{results[0].content}")
                self.entries[index] = replace(entry, message=message)
        self._messages = [entry.message for entry in self.entries]
        self.estimated_tokens = estimate_tokens(self._messages)


def changes_between(old: Sequence[Entry], new: Sequence[Entry]) -> tuple[Splice, ...]:
    """The splices that turn `old` into `new`, holding only the entries that are not in `old`."""
    places: dict[int, list[int]] = {}
    for index, entry in enumerate(old):
        places.setdefault(entry.seq, []).append(index)
    splices: list[Splice] = []
    added: list[Entry] = []
    start = 0
    for entry in new:
        if not added and start < len(old) and old[start] is entry:  # As most are.
            start += 1
            continue
        kept = next((i for i in places.get(entry.seq, ()) if i >= start and old[i] == entry), None)
        if kept is None:
            added.append(entry)
            continue
        if added or kept > start:
            splices.append(Splice(start, kept, tuple(added)))
        added, start = [], kept + 1
    if added or start < len(old):
        splices.append(Splice(start, len(old), tuple(added)))
    return tuple(splices)
