"""Passes: plain functions from messages to fewer or shorter messages. None calls a model."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from perdure.kernel.types.messages import Message
from perdure.kernel.types.view import Entry
from perdure.kernel.window.archive import (
    LONG_PREVIEW_CHARS,
    SpillStore,
    largest,
    log_reference,
    preview,
    preview_gain,
    text_of,
    with_text,
    without,
)
from perdure.kernel.window.compacting import to_entries
from perdure.kernel.window.turns import inputs, messages_of, old_turns, pinned_facts, unread_start

Pass: TypeAlias = Callable[[Sequence[Message]], Sequence[Message]]
"""Returns a smaller conversation in which every call still has its result, and leaves its input alone."""

_REFERENCE = re.compile(r"^\[(?:Cleared|\d+ chars): read_spilled ref (.+)\]\Z", re.MULTILINE)


class EntryPass(ABC):
    """A pass that, inside a session, knows each message's event and so can refer to the log."""

    def __call__(self, messages: Sequence[Message]) -> list[Message]:
        return messages_of(self.apply(to_entries(messages)))

    @abstractmethod
    def apply(self, entries: list[Entry]) -> list[Entry]: ...


@dataclass(frozen=True)
class SnipPass(EntryPass):
    """Over `max_messages`, keep the first turn and about the last `keep_recent`, with a marker between.

    The cut falls between turns, and the user's latest message always stays.
    """

    max_messages: int = 50
    keep_recent: int = 20

    def apply(self, entries: list[Entry]) -> list[Entry]:
        if len(entries) <= self.max_messages:
            return entries
        middle = [turn for turn in old_turns(entries)[1:] if turn.stop <= len(entries) - self.keep_recent]
        return without(entries, {index for turn in middle for index in turn} - set(inputs(entries)[-1:]))


@dataclass(frozen=True)
class MicroPass(EntryPass):
    """Replace all but the last `keep_recent` tool results by a short placeholder.

    Results that the model has yet to read stay, however many they are.
    """

    keep_recent: int = 3

    def apply(self, entries: list[Entry]) -> list[Entry]:
        results = [index for index, entry in enumerate(entries) if entry.message.role == "tool"]
        entries, unread = list(entries), unread_start(entries)
        for index in results[: max(len(results) - self.keep_recent, 0)]:
            if index < unread:
                ref = entries[index].archive or log_reference([entries[index]]) or _ref_in(entries[index])
                text = f"[Cleared: read_spilled ref {ref}]" if ref else "[Cleared]"
                entries[index] = with_text(entries[index], text, ref)
        return entries


@dataclass(frozen=True)
class ToolResultBudgetPass(EntryPass):
    """Over `budget_bytes` of tool results, move the largest to `store` until the rest fit.

    Each leaves a preview, and a reference that the `read_spilled` tool pages through. In an agent's
    `default_compactor` the store may be left out, and is then the session's log.
    """

    store: SpillStore | None = None
    budget_bytes: int = 200_000

    def apply(self, entries: list[Entry]) -> list[Entry]:
        sizes = {index: _result_bytes(entry) for index, entry in enumerate(entries)}
        entries, excess = list(entries), sum(sizes.values()) - self.budget_bytes
        for index in sorted(sizes, key=lambda index: -sizes[index]):
            if excess <= 0 or not sizes[index]:
                break
            if preview_gain(entry := entries[index], LONG_PREVIEW_CHARS):
                ref = log_reference([entry]) if self.store is None else self.store.put(text_of(entry.message))
                entries[index] = preview(entry, ref, LONG_PREVIEW_CHARS)
                excess -= sizes[index] - _result_bytes(entries[index])
        return entries


@dataclass(frozen=True)
class HardTrim(EntryPass):
    keep_turns: int = 2

    def apply(self, entries: list[Entry]) -> list[Entry]:
        old = {index for turn in old_turns(entries, self.keep_turns) for index in turn}
        return cut_results(without(entries, old - pinned_facts(entries)), float("inf"))


snip_pass = SnipPass
micro_pass = MicroPass
tool_result_budget_pass = ToolResultBudgetPass


def reactive_trim(messages: Sequence[Message], keep_turns: int = 2) -> list[Message]:
    """Keep only the user's first and latest messages and the last turns, with long results cut short."""
    return HardTrim(keep_turns)(messages)


def run_pipeline(passes: Iterable[Pass], messages: Sequence[Message]) -> list[Message]:
    """Give `messages` to each pass in turn, and return what the last one leaves."""
    return messages_of(apply_passes(passes, to_entries(messages)))


def apply_passes(passes: Iterable[Pass], entries: list[Entry]) -> list[Entry]:
    for step in passes:
        if isinstance(step, EntryPass):
            entries = step.apply(entries)
        else:
            entries = to_entries(step(messages_of(entries)), entries)
    return entries


def cut_results(entries: list[Entry], tokens: float) -> list[Entry]:
    """Cut the largest results to previews until `tokens` are freed."""
    results = [index for index, entry in enumerate(entries) if entry.origin in ("tool", "task")]
    chosen = set(largest(entries, results, tokens, LONG_PREVIEW_CHARS))
    return [
        preview(entry, log_reference([entry]), LONG_PREVIEW_CHARS) if index in chosen else entry
        for index, entry in enumerate(entries)
    ]


def _ref_in(entry: Entry) -> str:
    """The reference that an earlier pass left in the text, which is all that passes chained by hand keep."""
    found = _REFERENCE.search(text_of(entry.message))
    return found[1] if found else ""


def _result_bytes(entry: Entry) -> int:
    return sum(len(result.content.encode()) for result in entry.message.tool_results)
