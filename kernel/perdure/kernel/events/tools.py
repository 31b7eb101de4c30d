"""Events of tool calls, and of the people who oversee them."""

from dataclasses import field
from typing import ClassVar, Literal, TypeAlias

from perdure.kernel.events.base import CommandEvent, Event, WithArguments
from perdure.kernel.events.budgets import SharedBudget
from perdure.kernel.types.frozen import frozen
from perdure.kernel.types.messages import ImageBlock
from perdure.kernel.types.requirements import Requirement

Permission: TypeAlias = Literal["allow", "ask", "deny"]
ToolStatus: TypeAlias = Literal["completed", "failed", "denied", "cancelled", "unknown"]
Resolution: TypeAlias = Literal["allow", "deny", "expired", "withdrawn", "edited"]
Always: TypeAlias = Literal["", "call", "tool"]
InputKind: TypeAlias = Literal["question", "unknown_outcome", "budget"]


@frozen
class ToolUse(Event, WithArguments):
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
class ApprovalRequest(Event, WithArguments):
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
    requirements: tuple[Requirement, ...] = ()  # With none, one answer from any approver settles it.
    started_by: str = ""  # Whom `second_person` bars.


@frozen
class Vote(CommandEvent):
    """Someone in `groups` approved request `id`, which stays open. `requirements` have this vote counted."""

    type: ClassVar[Literal["vote"]] = "vote"
    id: str
    call_id: str
    groups: tuple[str, ...] = ()
    requirements: tuple[Requirement, ...] = ()


@frozen
class Escalated(Event):
    """Request `id` has waited so long that the groups in `to` may now answer it for `rule`."""

    type: ClassVar[Literal["escalated"]] = "escalated"
    id: str
    call_id: str
    rule: str = ""
    to: tuple[str, ...] = ()
    requirements: tuple[Requirement, ...] = ()


@frozen
class ApprovalResolved(CommandEvent):
    """An approval request was closed. `arguments` is set when the approver edited the call.

    They stand in for the model's, so they have no masks or defaults. `shown` is the edit as it was written.
    If it needs more approvals than the editor's, the decision is `edited` and another request follows.
    """

    type: ClassVar[Literal["approval_resolved"]] = "approval_resolved"
    id: str
    call_id: str
    decision: Resolution
    reason: str = ""
    arguments: str = ""
    always: Always = ""
    shown: str = field(default="", repr=False)
    groups: tuple[str, ...] = ()  # Those of whoever answered.
    requirements: tuple[Requirement, ...] = ()  # As they stood after an answer: for an edit, the edit's.


@frozen
class InputRequest(Event, WithArguments):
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
    second_person: bool = False  # These three say who may have a call run again, as for an approval.
    requirements: tuple[Requirement, ...] = ()
    started_by: str = ""
    budget: SharedBudget | None = None  # Set if the budget is not the session's own.


@frozen
class InputResolved(CommandEvent):
    """An input request was closed. `text` is the answer, the real result, or the reason for a denial.

    For an unknown outcome, `allow` with no text runs the call again, and `failed` marks the real result as
    a failure.
    """

    type: ClassVar[Literal["input_resolved"]] = "input_resolved"
    id: str
    decision: Resolution
    text: str = ""
    call_id: str = ""
    groups: tuple[str, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    failed: bool = False


@frozen
class ToolCallStart(Event):
    """A tool is about to run. This is committed first, so that a crash cannot repeat it unnoticed.

    `arguments` is set, redacted and without defaults, if middleware or parsing has changed what it gets.
    """

    type: ClassVar[Literal["tool_call_start"]] = "tool_call_start"
    call_id: str
    retry_safe: bool = False
    arguments: str = field(default="", repr=False)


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
    """Files changed in the session's workspace. `baseline` ones were put there, not made by the agent.

    If the folder is `shared` with other sessions, the changes may be theirs. `git` has the files inside
    `.git` folders, which are kept only to be restored.
    """

    type: ClassVar[Literal["workspace_changed"]] = "workspace_changed"
    changes: tuple[FileChange, ...]
    baseline: bool = False
    shared: bool = False
    git: tuple[FileChange, ...] = ()
