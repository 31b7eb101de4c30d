"""The steps by which a view is made smaller. Each leaves every call with its result."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from perdure.kernel.types.documents import is_pdf, is_short_text, with_note_for
from perdure.kernel.types.messages import Message
from perdure.kernel.types.tokens import estimate_tokens
from perdure.kernel.types.view import Entry
from perdure.kernel.window import turns
from perdure.kernel.window.archive import (
    LONG_PREVIEW_CHARS,
    MARKER_TOKENS,
    SHORT_PREVIEW_CHARS,
    Archiver,
    is_marker,
    largest,
    log_reference,
    preview,
    preview_gain,
    resolved,
    standing_for,
    text_of,
    transcript,
    with_markers,
    without,
)
from perdure.kernel.window.planner import ContextPlan
from perdure.kernel.window.room import HIGH_MARK, Room

_NOTES = "[Your notes on the earlier turns]\n"
_CONSTRAINTS_SHARE = 0.1  # Of the window, for the user's messages between the first and the latest.
_FACTS_SHARE_MAX = 0.8


@dataclass
class Reduction:
    """A copy of the view's entries, and the ways to shrink it."""

    entries: list[Entry]
    room: Room
    archiver: Archiver | None = None

    @property
    def tokens(self) -> int:
        return turns.size(self.entries)

    @property
    def pinned(self) -> set[int]:
        notes = {index for index, entry in enumerate(self.entries) if _is_notes(entry)}
        return notes | turns.pinned_facts(self.entries, self.room.window * _CONSTRAINTS_SHARE)

    @property
    def floor_tokens(self) -> int:
        """What would be left with every old turn archived."""
        staying = self.pinned | set(range(turns.unread_start(self.entries), len(self.entries)))
        return self._size(staying) + MARKER_TOKENS

    async def spill_oversized(self, high_mark: float = HIGH_MARK) -> bool:
        """Leave a preview of what could never stay whole, though unread or pinned. Return whether any was."""
        original, said = list(self.entries), turns.inputs(self.entries)
        for indexes in (said[:-1][:1], said[-1:]):  # The first input's documents go before the latest's.
            excess = self._size({*said[:1], *said[-1:]}) - self.room.at() * _FACTS_SHARE_MAX
            self._leave_out_documents(indexes, excess)
        before = list(self.entries)
        if len(said) > 1 and self._size({said[0], said[-1]}) > self.room.at() * _FACTS_SHARE_MAX:
            excess = self._size(said[:1]) - self.room.at() * (1 - _FACTS_SHARE_MAX)
            await self._spill(largest(before, said[:1], excess, LONG_PREVIEW_CHARS), LONG_PREVIEW_CHARS)
        facts = turns.pinned_facts(self.entries)
        unread = [i for i in range(turns.unread_start(self.entries), len(self.entries)) if i not in facts]
        fixed = self._size(facts)
        allowed = max(self.room.at(high_mark) - fixed, (self.room.at() - fixed) / 2)
        for chars in (LONG_PREVIEW_CHARS, SHORT_PREVIEW_CHARS):
            excess = self._size(unread) - allowed
            chosen = largest(self.entries, unread, excess, chars)
            if chars == SHORT_PREVIEW_CHARS or sum(preview_gain(before[i], chars) for i in chosen) >= excess:
                await self._spill(chosen, chars)
                break
        return self.entries != original

    async def spill_read_results(self, target: float) -> None:
        excess = self.tokens - target
        for index, entry in enumerate(self.entries[: turns.unread_start(self.entries)]):
            if excess <= 0:
                break
            if entry.origin in ("tool", "task") and (gain := preview_gain(entry, SHORT_PREVIEW_CHARS)):
                await self._spill([index], SHORT_PREVIEW_CHARS)
                excess -= gain

    def drop_repeated_notices(self) -> None:
        latest = {entry.message: entry for entry in self.entries if entry.origin == "notice"}
        self.entries = [e for e in self.entries if e.origin != "notice" or latest[e.message] is e]

    def segments(self, recent_tokens: float) -> list[list[int]]:
        """The turns before the last `recent_tokens`, as indexes, without what is pinned."""
        pinned = self.pinned | {index for index, entry in enumerate(self.entries) if is_marker(entry)}
        old = set(turns.oldest(self.entries, self.tokens - self._size(pinned) - recent_tokens, pinned))
        return [loose for turn in turns.old_turns(self.entries) if (loose := [i for i in turn if i in old])]

    async def follow(self, plan: ContextPlan, segments: Sequence[Sequence[int]]) -> None:
        written: dict[int, list[Entry]] = {}
        dropped: list[int] = []
        for id, segment in enumerate(segments):
            if summary := plan.summaries.get(id):
                covered = [self.entries[index] for index in segment]
                written[segment[-1]] = [standing_for(covered, f"[Summary]\n{summary}", "summary")]
            if id in plan.summaries or id not in plan.keep:
                dropped += segment
        if plan.working_state:
            notes = Entry(Message.user(_NOTES + plan.working_state), "summary")
            written.setdefault(segments[-1][-1], []).append(notes)
        entries: list[Entry] = []
        places: dict[int, int] = {}
        for index, entry in enumerate(self.entries):
            if plan.working_state is None or not _is_notes(entry):
                places[index] = len(entries)
                entries += [entry, *written.get(index, ())]
        self.entries = entries
        await self._archive([places[index] for index in dropped])

    async def archive_oldest(self, target: float) -> None:
        await self._archive(turns.oldest(self.entries, self.tokens + MARKER_TOKENS - target, self.pinned))

    async def keep_latest_turn(self) -> None:
        tokens_before = self.tokens
        first = turns.inputs(self.entries)[:-1][:1]
        self._leave_out_documents(first, float("inf"))
        if self._size(first) > self.tokens * _FACTS_SHARE_MAX:  # Pinned whole, it would overflow for ever.
            await self._spill(largest(self.entries, first, 1, LONG_PREVIEW_CHARS), LONG_PREVIEW_CHARS)
        facts = turns.pinned_facts(self.entries, min(self.room.window, self.tokens) * _CONSTRAINTS_SHARE)
        await self._archive(turns.oldest(self.entries, float("inf"), facts))
        facts = turns.pinned_facts(self.entries)
        loose = [index for index in range(len(self.entries)) if index not in facts]
        await self._spill(largest(self.entries, loose, float("inf"), LONG_PREVIEW_CHARS), LONG_PREVIEW_CHARS)
        if self.tokens > tokens_before * _FACTS_SHARE_MAX:  # So the latest input is what is too large.
            self._leave_out_documents(facts, float("inf"))

    async def keep_facts_alone(self) -> None:
        """For when the latest calls themselves are too large, or too many."""
        facts = turns.pinned_facts(self.entries)
        await self._archive([index for index in range(len(self.entries)) if index not in facts])

    def _leave_out_documents(self, indexes: Iterable[int], tokens: float) -> None:
        """Put a note in the place of the largest, until `tokens` are freed."""
        sized = [
            (estimate_tokens(Message.user(document)), index, document)
            for index in indexes
            for document in self.entries[index].message.documents
            if is_pdf(document) or is_short_text(document)
        ]
        for size, index, document in sorted(sized, key=lambda each: -each[0]):
            if tokens <= 0:
                break
            message = with_note_for(self.entries[index].message, document, "there is no room for it")
            self.entries[index] = replace(self.entries[index], message=message)
            tokens -= size

    async def _spill(self, indexes: Iterable[int], chars: int) -> None:
        for index in indexes:
            entry = self.entries[index]
            put = (
                log_reference([entry]) if self.archiver is None else self.archiver.put(text_of(entry.message))
            )
            self.entries[index] = preview(entry, await resolved(put), chars)

    async def _archive(self, dropped: Collection[int]) -> None:
        ref = None
        if self.archiver is not None and (
            gone := [self.entries[i] for i in with_markers(self.entries, dropped)]
        ):
            ref = await resolved(self.archiver.put("\n".join(transcript(turns.messages_of(gone)))))
        self.entries = without(self.entries, dropped, ref)

    def _size(self, indexes: Iterable[int]) -> int:
        return turns.size(self.entries[index] for index in indexes)


def _is_notes(entry: Entry) -> bool:
    return entry.origin == "summary" and entry.message.text.startswith(_NOTES)
