"""A session's context as data, for planners and for people who want to see what a model sees."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from perdure.kernel.core.fold import fold_events
from perdure.kernel.events import StoredEvent
from perdure.kernel.types.messages import Message
from perdure.kernel.types.view import Entry
from perdure.kernel.window.archive import seq_range
from perdure.kernel.window.turns import inputs, messages_of, size, turn_ranges


@dataclass(frozen=True, slots=True)
class Segment:
    """One turn of the view, which came from the events `first_seq` to `last_seq`. `id` is its position."""

    id: int
    messages: tuple[Message, ...]
    first_seq: int
    last_seq: int
    tokens: int


@dataclass(frozen=True, slots=True)
class ContextView:
    """What the model would be sent next.

    `facts` are the user's messages that it still has word for word, `working_state` is the planner's
    notes, and `archive_refs` are the references that the view offers to `read_spilled`.
    """

    messages: tuple[Message, ...]
    segments: tuple[Segment, ...]
    facts: tuple[str, ...]
    working_state: str
    archive_refs: tuple[str, ...]
    tokens: int


def project_context(events: Iterable[StoredEvent]) -> ContextView:
    """Return the model's view after `events`, a session's log or any prefix of it. A pure function."""
    view = fold_events(events).view
    return ContextView(
        view.messages,
        segments_of(view.entries, turn_ranges(view.messages)),
        facts_of(view.entries, inputs(view.entries)),
        view.working_state,
        tuple(dict.fromkeys(entry.archive for entry in view.entries if entry.archive)),
        view.tokens,
    )


def segments_of(entries: Sequence[Entry], turns: Iterable[Iterable[int]]) -> tuple[Segment, ...]:
    parts = ([entries[index] for index in turn] for turn in turns)
    return tuple(
        Segment(number, tuple(messages_of(part)), *seq_range(part), size(part))
        for number, part in enumerate(parts)
    )


def facts_of(entries: Sequence[Entry], indexes: Iterable[int]) -> tuple[str, ...]:
    return tuple(entries[index].message.text for index in sorted(indexes) if not entries[index].archive)
