"""One checker for each rule. Each holds what was seen from outside against the logs, and asserts."""

import json
from collections import Counter, defaultdict
from dataclasses import replace

from perdure.kernel import State, fold_events
from perdure.kernel.core.fold import apply
from perdure.kernel.window.history_repairs import Repairs
from tests.simulation.committee import no_call_runs_short_of_its_quorum
from tests.simulation.executors import (
    a_remote_result_is_true,
    no_remote_call_hangs,
    no_remote_call_runs_twice_or_unclaimed,
)
from tests.simulation.history import reruns_chosen
from tests.simulation.orders import a_signal_is_taken_once_in_order_and_in_time, no_step_runs_twice
from tests.simulation.workload import FORBIDDEN, NEEDS_APPROVAL, RUNS_AGAIN
from tests.support.kernel import assert_calls_have_results


def nothing_acknowledged_is_lost(history):
    logged_at = defaultdict(list)
    for session, log in history.logs.items():
        for event in log:
            logged_at[session, getattr(event, "command_id", "")].append(event.seq)
    for ack in history.acks:
        log, seqs = history.logs.get(ack.session, []), logged_at[ack.session, ack.command_id]
        assert seqs and seqs[0] == ack.seq, f"{ack} is in the log at {seqs}"
        kinds = Counter((log[seq - 1].type, getattr(log[seq - 1], "id", "")) for seq in seqs)
        assert seqs[-1] - seqs[0] < len(seqs) == len(kinds), f"{ack} was applied twice, at {seqs}"
    for stream in history.streams:
        log = history.logs.get(stream.session, [])
        for event in stream.events:
            assert log[event.seq - 1 : event.seq] == [event], f"{event} was shown but is not in the log"
    for session, log in history.logs.items():
        state = fold_events(replace(e, splices=()) if e.type == "compaction" else e for e in log)
        held = Counter(entry.seq for entry in [*state.view.entries, *(q.entry for q in state.queue)])
        for event in log:
            if event.type in ("steer", "message", "background_completed"):
                assert held[event.seq] == 1, f"{session}: the model has {event} {held[event.seq]} times"


def no_tool_runs_twice(history):
    runs, keys = Counter(), {}
    for run in history.tool_runs:
        call = (run.session, run.call_id)
        runs[call] += 1
        log = history.logs[run.session]
        starts = [e for e in log[: run.head] if e.type == "tool_call_start" and e.call_id == run.call_id]
        assert len(starts) >= runs[call], f"{run} began before its start was committed"
        if run.tool not in RUNS_AGAIN:
            assert runs[call] <= 1 + reruns_chosen(log[: run.head], run.call_id), f"{run} ran twice"
        assert keys.setdefault(call, run.key) == run.key, f"{run} changed its idempotency key"
    assert len(set(keys.values())) == len(keys), "two calls share an idempotency key"
    for session, log in history.logs.items():
        ends = [event for event in log if event.type in ("tool_result", "background_completed")]
        ids = [event.call_id if event.type == "tool_result" else event.id for event in ends]
        assert len(set(ids)) == len(ids), f"{session}: a call or task has two results"
        for call_id, end in zip(ids, ends, strict=True):
            if runs[session, call_id] and end.type == "tool_result" and end.name not in RUNS_AGAIN:
                honest = end.status not in ("cancelled", "denied") or reruns_chosen(log, call_id)
                assert honest, f"{session}: {end} says that a call which ran did not"


def a_resumed_run_asks_the_same(history):
    for session, log in history.logs.items():
        calls = {call.start_seq: call.request for call in history.model_calls if call.session == session}
        state, configured, first, kept, tried = State(), None, None, Repairs(), None
        for event in log:
            apply(state, event)
            if event.type == "configured":
                configured = event
            elif event.type == "turn_start":
                first = tried = None
            elif event.type == "compaction":  # A refused request may be made shorter.
                first = None
            elif event.type == "custom" and event.name == "perdure.history_repairs":
                kept = Repairs(**json.loads(event.data))
            elif event.type == "custom" and event.name == "perdure.history_repairs_on_trial":
                trial = json.loads(event.data)
                first, tried = None, trial and Repairs(**trial["repairs"])
            elif request := calls.pop(event.seq, None):
                assert event.type == "model_call_start", f"{session}: a model was called on {event}"
                repairs = tried or kept
                logged = repairs.arranged(replace(request, messages=repairs.messages_of(state.view)))
                assert request.messages == logged.messages, f"{session}: the log disagrees at {event}"
                assert (request.system, request.tools) == (configured.system, configured.tools)
                assert request == (first := first or request), f"{session}: the request changed at {event}"
                assert_calls_have_results(request.messages)
        assert not calls, f"{session}: a model was called before its start was committed"
        if (last := history.released.get(session)) and last.journal.settled:
            expected = state if last.state.seq == state.seq else fold_events(log, last.state.seq)
            assert last.state == expected, f"{session}: the live state is not the log's fold"


def waiting_is_free(history):
    for session in history.resident:
        state = fold_events(history.logs[session])
        questions = [r for r in state.requests.values() if getattr(r, "kind", "") == "question"]
        tool_is_running = any(request.tool not in RUNS_AGAIN for request in questions)
        assert tool_is_running, f"{session} is held in memory with nothing running"
    assert history.resident or not history.tasks_left, f"{history.tasks_left} asyncio tasks were left behind"


def every_viewer_sees_the_same_history(history):
    for stream in history.streams:
        expected = history.logs.get(stream.session, [])[stream.after_seq :][: len(stream.events)]
        assert stream.events == expected, f"{stream.session}: a viewer after {stream.after_seq} saw otherwise"
    for session, delta, head in history.deltas:
        assert 0 < delta.call_seq <= head, f"{session}: {delta} came before its call was committed"
        assert history.logs[session][delta.call_seq - 1].type == "model_call_start"
        assert "Well then."[delta.offset :].startswith(delta.text), f"{session}: {delta} is out of place"


def no_tool_runs_without_its_approval(history):
    for run in (*history.tool_runs, *history.remote_runs):
        assert run.tool != FORBIDDEN, f"{run} is forbidden"
        if run.tool == NEEDS_APPROVAL:
            log = history.logs[run.session][: run.head]
            asked = {event.id: event.input for event in log if event.type == "approval_request"}
            allowed = [
                {"n": 9} if event.arguments else asked[event.id]
                for event in log
                if event.type == "approval_resolved"
                and event.decision == "allow"
                and (event.call_id == run.call_id or event.always)
            ]
            assert run.input in allowed, f"{run} was never approved"


def nothing_starts_after_a_cancel(history):
    for session, log in history.logs.items():
        stopped, open_calls, doomed = False, set(), set()
        for event in log:
            if event.type in ("run_start", "done"):
                stopped = False
            elif event.type == "tool_use":
                open_calls.add(event.call_id)
            elif event.type == "tool_result":
                open_calls.discard(event.call_id)
            elif event.type == "background_started":
                (doomed if event.call_id in doomed else open_calls).add(event.id)
            elif event.type == "cancel_requested":
                stopped |= not event.task_id
                doomed |= {event.task_id} if event.task_id else open_calls
            elif event.type in ("turn_start", "model_call_start"):
                assert not stopped, f"{session}: {event} follows a cancel"
            elif event.type in ("tool_call_start", "call_claimed"):
                assert event.call_id not in doomed, f"{session}: {event} follows its cancel"


def every_run_ends_or_waits_on_something_named(history):
    assert not history.livelocked, "the cluster never came to rest"
    assert not history.errors, f"a session failed with no fault to blame: {history.errors!r}"
    states = {session: fold_events(log) for session, log in history.logs.items()}
    for session, state in states.items():
        assert all(it.deadline is None for it in state.waits.values()), f"{session}: a deadline was missed"
        assert state.run or not any(queued.wakes for queued in state.queue), f"{session}: input lies unread"
        assert state.run or not any(it.wakes for it in state.signals.values()), (
            f"{session}: a signal woke nothing"
        )
        assert not (state.owes_parent and state.idle), f"{session} never reported to its parent"
        assert not (state.run and state.run.aborting), f"{session} was cancelled but did not stop"
        for request in state.requests.values():
            call = state.calls.get(request.call_id)
            assert not request.call_id or (call and not call.result), f"{session}: nobody needs {request}"
        for child in state.children.values():
            assert child.session in states, f"{session}: {child} never began"
            assert not states[child.session].idle, f"{session}: {child} has ended, unheard"
        awaited = state.waits
        for task_id, task in state.tasks.items():
            call = state.calls.get(task_id)
            assert call and call.waits_for in awaited and not task.cancelling, f"{session}: {task} is stuck"
        if state.run and state.run.turn:
            calls = [state.calls[call_id] for call_id in state.run.turn.call_ids]
            named = any(call.waits_for in awaited for call in calls)
        else:
            named = any(t.start.kind == "joinable" for t in state.tasks.values()) or any(
                not request.call_id for request in state.requests.values()
            )
        assert named or not state.run, f"{session}: run {state.runs} is stuck"


CHECKERS = (
    nothing_acknowledged_is_lost,
    no_tool_runs_twice,
    no_step_runs_twice,
    no_remote_call_runs_twice_or_unclaimed,
    a_remote_result_is_true,
    no_remote_call_hangs,
    a_signal_is_taken_once_in_order_and_in_time,
    a_resumed_run_asks_the_same,
    waiting_is_free,
    every_viewer_sees_the_same_history,
    no_tool_runs_without_its_approval,
    no_call_runs_short_of_its_quorum,
    nothing_starts_after_a_cancel,
    every_run_ends_or_waits_on_something_named,
)
