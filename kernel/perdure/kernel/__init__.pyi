"""Every name that `perdure.kernel` exports."""

from .codecs.json_protocol import json_codec as json_codec
from .codecs.native import native_codec as native_codec
from .codecs.react import react_codec as react_codec
from .core.fold import fold_events as fold_events
from .core.notices import (
    BackgroundCompletion as BackgroundCompletion,
    background_completion_message as background_completion_message,
)
from .core.state import State as State
from .core.waits.votes import why_not_approve as why_not_approve, why_not_deny as why_not_deny
from .events import (
    AgentEvent as AgentEvent,
    Always as Always,
    ApprovalRequest as ApprovalRequest,
    ApprovalResolved as ApprovalResolved,
    BackgroundCompleted as BackgroundCompleted,
    BackgroundStarted as BackgroundStarted,
    BackgroundStatus as BackgroundStatus,
    BudgetRaised as BudgetRaised,
    CallbackCreated as CallbackCreated,
    CallClaimed as CallClaimed,
    CallOffered as CallOffered,
    CancelRequested as CancelRequested,
    ClientToolsDeclared as ClientToolsDeclared,
    ClockMoved as ClockMoved,
    Compaction as Compaction,
    CompactionRequested as CompactionRequested,
    Configured as Configured,
    ContextStatus as ContextStatus,
    Custom as Custom,
    Delta as Delta,
    Diagnostic as Diagnostic,
    Done as Done,
    ErrorEvent as ErrorEvent,
    Escalated as Escalated,
    Event as Event,
    Feedback as Feedback,
    FileChange as FileChange,
    Forked as Forked,
    Hidden as Hidden,
    InputRequest as InputRequest,
    InputResolved as InputResolved,
    MatchedRule as MatchedRule,
    MessageEvent as MessageEvent,
    ModelCallEnd as ModelCallEnd,
    ModelCallStart as ModelCallStart,
    OfferClosed as OfferClosed,
    OfferOutcome as OfferOutcome,
    ParentNotified as ParentNotified,
    Permission as Permission,
    PermissionDecision as PermissionDecision,
    Reconfigured as Reconfigured,
    Repair as Repair,
    Request as Request,
    Rewound as Rewound,
    RunStart as RunStart,
    RunStopping as RunStopping,
    SessionCreated as SessionCreated,
    SharedBudget as SharedBudget,
    SignalDelivered as SignalDelivered,
    SignalReceived as SignalReceived,
    Steer as Steer,
    SteerMode as SteerMode,
    StepEnded as StepEnded,
    StepStarted as StepStarted,
    StopReason as StopReason,
    StoredEvent as StoredEvent,
    SubagentCompleted as SubagentCompleted,
    SubagentStarted as SubagentStarted,
    TaskKind as TaskKind,
    TextDelta as TextDelta,
    ThinkingDelta as ThinkingDelta,
    ToolCallStart as ToolCallStart,
    ToolResult as ToolResult,
    ToolStatus as ToolStatus,
    ToolUse as ToolUse,
    TurnEnd as TurnEnd,
    TurnStart as TurnStart,
    UnknownEvent as UnknownEvent,
    Vote as Vote,
    WaitEnded as WaitEnded,
    WaitStarted as WaitStarted,
    WorkspaceChanged as WorkspaceChanged,
)
from .interfaces.background import (
    BackgroundRunResult as BackgroundRunResult,
    BackgroundTask as BackgroundTask,
    BackgroundTasks as BackgroundTasks,
)
from .interfaces.contexts import (
    CompactionContext as CompactionContext,
    Compactor as Compactor,
    Context as Context,
    ModelCallContext as ModelCallContext,
    TurnContext as TurnContext,
)
from .interfaces.middleware import (
    Middleware as Middleware,
    NextModelCall as NextModelCall,
    NextToolCall as NextToolCall,
    Observer as Observer,
    compose_model_call as compose_model_call,
    compose_tool_call as compose_tool_call,
    run_lifecycle as run_lifecycle,
)
from .interfaces.resumable import Callback as Callback
from .interfaces.strategies import (
    Approval as Approval,
    ApprovalHandler as ApprovalHandler,
    Checkpointer as Checkpointer,
    Command as Command,
    InputHandler as InputHandler,
    ModelProvider as ModelProvider,
    PermissionPolicy as PermissionPolicy,
    Sandbox as Sandbox,
    Sink as Sink,
    SnapshotCache as SnapshotCache,
    Store as Store,
    ToolCallCodec as ToolCallCodec,
    Verdict as Verdict,
    noop_sandbox as noop_sandbox,
)
from .interfaces.task_output import TaskOutput as TaskOutput
from .interfaces.tool import Tool as Tool, ToolContext as ToolContext, ToolOutput as ToolOutput
from .library.agent import (
    Agent as Agent,
    RunResult as RunResult,
    create_agent as create_agent,
    create_background_tasks as create_background_tasks,
)
from .library.steering import SteerController as SteerController
from .library.system_values import SystemValues as SystemValues
from .library.tool_context import tool_context as tool_context
from .log.checkpointer import memory_checkpointer as memory_checkpointer, store_events as store_events
from .log.stores import legacy_store_adapter as legacy_store_adapter, memory_store as memory_store
from .permissions.gate import permission as permission
from .permissions.policies import (
    Rule as Rule,
    compose_policies as compose_policies,
    policy as policy,
    strict_policy as strict_policy,
)
from .permissions.session_values import current_context as current_context, current_user as current_user
from .runtime.retries import retry as retry
from .testing.checkpointer_suite import (
    CheckpointerCase as CheckpointerCase,
    checkpointer_conformance as checkpointer_conformance,
)
from .testing.fake import fake_provider as fake_provider, tool_call as tool_call
from .testing.provider_suite import (
    ProviderCase as ProviderCase,
    ProviderScript as ProviderScript,
    provider_conformance as provider_conformance,
)
from .tools.functions import define_tool as define_tool, to_tool_spec as to_tool_spec
from .types.errors import (
    AbortError as AbortError,
    AgentError as AgentError,
    CheckpointConflictError as CheckpointConflictError,
    CodecError as CodecError,
    ContextOverflowError as ContextOverflowError,
    IncompleteAnswerError as IncompleteAnswerError,
    InvalidLogError as InvalidLogError,
    MaxTurnsError as MaxTurnsError,
    ProviderError as ProviderError,
    ProviderFault as ProviderFault,
    RefusalCode as RefusalCode,
    RefusedError as RefusedError,
    RefusedPart as RefusedPart,
    StepError as StepError,
    ToolError as ToolError,
    WaitTimeoutError as WaitTimeoutError,
)
from .types.messages import (
    NO_USAGE as NO_USAGE,
    ContentBlock as ContentBlock,
    DocumentBlock as DocumentBlock,
    ImageBlock as ImageBlock,
    Input as Input,
    Message as Message,
    OpaqueBlock as OpaqueBlock,
    TextBlock as TextBlock,
    ThinkingBlock as ThinkingBlock,
    ToolCall as ToolCall,
    ToolResultBlock as ToolResultBlock,
    Usage as Usage,
    text_block as text_block,
)
from .types.model import (
    FinishReason as FinishReason,
    ModelRequest as ModelRequest,
    ModelResponse as ModelResponse,
    ToolSpec as ToolSpec,
)
from .types.redaction import Redactor as Redactor, default_redactor as default_redactor
from .types.remote import RemoteToolSpec as RemoteToolSpec
from .types.requirements import (
    Escalation as Escalation,
    Requirement as Requirement,
    Voter as Voter,
    still_needed as still_needed,
    voters_of as voters_of,
)
from .types.tokens import estimate_tokens as estimate_tokens
from .types.users import User as User
from .types.view import Entry as Entry, Splice as Splice
from .window.archive import (
    Archiver as Archiver,
    SpillStore as SpillStore,
    memory_spill_store as memory_spill_store,
)
from .window.compacting import compaction as compaction
from .window.compactors import (
    default_compactor as default_compactor,
    llm_compactor as llm_compactor,
    reactive_compaction as reactive_compaction,
    token_budget_compactor as token_budget_compactor,
)
from .window.engine import ContextEngine as ContextEngine, create_context_engine as create_context_engine
from .window.passes import (
    Pass as Pass,
    micro_pass as micro_pass,
    reactive_trim as reactive_trim,
    run_pipeline as run_pipeline,
    snip_pass as snip_pass,
    tool_result_budget_pass as tool_result_budget_pass,
)
from .window.planner import ContextPlan as ContextPlan, Planner as Planner, PlanningRequest as PlanningRequest
from .window.projection import (
    ContextView as ContextView,
    Segment as Segment,
    project_context as project_context,
)
from .window.turns import split_turns as split_turns
