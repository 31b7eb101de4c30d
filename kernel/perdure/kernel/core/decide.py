"""From state to what happens next. Pure: the clock, ids and running jobs are passed in.

The driver logs what `next_events` returns until there is nothing more, then runs exactly the jobs in
`wanted_jobs`. A new process has no jobs running, so it starts the same ones: that is all recovery is.
"""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from perdure.kernel import events as e
from perdure.kernel.core import waits
from perdure.kernel.core.limits import Limits
from perdure.kernel.core.notices import closing_result
from perdure.kernel.core.signals import run_for_signal
from perdure.kernel.core.state import Call, Run, State, Turn
from perdure.kernel.core.waits.budget import budget_request, over_budget
from perdure.kernel.core.waits.shared_budget import is_shared_budget

JobKind = Literal[
    "call_model",
    "call_tool",
    "run_task",
    "compact",
    "wrap_up",
    "ask",
    "start_child",
    "stop_child",
    "report",
    "check_budgets",
]


class Job(NamedTuple):
    """One effect, named by what it is for."""

    kind: JobKind
    key: str = ""


@dataclass(slots=True)
class Situation:
    """What a decision needs that the log does not hold."""

    limits: Limits
    now: float
    running: Container[Job]
    finished: Container[Job]  # Jobs that log nothing, and that this process has seen through.
    new_request_id: Callable[[], str]
    shares_budgets: bool = False  # The host must allow each turn.


def next_events(state: State, at: Situation) -> list[e.StoredEvent]:
    """The bookkeeping that is due: turns and runs beginning and ending, deadlines, cancellations."""
    for wait in state.waits.values():
        if closing := waits.due(state, wait, at.now, Job("call_tool", wait.call_id) in at.running):
            return [closing]
    for task in state.tasks.values():
        call = state.calls.get(task.start.id)
        if task.cancelling and _has_stopped(state, at, task.start.id):
            content = closing_result(call, "the task was cancelled").content if call else "Cancelled."
            ended = e.BackgroundCompleted(task.start.id, task.start.label, content, "cancelled")
            return [*waits.withdraw(state, task.start.id), ended]
    if state.run is None:
        waker = next((queued for queued in state.queue if queued.wakes), None)
        return (
            [e.RunStart(state.runs + 1, by=waker.by or state.started_by)] if waker else run_for_signal(state)
        )
    if state.run.turn:
        return _end_turn(state, at, state.run, state.run.turn)
    return _between_turns(state, at, state.run)


def wanted_jobs(state: State, at: Situation) -> Iterator[Job]:
    """The jobs that should be running. The driver cancels any other."""
    run = state.run
    if run and run.turn and not run.ending:
        if not run.turn.replied:
            yield _model_job(run)
        ready = [call_id for call_id in run.turn.call_ids if _can_run(state.calls[call_id], at)]
        if len(ready) > 1:
            ready.sort(key=lambda call_id: Job("call_tool", call_id) not in at.running)
        for call_id in ready[: _room_for_calls(state, at, run.turn)] if ready else ():
            yield Job("call_tool", call_id)
    if at.shares_budgets and run and _awaits_budget_check(state, at, run):
        yield _budgets_job(run)
    if run and run.stopping:
        yield Job("wrap_up", str(run.number))
    if state.compaction_request and not (run and run.turn):
        yield Job("compact")
    for task_id, task in state.tasks.items():
        if not task.cancelling and (not task.start.tool or _can_run(state.calls[task_id], at)):
            yield Job("call_tool" if task.start.tool else "run_task", task_id)
    if state.waits:
        yield from _jobs_for_waits(state, at.limits)
    if state.owes_parent and state.last_done and state.idle:
        yield Job("report")


def _room_for_calls(state: State, at: Situation, turn: Turn) -> int:
    """A call that runs elsewhere has no job, and counts all the same."""
    offers = state.offers.values() if state.waits else ()
    away = [
        it for it in offers if it.call_id in turn.call_ids and Job("call_tool", it.call_id) not in at.running
    ]
    return max(at.limits.max_parallel_tools - len(away), 0)


def _jobs_for_waits(state: State, limits: Limits) -> Iterator[Job]:
    handled = [request for request in state.requests.values() if request.type in limits.handled_requests]
    handled = [it for it in handled if not is_shared_budget(it)]  # It is not one agent's to raise.
    for request in handled[: 1 if limits.asks_one_at_a_time else None]:
        yield Job("ask", request.id)
    for child in state.children.values():
        if child.call_id in state.calls:
            yield Job("stop_child" if state.is_giving_up(child.call_id) else "start_child", child.session)


def _end_turn(state: State, at: Situation, run: Run, turn: Turn) -> list[e.StoredEvent]:
    open_calls = [call for call_id in turn.call_ids if (call := state.calls[call_id]).result is None]
    if not run.ending:
        return [e.TurnEnd(turn.number)] if turn.replied and not open_calls else []
    if _model_job(run) in at.running or not all(_has_stopped(state, at, c.call.id) for c in open_calls):
        return []
    cause = "the run was cancelled" if run.aborting else "the run failed"
    closing: list[e.StoredEvent] = []
    for call in open_calls:
        closing += [*waits.withdraw(state, call.call.id), closing_result(call, cause)]
    return [*closing, e.TurnEnd(turn.number)]


def _between_turns(state: State, at: Situation, run: Run) -> list[e.StoredEvent]:
    reason = run.ending
    if reason is None and (run.needs_reply or state.queue):
        if run.turns < at.limits.max_turns:
            return [] if state.compaction_request else _start_turn(state, at, run)
        reason = "max_turns"
    joinable = [
        id for id, task in state.tasks.items() if task.start.kind == "joinable" and not task.cancelling
    ]
    if reason is None and joinable and run.turns >= at.limits.max_turns:
        reason = "max_turns"
    if withdrawn := waits.withdraw(state, call_id=""):
        return withdrawn
    if joinable and reason in ("error", "max_turns"):  # No turn is left in which to read their results.
        return [e.CancelRequested(id, f"its run ended with {reason}") for id in joinable]
    for task in state.tasks.values():
        if task.cancelling or (task.start.kind == "joinable" and reason != "aborted"):
            return []
    reason = reason or "stop"
    if run.stopping is None and at.limits.wraps_up:
        return [e.RunStopping(reason)]
    if run.stopping and Job("wrap_up", str(run.number)) not in at.finished:
        return []
    return [outcome(run, reason, typed=at.limits.is_typed and reason == "stop")]


def outcome(run: Run, reason: e.StopReason, *, typed: bool = False) -> e.Done:
    return e.Done(reason, run.text, run.usage, run.error.message if run.error else "", run.number, typed)


def _start_turn(state: State, at: Situation, run: Run) -> list[e.StoredEvent]:
    held = run.wait if run.wait and not run.wait.result else None
    if held and is_shared_budget(held.payload):
        return []
    if over_budget(state, at.limits):
        return [] if held else [budget_request(state, at.limits, at.new_request_id())]
    if at.shares_budgets and _budgets_job(run) not in at.finished:
        return waits.withdraw(state, call_id="")
    return [*waits.withdraw(state, call_id=""), e.TurnStart(run.turns + 1)]


def _awaits_budget_check(state: State, at: Situation, run: Run) -> bool:
    """Whether nothing but the host's check of its budgets keeps the next turn from starting."""
    is_held = run.turn or run.ending or state.compaction_request or (run.wait and not run.wait.result)
    return not is_held and bool(run.needs_reply or state.queue) and run.turns < at.limits.max_turns


def _budgets_job(run: Run) -> Job:
    return Job("check_budgets", f"{run.number}.{run.turns}.{run.wait.id if run.wait else ''}")


def _model_job(run: Run) -> Job:
    return Job("call_model", f"{run.number}.{run.turns}")


def _can_run(call: Call, at: Situation) -> bool:
    return call.result is None and (not call.waits_for or Job("call_tool", call.call.id) in at.running)


def _has_stopped(state: State, at: Situation, key: str) -> bool:
    """Whether a call or task has no job running, and its subagent has been told to stop."""
    if Job("call_tool", key) in at.running or Job("run_task", key) in at.running:
        return False
    call = state.calls.get(key)
    return (
        not call or call.waits_for not in state.children or Job("stop_child", call.waits_for) in at.finished
    )
