"""A call waits for a person to allow it, edit it or deny it."""

import hashlib
from dataclasses import replace

from perdure.kernel import events as e
from perdure.kernel.core.commands import Answer
from perdure.kernel.core.state import Call, Resolvers, Shown, State, Wait
from perdure.kernel.core.waits.kind import Kind, check_may_allow
from perdure.kernel.types.messages import ToolCall


class ApprovalKind(Kind[e.ApprovalRequest, e.ApprovalResolved]):
    name = "approval"

    def resolvers(self, opened: e.ApprovalRequest) -> Resolvers:
        return Resolvers(opened.second_person)

    def on_open(self, state: State, call: Call, opened: e.ApprovalRequest) -> None:
        if not call.started:  # One that is asked about on its second try stays in doubt.
            call.phase = "parked"

    def on_close(
        self, state: State, call: Call | None, opened: e.ApprovalRequest, closed: e.ApprovalResolved
    ) -> None:
        if call is None or closed.decision != "allow":
            return
        digest = opened.digest
        if closed.arguments:
            call.call, call.edited, call.approvals = replace(call.call, arguments=closed.arguments), True, []
            digest = call_digest(call.call)
        # An edit has no digest: it is checked against what the tool would get when the call is next prepared.
        covered = "" if closed.shown and opened.fingerprint else digest
        call.approvals.append(Shown(opened.arguments, opened.fingerprint, covered, closed.shown))
        if closed.always:
            allowed = opened.tool if closed.always == "tool" else digest
            state.always_allowed.append(allowed)
            state.always_for[allowed] = opened.fingerprint

    def answer(
        self, state: State, wait: Wait, opened: e.ApprovalRequest, answer: Answer
    ) -> list[e.StoredEvent]:
        if not answer.allow:
            return [e.ApprovalResolved(wait.id, wait.call_id, "deny", answer.text)]
        check_may_allow(state, wait, answer)
        edit, always, shown = answer.arguments, answer.always, answer.shown
        return [e.ApprovalResolved(wait.id, wait.call_id, "allow", answer.text, edit, always, shown)]

    def ending(self, opened: e.ApprovalRequest, why: e.Resolution) -> e.ApprovalResolved:
        return e.ApprovalResolved(opened.id, opened.call_id, why)


def call_digest(call: ToolCall) -> str:
    """Names one exact call, whatever its id."""
    return hashlib.sha256(f"{call.name}\0{call.arguments}".encode()).hexdigest()[:32]


def denial_of(call: Call) -> e.ApprovalResolved | None:
    results = (wait.result for wait in call.results.values())
    return next((it for it in results if isinstance(it, e.ApprovalResolved) and it.decision != "allow"), None)
