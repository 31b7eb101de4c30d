"""Everything that can happen in a session.

A caller sees the same events that the log stores; only deltas are not stored. `events.proto`
mirrors these classes field for field. Fields are only ever added.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

from perdure.kernel.types.frozen import frozen
from perdure.kernel.types.messages import NO_USAGE, ImageBlock, Message, Usage
from perdure.kernel.types.model import ToolSpec
from perdure.kernel.types.text import parse_object
from perdure.kernel.types.view import Origin, Splice

StopReason: TypeAlias = Literal["stop", "aborted", "max_turns", "error"]
SteerMode: TypeAlias = Literal["steer", "follow_up", "interrupt"]
Permission: TypeAlias = Literal["allow", "ask", "deny"]
ToolStatus: TypeAlias = Literal["completed", "failed", "denied", "cancelled", "unknown"]
Resolution: TypeAlias = Literal["allow", "deny", "expired", "withdrawn"]
Always: TypeAlias = Literal["", "call", "tool"]
InputKind: TypeAlias = Literal["question", "unknown_outcome", "budget"]
TaskKind: TypeAlias = Literal["joinable", "detached"]
BackgroundStatus: TypeAlias = Literal["completed", "partial", "failed", "cancelled"]
"""How a background task ended. Anything but `completed` counts as an error."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """What all stored events share: their place in the log, from 1, and Unix time in seconds.

    `full_bytes` is zero unless this is the preview of a large event, as the daemon streams it.
    """

    type: ClassVar[str]
    seq: int = 0
    time: float = field(default=0.0, repr=False)
    full_bytes: int = field(default=0, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class CommandEvent(Event):
    """An event that can come from outside: `by` sent it, and `command_id` makes a retry apply once."""

    command_id: str = field(default="", repr=False)
    by: str = ""


class _Arguments:
    __slots__ = ()
    arguments: str

    @property
    def input(self) -> dict[str, Any]:
        """The parsed `arguments`."""
        return parse_object(self.arguments or "{}")


# Sessions


@frozen
class SessionCreated(CommandEvent):
    """The first event of a hosted session. A subagent's names its ancestors, the root first."""

    type: ClassVar[Literal["session_created"]] = "session_created"
    agent: str
    ancestors: tuple[str, ...] = ()
    ancestor_agents: tuple[str, ...] = ()
    parent_call_id: str = ""
    recording: str = ""  # A captured session to play back in place of real tools, as JSON text.
    model: str = ""  # Set when it overrides the agent's.


@frozen
class Configured(Event):
    """The model, system prompt and tools of the requests that follow. Logged whenever they change."""

    type: ClassVar[Literal["configured"]] = "configured"
    model: str
    codec: str
    system: str
    tools: tuple[ToolSpec, ...]
    digest: str


@frozen
class Reconfigured(CommandEvent):
    """Someone changed the session's agent, model or budget, from its next turn. Empty means unchanged."""

    type: ClassVar[Literal["reconfigured"]] = "reconfigured"
    agent: str = ""
    model: str = ""
    max_tokens: int | None = None
    max_cost_usd: float | None = None


@frozen
class Forked(CommandEvent):
    """The events before this one are a copy of `source` up to `at_seq`. The fork starts idle."""

    type: ClassVar[Literal["forked"]] = "forked"
    source: str
    at_seq: int


@frozen
class Rewound(CommandEvent):
    """The model's view went back to what it was at `to_seq`."""

    type: ClassVar[Literal["rewound"]] = "rewound"
    to_seq: int
    splices: tuple[Splice, ...] = ()
    working_state: str = ""


@frozen
class Hidden(CommandEvent):
    """The model no longer sees what event `target_seq` said.

    If it was `withdrawn`, that event queued input which was taken back before the model read it.
    """

    type: ClassVar[Literal["hidden"]] = "hidden"
    target_seq: int
    withdrawn: bool = False


# Runs and turns


@frozen
class RunStart(CommandEvent):
    """A run began. `traceparent` is the W3C trace context of the caller, if it sent one."""

    type: ClassVar[Literal["run_start"]] = "run_start"
    run: int
    traceparent: str = ""


@frozen
class Steer(CommandEvent):
    """Input arrived while a run was open. The model reads it at the point that `mode` names."""

    type: ClassVar[Literal["steer"]] = "steer"
    message: Message
    mode: SteerMode = "steer"


@frozen
class CancelRequested(CommandEvent):
    """Someone asked to stop one background task, or with no `task_id` everything. `done` follows."""

    type: ClassVar[Literal["cancel_requested"]] = "cancel_requested"
    task_id: str = ""
    reason: str = ""


@frozen
class TurnStart(Event):
    """A turn began: one model call and the tool calls that it asks for. Numbered from 1 in each run."""

    type: ClassVar[Literal["turn_start"]] = "turn_start"
    turn: int
    traceparent: str = ""


@frozen
class ModelCallStart(Event):
    """The model is about to be called. A later attempt replaces any partial text of an earlier one."""

    type: ClassVar[Literal["model_call_start"]] = "model_call_start"
    attempt: int = 1


@frozen
class ModelCallEnd(Event):
    """An attempt ended. With an `error` it failed, and viewers drop its partial text.

    `model` is set when another model answered than the one configured. `estimated_tokens` is the
    kernel's own guess at `usage.input_tokens`.
    """

    type: ClassVar[Literal["model_call_end"]] = "model_call_end"
    usage: Usage = NO_USAGE
    finish_reason: str = ""
    model: str = ""
    error: str = ""
    estimated_tokens: int = 0


@frozen
class MessageEvent(CommandEvent):
    """A message joined the conversation. An `interrupted` one is the text written before a cancel.

    A subagent's prompt has the origin `agent`, and `by` names the parent agent that wrote it.
    """

    type: ClassVar[Literal["message"]] = "message"
    message: Message
    origin: Origin = "model"
    interrupted: bool = False


@frozen
class Repair(Event):
    """The model's output was unusable because of `problem`, and `prompt` asks it to try again."""

    type: ClassVar[Literal["repair"]] = "repair"
    problem: str
    prompt: str


@frozen
class TurnEnd(Event):
    """A turn ended, and each of its calls has its result."""

    type: ClassVar[Literal["turn_end"]] = "turn_end"
    turn: int


@frozen
class ErrorEvent(CommandEvent):
    """The run cannot go on. `kind` is the class of the exception, `status` a provider's HTTP status."""

    type: ClassVar[Literal["error"]] = "error"
    message: str
    kind: str = "AgentError"
    status: int | None = None


@frozen
class RunStopping(Event):
    """The run takes no more turns, and its `after_agent` hooks are due. Logged only if it has any."""

    type: ClassVar[Literal["run_stopping"]] = "run_stopping"
    reason: StopReason


@frozen
class Done(Event):
    """A run ended. `text` is its last answer; `usage` includes its summaries and subagents."""

    type: ClassVar[Literal["done"]] = "done"
    reason: StopReason
    text: str = ""
    usage: Usage = NO_USAGE
    error: str = ""
    run: int = 0


# Tools and the people who oversee them


@frozen
class ToolUse(Event, _Arguments):
    """The model asked for a tool. One follows an assistant message for each of its calls."""

    type: ClassVar[Literal["tool_use"]] = "tool_use"
    call_id: str
    name: str
    arguments: str


@frozen
class PermissionDecision(Event):
    """A policy's verdict on a call. In a `dry_run` it was only recorded."""

    type: ClassVar[Literal["permission_decision"]] = "permission_decision"
    call_id: str
    decision: Permission
    rule: str = ""
    reason: str = ""
    dry_run: bool = False


@frozen
class MatchedRule:
    """A rule that asks for approval of a call, and why."""

    id: str
    reason: str = ""


@frozen
class ApprovalRequest(Event, _Arguments):
    """A call waits for a person. `arguments` are redacted, and `digest` binds the answer to the real ones.

    They are what the tool will get, defaults included. `preamble` is what the model said before the call.
    At `deadline` the call is denied. `rules` has every rule that asks, of which `rule` is the first.
    """

    type: ClassVar[Literal["approval_request"]] = "approval_request"
    id: str
    call_id: str
    tool: str
    arguments: str
    digest: str = field(default="", repr=False)
    rule: str = ""
    reason: str = ""
    preamble: str = ""
    deadline: float | None = None
    second_person: bool = False  # Whoever started the work may not approve it.
    fingerprint: str = field(default="", repr=False)  # The version of the tool that an approval covers.
    rules: tuple[MatchedRule, ...] = ()
    note: str = ""  # Why the call is asked about again, if it is.


@frozen
class ApprovalResolved(CommandEvent):
    """An approval request was closed. `arguments` is set when the approver edited the call.

    They stand in for the model's, so they have no masks or defaults. `shown` is the edit as it was written.
    """

    type: ClassVar[Literal["approval_resolved"]] = "approval_resolved"
    id: str
    call_id: str
    decision: Resolution
    reason: str = ""
    arguments: str = ""
    always: Always = ""
    shown: str = field(default="", repr=False)


@frozen
class InputRequest(Event, _Arguments):
    """The session waits for a person: to answer a question, settle an unknown outcome, or raise a budget."""

    type: ClassVar[Literal["input_request"]] = "input_request"
    id: str
    prompt: str
    kind: InputKind = "question"
    options: tuple[str, ...] = ()
    call_id: str = ""
    tool: str = ""
    arguments: str = ""
    deadline: float | None = None
    key: str = ""  # If set, it tells which question this is, in place of the prompt.
    fingerprint: str = field(default="", repr=False)  # The version of the tool, if its call has parked.


@frozen
class InputResolved(CommandEvent):
    """An input request was closed. `text` is the answer, the real result, or the reason for a denial.

    For an unknown outcome, `allow` with no text runs the call again.
    """

    type: ClassVar[Literal["input_resolved"]] = "input_resolved"
    id: str
    decision: Resolution
    text: str = ""
    call_id: str = ""


@frozen
class ToolCallStart(Event):
    """A tool is about to run. This is committed first, so that a crash cannot repeat it unnoticed."""

    type: ClassVar[Literal["tool_call_start"]] = "tool_call_start"
    call_id: str
    retry_safe: bool = False


@frozen
class ToolResult(Event):
    """A call's one result. `unknown` means that it may or may not have had its effect."""

    type: ClassVar[Literal["tool_result"]] = "tool_result"
    call_id: str
    name: str
    content: str
    status: ToolStatus = "completed"
    images: tuple[ImageBlock, ...] = ()

    @property
    def is_error(self) -> bool:
        return self.status != "completed"


@frozen
class FileChange:
    """A file's new state. `recorded` is false when its content was too large to keep."""

    path: str
    content: bytes = b""
    deleted: bool = False
    executable: bool = False
    link_target: str = ""
    recorded: bool = True


@frozen
class WorkspaceChanged(CommandEvent):
    """Files changed in the session's workspace. `baseline` ones were put there, not made by the agent."""

    type: ClassVar[Literal["workspace_changed"]] = "workspace_changed"
    changes: tuple[FileChange, ...]
    baseline: bool = False


# Background tasks and subagents


@frozen
class BackgroundStarted(CommandEvent, _Arguments):
    """A background task began. One with a `tool` runs as a call whose id is the task's.

    `call_id` is the call that started it. If it `wakes`, its completion starts a run in an idle session.
    """

    type: ClassVar[Literal["background_started"]] = "background_started"
    id: str
    label: str
    kind: TaskKind = "joinable"
    tool: str = ""
    arguments: str = ""
    call_id: str = ""
    wakes: bool = False


@frozen
class BackgroundCompleted(Event):
    """A background task ended. The model is told once."""

    type: ClassVar[Literal["background_completed"]] = "background_completed"
    id: str
    label: str
    content: str
    status: BackgroundStatus = "completed"

    @property
    def is_error(self) -> bool:
        return self.status != "completed"


@frozen
class SubagentStarted(Event):
    """A call handed `prompt` to `agent` in the child session `session`."""

    type: ClassVar[Literal["subagent_started"]] = "subagent_started"
    call_id: str
    session: str
    agent: str
    prompt: str
    traceparent: str = ""
    fingerprint: str = field(default="", repr=False)  # The version of the tool that made the call.


@frozen
class SubagentCompleted(CommandEvent):
    """A child session finished its work."""

    type: ClassVar[Literal["subagent_completed"]] = "subagent_completed"
    call_id: str
    session: str
    reason: StopReason
    text: str = ""
    usage: Usage = NO_USAGE


@frozen
class ParentNotified(Event):
    """This child session's result is committed to its parent's log."""

    type: ClassVar[Literal["parent_notified"]] = "parent_notified"


# Context


@frozen
class CompactionRequested(CommandEvent):
    """Someone asked for a compaction before the next turn."""

    type: ClassVar[Literal["compaction_requested"]] = "compaction_requested"
    instructions: str = ""


@frozen
class Compaction(Event):
    """The model's view changed by `splices`, which touch the events from `first_seq` to `last_seq`.

    `usage` is what a summary cost. `working_state` is `None` when the planner's notes are unchanged.
    """

    type: ClassVar[Literal["compaction"]] = "compaction"
    splices: tuple[Splice, ...] = ()
    reason: Literal["pressure", "overflow", "requested"] = "pressure"
    first_seq: int = 0
    last_seq: int = 0
    tokens_before: int = 0
    tokens_after: int = 0
    usage: Usage = NO_USAGE
    working_state: str | None = None


@frozen
class ContextStatus(Event):
    """The context engine acted, and went down to `level`."""

    type: ClassVar[Literal["context_status"]] = "context_status"
    level: int
    tokens: int
    window: int


# The rest


@frozen
class Diagnostic(CommandEvent):
    """Something that a person may want to know. The model never sees it."""

    type: ClassVar[Literal["diagnostic"]] = "diagnostic"
    message: str
    code: str = ""
    level: Literal["info", "warning", "error"] = "info"


@frozen
class Custom(Event):
    """An event of a tool's or a middleware's own. The session remembers the last `data` of each `name`."""

    type: ClassVar[Literal["custom"]] = "custom"
    name: str
    data: str = ""


@frozen
class UnknownEvent(Event):
    """An event from a newer version. Unless it is `informational`, this version won't run the session."""

    type: ClassVar[Literal["unknown"]] = "unknown"
    informational: bool = False
    body: bytes = field(default=b"", repr=False)


# Deltas


@frozen
class TextDelta:
    """More of the answer: `text` goes at character `offset` of the attempt begun by event `call_seq`."""

    type: ClassVar[Literal["text_delta"]] = "text_delta"
    text: str
    call_seq: int = field(default=0, repr=False)
    offset: int = field(default=0, repr=False)


@frozen
class ThinkingDelta:
    """More of the model's reasoning, placed like a `TextDelta`."""

    type: ClassVar[Literal["thinking_delta"]] = "thinking_delta"
    text: str
    call_seq: int = field(default=0, repr=False)
    offset: int = field(default=0, repr=False)


Delta: TypeAlias = TextDelta | ThinkingDelta
Request: TypeAlias = ApprovalRequest | InputRequest
Resolved: TypeAlias = ApprovalResolved | InputResolved

StoredEvent: TypeAlias = (
    SessionCreated
    | Configured
    | Reconfigured
    | Forked
    | Rewound
    | Hidden
    | RunStart
    | Steer
    | CancelRequested
    | TurnStart
    | ModelCallStart
    | ModelCallEnd
    | MessageEvent
    | Repair
    | TurnEnd
    | ErrorEvent
    | RunStopping
    | Done
    | ToolUse
    | PermissionDecision
    | ApprovalRequest
    | ApprovalResolved
    | InputRequest
    | InputResolved
    | ToolCallStart
    | ToolResult
    | WorkspaceChanged
    | BackgroundStarted
    | BackgroundCompleted
    | SubagentStarted
    | SubagentCompleted
    | ParentNotified
    | CompactionRequested
    | Compaction
    | ContextStatus
    | Diagnostic
    | Custom
    | UnknownEvent
)
"""An event that the log holds."""

AgentEvent: TypeAlias = StoredEvent | Delta
"""Anything that a run yields: a stored event or a delta. Tell them apart by class or by `type`."""
