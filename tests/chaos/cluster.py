"""Three daemons on a Postgres with a synchronous standby, two workers, and the faults that befall them."""

import asyncio
import contextlib
import itertools
import os
import signal
import time
from collections import Counter
from pathlib import Path

import grpc

from perdure.client import Client, UnreachableError
from tests.chaos.history import Recovery
from tests.chaos.workers import POOL, WORKER_FAULTS, Worker
from tests.server.replicas.pair import until_ready
from tests.support.daemon import TOKEN, Daemon, eventually
from tests.support.fault_proxy import FaultProxy
from tests.support.standby import ReplicatedPostgres

LEASE_TTL_S = 2.0
DAEMON_FAULTS = {"SIGKILL": 24, "SIGSTOP": 26, "SIGTERM": 14, "partition": 11, "silent connections": 5}
DATABASE_FAULTS = {"database restart": 4, "database crash": 4, "dropped connections": 8, "failover": 3}
POISON = "poison session"
FAULT_WEIGHTS = DAEMON_FAULTS | DATABASE_FAULTS | WORKER_FAULTS | {POISON: 1}
_RECOVERY_TIMEOUT_S = 120
_POISON_TIMEOUT_S = 300
_CONFIG = """
[agents.teller]
agent = "bank:agent"
subagents = ["clerk"]
tools = ["vault/*"]

[agents.clerk]
agent = "bank:agent"
tools = ["vault/*"]
"""
_DROP_CONNECTIONS = """
select pg_terminate_backend(pid) from pg_stat_activity where datname = 'postgres' and pid <> pg_backend_pid()
    and backend_type = 'client backend'
"""


class Cluster:
    """Faults overlap, but each waits until it would leave one daemon and one worker unharmed. A fault is over
    once the daemons or the worker that it touched serve again.

    A poison session may kill any daemon, so it has the cluster to itself, under the usual load.
    """

    def __init__(self, folder, random, history):
        self.journal = folder / "journal"
        self.postgres = ReplicatedPostgres(folder / "database", synchronous=True)
        self.faults = Counter()
        self.problems = []
        self.daemons, self.workers = [], []
        self._folder, self._random, self._history = folder, random, history
        self._undrawn = random.sample(list(FAULT_WEIGHTS), len(FAULT_WEIGHTS))  # So a short run has each.
        self._proxies = {}  # A daemon, to its own way to the primary.
        self._harmed = {}  # A daemon, a worker, the database or POISON, to the task that harms and mends it.
        self._numbers = itertools.count(1)
        self._stack = contextlib.ExitStack()

    async def start(self):
        await asyncio.to_thread(self._stack.enter_context, self.postgres)
        options = {
            "server": {
                "lease_ttl_s": LEASE_TTL_S,
                "poll_interval_s": 0.5,
                "heartbeat_s": 2,
                "public_url": "http://127.0.0.1",
            },
            "files": {"bank.py": Path(__file__).with_name("bank.py").read_text()},
            "env": {"CHAOS_JOURNAL": str(self.journal)},
        }
        for name in "abc":
            proxy = self._stack.enter_context(FaultProxy(self.postgres.primary.port))
            self.daemons.append(Daemon(self._folder / name, proxy.url(), _CONFIG, **options))
            self._proxies[self.daemons[-1]] = proxy
        await asyncio.gather(*map(self._start, self.daemons))
        async with self.daemons[0].client() as client:
            token = (await client.create_token("worker", "work", pool=POOL)).secret
        for number in range(2):
            daemons = self.daemons[number:] + self.daemons[:number]
            self.workers.append(Worker(self._folder / f"worker{number}", daemons, token, self._stack))
        await asyncio.gather(*(worker.start() for worker in self.workers))
        for daemon in self.daemons:
            await self._until_it_lists_the_pool(daemon)

    async def stop(self):
        for task in self._harmed.values():
            task.cancel()
        await asyncio.gather(*self._harmed.values(), return_exceptions=True)
        for process in (*self.workers, *self.daemons):
            process.kill()
        await asyncio.to_thread(self._stack.close)

    async def choose_fault(self):
        """Wait until a random fault can strike, and return the function that makes it."""
        [drawn] = self._random.choices(list(FAULT_WEIGHTS), list(FAULT_WEIGHTS.values()))
        fault = self._undrawn.pop() if self._undrawn else drawn
        while not (targets := self._targets_of(fault)):
            await asyncio.sleep(0.05)
        target = self._random.choice(targets)

        def strike():
            self.faults[fault] += 1
            self._harmed[target] = asyncio.create_task(self._harm(target, fault))

        return strike

    async def heal(self):
        await asyncio.gather(*self._harmed.values())
        for process in (*self.daemons, *self.workers):
            self._is_well(process)

    def _targets_of(self, fault):
        if not self._is_well(POISON):
            return []
        daemons = [daemon for daemon in self.daemons if self._is_well(daemon)]
        workers = [worker for worker in self.workers if self._is_well(worker)]
        if fault in WORKER_FAULTS:
            return workers if len(workers) > 1 else []
        if fault in DAEMON_FAULTS:
            return daemons if len(daemons) > 1 else []
        if not self._is_well(self.postgres):
            return []
        return [self.postgres] if fault != POISON else [POISON] if daemons == self.daemons else []

    def _is_well(self, target):
        if task := self._harmed.get(target):
            if not task.done():
                return False
            task.result()
        if target in (*self.daemons, *self.workers) and target.process.poll() is not None:
            raise AssertionError(f"{target.folder.name} exited unasked:\n{target.output[-3000:]}")
        return True

    async def _harm(self, target, fault):
        if fault in WORKER_FAULTS:
            lasts_s = self._random.uniform(0.2, 2.5) * LEASE_TTL_S
            if problem := await target.harm(fault, lasts_s, deliver=self._random.random() < 0.7):
                self.problems.append(problem)
            await self._timed(fault, self._until_working(target))
            return
        if fault in DAEMON_FAULTS:
            await self._harm_daemon(target, fault)
            await self._timed(fault, self._until_serving(target))
            self._proxies[target].heal()  # What the network held back arrives after all.
            return
        began = time.time()
        await (self._poison() if fault == POISON else self._harm_database(fault))
        self._history.outages.append((began, time.time()))
        racing = [asyncio.create_task(self._until_serving(daemon)) for daemon in self.daemons]
        try:  # The others may have faults of their own by now.
            await self._timed(fault, asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED))
            next(task for task in racing if task.done()).result()
        finally:
            for task in racing:
                task.cancel()

    async def _timed(self, fault, recovery):
        began = time.time()
        try:
            await asyncio.wait_for(recovery, _RECOVERY_TIMEOUT_S)
        except TimeoutError:
            raise AssertionError(f"there was no recovery from the fault: {fault}") from None
        self._history.recoveries.append(Recovery(fault, began, time.time()))

    async def _until_serving(self, daemon):
        """It commits a command, reads it back and says that it is ready."""
        while True:
            with contextlib.suppress(UnreachableError, TimeoutError, grpc.RpcError):
                async with daemon.client(patience_s=_RECOVERY_TIMEOUT_S) as client:
                    name = f"probe{next(self._numbers)}"
                    await client.create_session(session=name, agent="teller")
                    await client.session(name)
                return await until_ready(daemon)
            await asyncio.sleep(0.1)

    async def _until_working(self, worker):
        """It is listed for longer than a worker can be that sends no heartbeats."""
        addresses, seen = ",".join(daemon.address for daemon in self.daemons), {}
        async with Client(addresses, TOKEN, patience_s=_RECOVERY_TIMEOUT_S) as client:
            while True:
                with contextlib.suppress(UnreachableError):
                    for it in (it for pool in await client.pools() for it in pool.workers):
                        listed_s = time.monotonic() - seen.setdefault(it.id, time.monotonic())
                        if it.name == worker.folder.name and listed_s > 1.5 * LEASE_TTL_S:
                            return
                await asyncio.sleep(0.2)

    async def _until_it_lists_the_pool(self, daemon):
        async def is_listed():
            return any(tool.name == "wire" for agent in await client.agents() for tool in agent.tools)

        async with daemon.client() as client:
            await eventually(is_listed)

    async def _harm_daemon(self, daemon, fault):
        proxy = self._proxies[daemon]
        lasts_s = self._random.uniform(0.2, 2.5) * LEASE_TTL_S  # Some are shorter than the lease.
        if fault == "silent connections":  # They stay so until the daemon has found its own way out.
            proxy.silence()
        elif fault == "partition":
            if self._random.random() < 0.5:
                proxy.partition_in_commit(b"tool_call_start")
                await asyncio.sleep(0.3)
            proxy.partition()
            await asyncio.sleep(lasts_s)
            proxy.heal(deliver=self._random.random() < 0.7)
        elif fault == "SIGSTOP":
            daemon.signal(signal.SIGSTOP)
            await asyncio.sleep(lasts_s)
            daemon.signal(signal.SIGCONT)
        else:
            daemon.signal(getattr(signal, fault))
            await self._until_exited(daemon)
            if fault == "SIGTERM" and (status := daemon.process.returncode):
                self.problems.append(f"daemon {daemon.folder.name} drained with status {status}")
            await self._start(daemon)

    async def _harm_database(self, fault):
        primary = self.postgres.primary
        if fault == "dropped connections":
            await asyncio.to_thread(primary.query, _DROP_CONNECTIONS)
        elif fault == "failover":
            await asyncio.to_thread(self.postgres.fail_over)
            for proxy in self._proxies.values():
                proxy.target_port = self.postgres.primary.port
            await asyncio.to_thread(self.postgres.add_standby)
        else:
            if fault == "database crash":  # It stops with no checkpoint, and must replay its write-ahead log.
                os.kill(primary.embedded.pid, signal.SIGQUIT)
            await asyncio.to_thread(primary.stop)
            await asyncio.sleep(self._random.uniform(0, 1.5) * LEASE_TTL_S)
            await asyncio.to_thread(primary.start)

    async def _poison(self):
        """Start a session that calls a harmless tool between calls of a deadly one, and see it out."""
        name = f"poison{next(self._numbers)}"
        self._history.poisons.append(name)
        addresses = ",".join(daemon.address for daemon in self.daemons)
        async with asyncio.timeout(_POISON_TIMEOUT_S), asyncio.TaskGroup() as group:
            ended = asyncio.Event()
            for daemon in self.daemons:
                group.create_task(self._supervise(daemon, ended))
            async with Client(addresses, TOKEN, patience_s=_POISON_TIMEOUT_S) as client:
                await client.send(f"plan {name} {'look crash ' * 20}", session=name, agent="teller")
            ended.set()

    async def _supervise(self, daemon, ended):
        while not ended.is_set() or daemon.process.poll() is not None:
            if daemon.process.poll() is not None:
                await self._start(daemon)
            await asyncio.sleep(0.05)

    async def _until_exited(self, daemon):
        while daemon.process.poll() is None:
            await asyncio.sleep(0.02)

    async def _start(self, daemon):
        """As a supervisor does, since a daemon that finds no database exits."""
        path = daemon.folder / "daemon.log"
        path.touch()
        with path.open(errors="replace") as output:
            output.seek(0, os.SEEK_END)
            printed = ""
            while '"event": "ready"' not in printed:
                if daemon.process is None or daemon.process.poll() is not None:
                    daemon.start(wait=False)
                await asyncio.sleep(0.05)
                printed += output.read()
