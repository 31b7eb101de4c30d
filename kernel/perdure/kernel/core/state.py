"""What a session's log amounts to. Only `fold.apply` changes it."""

from dataclasses import dataclass, field

from perdure.kernel.events import (
    ApprovalResolved,
    BackgroundStarted,
    CompactionRequested,
    Done,
    ErrorEvent,
    InputRequest,
    InputResolved,
    Request,
    SessionCreated,
    StopReason,
    SubagentCompleted,
    SubagentStarted,
    ToolResult,
)
from perdure.kernel.types.messages import NO_USAGE, ToolCall, Usage
from perdure.kernel.types.view import Entry, View


@dataclass(frozen=True, slots=True)
class Shown:
    """A call as a person saw it: redacted `arguments` for one version of a tool, and any `edit` of them."""

    arguments: str
    fingerprint: str  # Empty in what release 0.1.0 stored, which holds for any version.
    digest: str = ""
    edit: str = ""


@dataclass(slots=True)
class Call:
    """A tool call that is part of the open turn or of a running task."""

    call: ToolCall  # With an approver's edits.
    asked_at: float
    edited: bool = False
    started: bool = False  # Its body may have had an effect, and has not stepped aside to wait.
    retry_safe: bool = False
    waits_for: str = ""  # The id of a request or of a child session.
    approvals: list[Shown] = field(default_factory=list)  # Since the last edit.
    times_approved: int = 0
    questioned: Shown | None = None  # What it had been given when it parked on a question.
    denial: ApprovalResolved | None = None
    answers: list[tuple[InputRequest, InputResolved]] = field(default_factory=list)
    settlement: InputResolved | None = None
    child_result: SubagentCompleted | None = None
    result: ToolResult | None = None
    waited_on: Request | SubagentStarted | None = None  # The last thing that it waited for.


@dataclass(slots=True)
class Turn:
    number: int
    attempts: int = 0
    replied: bool = False
    call_ids: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Run:
    number: int
    traceparent: str = ""
    turns: int = 0
    turn: Turn | None = None
    needs_reply: bool = False  # The view ends in something that the model has not answered.
    repairs: int = 0  # In a row.
    text: str = ""
    usage: Usage = NO_USAGE
    aborting: bool = False
    cancelled: bool = False  # Aborting along with its tasks, which an interrupt leaves running.
    error: ErrorEvent | None = None
    stopping: StopReason | None = None
    waited_on: Request | None = None  # A request that has held up the next turn.

    @property
    def ending(self) -> StopReason | None:
        """Why the run will take no more turns, once that is settled."""
        return self.stopping or ("aborted" if self.aborting else "error" if self.error else None)


@dataclass(slots=True)
class Queued:
    """Input that has arrived but that the model has not been given yet."""

    entry: Entry
    follow_up: bool = False
    wakes: bool = True  # Whether it starts a run when the session is idle.
    by: str = ""


@dataclass(slots=True)
class Task:
    start: BackgroundStarted
    cancelling: bool = False


@dataclass(slots=True)
class State:
    """The fold of a session's log. Its size follows the model's window and the open work, not the log.

    Users may read `seq`, `agent`, `idle`, `runs`, `last_done`, `usage`, `requests`, `custom`, `queued_input`,
    `view.messages`, `view.tokens` and `view.working_state`. The rest is the loop's own, and may change.
    """

    seq: int = 0
    created: SessionCreated | None = None
    agent: str = ""
    model: str = ""  # Set when it overrides the agent's, as are the two caps.
    max_tokens: int | None = None
    max_cost_usd: float | None = None
    config_digest: str = ""
    unknown_seq: int = 0  # The first event that this version does not understand and must.

    view: View = field(default_factory=View)
    queue: list[Queued] = field(default_factory=list)
    withdrawn: dict[int, str] = field(default_factory=dict)  # An input's event to who took it back.
    compaction_request: CompactionRequested | None = None

    run: Run | None = None
    runs: int = 0
    started_by: str = ""  # Who started the current or last run.
    last_done: Done | None = None
    usage: Usage = NO_USAGE
    turn_traceparent: str = ""

    calls: dict[str, Call] = field(default_factory=dict)
    calls_made: int = 0
    requests: dict[str, Request] = field(default_factory=dict)
    always_allowed: list[str] = field(default_factory=list)  # Tool names and call digests.
    always_for: dict[str, str] = field(default_factory=dict)  # The tool's fingerprint, for each of those.
    tasks: dict[str, Task] = field(default_factory=dict)
    children: dict[str, SubagentStarted] = field(default_factory=dict)  # Those yet to report.
    children_started: int = 0
    owes_parent: bool = False

    custom: dict[str, str] = field(default_factory=dict)
    resolved: dict[str, tuple[str, str]] = field(default_factory=dict)  # Request id to (decision, by).
    commands: dict[str, int] = field(default_factory=dict)  # Command id to its first event.

    @property
    def idle(self) -> bool:
        """No run is open and no task is running."""
        return self.run is None and not self.tasks

    @property
    def queued_input(self) -> list[Entry]:
        """What people have sent that the model has not been given yet, oldest first."""
        return [queued.entry for queued in self.queue if queued.entry.origin == "user"]
