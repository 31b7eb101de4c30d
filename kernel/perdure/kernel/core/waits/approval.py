"""A call waits for a person to allow it, edit it or deny it."""

import contextlib
import hashlib
from dataclasses import replace

from perdure.kernel import events as e
from perdure.kernel.core.commands import Answer
from perdure.kernel.core.state import Call, Shown, State, Wait
from perdure.kernel.core.waits import votes
from perdure.kernel.core.waits.kind import Kind
from perdure.kernel.types.errors import RefusedError
from perdure.kernel.types.messages import ToolCall
from perdure.kernel.types.requirements import Voter

_NOT_DENIED = ("allow", "edited")  # The gate asks again about an edit that is short of its quorum.


class ApprovalKind(Kind[e.ApprovalRequest, e.ApprovalResolved]):
    name = "approval"

    def on_open(self, state: State, call: Call, opened: e.ApprovalRequest) -> None:
        if not call.started:  # One that is asked about on its second try stays in doubt.
            call.phase = "parked"

    def on_close(
        self, state: State, call: Call | None, opened: e.ApprovalRequest, closed: e.ApprovalResolved
    ) -> None:
        if call is None or closed.decision not in _NOT_DENIED:
            return
        digest = opened.digest
        if closed.arguments:
            call.call, call.edited, call.approvals = replace(call.call, arguments=closed.arguments), True, []
            digest = call_digest(call.call)
        # An edit has no digest: it is checked against what the tool would get when the call is next prepared.
        covered = "" if closed.shown and opened.fingerprint else digest
        voter = Voter(closed.by, closed.groups)
        call.approvals.append(
            Shown(opened.arguments, opened.fingerprint, covered, closed.shown, closed.requirements, voter)
        )
        if closed.always:
            allowed = opened.tool if closed.always == "tool" else digest
            state.always_allowed[allowed] = opened.fingerprint

    def answer(
        self, state: State, wait: Wait, opened: e.ApprovalRequest, answer: Answer
    ) -> list[e.StoredEvent]:
        closed = e.ApprovalResolved(wait.id, wait.call_id, "deny", answer.text, groups=answer.groups)
        if not answer.allow:
            votes.check_may_end(opened, answer)
            return [replace(closed, requirements=opened.requirements)]
        after = votes.count(state, wait, opened, answer)
        if not (votes.are_met(after) or answer.arguments):
            return [e.Vote(wait.id, wait.call_id, answer.groups, after)]
        closed = replace(closed, arguments=answer.arguments, always=answer.always, shown=answer.shown)
        closed = replace(closed, decision="allow" if votes.are_met(after) else "edited", requirements=after)
        return [closed, *self._also_allowed(state, opened, answer)]

    def _also_allowed(self, state: State, opened: e.ApprovalRequest, answer: Answer) -> list[e.StoredEvent]:
        """`always` also answers the calls that are waiting already, as far as its giver could one by one."""
        events: list[e.StoredEvent] = []
        for wait in state.waits.values() if answer.always else ():
            other, call = wait.payload, state.calls.get(wait.call_id)
            if (
                isinstance(other, e.ApprovalRequest)
                and other.id != opened.id
                and (other.tool, other.fingerprint) == (opened.tool, opened.fingerprint)
                and (answer.always == "tool" or (other.digest == opened.digest and not answer.arguments))
                and not (votes.restricts(other.requirements) or (call and call.approvals))
            ):
                with contextlib.suppress(RefusedError):
                    events += self.answer(
                        state, wait, other, replace(answer, arguments="", always="", shown="")
                    )
        return events

    def ending(self, opened: e.ApprovalRequest, why: e.Resolution) -> e.ApprovalResolved:
        return e.ApprovalResolved(opened.id, opened.call_id, why)


def call_digest(call: ToolCall) -> str:
    """Names one exact call, whatever its id."""
    return hashlib.sha256(f"{call.name}\0{call.arguments}".encode()).hexdigest()[:32]


def denial_of(call: Call) -> e.ApprovalResolved | None:
    results = (wait.result for wait in call.results.values())
    return next(
        (it for it in results if isinstance(it, e.ApprovalResolved) and it.decision not in _NOT_DENIED), None
    )
