"""Everything that can happen in a session.

A caller sees the same events that the log stores; only deltas are not stored. `events.proto`
mirrors these classes field for field. Fields are only ever added.

It may import `types`.
"""

from typing import TypeAlias

from perdure.kernel.events.base import CommandEvent, Event
from perdure.kernel.events.runs import (
    CancelRequested,
    Done,
    ErrorEvent,
    MessageEvent,
    ModelCallEnd,
    ModelCallStart,
    Repair,
    RunStart,
    RunStopping,
    Steer,
    SteerMode,
    StopReason,
    TextDelta,
    ThinkingDelta,
    TurnEnd,
    TurnStart,
)
from perdure.kernel.events.sessions import (
    Compaction,
    CompactionRequested,
    Configured,
    ContextStatus,
    Custom,
    Diagnostic,
    Forked,
    Hidden,
    Reconfigured,
    Rewound,
    SessionCreated,
    UnknownEvent,
)
from perdure.kernel.events.steps import (
    CallbackCreated,
    ClockMoved,
    SignalDelivered,
    SignalReceived,
    StepEnded,
    StepStarted,
    WaitEnded,
    WaitKind,
    WaitOutcome,
    WaitStarted,
)
from perdure.kernel.events.tasks import (
    BackgroundCompleted,
    BackgroundStarted,
    BackgroundStatus,
    ParentNotified,
    SubagentCompleted,
    SubagentStarted,
    TaskKind,
)
from perdure.kernel.events.tools import (
    Always,
    ApprovalRequest,
    ApprovalResolved,
    Escalated,
    FileChange,
    InputKind,
    InputRequest,
    InputResolved,
    MatchedRule,
    Permission,
    PermissionDecision,
    Resolution,
    ToolCallStart,
    ToolResult,
    ToolStatus,
    ToolUse,
    Vote,
    WorkspaceChanged,
)

Delta: TypeAlias = TextDelta | ThinkingDelta
Request: TypeAlias = ApprovalRequest | InputRequest
Resolved: TypeAlias = ApprovalResolved | InputResolved

WaitOpened: TypeAlias = Request | SubagentStarted | WaitStarted
WaitProgressed: TypeAlias = Vote | Escalated
WaitClosed: TypeAlias = Resolved | SubagentCompleted | WaitEnded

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
    | Vote
    | Escalated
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
    | StepStarted
    | StepEnded
    | WaitStarted
    | WaitEnded
    | CallbackCreated
    | SignalReceived
    | SignalDelivered
    | ClockMoved
    | UnknownEvent
)
"""An event that the log holds."""

AgentEvent: TypeAlias = StoredEvent | Delta
"""Anything that a run yields: a stored event or a delta. Tell them apart by class or by `type`."""
