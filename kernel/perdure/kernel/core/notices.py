"""The words that the kernel itself says to a model."""

import html
import re
from dataclasses import dataclass

from perdure.kernel.core.state import Call
from perdure.kernel.events import ApprovalResolved, BackgroundStatus, ToolResult, ToolStatus
from perdure.kernel.types.messages import Message

UNSTORABLE = "UnstorableResult"
"""The `error_kind` of a step that ran, but whose result the log cannot hold."""

_STEPS_NAMED_MAX = 20
_TAG = "background-task-completed"
_TAG_START = re.compile(rf"<(?=\s*/?\s*{_TAG})", re.IGNORECASE)
_STATUS_ATTRIBUTE = {"completed": "", "partial": "partial", "failed": "error", "cancelled": "cancelled"}


@dataclass(frozen=True, slots=True)
class BackgroundCompletion:
    """How a background task ended. `status` is authoritative, and `is_error` follows from it."""

    id: str
    label: str
    content: str
    status: BackgroundStatus = "completed"

    @property
    def is_error(self) -> bool:
        return self.status != "completed"


def background_completion_message(completion: BackgroundCompletion) -> Message:
    """The user message that tells the model of a completion. No label or content can forge its tag."""
    status = _STATUS_ATTRIBUTE[completion.status]
    attributes = {"id": completion.id, "label": completion.label} | ({"status": status} if status else {})
    opening = " ".join(f'{name}="{_attribute(value)}"' for name, value in attributes.items())
    return Message.user(f"<{_TAG} {opening}>\n{_TAG_START.sub('&lt;', completion.content)}\n</{_TAG}>")


def _attribute(value: str) -> str:
    return html.escape(" ".join(value.splitlines()), quote=False).replace('"', "&quot;")


def outcome_unknown(cause: str) -> str:
    return (
        f"Outcome unknown: {cause} while this call was running, so it may or may not have happened. "
        "Check before repeating it."
    )


def result_of(call: Call, content: str, status: ToolStatus) -> ToolResult:
    return ToolResult(call.call.id, call.call.name, content, status)


def closing_result(call: Call, cause: str) -> ToolResult:
    """The result of a call that `cause` left without one."""
    if call.started or call.step_in_doubt:
        return result_of(call, outcome_unknown(cause) + account_of_steps(call), "unknown")
    return result_of(
        call, f"Cancelled: {cause} before this call could finish.{account_of_steps(call)}", "cancelled"
    )


def account_of_steps(call: Call) -> str:
    """What a call that did not finish has done all the same, so that it is not simply made again."""
    done = [
        repr(name)
        for name, step in call.steps.items()
        if step.end and step.end.error_kind in ("", UNSTORABLE)
    ]
    more = f" and {len(done) - _STEPS_NAMED_MAX} more" if len(done) > _STEPS_NAMED_MAX else ""
    said = [f" Step {name!r} began and did not end." for name, step in call.steps.items() if step.in_doubt]
    return "".join(said) + (
        f" These steps were done: {', '.join(done[:_STEPS_NAMED_MAX])}{more}." if done else ""
    )


def refusal_of(denial: ApprovalResolved) -> str:
    if denial.decision == "expired":
        return "Denied: nobody approved this call before its deadline."
    return f"Denied: {denial.reason or 'a person refused this call.'}"


def told_to_model(call: Call, result: ToolResult) -> str:
    """A result's content, led by word of any edit, so that the model does not try the original again."""
    if not call.edited:
        return result.content
    return (
        f"[A person changed this call's arguments to {call.call.arguments} before approving it. "
        f"That was deliberate: do not repeat the original call.]\n{result.content}"
    )
