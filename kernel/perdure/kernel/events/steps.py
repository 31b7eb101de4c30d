"""Events of tools that work over days: their steps, their waits for a time or a signal, and the signals."""

from dataclasses import field
from typing import ClassVar, Literal, TypeAlias

from perdure.kernel.events.base import CommandEvent, Event
from perdure.kernel.types.frozen import frozen

WaitKind: TypeAlias = Literal["sleep", "signal", "callback"]
WaitOutcome: TypeAlias = Literal["signalled", "expired", "interrupted", "withdrawn"]


@frozen
class StepStarted(Event):
    """A step of a call is about to run. This is committed first, so that a crash cannot repeat it unnoticed.

    `digest` stands for its arguments, which are not logged. `fingerprint` is the version of its tool.
    """

    type: ClassVar[Literal["step_started"]] = "step_started"
    call_id: str
    name: str
    retry_safe: bool = False
    digest: str = field(default="", repr=False)
    fingerprint: str = field(default="", repr=False)


@frozen
class StepEnded(CommandEvent):
    """A step returned `result`, as JSON text, or raised `error`. `by` is set if a person recorded it."""

    type: ClassVar[Literal["step_ended"]] = "step_ended"
    call_id: str
    name: str
    result: str = ""
    error: str = ""
    error_kind: str = ""  # The class of the exception.


@frozen
class WaitStarted(Event):
    """A call has parked until `deadline`, or until a signal on `topic` or a callback if that comes first."""

    type: ClassVar[Literal["wait_started"]] = "wait_started"
    id: str
    call_id: str
    kind: WaitKind
    name: str
    topic: str = ""
    deadline: float | None = None
    ends_on_steer: bool = False
    fingerprint: str = field(default="", repr=False)


@frozen
class WaitEnded(Event):
    """A wait is over. A sleep that has run its course has `expired`. `signal_seq` is the signal it took."""

    type: ClassVar[Literal["wait_ended"]] = "wait_ended"
    id: str
    call_id: str
    outcome: WaitOutcome
    signal_seq: int = 0


@frozen
class CallbackCreated(Event):
    """A call may now be called back. The URL is a credential, so the log has only the callback's `id`."""

    type: ClassVar[Literal["callback_created"]] = "callback_created"
    id: str
    call_id: str
    name: str


@frozen
class SignalReceived(CommandEvent):
    """A signal was queued, with `data` as JSON text. One that `wakes` starts a run if no wait takes it.

    That of a callback has the callback's id as its `topic`, and is for the call `call_id` alone.
    """

    type: ClassVar[Literal["signal_received"]] = "signal_received"
    topic: str
    data: str = "null"
    wakes: bool = False
    call_id: str = ""


@frozen
class SignalDelivered(Event):
    """The signal of event `signal_seq` started this run, and the message that follows tells the model."""

    type: ClassVar[Literal["signal_delivered"]] = "signal_delivered"
    signal_seq: int


@frozen
class ClockMoved(CommandEvent):
    """A test put the session's clock forward. Its deadlines are by that clock, and events' times are not."""

    type: ClassVar[Literal["clock_moved"]] = "clock_moved"
    seconds: float
