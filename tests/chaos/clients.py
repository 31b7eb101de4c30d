"""Clients that start runs, steer, cancel, approve and watch, and keep all that they were told."""

import asyncio
import contextlib
import itertools
import json
from collections import defaultdict

from perdure.client import Client, UnreachableError
from perdure.kernel import RefusedError
from perdure.kernel.events import Event
from tests.chaos.history import Acknowledged
from tests.support.daemon import TOKEN

USERS = 40
RUN_TIMEOUT_S = 240
_RUNS_PER_SESSION = 5
_STEPS = (
    "pay",
    "pay",
    "pay+pay",
    "look",
    "look+pay",
    "refund",
    "refund+pay",
    "delegate",
    "order",
    "order+pay",
    "wire",
    "wire+wire",
    "peek+wire",
    "peek+pay",
    "payout",
    "transfer",
    "transfer+payout",
)


class Clients:
    def __init__(self, addresses, random, history, journal):
        self.started = 0
        self._history = history
        self._random = random
        self._addresses, self._journal = addresses, journal
        self._allowed = asyncio.Queue()
        self._numbers = itertools.count(1)
        orders = itertools.permutations(addresses)
        self._clients = [Client(",".join(o), TOKEN, patience_s=RUN_TIMEOUT_S, silence_s=6) for o in orders]

    def allow(self, runs):
        for _ in range(runs):
            self._allowed.put_nowait(None)

    async def finish(self):
        await self._allowed.join()

    async def work(self):
        """Until cancelled."""
        async with contextlib.AsyncExitStack() as stack:
            for client in self._clients:
                await (await stack.enter_async_context(client)).agents()
            async with asyncio.TaskGroup() as group:
                for client in self._clients[:2]:  # They race each other for every request.
                    group.create_task(self._approve(client, group))
                group.create_task(self._call_back(group))
                for _ in range(USERS):
                    group.create_task(self._keep_running())

    def _any(self):
        return self._random.choice(self._clients)

    async def _keep_running(self):
        while True:
            session, views = f"s{next(self._numbers)}", ([], [])
            for _ in range(_RUNS_PER_SESSION):
                await self._allowed.get()
                self.started += 1
                self._history.views[session] = views
                try:
                    async with asyncio.timeout(RUN_TIMEOUT_S):
                        await self._run(session, views)
                except TimeoutError:
                    self._history.timed_out.append(session)
                    break
                finally:
                    self._allowed.task_done()

    async def _run(self, session, views):
        name, random = f"r{self.started}", self._random
        plan = f"plan {name} {' '.join(random.choices(_STEPS, k=random.randint(1, 3)))}"
        receipt = await self._any().start(plan, session=session, agent="teller", command_id=name)
        self._acknowledge(session, name, receipt.seq)
        await asyncio.gather(self._meddle(session, name), *(self._watch(session, view) for view in views))
        await self._watch(session, views[0])  # A late steer starts another run.

    async def _meddle(self, session, name):
        dice = self._random.random()
        await asyncio.sleep(self._random.uniform(0, 0.4))
        if self._random.random() < 0.4:
            seq = await self._any().signal(session, "news", name, command_id=f"signal-{name}")
            self._acknowledge(session, f"signal-{name}", seq)
        if dice < 0.2:
            seq = await self._any().steer(session, "Be careful.", command_id=f"steer-{name}")
            self._acknowledge(session, f"steer-{name}", seq)
        elif dice < 0.28 and (seq := await self._any().cancel(session, command_id=f"cancel-{name}")):
            self._acknowledge(session, f"cancel-{name}", seq)

    async def _watch(self, session, view):
        texts = defaultdict(str)
        async with self._any().watch(session, view[-1].seq if view else 0, until_idle=True) as events:
            async for event in events:
                if isinstance(event, Event):
                    view.append(event)
                else:
                    texts[event.call_seq] += event.text
        self._history.texts += [(session, seq, text) for seq, text in texts.items()]

    async def _call_back(self, group):
        """A courier, who reads URLs from the tools' journal and calls each twice."""
        with self._journal.open() as journal:
            unread = ""
            while True:
                *lines, unread = (unread + journal.read()).split("\n")
                for kind, *fields in map(json.loads, lines):
                    for _ in range(2 * (kind == "url")):
                        group.create_task(self._post(*fields))
                await asyncio.sleep(0.05)

    async def _post(self, session, id, url):
        servers = ",".join(self._random.sample(self._addresses, len(self._addresses)))
        async with Client(servers, url.rpartition("/")[2], patience_s=RUN_TIMEOUT_S) as courier:
            while True:
                try:
                    await courier.call_back(id)
                    return self._history.called_back.add((session, id))
                except UnreachableError:  # A new client does not wait for a daemon that it has never reached.
                    await asyncio.sleep(0.2)
                except RefusedError as refusal:
                    if refusal.code == "not_found":  # The run was cancelled.
                        return None
                    raise

    async def _approve(self, client, group):
        async for change in client.watch_approvals():
            for request in change.opened:
                group.create_task(self._answer(request))

    async def _answer(self, request):
        client, command_id = self._any(), f"answer-{next(self._numbers)}"
        answer = client.approve if (allow := self._random.random() < 0.8) else client.deny
        await asyncio.sleep(self._random.uniform(0, 0.2))
        try:
            seq = await answer(request.id, command_id=command_id)
        except RefusedError as refusal:
            if refusal.code != "answered":
                raise
            self._history.refused.add(command_id)
        else:
            self._acknowledge(request.session, command_id, seq)
            if allow:
                self._history.approved.add((request.session, request.event.call_id))

    def _acknowledge(self, session, command_id, seq):
        self._history.acknowledged.append(Acknowledged(session, command_id, seq))
