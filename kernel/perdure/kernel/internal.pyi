"""All that perdure's other packages may use of the kernel, beyond its public names and `events`."""

from .codecs.output_schema import checked_schema as checked_schema, multiple_of as multiple_of
from .core.attachments import attachments_due as attachments_due
from .core.commands import (
    Answer as Answer,
    CallBack as CallBack,
    Cancel as Cancel,
    ClaimCall as ClaimCall,
    ExpelExecutor as ExpelExecutor,
    Log as Log,
    ReturnCall as ReturnCall,
    Rewind as Rewind,
    Send as Send,
    SendSignal as SendSignal,
    SessionCommand as SessionCommand,
    Withdraw as Withdraw,
)
from .core.fold import DELEGATION_ID as DELEGATION_ID, apply as apply, credit_parent as credit_parent
from .core.handle import (
    handle as handle,
    require_user_input as require_user_input,
    session_created as session_created,
    too_new as too_new,
)
from .core.history import (
    HISTORY_IMPORTED as HISTORY_IMPORTED,
    History as History,
    creation as creation,
    to_messages as to_messages,
)
from .core.limits import COMMENT_CHARS_MAX as COMMENT_CHARS_MAX, SIGNAL_BYTES_MAX as SIGNAL_BYTES_MAX
from .core.notices import outcome_unknown as outcome_unknown
from .core.state import Call as Call, Run as Run, Wait as Wait
from .core.waiting import holding_up as holding_up
from .core.waits import due as due, wake_time as wake_time
from .core.waits.approval import denial_of as denial_of
from .core.waits.shared_budget import SHARED_BUDGET_MARK as SHARED_BUDGET_MARK, Shortfall as Shortfall
from .core.waits.unknown_outcome import settlement_of as settlement_of
from .core.waits.votes import (
    are_met as are_met,
    restricts as restricts,
    why_not_edit as why_not_edit,
    with_vote as with_vote,
)
from .interfaces import stuck_threads as stuck_threads
from .interfaces.calling import call_without_blocking as call_without_blocking
from .interfaces.handle import Parts as Parts
from .interfaces.idle_timeout import IdleTimeout as IdleTimeout
from .interfaces.lifespan import Lifespan as Lifespan, LifespanFunction as LifespanFunction
from .interfaces.middleware import hooks as hooks
from .interfaces.provider_cache import provider_cache as provider_cache
from .interfaces.strategies import NoopSandbox as NoopSandbox, read_stream as read_stream
from .interfaces.task_output import OutputRing as OutputRing
from .interfaces.tool import (
    ToolLike as ToolLike,
    declared as declared,
    fingerprint as fingerprint,
    may_rerun as may_rerun,
)
from .log.snapshots import load_state as load_state
from .log.time_travel import (
    fork_session as fork_session,
    rewind_command as rewind_command,
    state_at as state_at,
)
from .permissions.approvals import is_always_allowed as is_always_allowed
from .permissions.approvers import read_groups as read_groups
from .permissions.conditions import compile_condition as compile_condition
from .permissions.gate import denial as denial
from .permissions.judging import (
    BUILTIN_RULE as BUILTIN_RULE,
    CommandPiece as CommandPiece,
    WatchedCall as WatchedCall,
    judge as judge,
    judge_commands as judge_commands,
    judge_prepared as judge_prepared,
)
from .permissions.policies import tools_named_by as tools_named_by
from .permissions.session_values import in_session as in_session
from .runtime.host import Host as Host
from .runtime.partial import PartialReply as PartialReply
from .runtime.plan import Plan as Plan
from .runtime.retries import Retry as Retry
from .runtime.session import Session as Session
from .runtime.tasks import check_room as check_room
from .testing.fake import FakeProvider as FakeProvider
from .tools.frameworks import is_adaptable as is_adaptable
from .tools.functions import to_output as to_output, to_tool as to_tool
from .tools.prepared import input_for_tool as input_for_tool, prepare as prepare
from .tools.remote import RemoteTool as RemoteTool, remote_spec as remote_spec
from .types.app_context import (
    with_app_context as with_app_context,
    without_app_context as without_app_context,
)
from .types.documents import (
    about as about,
    as_text as as_text,
    is_attachment as is_attachment,
    is_pdf as is_pdf,
    text_encoding as text_encoding,
)
from .types.errors import (
    LeaseLost as LeaseLost,
    Park as Park,
    describe as describe,
    log_tool_fault as log_tool_fault,
)
from .types.messages import (
    IMAGE_TYPES as IMAGE_TYPES,
    image_type_of as image_type_of,
    to_message as to_message,
)
from .types.redaction import MASK as MASK
from .types.remote import check_remote_tools as check_remote_tools
from .types.schemas import (
    as_parameters as as_parameters,
    choices_in as choices_in,
    resolve_reference as resolve_reference,
    with_defaults as with_defaults,
)
from .types.text import (
    JSON_DEPTH_MAX as JSON_DEPTH_MAX,
    clean_text as clean_text,
    dump_json as dump_json,
    parse_json as parse_json,
    parse_object as parse_object,
    same_json as same_json,
    shorten as shorten,
)
from .types.users import (
    TITLE_CHARS_MAX as TITLE_CHARS_MAX,
    USER_ID_CHARS_MAX as USER_ID_CHARS_MAX,
    checked_labels as checked_labels,
    checked_user as checked_user,
    labels_by_key as labels_by_key,
    people_in as people_in,
)
from .window.archive import transcript as transcript
