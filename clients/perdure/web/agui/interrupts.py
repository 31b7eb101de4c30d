"""Pending requests as interrupts, and resume entries as their answers."""

import re
from abc import ABC, abstractmethod
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from ag_ui import core as ag
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from perdure.client import Client, PendingRequest, reveal
from perdure.kernel import ApprovalRequest, MatchedRule, still_needed, voters_of
from perdure.web.agui.inputs import invalid

# An interrupt's id also says how far its run had streamed, so that any replica can carry on from there.
_INTERRUPT_ID = re.compile(r"(?P<request>.+)~(?P<cursor>[0-9]{1,9})")

_Text = Annotated[str, Field(pattern=r"\S")]


class Payload(BaseModel, ABC):
    # With a misspelt `editedArgs` ignored, the call would run as the approver did not want it.
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", strict=True)

    @abstractmethod
    async def send(self, client: Client, request_id: str) -> int:
        """Answer the request, and return the answer's `seq`."""


class Approval(Payload):
    approved: bool
    edited_args: dict[str, Any] | None = Field(None, description="Replaces the arguments whole.")
    always: Literal["call", "tool"] | None = Field(None, description="Allow this for the whole thread.")
    reason: str = Field("", description="Why it is denied. The model reads this.")

    async def send(self, client: Client, request_id: str) -> int:
        if not self.approved:
            return await client.deny(request_id, self.reason)
        return await client.approve(request_id, input=self.edited_args, always=self.always or "")


class Answer(Payload):
    answer: _Text

    async def send(self, client: Client, request_id: str) -> int:
        return await client.answer(request_id, self.answer)


class Settlement(Payload):
    result: _Text | None = Field(None, description="What the call really did.")
    failed: bool = Field(False, description="That result is a failure.")
    run_again: bool = Field(False, description="Run it again, though it may have had its effect.")

    @model_validator(mode="after")
    def _says_one_thing(self) -> "Settlement":
        if bool(self.result) == self.run_again or (self.failed and self.run_again):
            raise ValueError("give either result or runAgain")
        return self

    async def send(self, client: Client, request_id: str) -> int:
        if self.result:
            return await client.answer(request_id, self.result, failed=self.failed)
        return await client.approve(request_id)


_PAYLOADS: dict[str, type[Payload]] = {
    "approval": Approval,
    "budget": Approval,
    "question": Answer,
    "unknown_outcome": Settlement,
}


def to_interrupt(request: PendingRequest, cursor: int, *, call_is_shown: bool) -> ag.Interrupt:
    event = request.event
    metadata: dict[str, Any] = {
        "kind": request.kind,
        "requestId": request.id,
        "session": request.session,
        "agent": request.agent,
        "tool": request.tool,
        "input": request.input,
    }
    if isinstance(event, ApprovalRequest):
        reason = "tool_call" if call_is_shown else "confirmation"
        rules = event.rules or [MatchedRule(event.rule, event.reason)]
        why = filter(None, [*(rule.reason for rule in rules), event.note])
        message = " ".join([f"Allow {event.tool} with {event.arguments}?", *why])
        metadata |= {"rules": [{"id": rule.id, "reason": rule.reason} for rule in rules], "note": event.note}
    else:
        reason = "confirmation" if event.kind == "budget" else "input_required"
        message = event.prompt
        metadata["options"] = list(event.options)
    if needed := still_needed(request.requirements):
        message += f" It needs {needed}."
        metadata |= {"needs": needed, "voters": [voter.name for voter in voters_of(request.requirements)]}
    return ag.Interrupt(
        id=f"{request.id}~{cursor}",
        reason=reason,
        message=reveal(message),
        tool_call_id=event.call_id if call_is_shown else None,
        response_schema=_PAYLOADS[request.kind].model_json_schema(),
        expires_at=_iso(event.deadline) if event.deadline else None,
        metadata=metadata,
    )


def _iso(unix_s: float) -> str | None:
    try:
        return datetime.fromtimestamp(unix_s, UTC).isoformat()
    except (OSError, OverflowError, ValueError):  # It is after the year 9999, which is as good as never.
        return None


def split_id(entry: ag.ResumeEntry) -> tuple[str, int] | None:
    """The request and the cursor in an entry's id, unless no interrupt of ours could have that id."""
    match = _INTERRUPT_ID.fullmatch(entry.interrupt_id)
    return (match["request"], int(match["cursor"])) if match else None


def payload_of(entry: ag.ResumeEntry, request: PendingRequest) -> Payload:
    if entry.status == "cancelled":
        return Approval.model_validate({"approved": False})
    try:
        return _PAYLOADS[request.kind].model_validate(entry.payload)
    except ValidationError as error:
        raise invalid(f"the payload for {entry.interrupt_id} does not fit its schema", error) from None
