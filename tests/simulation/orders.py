"""A resumable tool with a fault at each step's edges, the outside world that signals it, and its checkers."""

import asyncio
import json
from collections import Counter
from typing import NamedTuple

from perdure.kernel import StepError, WaitTimeoutError
from perdure.kernel.core.commands import CallBack, SendSignal

ORDERS = ("order", "guarded_order")  # A person settles a step of the second that is in doubt.
_DELAYS_S = (0.0, 0.005, 0.02, 0.03, 0.05)  # Near the commit latencies, so that signals race deadlines.


class StepRun(NamedTuple):
    session: str
    call_id: str
    name: str
    retry_safe: bool
    key: str
    head: int  # How much of the log was durable as the step began.


class Seen(NamedTuple):
    """What one pass of a tool got from a step or a wait."""

    session: str
    call_id: str
    name: str
    value: str


async def order(ctx):
    host = ctx.effect.session.host
    cluster, random, session = host.cluster, host.cluster.random, ctx.session_id

    async def effect(name, retry_safe):
        run = StepRun(session, ctx.call_id, name, retry_safe, ctx.idempotency_key, cluster.head(session))
        cluster.boundary(host.replica, session, "before a step")
        cluster.history.step_runs.append(run)
        await asyncio.sleep(random.choice((0.0, 0.0, 0.001, 0.003, 0.003, 0.03)))
        cluster.boundary(host.replica, session, "in a step")
        if random.random() < 0.1:
            raise ValueError(random.random())
        return random.random()

    async def see(name, work):
        try:
            value = await work
        except (StepError, WaitTimeoutError) as error:
            value = str(error)
        cluster.boundary(host.replica, session, "after a step")
        # A result is only binding once it is committed, which it is before anything can follow from it.
        seen.append(Seen(session, ctx.call_id, name, json.dumps(value)))

    async def step(name, retry_safe=False):
        async def run():
            cluster.history.seen += seen
            seen.clear()
            return await effect(name, retry_safe)

        await see(name, ctx.step(name, run, retry_safe=retry_safe))

    seen, plan = [], int(ctx.idempotency_key, 16)
    await step("charge")
    if plan & 1:
        await ctx.sleep("cool-off", random.choice(_DELAYS_S), ends_on_steer=bool(plan & 16))
    if plan & 2:
        hook = await ctx.callback("shipped")
        await step("book", retry_safe=True)
        await see("shipped", hook.wait(timeout_s=random.choice((None, *_DELAYS_S))))
    if plan & 12:
        await see("rated", ctx.wait_for("rated", timeout_s=random.choice((None, *_DELAYS_S))))
    await step("thank")
    return "Ordered."


def react(workload, session, event):
    """Signal early, late, twice or never."""
    random = workload.random

    async def later(kind, *arguments):
        await asyncio.sleep(random.choice(_DELAYS_S))
        workload._send(session, kind, *arguments)

    if event.type == "callback_created":
        for _ in range(random.choice((0, 1, 1, 2))):
            workload.cluster.spawn(later(CallBack, event.id, str(random.random())))
    elif (chance := {"wait_started": 0.6, "step_started": 0.1}.get(event.type)) and random.random() < chance:
        workload.cluster.spawn(later(SendSignal, "rated", str(random.random()), random.random() < 0.2))


def no_step_runs_twice(history):
    runs, keys = Counter(), {}
    for run in history.step_runs:
        step = run.session, run.call_id, run.name
        runs[step] += 1
        log = [
            event
            for event in history.logs[run.session][: run.head]
            if getattr(event, "call_id", "") == run.call_id
        ]
        starts = [event for event in log if event.type == "step_started" and event.name == run.name]
        assert len(starts) >= runs[step], f"{run} began before its start was committed"
        asked = {event.id for event in log if event.type == "input_request" and event.key == run.name}
        chosen = [
            e
            for e in log
            if e.type == "input_resolved" and e.id in asked and e.decision == "allow" and not e.text
        ]
        assert run.retry_safe or runs[step] <= 1 + len(chosen), f"{run} ran twice"
        assert keys.setdefault(step, run.key) == run.key, f"{run} changed its idempotency key"
    assert len(set(keys.values())) == len(keys), "two steps share an idempotency key"
    values = {}
    for seen in history.seen:
        assert values.setdefault(seen[:3], seen.value) == seen.value, f"two passes differ on {seen}"
    for session, log in history.logs.items():
        ended = Counter((event.call_id, event.name) for event in log if event.type == "step_ended")
        assert max(ended.values(), default=0) <= 1, f"{session}: a step has two results"
        results = {event.call_id: event for event in log if event.type == "tool_result"}
        for run in history.step_runs:
            result = run.session == session and not run.retry_safe and results.get(run.call_id)
            if result and not ended[run.call_id, run.name] and not _was_to_run_again(log, run):
                assert result.status == "unknown" and repr(run.name) in result.content, (
                    f"{result} hides {run}"
                )


def _was_to_run_again(log, run):
    """Whether a person has said, since the step last began, that it had not happened."""
    own = [event for event in log if getattr(event, "call_id", "") == run.call_id]
    began = max(event.seq for event in own if event.type == "step_started")
    return any(it.type == "input_resolved" and it.decision == "allow" and it.seq > began for it in own)


def a_signal_is_taken_once_in_order_and_in_time(history):
    for session, log in history.logs.items():
        queued, waits, stopping = {}, {}, False
        for event in log:
            if event.type == "signal_received":
                queued[event.seq] = event
            elif event.type == "wait_started":
                assert waits.setdefault(event.id, event) is event, f"{session}: {event} has a second deadline"
            elif event.type == "signal_delivered":
                assert queued.pop(event.signal_seq).wakes, f"{session}: {event} was not asked for"
            elif event.type in ("cancel_requested", "error") or getattr(event, "mode", "") == "interrupt":
                stopping = True
            elif event.type == "wait_ended":
                wait = waits[event.id]
                fit = [
                    it
                    for it in queued.values()
                    if it.topic == wait.topic and it.time <= (wait.deadline or it.time)
                ]
                if event.outcome == "signalled":
                    assert fit and fit[0].seq == event.signal_seq, f"{session}: {event} took the wrong signal"
                    del queued[event.signal_seq]
                assert bool(event.signal_seq) == (event.outcome == "signalled"), f"{session}: {event}"
                if event.outcome == "expired":
                    assert event.time >= wait.deadline, f"{session}: {event} came early"
                    assert stopping or not fit, f"{session}: {event} passed over {fit}"
        ended = {event.id for event in log if event.type == "wait_ended"}
        for wait in (wait for id, wait in waits.items() if id not in ended):
            assert not any(it.topic == wait.topic for it in queued.values()), (
                f"{session}: {wait} missed its signal"
            )
