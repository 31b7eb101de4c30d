"""The promises hold for a few hundred seeds, and each checker notices when its rule is broken."""

from collections import Counter
from dataclasses import replace

import pytest

from perdure.kernel.core import fold, state, waits
from perdure.kernel.core.commands import Cancel
from perdure.kernel.core.waits import offer
from perdure.kernel.core.waits.question import QuestionKind
from perdure.kernel.core.waits.timer import TimerKind
from perdure.kernel.log.journal import Journal
from perdure.kernel.permissions import gate
from perdure.kernel.runtime import call_model, call_tool as calling, offers, subagents
from perdure.kernel.runtime.effect import Effect
from perdure.kernel.runtime.intake import Intake
from perdure.kernel.runtime.jobs import JOBS
from perdure.kernel.runtime.session import Session
from tests.simulation import checkers, cluster, executors
from tests.simulation.run import LONG_EVERY, check, has_workers, simulate
from tests.simulation.test_committee import stop_one_short


def short_seeds(count):
    return (seed for seed in range(count) if (seed + 1) % LONG_EVERY)


def test_the_promises_hold_through_crashes_and_races():
    faults, kinds, offer_ends = Counter(), set(), set()
    for seed in short_seeds(400):
        history = check(seed)
        faults += history.faults
        kinds.update(event.type for log in history.logs.values() for event in log)
        closed = (event for log in history.logs.values() for event in log if event.type == "offer_closed")
        offer_ends.update("late" if event.late else event.outcome for event in closed)

    # A simulation that never gets anywhere would pass too.
    assert {fault for fault, _ in faults} == {
        *("crash", "stale owner", "drain", "unclear", "lost race", "repeated message", *executors.FAULTS)
    }
    assert all(faults[fault, point] for fault in executors.FAULTS for point in executors.POINTS)
    assert faults["repeated message", "ClaimCall"] and faults["repeated message", "ReturnCall"]
    assert offer_ends == {"returned", "released", "lost", "expired", "withdrawn", "late"}
    assert len({place for fault, place in faults if fault == "crash"}) == 11
    assert faults["lost race", "owner"] and faults["lost race", "command"]
    assert kinds >= {
        *("steer", "cancel_requested", "approval_resolved", "input_resolved", "reconfigured", "repair"),
        *("background_completed", "subagent_completed", "run_stopping", "compaction", "error"),
        *("vote", "escalated", "step_ended", "wait_ended", "signal_received"),
    }


@pytest.mark.system
@pytest.mark.parametrize("seed", range(LONG_EVERY - 1, 5 * LONG_EVERY, LONG_EVERY))
def test_the_promises_hold_over_thousands_of_events(seed):
    history = check(seed)
    assert len(history.logs["root"]) > 1_000 and history.snapshots_loaded


@pytest.mark.parametrize("seed", [504, 873, 903, 1122, 1138, 3819, 5845, 6146, 39556, 52095, 148151, 149485])
def test_a_seed_that_once_failed_passes(seed):
    check(seed)


def test_a_seed_always_gives_the_same_history():
    for seed in range(10):
        assert simulate(seed).logs == simulate(seed).logs


def test_a_failure_names_its_seed(monkeypatch):
    monkeypatch.setattr(cluster.SimulatedHost, "show_events", lambda *_: 1 / 0)
    with pytest.raises(AssertionError) as failure:
        check(7)
    assert "--show 7" in failure.value.__notes__[0]


def acknowledge_before_the_commit(patch):
    async def submit(self, command):
        return self.post(command).first_seq

    patch(Intake, "submit", submit)


def forget_command_ids(patch):
    patch(state, "REMEMBERED_MAX", 0)


def drop_follow_ups(patch):
    deliver = fold._deliver

    def lossy(state, *, follow_ups):
        deliver(state, follow_ups=follow_ups)
        state.queue.clear()

    patch(fold, "_deliver", lossy)


def start_before_the_commit(patch):
    async def begin(self):
        self.start_committed = True

    patch(Effect, "begin", begin)


def repeat_interrupted_calls(patch):
    call_tool = JOBS["call_tool"]

    async def forgetful(effect):
        effect.session.state.calls[effect.job.key].phase = "ready"
        await call_tool(effect)

    patch(JOBS, "call_tool", forgetful)


def begin_the_turn_again_after_a_crash(patch):
    patch(call_model._Attempts, "logged", property(lambda _: 0))


def stay_in_memory_while_waiting(patch):
    at_rest = Session.at_rest.fget
    patch(Session, "at_rest", property(lambda self: at_rest(self) and not self.state.requests))


def hide_what_others_appended(patch):
    overtaken = Session.on_overtaken
    patch(Session, "on_overtaken", lambda self, _, dropped: overtaken(self, [], dropped=dropped))


def take_any_approval_for_this_one(patch):
    patch(gate, "is_always_allowed", lambda state, _: bool(state.resolved))


def keep_decisions_after_a_lost_race(patch):
    record = Journal.record

    def stubborn(self, event, *, keep_on_conflict):
        record(
            self,
            event,
            keep_on_conflict=keep_on_conflict or event.type in ("turn_end", "turn_start", "tool_call_start"),
        )

    patch(Journal, "record", stubborn)


def let_a_cancelled_call_start_a_task(patch):
    patch(fold, "_is_cancelled", lambda *_: False)


def release_without_comparing_the_head(patch):
    release = cluster.Lease.release

    async def blind(self, session, head, wake_at):
        while not await release(self, session, self.cluster.head(session), wake_at):
            pass
        return True

    patch(cluster.Lease, "release", blind)


def leave_abandoned_questions_open(patch):
    patch(QuestionKind, "due", lambda *_: None)


def stop_a_child_that_has_yet_to_start(patch):
    patch(subagents, "replace", lambda *_, **__: replace(Cancel()))


def run_an_interrupted_step_again(patch):
    patch(state.Step, "in_doubt", property(lambda _: False))
    patch(
        state.Step,
        "__getattribute__",
        lambda self, name: None if name == "start" else object.__getattribute__(self, name),
    )


def start_a_step_before_the_commit(patch):
    async def begin_step(self, start):
        self.announce(start)

    patch(Effect, "begin_step", begin_step)


def let_the_deadline_beat_an_earlier_signal(patch):
    due = waits.due

    def late_first(state, wait, now, is_running):
        if wait.kind == "timer" and wait.deadline and wait.deadline <= now:
            return TimerKind().ending(wait.payload, "expired")
        return due(state, wait, now, is_running)

    patch(waits, "due", late_first)


def let_two_workers_claim_a_call(patch):
    claim = offer.claim

    def generous(state, command):
        wait = state.waits.get(command.offer)
        return [] if wait and wait.claim else claim(state, command)

    patch(offer, "claim", generous)


def offer_a_lost_call_again(patch):
    expel = offer.expel
    patch(offer, "expel", lambda *given: [replace(it, outcome="released") for it in expel(*given)])


def say_that_a_lost_call_did_not_run(patch):
    output_of = offers._output_of
    patch(offers, "_output_of", lambda wait, call: output_of(replace(wait, claim=None), call))


def forget_the_try_that_a_layer_passes_over(patch):
    patch(calling, "passed_over", lambda *_: False)


def wait_for_a_dead_worker(patch):
    patch(offer, "expel", lambda *_: [])


def offer_a_call_unjudged(patch):
    authorise = calling.authorise

    async def lax(ctx):
        return ctx if isinstance(ctx.tool, offers.RemoteTool) else await authorise(ctx)

    patch(calling, "authorise", lax)


def let_a_cancelled_call_be_claimed(patch):
    claim = offer.claim
    patch(offer, "claim", lambda state, command: claim(replace(state, run=None, tasks={}), command))


WORKER_BREAKAGES = [
    (let_two_workers_claim_a_call, checkers.no_remote_call_runs_twice_or_unclaimed),
    (offer_a_lost_call_again, checkers.no_remote_call_runs_twice_or_unclaimed),
    (say_that_a_lost_call_did_not_run, checkers.a_remote_result_is_true),
    (forget_the_try_that_a_layer_passes_over, checkers.a_remote_result_is_true),
    (wait_for_a_dead_worker, checkers.no_remote_call_hangs),
    (offer_a_call_unjudged, checkers.no_tool_runs_without_its_approval),
    (offer_a_call_unjudged, checkers.no_call_runs_short_of_its_quorum),
    (let_a_cancelled_call_be_claimed, checkers.nothing_starts_after_a_cancel),
]
BREAKAGES = [
    *WORKER_BREAKAGES,
    (run_an_interrupted_step_again, checkers.no_step_runs_twice),
    (start_a_step_before_the_commit, checkers.no_step_runs_twice),
    (let_the_deadline_beat_an_earlier_signal, checkers.a_signal_is_taken_once_in_order_and_in_time),
    (acknowledge_before_the_commit, checkers.nothing_acknowledged_is_lost),
    (forget_command_ids, checkers.nothing_acknowledged_is_lost),
    (drop_follow_ups, checkers.nothing_acknowledged_is_lost),
    (start_before_the_commit, checkers.no_tool_runs_twice),
    (repeat_interrupted_calls, checkers.no_tool_runs_twice),
    (begin_the_turn_again_after_a_crash, checkers.a_resumed_run_asks_the_same),
    (stay_in_memory_while_waiting, checkers.waiting_is_free),
    (hide_what_others_appended, checkers.every_viewer_sees_the_same_history),
    (take_any_approval_for_this_one, checkers.no_tool_runs_without_its_approval),
    (stop_one_short, checkers.no_call_runs_short_of_its_quorum),
    (keep_decisions_after_a_lost_race, checkers.nothing_starts_after_a_cancel),
    (release_without_comparing_the_head, checkers.every_run_ends_or_waits_on_something_named),
    (leave_abandoned_questions_open, checkers.every_run_ends_or_waits_on_something_named),
    (let_a_cancelled_call_start_a_task, checkers.nothing_starts_after_a_cancel),
    (stop_a_child_that_has_yet_to_start, checkers.every_run_ends_or_waits_on_something_named),
]


@pytest.mark.parametrize(("breakage", "checker"), BREAKAGES, ids=lambda part: part.__name__)
def test_a_checker_fails_when_its_rule_is_broken(breakage, checker, monkeypatch):
    def patch(target, name, value):
        (monkeypatch.setitem if isinstance(target, dict) else monkeypatch.setattr)(target, name, value)

    breakage(patch)
    is_about_workers = (breakage, checker) in WORKER_BREAKAGES
    seeds = [787, 504, 400, 152, 502, 328, *short_seeds(1_500)]  # The first show faults that few others do.
    with pytest.raises(AssertionError):
        for seed in (seed for seed in seeds if has_workers(seed) == is_about_workers):
            checker(simulate(seed))


def test_every_checker_is_shown_to_fail():
    assert {checker for _, checker in BREAKAGES} == set(checkers.CHECKERS)
