"""What can be asked of a session from outside. `handle` turns each into events."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from perdure.kernel import events as e
from perdure.kernel.types.messages import ImageBlock, Message
from perdure.kernel.types.remote import RemoteToolSpec
from perdure.kernel.types.requirements import Requirement
from perdure.kernel.types.view import View


@dataclass(frozen=True, slots=True, kw_only=True)
class _Command:
    id: str = ""  # A command with an id applies once, however often it is sent.
    by: str = ""
    creates: e.SessionCreated | None = None  # Logged first if the session is new.


@dataclass(frozen=True, slots=True)
class Import(_Command):
    """Begin a new session with a conversation from elsewhere. `history.creation` makes one."""

    events: tuple[e.StoredEvent, ...]


@dataclass(frozen=True, slots=True)
class Send(_Command):
    """Start a run. If one is open, `if_busy` says what becomes of the message."""

    message: Message
    if_busy: e.SteerMode | Literal["reject"] = "steer"
    client_data: str = field(default="", kw_only=True)
    traceparent: str = ""
    output_schema: str = ""  # One that `checked_schema` has returned.
    keeps_documents: bool = False  # The session has a workspace of its own, for the message's documents.
    client_tools: tuple[RemoteToolSpec, ...] | None = None  # `None` keeps the last set.


@dataclass(frozen=True, slots=True)
class Cancel(_Command):
    """Stop one background task, or everything. Queued input is kept for the next run, unless `withdraw`."""

    task_id: str = ""
    reason: str = ""
    withdraw: bool = False
    own_only: bool = False  # As in `Withdraw`.


@dataclass(frozen=True, slots=True)
class Withdraw(_Command):
    """Take back the input or signal that event `seq` queued, or with no `seq` all queued input."""

    seq: int | None = None
    own_only: bool = False  # Only input that `by` sent, and no signal.


@dataclass(frozen=True, slots=True)
class Answer(_Command):
    """Answer a request. `text` is the answer to a question, a call's real result, or why it is denied."""

    request_id: str
    allow: bool
    text: str = ""
    arguments: str = ""
    always: e.Always = ""
    second_person: bool = False  # Refuse an approval from whoever started the work.
    shown: str = ""  # An edit as the approver saw it, which is set when it has been checked.
    groups: tuple[str, ...] = ()  # Those that `by` is in.
    demanded: tuple[Requirement, ...] = ()  # Who must approve an edit, which is set along with `shown`.
    failed: bool = False  # The real result in `text` is a failure.


@dataclass(frozen=True, slots=True)
class SendSignal(_Command):
    """Queue `data`, which is JSON text, on `topic`. If it `wakes`, it starts a run when no wait takes it."""

    topic: str
    data: str = ""
    wakes: bool = False


@dataclass(frozen=True, slots=True)
class CallBack(_Command):
    """Give `data`, which is JSON text, to a callback. A repeat is known, even after the call has ended."""

    callback_id: str
    data: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "id", self.id or f"callback-{self.callback_id}")


@dataclass(frozen=True, slots=True)
class ClaimCall(_Command):
    """Start an offered call, in an executor that has the tools of `digests`. A repeat of `claim` succeeds."""

    offer: str
    pool: str
    claim: str
    digests: frozenset[str]
    executor: str = ""


@dataclass(frozen=True, slots=True)
class ReturnCall(_Command):
    """End a claimed call. Only an executor that is sure that it has not run it may say `released`."""

    offer: str
    pool: str
    claim: str
    status: e.ToolStatus | Literal["released", "lost"]
    content: str = ""
    images: tuple[ImageBlock, ...] = ()


@dataclass(frozen=True, slots=True)
class ExpelExecutor(_Command):
    """The holder of `claim` has gone or, with no `claim`, no executor has the offer's version of the tool."""

    offer: str
    claim: str = ""


@dataclass(frozen=True, slots=True)
class Rewind(_Command):
    """Give the model `view` again, which it had at `to_seq`. Refused if the log is past `expected_head`."""

    to_seq: int
    view: View
    expected_head: int | None = None


@dataclass(frozen=True, slots=True)
class Log(_Command):
    """Log an event that says all there is to say, if the session's state allows it."""

    event: (
        e.SessionCreated
        | e.Reconfigured
        | e.Hidden
        | e.CompactionRequested
        | e.BackgroundStarted
        | e.SubagentCompleted
        | e.WorkspaceChanged
        | e.ErrorEvent
        | e.Diagnostic
        | e.ClockMoved
        | e.Feedback
        | e.InputResolved
        | e.ClientToolsDeclared
    )


_OfExecutor: TypeAlias = ClaimCall | ReturnCall | ExpelExecutor
SessionCommand: TypeAlias = (
    Import | Send | Cancel | Withdraw | Answer | SendSignal | CallBack | _OfExecutor | Rewind | Log
)
