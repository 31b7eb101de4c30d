"""A call that was interrupted waits for a person to record its real result, or to have it run again.

If the request has a `key`, it is about that one step, and the call goes on afterwards.
"""

from dataclasses import replace

from perdure.kernel import events as e
from perdure.kernel.core.commands import Answer
from perdure.kernel.core.state import Call, State, Step, Wait
from perdure.kernel.core.waits import votes
from perdure.kernel.core.waits.kind import InputRequestKind
from perdure.kernel.types.requirements import Voter
from perdure.kernel.types.text import dump_json, parse_json


class UnknownOutcomeKind(InputRequestKind):
    name = "unknown_outcome"

    def on_open(self, state: State, call: Call, opened: e.InputRequest) -> None:
        """The call stays `started`, since it may have had its effect."""

    def on_close(
        self, state: State, call: Call | None, opened: e.InputRequest, closed: e.InputResolved
    ) -> None:
        if call and opened.key and runs_again(closed):
            call.steps.setdefault(opened.key, Step()).allowed_for = opened.fingerprint
        if call and runs_again(closed):
            call.phase, call.started_here = "ready", False
            # The votes for the first run are spent. The gate goes by those for this one.
            voter = Voter(closed.by, closed.groups)
            call.approvals = [
                replace(it, requirements=closed.requirements, last_voter=voter) for it in call.approvals
            ]

    def answer(self, state: State, wait: Wait, opened: e.InputRequest, answer: Answer) -> list[e.StoredEvent]:
        after = opened.requirements
        if not answer.allow or answer.text:
            votes.check_may_end(opened, answer)
        elif not votes.are_met(after := votes.count(state, wait, opened, replace(answer, arguments=""))):
            return [e.Vote(wait.id, wait.call_id, answer.groups, after)]  # To run it again is to approve it.
        decision: e.Resolution = "allow" if answer.allow else "deny"
        closed = e.InputResolved(
            wait.id, decision, answer.text, wait.call_id, answer.groups, after, answer.failed
        )
        if not (opened.key and answer.allow and answer.text):
            return [closed]
        if answer.failed:
            return [
                closed,
                e.StepEnded(wait.call_id, opened.key, error=answer.text, error_kind="RecordedFailure"),
            ]
        return [closed, e.StepEnded(wait.call_id, opened.key, _as_json(answer.text))]


def settlement_of(call: Call) -> e.InputResolved | None:
    """The answer that ends an interrupted call without running it again."""
    for wait in call.closed("unknown_outcome"):
        asked, answer = wait.payload, wait.result
        if isinstance(asked, e.InputRequest) and isinstance(answer, e.InputResolved):
            goes_on = runs_again(answer) or (answer.decision == "allow" and asked.key)
            if not goes_on and answer.decision != "withdrawn":
                return answer
    return None


def _as_json(text: str) -> str:
    try:
        return dump_json(parse_json(text))
    except ValueError:
        return dump_json(text)


def runs_again(answer: e.WaitClosed | None) -> bool:
    return isinstance(answer, e.InputResolved) and answer.decision == "allow" and not answer.text
