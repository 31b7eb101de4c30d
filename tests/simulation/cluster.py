"""Replicas around the memory log, with the daemon's leases, epochs and release by compare-and-swap.

Sessions, their journals and command handling are the kernel's own. Every wait is drawn from the seed.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from perdure.kernel import CheckpointConflictError, RefusedError, memory_checkpointer
from perdure.kernel.core.waits import wake_time
from perdure.kernel.runtime.host import Host
from perdure.kernel.runtime.session import Session
from perdure.kernel.types.errors import LeaseLost
from tests.simulation.history import Stream

EPOCH_S = 1_000_000.0
_LEASE_TTL_S = 0.3
_POLL_S = 0.2
_STALE_S = 1.0  # Until a stale owner that writes nothing learns of its loss, by polling.
_DRAIN_GRACE_S = 0.1
_LATENCIES_S = (0.0, 0.001, 0.001, 0.002, 0.005, 0.02)


class Injected(Exception):
    """A crash, or a commit whose outcome its writer never learns."""


@dataclass
class Row:
    epoch: int = 0
    owner: "SimulatedHost | None" = None
    wake_at: float | None = None
    alarm: asyncio.TimerHandle | None = None


class Cluster:
    def __init__(self, random, history):
        self.random, self.history = random, history
        self.loop = asyncio.get_running_loop()
        self.log = memory_checkpointer()
        self.rows = {}
        self.snapshots = {}
        self.replicas = [Replica(self) for _ in range(3)]
        self.agent = None
        self.on_commit = None
        self.fault_rate = random.choice((0.0, 0.01, 0.03, 0.1))
        self.faults_left = 8  # Then the cluster heals, and has to make progress.
        self._tasks = set()

    def now(self):
        return EPOCH_S + self.loop.time()

    def head(self, session):
        return len(self.history.logs.get(session, ()))

    def latency(self):
        return asyncio.sleep(self.random.choice(_LATENCIES_S))

    def spawn(self, work):
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task):
        self._tasks.remove(task)
        if not task.cancelled() and task.exception():
            self.history.errors.append(task.exception())

    async def send(self, session, command):
        """Commit a command through any replica, as a client does: again and again until it is answered."""
        while True:
            with suppress(Injected, LeaseLost, CheckpointConflictError):
                return await self.random.choice(self.replicas).submit(session, command)
            await self.latency()

    def boundary(self, replica, session, place):
        """A place where something may go wrong. Raises if the caller does not live through it."""
        if self.faults_left and not replica.dead and self.random.random() < self.fault_rate:
            self.faults_left -= 1
            fault = self.random.choice(("crash", "crash", "stale owner", "drain", "unclear"))
            self.history.faults[fault, place] += 1
            if fault == "crash":
                replica.crash()
            elif fault == "drain":
                self.spawn(replica.drain())
            elif fault == "stale owner":
                self.end_lease(session, self.rows[session].epoch)
            elif "commit" in place:
                raise Injected("the connection broke")
        if replica.dead:
            raise Injected("the process died") if "commit" in place else asyncio.CancelledError

    def end_lease(self, session, epoch):
        """End a lease without telling its holder."""
        row = self.rows[session]
        if row.owner and row.epoch == epoch:
            self.loop.call_later(_STALE_S, row.owner.notice_loss, epoch)
            row.epoch, row.owner = row.epoch + 1, None
            self.set_due(session, self.now())

    def set_due(self, session, when):
        row = self.rows[session]
        if row.alarm:
            row.alarm.cancel()
        row.wake_at, row.alarm = when, None
        if when is not None:
            delay_s = max(when - self.now(), 0.0) + self.random.choice((*_LATENCIES_S, _POLL_S))
            row.alarm = self.loop.call_later(delay_s, self._wake, session)

    def _wake(self, session):
        row = self.rows[session]
        if row.owner is None:
            row.epoch += 1
            row.owner = self.random.choice(self.replicas).host(session, row.epoch)
            row.owner.drive_if_owned()
        elif row.owner.session:
            row.owner.session.journal.catch_up_soon()
        else:
            self.set_due(session, self.now() + _POLL_S)


class Lease:
    """One replica's connection to the log. With an epoch it is the owner's; without, it carries commands."""

    def __init__(self, host, epoch):
        self.host, self.replica, self.cluster, self.epoch = host, host.replica, host.cluster, epoch
        self.row = self.cluster.rows.setdefault(host.session_id, Row())

    async def read(self, session, since_seq=0, limit=None):
        events = await self.cluster.log.read(session, since_seq, limit)
        await self.cluster.latency()
        return events

    async def load_snapshot(self, session, version):
        if snapshot := self.cluster.snapshots.get(session):
            self.cluster.history.snapshots_loaded += 1
        return snapshot

    async def save_snapshot(self, session, version, seq, data):
        epoch = self.epoch
        await self.cluster.latency()
        if epoch == self.row.epoch:
            self.cluster.snapshots[session] = data

    async def append(self, session, events, expected_head):
        cluster, epoch = self.cluster, self.epoch
        await cluster.latency()
        cluster.boundary(self.replica, session, "before a commit")
        self._fence(epoch)
        try:
            head = await cluster.log.append(session, events, expected_head)
        except CheckpointConflictError:
            cluster.history.faults["lost race", "command" if epoch is None else "owner"] += 1
            raise
        cluster.history.logs.setdefault(session, []).extend(await cluster.log.read(session, expected_head))
        if epoch is None:
            cluster.set_due(session, cluster.now())
            if self.row.owner is None and not self.replica.draining and cluster.random.random() < 0.5:
                self.row.epoch, self.row.owner = self.row.epoch + 1, self.host  # The command claims it.
                self.epoch = self.row.epoch
        cluster.on_commit(session, events)
        await cluster.latency()
        cluster.boundary(self.replica, session, "after a commit")
        return head

    async def release(self, session, head, wake_at):
        await self.cluster.latency()
        self.cluster.boundary(self.replica, session, "before the commit of a release")
        self._fence(self.epoch)
        if head != self.cluster.head(session):
            return False
        self.row.epoch, self.row.owner, self.epoch = self.row.epoch + 1, None, None
        self.cluster.set_due(session, wake_at)
        return True

    def _fence(self, epoch):
        if epoch not in (None, self.row.epoch):
            raise LeaseLost


class Replica:
    def __init__(self, cluster):
        self.cluster = cluster
        self.dead = self.draining = False
        self.open = {}  # A session is open while a command is using it or this replica owns it.
        self._hosts = []  # Those, and any that a newer claim has displaced.

    async def submit(self, session_id, command):
        host = self.open.get(session_id)
        if host is None or host.failed:
            host = self.host(session_id)
        host.users += 1
        try:
            return await (await host.loading).commands.submit(command)
        finally:
            host.users -= 1
            self.close_if_unused(host)

    def host(self, session_id, epoch=None):
        host = self.open[session_id] = SimulatedHost(self, session_id, epoch)
        self._hosts.append(host)
        return host

    def close_if_unused(self, host):
        if not (host.users or host.driving) and host in self._hosts:
            self._hosts.remove(host)
            host.session.abandon(Injected("closed"))
            if host.lease.epoch is not None:
                loop = self.cluster.loop
                loop.call_later(_LEASE_TTL_S, self.cluster.end_lease, host.session_id, host.lease.epoch)
            if self.open.get(host.session_id) is host:
                del self.open[host.session_id]

    def crash(self):
        self._retire()
        self.dead = True
        for host in self._hosts:
            if host.session:
                host.session.abandon(Injected("the process died"))

    async def drain(self):
        self._retire()
        self.draining = True
        for host in self._hosts:
            if host.session and host.driving:
                host.session.drain()
        await asyncio.sleep(_DRAIN_GRACE_S)
        self.crash()

    def _retire(self):
        replicas = self.cluster.replicas
        if self in replicas:
            replicas[replicas.index(self)] = Replica(self.cluster)


class SimulatedHost(Host):
    durable = True

    def __init__(self, replica, session_id, epoch):
        self.replica, self.cluster, self.session_id = replica, replica.cluster, session_id
        self.lease, self.session, self.shown = Lease(self, epoch), None, []
        self.users, self.driving = 0, False
        self.loading = self.cluster.loop.create_task(self._load())

    @property
    def failed(self):
        return self.session and self.session.journal.failure

    async def _load(self):
        self.session = await Session.open(self.session_id, self.lease, self)
        self.cluster.history.streams.append(Stream(self.session_id, self.session.state.seq, self.shown))
        if self.replica.dead:
            self.session.abandon(Injected("the process died"))
        return self.session

    def drive_if_owned(self):
        if self.lease.epoch is not None and not self.driving:
            self.driving = True
            self.cluster.spawn(self._own())

    def notice_loss(self, epoch):
        if self.session and self.lease.epoch == epoch:
            self.session.abandon(LeaseLost())

    async def _own(self):
        try:
            await self._drive_until_released(await self.loading)
        except (Injected, LeaseLost):
            pass
        except CheckpointConflictError:  # Fine for a stale owner that has read its successor's events.
            if self.lease.epoch == self.lease.row.epoch:
                raise
        finally:
            self.driving = False
            self.replica.close_if_unused(self)

    async def _drive_until_released(self, session):
        while True:
            if self.replica.draining:
                session.drain()
            session.drive()
            await session.until(lambda: session.at_rest)
            session.pause()
            wake_at = self.now() if self.replica.draining else wake_time(session.state)
            if await self.lease.release(session.id, session.journal.head, wake_at):
                self.cluster.history.released[session.id] = session
                return
            await session.journal.catch_up()

    def now(self):
        return self.cluster.now()

    def new_id(self):
        return f"{self.cluster.random.getrandbits(40):010x}"

    async def callback_url(self, plan, session_id, callback_id):
        return f"https://callbacks.test/{session_id}/{callback_id}"

    def plan_for(self, state):
        return self.cluster.agent.plan(durable=True)

    def show_events(self, events):
        self.shown += events
        self.drive_if_owned()

    def show_delta(self, delta):
        self.cluster.history.deltas.append((self.session_id, delta, self.cluster.head(self.session_id)))

    async def send(self, session_id, command):
        # As over a network, a command goes on its way even if its sender is cancelled or dies.
        sent = self.cluster.loop.create_future()

        async def deliver():
            await self.cluster.latency()
            try:
                await self.cluster.send(session_id, command)
                refusal = None
            except RefusedError as error:
                refusal = error
            if not sent.done():
                sent.set_result(refusal)

        self.cluster.spawn(deliver())
        if refusal := await sent:
            raise refusal
