"""Everything that can happen in a session.

A caller sees the same events that the log stores; only deltas are not stored. `events.proto`
mirrors these classes field for field. Fields are only ever added.

It may import `types`.
"""

from typing import TypeAlias

from perdure.kernel.events.base import CommandEvent, Event
from perdure.kernel.events.budgets import *
from perdure.kernel.events.remote import *
from perdure.kernel.events.runs import *
from perdure.kernel.events.sessions import *
from perdure.kernel.events.steps import *
from perdure.kernel.events.tasks import *
from perdure.kernel.events.tools import *

Delta: TypeAlias = TextDelta | ThinkingDelta
Request: TypeAlias = ApprovalRequest | InputRequest
Resolved: TypeAlias = ApprovalResolved | InputResolved

WaitOpened: TypeAlias = Request | SubagentStarted | WaitStarted | CallOffered
WaitProgressed: TypeAlias = Vote | Escalated
WaitClosed: TypeAlias = Resolved | SubagentCompleted | WaitEnded | OfferClosed

_Session: TypeAlias = (
    SessionCreated | Configured | Reconfigured | Forked | Rewound | Hidden | ClientToolsDeclared
)
_Run: TypeAlias = RunStart | Steer | CancelRequested | ErrorEvent | RunStopping | Done
_Turn: TypeAlias = TurnStart | ModelCallStart | ModelCallEnd | MessageEvent | Repair | TurnEnd
_Tool: TypeAlias = ToolUse | PermissionDecision | ToolCallStart | ToolResult | WorkspaceChanged
_Wait: TypeAlias = WaitOpened | WaitProgressed | WaitClosed | CallClaimed
_Step: TypeAlias = StepStarted | StepEnded | CallbackCreated | SignalReceived | SignalDelivered | ClockMoved
_Task: TypeAlias = BackgroundStarted | BackgroundCompleted | ParentNotified
_Context: TypeAlias = CompactionRequested | Compaction | ContextStatus
_Other: TypeAlias = Diagnostic | Custom | Feedback | BudgetRaised | UnknownEvent

StoredEvent: TypeAlias = _Session | _Run | _Turn | _Tool | _Wait | _Step | _Task | _Context | _Other
"""An event that the log holds."""

AgentEvent: TypeAlias = StoredEvent | Delta
"""Anything that a run yields: a stored event or a delta. Tell them apart by class or by `type`."""
