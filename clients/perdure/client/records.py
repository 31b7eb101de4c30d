"""What the daemon reports besides events. The `.proto` files describe each field."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from perdure.kernel import (
    NO_USAGE,
    Entry,
    RefusedError,
    Request,
    Requirement,
    StopReason,
    StoredEvent,
    ToolSpec,
    Usage,
    User,
)

PAGE_SIZE_MAX = 1000
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Page(Generic[_T]):
    """Part of a listing. `next_page_token` is empty on the last page.

    A search is `incomplete` while the daemon has logs still to read, as after an upgrade.
    """

    items: tuple[_T, ...]
    next_page_token: str
    incomplete: bool = False

    def whole_items(self) -> tuple[_T, ...]:
        """The items, or `RefusedError` if some may be missing."""
        if self.incomplete:
            problem = "the daemon is still reading its logs, so some results would be missing"
            raise RefusedError("busy", f"{problem}; try again shortly")
        return self.items


@dataclass(frozen=True, slots=True)
class Receipt:
    """A command is in the log of `session`, and `seq` is its first event."""

    session: str
    seq: int


@dataclass(frozen=True, slots=True)
class RunResult:
    """How a run ended. `output` is the parsed answer, if it had to fit a schema and the run reached one.

    A run that is `waiting` is still open. Its `requests` wait for people, and its `waits` for anything else.
    """

    session: str
    text: str
    usage: Usage
    stop_reason: StopReason | Literal["waiting"]
    error: str = ""
    output: Any = None
    requests: "tuple[PendingRequest, ...]" = ()
    waits: "tuple[SessionWait, ...]" = ()


@dataclass(frozen=True, slots=True)
class Waiting:
    """What an open run and its subagents wait for. With `has_more`, there are more `requests` than these."""

    requests: "tuple[PendingRequest, ...]"
    has_more: bool
    waits: "tuple[SessionWait, ...]"
    usage: Usage = NO_USAGE


@dataclass(frozen=True, slots=True)
class SentInput:
    """A message that a person sent, as event `seq`. While it is `queued`, it can be withdrawn."""

    session: str
    seq: int
    time: float
    by: str
    text: str
    cut: bool
    images: int
    mode: str
    queued: bool
    documents: int = 0


@dataclass(frozen=True, slots=True)
class Inputs:
    """What people wrote that an agent had read by some point, and the last of what it had not."""

    earlier: tuple[SentInput, ...]
    later: tuple[SentInput, ...]
    has_more: bool


@dataclass(frozen=True, slots=True)
class SessionWait:
    """A call has parked. `kind` is sleep, signal or callback, and at `deadline` it goes on regardless."""

    kind: str
    name: str
    topic: str = ""
    since: float = 0.0
    deadline: float | None = None


@dataclass(frozen=True, slots=True)
class Session:
    """A session at a glance. `status` is idle, queued, running, waiting, stopping or stuck."""

    id: str
    agent: str = ""
    model: str = ""
    title: str = ""
    status: str = "idle"
    stop_reason: str = ""
    runs: int = 0
    parent: str = ""
    ancestors: tuple[str, ...] = ()
    pending_requests: int = 0
    usage: Usage = NO_USAGE
    created_at: float = 0.0
    active_at: float = 0.0
    head: int = 0
    problem: str = ""
    forked_from: str = ""
    forked_at_seq: int = 0
    waits: tuple[SessionWait, ...] = ()
    user: User | None = None
    labels: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, slots=True)
class SessionChanges:
    """Sessions whose status changed, and the ids of those that were deleted."""

    changed: tuple[Session, ...]
    deleted: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class LogPage:
    """Some of a log's events, and the log's last `seq` when they were read."""

    events: tuple[StoredEvent, ...]
    head: int


@dataclass(frozen=True, slots=True)
class SessionState:
    """What a log amounts to at event `seq`. `entries` is the conversation as the model would see it."""

    seq: int
    agent: str
    run_open: bool
    entries: tuple[Entry, ...]
    tokens: int
    context_window: int
    usage: Usage
    queued: tuple[Entry, ...]
    requests: tuple[StoredEvent, ...]
    tasks: tuple[StoredEvent, ...]
    unmetered_calls: int = 0


@dataclass(frozen=True, slots=True)
class Fork:
    """A new session, and the files that could not be restored in it."""

    session: str
    unrecorded_files: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Rewind:
    """The `rewound` event, and the files that could not be restored."""

    seq: int
    unrecorded_files: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class PendingRequest:
    """An approval request or question that nobody has answered. `session` may be a subagent's.

    `requirements` say who must approve, with the votes and escalations so far.
    """

    id: str
    session: str
    agent: str
    ancestors: tuple[str, ...]
    event: Request
    requirements: tuple[Requirement, ...] = ()

    @property
    def kind(self) -> Literal["approval", "question", "unknown_outcome", "budget"]:
        return "approval" if self.event.type == "approval_request" else self.event.kind

    @property
    def tool(self) -> str:
        return self.event.tool

    @property
    def input(self) -> dict[str, Any]:
        """The call's arguments, redacted. They are cut short if `event.full_bytes` is set."""
        return self.event.input


@dataclass(frozen=True, slots=True)
class ClosedRequest:
    """A request that is no longer pending. `decision` is empty if it closed while the client was offline."""

    id: str
    session: str
    decision: str = ""
    by: str = ""


@dataclass(frozen=True, slots=True)
class InboxChange:
    """What opened and closed. `pending` is a live view of all that waits, by id, oldest first.

    `updated` has the requests that a vote or an escalation has changed, and that still wait.
    """

    opened: tuple[PendingRequest, ...]
    closed: tuple[ClosedRequest, ...]
    pending: Mapping[str, PendingRequest] = field(repr=False)
    updated: tuple[PendingRequest, ...] = ()


@dataclass(frozen=True, slots=True)
class Task:
    """A background task. `content` is the start of its result, and `tail` the end of all that it put out."""

    id: str
    label: str
    kind: str
    tool: str
    status: str
    content: str
    started_at: float
    ended_at: float
    completed_seq: int
    tail: str = ""


@dataclass(frozen=True, slots=True)
class StartedTask:
    """A task is in the log of `session`."""

    session: str
    task_id: str


@dataclass(frozen=True, slots=True)
class TaskUpdate:
    """A task's status, more of its output, or both. `dropped` characters before `output` were lost."""

    task: Task | None
    output: str
    cursor: int
    dropped: int


@dataclass(frozen=True, slots=True)
class AgentInfo:
    """An agent that the daemon hosts."""

    name: str
    description: str
    model: str
    tools: tuple[ToolSpec, ...]
    context_window: int


@dataclass(frozen=True, slots=True)
class Catalog:
    """The daemon's agents, the models that a session can switch to, and the agent of one that names none."""

    agents: tuple[AgentInfo, ...]
    models: tuple[str, ...]
    default_agent: str


@dataclass(frozen=True, slots=True)
class Token:
    """A token, without its secret."""

    name: str
    tenant: str
    roles: tuple[str, ...]
    created_at: float
    groups: tuple[str, ...] = ()
    expires_at: float | None = None
    agents: tuple[str, ...] = ()
    pool: str = ""


@dataclass(frozen=True, slots=True)
class Erasure:
    """The record of erasing one person, which holds nothing about them. One that was cut short has no end."""

    number: int
    by: str
    started_at: float
    finished_at: float | None
    sessions: int
    schedules: int


@dataclass(frozen=True, slots=True)
class ErasedUser:
    """`configured_schedules` run in an erased session, and must be taken out of the config file."""

    erasure: Erasure
    configured_schedules: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class NewToken:
    """A token and its secret, which is shown only this once."""

    token: Token
    secret: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class SignIn:
    """A secret that stands for a token until `expires_at`, or until its holder signs out."""

    secret: str = field(repr=False)
    expires_at: float


@dataclass(frozen=True, slots=True)
class Issuer:
    """An OpenID Connect issuer through which staff can sign in."""

    name: str
    title: str


@dataclass(frozen=True, slots=True)
class SignInAttempt:
    """Send a browser to `url`. Keep the rest for it, and go on only if it comes back with this `state`."""

    url: str
    state: str
    verifier: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class CommandResult:
    """How a shell command ended. `output` is standard output and error together."""

    exit_code: int
    output: str
    timed_out: bool


@dataclass(frozen=True, slots=True)
class Completion:
    """A model's reply to one prompt."""

    text: str
    usage: Usage
