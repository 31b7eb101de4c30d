"""The simulation reaches each path of a quorum, and its checker notices each way of breaking one."""

from collections import Counter
from dataclasses import replace

import pytest

from perdure.kernel import Requirement, Voter
from perdure.kernel.core.waits import votes
from perdure.kernel.core.waits.unknown_outcome import UnknownOutcomeKind
from perdure.kernel.permissions import gate
from tests.simulation.committee import no_call_runs_short_of_its_quorum
from tests.simulation.run import check, simulate

SEEDS = range(0, 2_500, 5)


@pytest.mark.system
def test_calls_run_after_votes_edits_escalations_and_unknown_outcomes():
    reached = Counter()
    for history in map(check, SEEDS[:200]):
        for run in history.tool_runs:
            before = [
                it
                for it in history.logs[run.session][: run.head]
                if getattr(it, "call_id", "") == run.call_id
            ]
            reached.update({getattr(it, "decision", it.type) for it in before})
            reached["run again"] += [it.type for it in before].count(
                "tool_call_start"
            ) > 1 and run.tool == "payout"
            reached["tightened"] += any("rules have changed" in getattr(it, "note", "") for it in before)
    assert all(reached[it] for it in ("vote", "escalated", "edited", "run again", "tightened")), reached


def stop_one_short(patch):
    patch(Requirement, "missing", property(lambda it: max(max(it.quorum - 1, 1) - len(it.voters), 0)))


def count_a_second_token_as_a_second_person(patch):
    patch(Voter, "is_named", lambda voter, name: voter.name == name)


def admit_anyone(patch):
    patch(Requirement, "admits", lambda *_: True)


def escalate_at_once(patch):
    due = votes.due_escalation
    patch(votes, "due_escalation", lambda wait, now: due(wait, now + 60))


def keep_votes_through_an_edit(patch):
    count = votes.count

    def keeping(state, wait, request, answer):
        voters = votes.voters_of(request.requirements)
        return tuple(it.counting(*voters) for it in count(state, wait, request, answer))

    patch(votes, "count", keeping)


def ignore_todays_rules_once_approved(patch):
    is_met = gate._is_met
    patch(gate, "_is_met", lambda verdict, approval: bool(approval) or is_met(verdict, None))


def let_always_lift_a_quorum(patch):
    is_met = gate._is_met
    patch(gate, "_is_met", lambda verdict, approval: not approval or is_met(verdict, approval))


def let_one_person_run_it_again(patch):
    answer, on_close = UnknownOutcomeKind.answer, UnknownOutcomeKind.on_close

    def keeping(self, state, call, opened, closed):
        approvals = call.approvals
        on_close(self, state, call, opened, closed)
        call.approvals = approvals

    patch(UnknownOutcomeKind, "on_close", keeping)
    patch(
        UnknownOutcomeKind,
        "answer",
        lambda self, state, wait, opened, it: answer(self, state, wait, replace(opened, requirements=()), it),
    )


@pytest.mark.system
@pytest.mark.parametrize(
    "breakage",
    [
        stop_one_short,
        count_a_second_token_as_a_second_person,
        admit_anyone,
        escalate_at_once,
        keep_votes_through_an_edit,
        ignore_todays_rules_once_approved,
        let_always_lift_a_quorum,
        let_one_person_run_it_again,
    ],
)
def test_the_checker_fails_when_a_quorum_is_broken(breakage, monkeypatch):
    breakage(monkeypatch.setattr)
    with pytest.raises(AssertionError, match="is short of"):
        for seed in SEEDS:
            no_call_runs_short_of_its_quorum(simulate(seed))
