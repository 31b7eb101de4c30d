"""What a session's log amounts to. Only `fold.apply`, and what it calls, changes it."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from perdure.kernel import events as e
from perdure.kernel.types.messages import NO_USAGE, ToolCall, Usage
from perdure.kernel.types.remote import RemoteToolSpec
from perdure.kernel.types.requirements import NOBODY, Requirement, Voter
from perdure.kernel.types.text import parse_object
from perdure.kernel.types.users import User, labels_by_key
from perdure.kernel.types.view import Entry, View

REMEMBERED_MAX = 10_000
"""How many command ids, closed requests and withdrawn inputs a session remembers, of each."""

_K = TypeVar("_K")
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Shown:
    """A call as a person saw it: redacted `arguments` for one version of a tool, and any `edit` of them."""

    arguments: str
    fingerprint: str  # Empty in what release 0.1.0 stored, which holds for any version.
    digest: str = ""
    edit: str = ""
    requirements: tuple[Requirement, ...] = ()  # With all the votes that an approval had.
    last_voter: Voter = NOBODY


@dataclass(slots=True)
class Wait:
    """Something that a call waits for or, with no `call_id`, that holds up the run. See `core.waits`."""

    id: str
    call_id: str
    kind: str
    payload: e.WaitOpened
    deadline: float | None = None
    result: e.WaitClosed | None = None
    moved_s: float = 0.0  # How far a test has moved the clock since it opened. `deadline` allows for that.
    claim: e.CallClaimed | None = None  # Of an offer.


@dataclass(slots=True)
class Step:
    """What the log says of one step of a call. One that a person has settled may have no `start`."""

    start: e.StepStarted | None = None
    end: e.StepEnded | None = None
    allowed_for: str = ""  # The version of the tool for which a person has had it run regardless.

    @property
    def in_doubt(self) -> bool:
        return bool(self.start and not (self.start.retry_safe or self.end or self.allowed_for))


@dataclass(slots=True)
class Signal:
    """A signal that nothing has taken yet."""

    event: e.SignalReceived
    wakes: bool = False
    clock_offset_s: float = 0.0  # The session's, as it arrived.


@dataclass(slots=True)
class Call:
    """A tool call that is part of the open turn or of a running task.

    It has `started` while its body may have had an effect that the log does not know the end of. A call that
    is `parked` has unwound to wait, and like one that is `ready` it is safe to run from its top.
    """

    call: ToolCall  # With an approver's edits.
    asked_at: float
    phase: Literal["ready", "started", "parked", "done"] = "ready"
    edited: bool = False
    retry_safe: bool = False  # Or resumable: it may run again from its top.
    started_here: bool = False  # In the session's own process, and not by a claim.
    approvals: list[Shown] = field(default_factory=list)  # Since the last edit.
    wait: Wait | None = None  # Its latest, which may have closed.
    results: dict[str, Wait] = field(default_factory=dict)  # Its closed waits, by id, oldest first.
    result: e.ToolResult | None = None

    steps: dict[str, Step] = field(default_factory=dict)  # By name.
    step_chars: int = 0
    versions: set[str] = field(default_factory=set)  # Those of the tool that have taken its steps and waits.
    callbacks: dict[str, bool] = field(default_factory=dict)  # Whether each has been called, by id.
    signals: dict[int, Signal] = field(default_factory=dict)  # Those of its callbacks, by event.
    received: dict[str, str] = field(default_factory=dict)  # The data that each of its waits has taken.

    @property
    def started(self) -> bool:
        return self.phase == "started"

    @property
    def waits_for(self) -> str:
        """The id of its open wait, if it has one."""
        return self.wait.id if self.wait and not self.wait.result else ""

    @property
    def step_in_doubt(self) -> str:
        """The first step that began and did not end, and that is not safe to repeat."""
        return next((name for name, step in self.steps.items() if step.in_doubt), "")

    def closed(self, kind: str) -> list[Wait]:
        return [wait for wait in self.results.values() if wait.kind == kind]


@dataclass(slots=True)
class Turn:
    number: int
    attempts: int = 0
    awaits_usage: bool = False  # An attempt has started and not ended.
    replied: bool = False
    call_ids: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Run:
    number: int
    traceparent: str = ""
    output_schema: str = ""
    turns: int = 0
    turn: Turn | None = None
    needs_reply: bool = False  # The view ends in something that the model has not answered.
    repairs: int = 0  # In a row.
    text: str = ""
    usage: Usage = NO_USAGE
    aborting: bool = False
    cancelled: bool = False  # Aborting along with its tasks, which an interrupt leaves running.
    error: e.ErrorEvent | None = None
    stopping: e.StopReason | None = None
    wait: Wait | None = None  # What has held up the next turn.

    @property
    def ending(self) -> e.StopReason | None:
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
    start: e.BackgroundStarted
    cancelling: bool = False


@dataclass(slots=True)
class State:
    """The fold of a session's log. Its size follows the model's window and the open work, not the log.

    Users may read `seq`, `agent`, `idle`, `runs`, `last_done`, `usage`, `requests`, `custom`, `queued_input`,
    `user`, `context`, `labels`, `view.messages`, `view.tokens` and `view.working_state`. The rest is the
    loop's own, and may change.
    """

    seq: int = 0
    created: e.SessionCreated | None = None
    agent: str = ""
    model: str = ""  # Set when it overrides the agent's, as are the two caps.
    max_tokens: int | None = None
    max_cost_usd: float | None = None
    config_digest: str = ""
    unknown_seq: int = 0  # The first event that this version does not understand and must.

    view: View = field(default_factory=View)
    queue: list[Queued] = field(default_factory=list)
    withdrawn: dict[int, str] = field(default_factory=dict)  # An input's event to who took it back.
    signals: dict[int, Signal] = field(default_factory=dict)  # By event, oldest first.
    clock_offset_s: float = 0.0  # How far a test has moved the clock.
    compaction_request: e.CompactionRequested | None = None
    documents_received: int = 0
    attachments: dict[tuple[int, str], bool] = field(default_factory=dict)  # See `core.attachments`.

    run: Run | None = None
    runs: int = 0
    started_by: str = ""  # Who started the current or last run.
    last_done: e.Done | None = None
    usage: Usage = NO_USAGE
    unmetered_calls: int = 0  # Model calls that were cut off or lost, whose cost `usage` therefore lacks.
    turn_traceparent: str = ""

    calls: dict[str, Call] = field(default_factory=dict)
    calls_made: int = 0
    waits: dict[str, Wait] = field(default_factory=dict)  # The open ones, by id.
    always_allowed: dict[str, str] = field(default_factory=dict)  # Tool name or call digest to fingerprint.
    tasks: dict[str, Task] = field(default_factory=dict)
    children_started: int = 0
    owes_parent: bool = False
    client_tools: tuple[RemoteToolSpec, ...] = ()
    # The claim, pool and call of each offer whose result may still come.
    unsettled_claims: dict[str, tuple[str, str, str]] = field(default_factory=dict)

    custom: dict[str, str] = field(default_factory=dict)
    resolved: dict[str, tuple[str, str]] = field(default_factory=dict)  # Request id to (decision, by).
    commands: dict[str, int] = field(default_factory=dict)  # Command id to its first event.

    @property
    def idle(self) -> bool:
        """No run is open and no task is running."""
        return self.run is None and not self.tasks

    @property
    def user(self) -> User | None:
        """Who the session is for."""
        return self.created.user if self.created else None

    @property
    def context(self) -> dict[str, Any]:
        """A copy of what the session's creator said about it."""
        return parse_object(self.created.context) if self.created and self.created.context else {}

    @property
    def labels(self) -> dict[str, str]:
        return labels_by_key(self.created.labels if self.created else ())

    @property
    def requests(self) -> dict[str, e.Request]:
        """What waits for a person, by id."""
        return {id: wait.payload for id, wait in self.waits.items() if isinstance(wait.payload, e.Request)}

    @property
    def children(self) -> dict[str, e.SubagentStarted]:
        """The subagents that have yet to report, by session."""
        return {id: it.payload for id, it in self.waits.items() if isinstance(it.payload, e.SubagentStarted)}

    @property
    def offers(self) -> dict[str, e.CallOffered]:
        """The calls that wait for an executor elsewhere, or are running there, by the offer's id."""
        return {id: it.payload for id, it in self.waits.items() if isinstance(it.payload, e.CallOffered)}

    @property
    def queued_input(self) -> list[Entry]:
        """What people have sent that the model has not been given yet, oldest first."""
        return [queued.entry for queued in self.queue if queued.entry.origin == "user"]

    def is_giving_up(self, call_id: str) -> bool:
        """Whether a call's run is ending or, if it is a task, the task is being cancelled."""
        task = self.tasks.get(call_id)
        return task.cancelling if task else bool(self.run and self.run.ending)

    def spend(self, usage: Usage) -> None:
        self.usage += usage
        if self.run:
            self.run.usage += usage


def remember(memory: dict[_K, _T], key: _K, value: _T) -> None:
    memory[key] = value
    if len(memory) > REMEMBERED_MAX:
        del memory[next(iter(memory))]
