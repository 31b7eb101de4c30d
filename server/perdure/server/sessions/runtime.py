"""The sessions that are open on this replica: commands going in, and ownership coming and going.

A session is open only while a call is using it or this replica owns it. One that waits is just rows.
"""

import asyncio
import contextlib
import contextvars
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

import structlog

from perdure.kernel import CheckpointConflictError, Delta, Diagnostic, RefusedError, SessionCreated, State
from perdure.kernel.internal import Answer, Cancel, LeaseLost, Log, Send, Session, SessionCommand
from perdure.server.access import DEFAULT_TENANT
from perdure.server.agents import Agents
from perdure.server.config import Config
from perdure.server.failures import reported
from perdure.server.sessions import shares
from perdure.server.sessions.changes import Changes, pause
from perdure.server.sessions.crash_loops import EMPTYING_S, Suspects
from perdure.server.sessions.hosted import Hosted, Key
from perdure.storage import DatabaseUnavailableError, StorageError
from perdure.storage.commits.takeovers import TAKEOVERS_TRUSTED
from perdure.storage.errors import WriteTooLargeError
from perdure.storage.queries.hosting import announce_agents, is_hosted, missing_agent
from perdure.storage.queries.tokens import has_other_tenants
from perdure.storage.replicas.lease import Lease
from perdure.storage.replicas.notifier import Notice
from perdure.storage.replicas.positions import positions
from perdure.storage.replicas.replica import Replica

_CLAIM_BATCH = 100
_CLAIM_PAUSE_S = 0.02  # Others' notices prompt a claim at most this often.
_TRIAL_POLL_S = 0.1
_SUBMIT_TRIES = 5

log = structlog.get_logger()


class _ChangedHandsError(DatabaseUnavailableError):
    """A session was released or taken over in the middle of a call, which may be made again."""


class Runtime:
    erase: Callable[[Key], Awaitable[object]]  # The eraser sets this.

    def __init__(self, replica: Replica, agents: Agents, changes: Changes, config: Config) -> None:
        self.replica = replica
        self.agents = agents
        self.changes = changes
        self.draining = False
        self.show_delta: Callable[[Key, Delta], None] = lambda key, delta: None
        self.on_takeover: list[Callable[[Key], object]] = []
        self._settings = config.server
        self._open: dict[Key, Hosted] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._owned_by_tenant = Counter[str]()
        self._shared = False  # Whether there is more than one tenant. A sole tenant may take every place.
        self._look_for_work = asyncio.Event()
        self._left_work_behind = False
        self._promised: set[Hosted] = set()  # Their commands may claim them, so each holds a place.
        self._being_claimed = 0
        self._suspects = Suspects()
        self._suspects_due = False
        self._poll_at = 0.0
        self._announced: tuple[int, tuple[str, ...]] | None = None
        replica.on_lost = lambda: self.abandon_all("this replica's lease ran out")
        changes.listen_to_others(self._on_notice)

    # Commands

    async def submit(
        self, key: Key, command: SessionCommand, check: Callable[[Session], object] | None = None
    ) -> int:
        """Commit a command and return its first event's seq. `check` may refuse it first."""
        for _ in range(_SUBMIT_TRIES):
            try:
                async with self.replica.database.health.guard(writes=True), self.open(key) as hosted:
                    agent = await self._agent_of(hosted.session, command)
                    if check:
                        check(hosted.session)
                    crowded = agent in self.agents.names and not self._hold_place(hosted)
                    hosted.lease.wants_claim = agent in self.agents.names and not crowded
                    seq = await hosted.session.commands.submit(command)
                    if crowded:  # A place may have come free while the command was being committed.
                        self._look_for_work.set()
                    if seq and agent not in self.agents.names and isinstance(command, Send | Answer | Cancel):
                        await self._warn_if_stuck(hosted.session, agent)
                    return seq
            except _ChangedHandsError:
                continue  # A command that did land is known by its id.
            except WriteTooLargeError as error:
                raise RefusedError("limit", str(error)) from None
        raise DatabaseUnavailableError(f"session {key[1]!r} keeps changing hands; try again")

    @contextlib.asynccontextmanager
    async def open(self, key: Key) -> AsyncIterator[Hosted]:
        hosted = self._open.get(key)
        if hosted is None or not hosted.usable:
            hosted = self._open[key] = Hosted(self, self.replica.lease(*key))
        hosted.users += 1
        try:
            if not hosted.loaded.done():
                await asyncio.wait([hosted.loaded])
            hosted.loaded.result()
            yield hosted
        except (LeaseLost, CheckpointConflictError):
            raise _ChangedHandsError(f"session {key[1]!r} has just changed hands; try again") from None
        finally:
            hosted.users -= 1
            self._close_if_unused(hosted)

    async def _warn_if_stuck(self, session: Session, agent: str) -> None:
        """The command is in the log, but its sender would wait for ever and never hear why."""
        with reported("warning of a stuck session", StorageError, CheckpointConflictError, RefusedError):
            if not await is_hosted(self.replica.database, agent):
                stuck = Diagnostic(f"This session cannot go on: {missing_agent(agent)}", "stuck", "warning")
                await session.commands.submit(Log(stuck))

    async def _agent_of(self, session: Session, command: SessionCommand) -> str:
        first = command.creates or (isinstance(command, Log) and command.event)
        if session.state.seq == 0 and isinstance(first, SessionCreated):
            return self.agents.resolve(first.agent)
        if session.state.seq == 0:
            await session.journal.catch_up()
        if session.state.seq == 0:
            raise no_such_session(session.id)
        return _hosted_agent(session.id, session.state)

    # Ownership

    def driven(self, key: Key) -> Session | None:
        """The session, if this replica is running it."""
        hosted = self._open.get(key)
        return hosted.session if hosted and hosted.driver and hosted.ready else None

    @property
    def open_sessions(self) -> list[Hosted]:
        return [hosted for hosted in self._open.values() if hosted.usable]

    @property
    def owned(self) -> int:
        return len(self._tasks)

    async def keep_claiming(self) -> None:
        """Take the sessions that are due and have no live owner, and poll for what notices missed."""
        loop = asyncio.get_running_loop()
        while True:
            if polling := loop.time() >= self._poll_at:
                self._poll_at = loop.time() + self._settings.poll_interval_s
            with reported("claiming sessions", StorageError):
                await self._announce_agents()
                self._left_work_behind = False
                self._suspects_due |= polling or self._suspects.on_trial
                if polling and not self._shared:
                    self._shared |= await has_other_tenants(self.replica.database, DEFAULT_TENANT)
                await self._claim_suspects()
                while await self._claim_trusted():
                    pass
                if polling:
                    await self._poll_owned()
            await asyncio.sleep(_CLAIM_PAUSE_S)
            wait_s = _TRIAL_POLL_S if self._suspects.on_trial else self._poll_at - loop.time()
            await pause(self._look_for_work, wait_s)

    async def _announce_agents(self) -> None:
        """After a start, a reload, or joining again under a new id."""
        if (current := (self.replica.id, self.agents.names)) != self._announced:
            await announce_agents(self.replica.database, *current)
            self._announced = current

    async def _claim_suspects(self) -> None:
        """They go first, while a daemon that has just restarted has nothing else to run."""
        await self._suspects.end_trials()
        if self._suspects_due and self._room() > 0:
            for places, takeovers_min, takeovers_max in self._suspects.vacancies():
                await self._claim(places, takeovers_max, takeovers_min=takeovers_min)
            self._suspects_due = False

    async def _claim_trusted(self) -> bool:
        if not self._shared:
            return await self._claim(_CLAIM_BATCH, TAKEOVERS_TRUSTED)
        held = self._owned_by_tenant + Counter(hosted.tenant for hosted in self._promised)
        places, barred, served = shares.offer(held, self._room(), self._settings.max_sessions)
        self._left_work_behind |= bool(barred)
        return await self._claim(min(places, _CLAIM_BATCH), TAKEOVERS_TRUSTED, barred=barred, served=served)

    async def _claim(self, count: int, takeovers_max: int | None, **choice: Any) -> bool:
        """Claim up to `count` sessions, as room allows, and return whether there may be more."""
        if (wanted := min(self._room(), count)) <= 0:
            return False
        self._being_claimed = wanted
        try:
            leases = await self.replica.claim(self.agents.names, wanted, takeovers_max, **choice)
        finally:
            self._being_claimed = 0
        for lease in leases:
            self._adopt(lease)
        return wanted == len(leases)

    def _adopt(self, lease: Lease) -> None:
        key = (lease.tenant, lease.session)
        self.abandon(key, "the session was claimed anew")
        self._suspects.add(lease)
        hosted = self._open[key] = Hosted(self, lease)
        hosted.drive_if_owned()
        self.changes.announce(Notice(*key, 1, listing_changed=True))  # It is no longer queued.

    async def isolate_if_due(self, hosted: Hosted) -> None:
        """If this suspect is to run alone, hand the other sessions over first."""
        if self._suspects.isolated is not hosted.lease:
            return
        log.warning("running a session alone", tenant=hosted.tenant, session=hosted.lease.session)
        self._drain_or_carry_on()
        deadline = asyncio.get_running_loop().time() + EMPTYING_S
        while not (alone := self.owned == 1 and not self._promised):
            if asyncio.get_running_loop().time() > deadline:
                log.warning("other sessions' tools have not ended, so they run on", sessions=self.owned - 1)
                break
            await asyncio.sleep(_CLAIM_PAUSE_S)
        await self._suspects.begin_isolation(hosted.lease, alone=alone)
        self._drain_or_carry_on()

    def turns_away(self, hosted: Hosted) -> bool:
        """Whether this replica must leave the session to others, for now or for good."""
        return self.draining or self._suspects.isolated not in (None, hosted.lease)

    def _drain_or_carry_on(self) -> None:
        for hosted in list(self._open.values()):
            if hosted.driver and hosted.ready:
                hosted.drain_or_carry_on()

    async def _poll_owned(self) -> None:
        owned = [(h, h.lease.epoch) for h in self._open.values() if h.driver and h.ready]
        found = await positions(self.replica.database, [hosted.key for hosted, _ in owned])
        for hosted, epoch in owned:
            position = found.get(hosted.key)
            if hosted.lease.epoch != epoch or not hosted.session.driving:
                continue
            if position is None or position.epoch != epoch:
                hosted.abandon("the session was deleted or taken over")
            elif position.head > hosted.session.journal.head:
                hosted.session.journal.catch_up_soon()

    def _on_notice(self, notice: Notice | None) -> None:
        session = notice and self.driven((notice.tenant, notice.session))
        if notice and session and notice.head == 0:
            self._poll_at = 0.0  # It was erased, but ours may be a new session with its id. A poll can tell.
        elif notice and session and notice.head > session.journal.head:
            session.journal.catch_up_soon()
        if notice is None or notice.listing_changed:
            self._look_for_work.set()

    def _room(self) -> int:
        taken = self.owned + len(self._promised) + self._being_claimed
        room = 0 if self.draining or self._suspects.isolated else self._settings.max_sessions - taken
        self._left_work_behind |= room <= 0
        return room

    def _hold_place(self, hosted: Hosted) -> bool:
        """Whether a command may claim the session. One that is owned may be on the point of release."""
        if hosted not in self._promised and not hosted.driver and self._room_for(hosted.tenant) > 0:
            self._promised.add(hosted)
        return not self.turns_away(hosted) and (hosted.driver is not None or hosted in self._promised)

    def _room_for(self, tenant: str) -> int:
        self._shared |= tenant != DEFAULT_TENANT
        if not self._shared:
            return self._room()
        held = self._owned_by_tenant[tenant] + sum(hosted.tenant == tenant for hosted in self._promised)
        # A claim that is under way may bring only this tenant's sessions.
        share = shares.share_of(held + self._being_claimed, self._room(), self._settings.max_sessions)
        self._left_work_behind |= not share
        return share

    def start(self, tenant: str, driver: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a session's driver, apart from the context of whichever call woke it."""

        def give_place_back(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            self._owned_by_tenant[tenant] -= 1

        task = asyncio.create_task(driver, context=contextvars.Context())
        self._tasks.add(task)
        self._owned_by_tenant[tenant] += 1
        task.add_done_callback(give_place_back)
        return task

    def on_claimed(self, hosted: Hosted) -> None:
        self._promised.discard(hosted)
        if (lease := hosted.lease).takeovers:
            log.info("session taken over", tenant=lease.tenant, session=lease.session, tries=lease.takeovers)
            for listener in self.on_takeover:
                listener(hosted.key)

    def on_released(self, hosted: Hosted) -> None:
        if hosted.users and hosted.usable and hosted.lease.wants_claim:
            self._promised.add(hosted)
        self._close_if_unused(hosted)

    def _close_if_unused(self, hosted: Hosted) -> None:
        if hosted.users or hosted.driver or (hosted.usable and hosted.lease.epoch is not None):
            return
        if self._open.get(hosted.key) is hosted:
            del self._open[hosted.key]
        self._promised.discard(hosted)
        if self._left_work_behind:
            self._look_for_work.set()
        if not hosted.ready:
            hosted.loaded.cancel()
        elif hosted.session.journal.settled:
            hosted.broken = True
        else:  # Its caller has gone. If the command lands, the session is due and will be claimed.
            hosted.abandon("the call was cancelled")
        if hosted.ready:
            hosted.session.close()

    async def reload(self, config: Config) -> None:
        await self.agents.reload(config)
        self._look_for_work.set()
        for hosted in list(self._open.values()):
            hosted.look_for_agent()

    # Leaving

    def abandon(self, key: Key, why: str) -> None:
        if hosted := self._open.pop(key, None):
            hosted.abandon(why)

    def abandon_all(self, why: str) -> None:
        for key in list(self._open):
            self.abandon(key, why)

    async def drain(self) -> None:
        """Take no more work, and hand each session over as soon as its running tools have ended."""
        self.draining = True
        self._drain_or_carry_on()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_s):
                while self._tasks:
                    await asyncio.wait(self._tasks)

    async def stop(self) -> None:
        if self._tasks:
            log.warning("leaving sessions with work under way", sessions=len(self._tasks))
        self.abandon_all("the daemon is stopping")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


def no_such_session(session: str) -> RefusedError:
    return RefusedError("not_found", f"there is no session {session!r}; `perdure sessions` lists them")


def _hosted_agent(session: str, state: State) -> str:
    if not state.agent:
        raise RefusedError("state", f"session {session!r} belongs to a library's agent, and can only be read")
    return state.agent
