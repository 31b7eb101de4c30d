"""What a kind of wait supplies: the meaning of its events. All else is the same for every kind."""

from abc import ABC
from typing import ClassVar, Generic, Literal, TypeVar

from perdure.kernel import events as e
from perdure.kernel.core.commands import Answer
from perdure.kernel.core.state import Call, State, Wait
from perdure.kernel.types.errors import RefusedError

Opened = TypeVar("Opened", bound=e.WaitOpened)
Closed = TypeVar("Closed", bound=e.WaitClosed)


class Kind(ABC, Generic[Opened, Closed]):
    name: ClassVar[str]

    def on_open(self, state: State, call: Call, opened: Opened) -> None:
        """Fold its opening into the call that waits."""
        call.phase = "parked"

    def on_close(self, state: State, call: Call | None, opened: Opened, closed: Closed) -> None:
        """Fold what its result means, beyond being kept in `call.results`."""

    def answer(self, state: State, wait: Wait, opened: Opened, answer: Answer) -> list[e.StoredEvent]:
        """The events that a person's answer leads to. Raise `RefusedError` if it does not fit."""
        raise RefusedError("invalid", f"{wait.id} does not wait for a person")

    def result(self, state: State, opened: Opened) -> Closed | None:
        """The event that closes it, if what it waits for is already in the state."""
        return None

    def due(self, state: State, wait: Wait, opened: Opened, call_is_running: bool) -> e.StoredEvent | None:
        """An event that the state calls for before the deadline."""
        return None

    def ending(self, opened: Opened, why: Literal["expired", "withdrawn"]) -> Closed | None:
        """The event that closes it unanswered, unless only its answer can."""
        return None


class InputRequestKind(Kind[e.InputRequest, e.InputResolved]):
    """The kinds that share `input_request` and `input_resolved`."""

    def answer(self, state: State, wait: Wait, opened: e.InputRequest, answer: Answer) -> list[e.StoredEvent]:
        return [e.InputResolved(opened.id, "allow" if answer.allow else "deny", answer.text, opened.call_id)]

    def ending(self, opened: e.InputRequest, why: e.Resolution) -> e.InputResolved:
        return e.InputResolved(opened.id, why, call_id=opened.call_id)
