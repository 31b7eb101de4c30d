"""A short chaos run, and proof that each of its checks can fail."""

import asyncio
import copy
from dataclasses import replace

import pytest

from tests.chaos import history as checks
from tests.chaos.cluster import FAULT_WEIGHTS
from tests.chaos.run import chaos
from tests.support.postgres import open_folder

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def outcome():
    with open_folder() as folder:
        return asyncio.run(chaos(folder, faults=len(FAULT_WEIGHTS), runs=240, seed=1))


def test_the_promises_hold_under_random_faults(outcome):
    _, figures, found = outcome
    assert {name: each for name, each in found.items() if each} == {}
    assert figures["runs, with subagents'"] >= 240 and figures["sessions taken over"] > 0
    assert figures["waits that ended as expired"] and figures["callbacks acknowledged"]
    assert figures["offers that ended as returned"]
    assert all(figures[f"  {fault}"] for fault in FAULT_WEIGHTS)


def first(history, tool):
    return next(effect for effect in history.effects if effect.tool == tool)


DAMAGE = {
    checks.lost_or_doubled_commands: lambda h: h.logs[h.acknowledged[0].session].pop(1),
    checks.repeated_side_effects: lambda h: h.effects.append(first(h, "pay")),
    checks.side_effects_that_the_log_belies: lambda h: h.effects.append(
        first(h, "pay")._replace(call_id="x")
    ),
    checks.remote_runs_without_a_claim: lambda h: h.effects.append(first(h, "wire")),
    checks.misjudged_waits: lambda h: h.logs["s1"].append(h.events("wait_ended")[0][1]),
    checks.lost_or_doubled_callbacks: lambda h: h.called_back.add(("s1", "x")),
    checks.unapproved_calls: lambda h: h.approved.remove(first(h, "refund")[1:3]),
    checks.changed_model_requests: lambda h: h.requests.append([*h.requests[0][:2], "other"]),
    checks.gaps_or_duplicates_at_viewers: lambda h: h.views["s1"][1].pop(3),
    checks.stuck_or_failed_runs: lambda h: h.logs["s1"].append(replace(h.logs["s1"][1], seq=0)),
    checks.misjudged_sessions: lambda h: h.poisons.clear(),
    checks.slow_recoveries: lambda h: h.recoveries.append(checks.Recovery("partition", 0, 16)),
    checks.stalled_runs: lambda h: h.logs["s1"].append(replace(h.logs["s1"][1], time=0)),
    checks.projections_that_differ: lambda h: h.differences.append("s1 has another status"),
}


@pytest.mark.parametrize("check", checks.CHECKS, ids=lambda check: check.__name__)
def test_each_check_fails_on_a_history_that_breaks_its_rule(outcome, check):
    history = copy.deepcopy(outcome[0])
    DAMAGE[check](history)
    assert list(check(history))
