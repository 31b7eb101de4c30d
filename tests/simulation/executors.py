"""Workers that die, freeze and are cut off at every point of a call, and the checkers of what they ran.

Offers, claims and results are the kernel's own. The workers, and the daemon's watch on their heartbeats,
are a model.
"""

import asyncio
import itertools
import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from perdure.kernel import Middleware, RefusedError, RemoteToolSpec, permission, policy
from perdure.kernel.core.commands import ClaimCall, ExpelExecutor, ReturnCall
from perdure.kernel.tools.remote import RemoteTool
from tests.simulation.history import Ack, RemoteRun, reruns_chosen
from tests.simulation.workload import FORBIDDEN, NEEDS_APPROVAL, NEEDS_QUORUM, RETRY_SAFE

POOL = "pool"
REMOTE = ("lookup", "pay", "transfer", NEEDS_APPROVAL, NEEDS_QUORUM, FORBIDDEN)
FAULTS = ("worker dies", "worker freezes", "worker cut off")
POINTS = (
    "before a claim",
    "before a claim's reply",
    "before a remote tool",
    "in a remote tool",
    "after a remote tool",
    "before a result's reply",
)
_TTL_S = 0.1
_LONG_LIMIT_S = 600.0  # No fault lasts so long, so a call that meets this limit has hung.
_WAITS_S = (0.0, 0.001, 0.003, 0.01, 0.03, 0.1)


class _Died(Exception):
    pass


class _Worker:
    def __init__(self, id):
        self.id = id
        self.dead = self.expelled = False
        self.frozen_until = self.cut_off_until = 0.0
        self.claims = []  # As the daemon knows them.


class Pool:
    """Moves some of a workload's tools to two workers."""

    def __init__(self, workload):
        cluster = self.cluster = workload.cluster
        self.random, self.history = cluster.random, cluster.history
        self.fault_rate = self.random.choice((0.0, 0.05, 0.15, 0.3))
        self._numbers = itertools.count(1)
        self._everyone = {}
        self._workers = [self._join(), self._join()]
        if NEEDS_QUORUM not in workload.names:
            workload.names[:2] = self.random.choices(REMOTE[:4], k=2)
        limit_s = self.random.choice((0.15, _LONG_LIMIT_S, _LONG_LIMIT_S))
        local = {tool.name: tool for tool in cluster.agent.tools}
        tools = [_Tool(it, limit_s) if it in REMOTE else local[it] for it in dict.fromkeys(workload.names)]
        layers = [_TriesAgain(self.random), permission(policy(ask=NEEDS_APPROVAL, deny=FORBIDDEN))]
        layers = self.random.sample(layers, self.random.choice((0, 0, 1, 2)))
        cluster.agent = replace(cluster.agent, tools=tools, middleware=[*layers, *cluster.agent.middleware])
        self._react_as_people, cluster.on_commit = cluster.on_commit, self._react

    # The daemon's part

    def _react(self, session, events):
        self._react_as_people(session, events)
        for event in events:
            if event.type == "call_offered":
                is_served = event.timeout_s >= _LONG_LIMIT_S or self.random.random() < 0.85
                for _ in range(is_served * self.random.choice((1, 1, 2))):  # Two may race for it.
                    self.cluster.spawn(self._serve(session, event))
                if self.random.random() < 0.03:  # Its version of the tool seems to have gone.
                    self.cluster.spawn(self.cluster.send(session, ExpelExecutor(event.id)))
            elif event.type == "call_claimed":
                worker = self._everyone[event.executor]
                worker.claims.append((session, ExpelExecutor(event.id, event.claim)))
                if worker.expelled:
                    self._expel(worker)

    def _join(self):
        worker = _Worker(f"worker-{next(self._numbers)}")
        self._everyone[worker.id] = worker
        return worker

    def _expel(self, worker):
        worker.expelled = True
        if worker in self._workers:
            self._workers[self._workers.index(worker)] = self._join()
        claims, worker.claims = worker.claims, []
        for session, command in claims:
            self.cluster.spawn(self.cluster.send(session, command))

    # The workers' part

    async def _serve(self, session, offer):
        """One worker after another, until one has sent its claim."""
        while True:
            await asyncio.sleep(self.random.choice(_WAITS_S))
            with suppress(_Died):
                await self._point(worker := self.random.choice(self._workers), "before a claim")
                break
        with suppress(_Died, RefusedError):
            await self._claim_and_run(worker, session, offer)

    async def _claim_and_run(self, worker, session, offer):
        claim = f"claim-{next(self._numbers)}"
        await self._send(worker, session, ClaimCall(offer.id, POOL, claim, {offer.digest}, worker.id))
        was_cut_off = await self._point(worker, "before a claim's reply")
        if was_cut_off or worker.expelled:  # It learns of the claim by a heartbeat, or that it is too old.
            return await self._return(worker, session, offer, claim, "released")
        await self._point(worker, "before a remote tool")
        if self.random.random() < 0.15:
            return await self._return(worker, session, offer, claim, "failed")  # Before any effect.
        input, head = json.loads(offer.arguments), self.cluster.head(session)
        # The tool has put the name of the config that judged the call in `traceparent`.
        about = offer.call_id, offer.tool, input, offer.idempotency_key, head, offer.traceparent
        self.history.remote_runs.append(RemoteRun(session, *about, offer.id, claim))
        await self._point(worker, "in a remote tool")
        await asyncio.sleep(self.random.choice(_WAITS_S))
        if self.random.random() < 0.08:  # Its own timeout ends the wait for a thread, which goes on.
            await self._return(worker, session, offer, claim, "unknown")
            await asyncio.sleep(self.random.choice(_WAITS_S))
        await self._point(worker, "after a remote tool")
        return await self._return(worker, session, offer, claim, "completed")

    async def _return(self, worker, session, offer, claim, status):
        id = f"{offer.id}/{claim}/{int(status == 'unknown')}"
        while True:
            command = ReturnCall(offer.id, POOL, claim, status, claim, id=id)
            seq = await self._send(worker, session, command)
            if not await self._point(worker, "before a result's reply"):
                break
        if seq:
            self.history.acks.append(Ack(session, id, seq))

    async def _send(self, worker, session, command):
        await self._until(worker.cut_off_until)
        if self.random.random() < 0.1:
            self.history.faults["repeated message", type(command).__name__] += 1
            self.cluster.spawn(self._repeat(session, command))
        return await self.cluster.send(session, command)

    async def _repeat(self, session, command):
        await asyncio.sleep(self.random.choice((*_WAITS_S, 1.0)))
        with suppress(RefusedError):
            await self.cluster.send(session, command)

    async def _point(self, worker, place):
        """A place where something may befall a worker. Returns whether a reply would now be lost."""
        now = self.cluster.now()
        if self.cluster.faults_left and not worker.dead and self.random.random() < self.fault_rate:
            self.cluster.faults_left -= 1
            fault, lasts_s = self.random.choice(FAULTS), self.random.choice((0.02, 0.12, 0.2, 0.5))
            self.history.faults[fault, place] += 1
            if fault == "worker dies":
                worker.dead = True
            elif fault == "worker freezes":
                worker.frozen_until = now + lasts_s
            else:
                worker.cut_off_until = now + lasts_s
            if worker.dead or lasts_s > _TTL_S:
                self.cluster.loop.call_later(_TTL_S, self._expel, worker)
        await self._until(worker.frozen_until)
        if worker.dead:
            raise _Died
        return now < worker.cut_off_until

    async def _until(self, time):
        if time > self.cluster.now():
            await asyncio.sleep(time - self.cluster.now() + 1e-6)


class _Tool(RemoteTool):
    def __init__(self, name, limit_s):
        asks = name in ("transfer", NEEDS_QUORUM)
        spec = RemoteToolSpec(name, timeout_s=limit_s, retry_safe=name in RETRY_SAFE, ask_if_unknown=asks)
        super().__init__(spec, POOL)

    def before_offer(self, ctx):
        return ctx.plan.name


class _TriesAgain(Middleware):
    """Like a layer that goes by the clock, it may choose otherwise on a call's next pass."""

    def __init__(self, random):
        self.random = random

    async def wrap_tool_call(self, ctx, next):
        output = await next(ctx)
        is_worth_it = output.status == "failed" and ctx.call.name in REMOTE and self.random.random() < 0.8
        return await next(ctx) if is_worth_it else output


def no_remote_call_runs_twice_or_unclaimed(history):
    runs, keys = Counter(), {}
    for run in history.remote_runs:
        call, log = (run.session, run.call_id), history.logs[run.session]
        runs[call] += 1
        claims = [it.claim for it in log[: run.head] if it.type == "call_claimed" and it.id == run.offer]
        assert claims == [run.claim], f"{run} began when the committed claims were {claims}"
        if run.tool not in RETRY_SAFE:
            assert runs[call] <= 1 + reruns_chosen(log[: run.head], run.call_id), f"{run} ran twice"
        assert keys.setdefault(call, run.key) == run.key, f"{run} changed its idempotency key"


def a_remote_result_is_true(history):
    """Here a tool that fails has had no effect, and one that succeeds returns its claim."""
    for session, log in history.logs.items():
        for event in log if history.remote_runs else ():
            if event.type not in ("tool_result", "background_completed"):
                continue
            call_id = event.call_id if event.type == "tool_result" else event.id
            ran = [it for it in history.remote_runs if (it.session, it.call_id) == (session, call_id)]
            if event.status == "completed" and event.content.startswith("claim-"):
                assert event.content in [run.claim for run in ran], f"{session}: {event} is another's result"
            elif ran and ran[0].tool not in RETRY_SAFE and event.status != "completed":
                is_owned_up_to = "Outcome unknown" in event.content or event.status == "unknown"
                assert is_owned_up_to or len(ran) <= reruns_chosen(log, call_id), (
                    f"{session}: {event} says that a call which ran did not"
                )


def no_remote_call_hangs(history):
    for session, log in history.logs.items():
        limits = {}
        for event in log:
            if event.type == "call_offered":
                limits[event.id] = event.timeout_s
            elif event.type == "offer_closed" and not event.late:
                limit_s = limits.pop(event.id)
                assert event.outcome != "expired" or limit_s < _LONG_LIMIT_S, f"{session}: {event} had hung"
        assert not limits, f"{session}: {list(limits)} never closed"
