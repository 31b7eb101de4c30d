"""The sessions that are open on this replica: commands going in, and ownership coming and going.

A session is open only while a call is using it or this replica owns it. One that waits is just rows.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

import structlog

from perdure.kernel.commands import SessionCommand
from perdure.kernel.errors import CheckpointConflictError, LeaseLost, RefusedError
from perdure.kernel.events import Delta
from perdure.kernel.session import Session
from perdure.kernel.state import State
from perdure.server.agents import Agents
from perdure.server.changes import Changes, pause
from perdure.server.config import Config
from perdure.server.hosted import Hosted, Key
from perdure.storage import DatabaseUnavailableError, Lease, Notice, Replica, StorageError
from perdure.storage.positions import positions

_CLAIM_BATCH = 100
_CLAIM_PAUSE_S = 0.02  # Others' notices prompt a claim at most this often.
_SUBMIT_TRIES = 5

log = structlog.get_logger()


class Runtime:
    def __init__(self, replica: Replica, agents: Agents, changes: Changes, config: Config) -> None:
        self.replica = replica
        self.agents = agents
        self.changes = changes
        self.draining = False
        self.show_delta: Callable[[Key, Delta], None] = lambda key, delta: None
        self.on_release: list[Callable[[Key], object]] = []
        self.on_takeover: list[Callable[[Key], object]] = []
        self._settings = config.server
        self._open: dict[Key, Hosted] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._look_for_work = asyncio.Event()
        self._left_work_behind = False
        replica.on_lost = lambda: self.abandon_all("this replica's lease ran out")
        changes.listen_to_others(self._on_notice)

    # Commands

    async def submit(
        self, key: Key, command: SessionCommand, check: Callable[[Session], object] | None = None
    ) -> int:
        """Commit a command and return its first event's seq. `check` may refuse it first."""
        for _ in range(_SUBMIT_TRIES):
            try:
                async with self.open(key) as hosted:
                    agent = await self._agent_of(hosted.session, command)
                    if check:
                        check(hosted.session)
                    hosted.lease.wants_claim = agent in self.agents.names and self._room() > 0
                    return await hosted.session.commands.submit(command)
            except (LeaseLost, CheckpointConflictError):
                continue  # It changed hands meanwhile. A command that did land is known by its id.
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
        finally:
            hosted.users -= 1
            self._close_if_unused(hosted)

    async def _agent_of(self, session: Session, command: SessionCommand) -> str:
        if session.state.seq == 0 and command.creates:
            return self.agents.resolve(command.creates.agent)
        if session.state.seq == 0 and not await session.journal.catch_up():
            raise no_such_session(session.id)
        return _hosted_agent(session.id, session.state)

    # Ownership

    def driven(self, key: Key) -> Session | None:
        """The session, if this replica is running it."""
        hosted = self._open.get(key)
        return hosted.session if hosted and hosted.driver and hosted.ready else None

    @property
    def owned(self) -> int:
        return len(self._tasks)

    async def keep_claiming(self) -> None:
        """Take the sessions that are due and have no live owner, and poll for what notices missed."""
        loop, poll_at = asyncio.get_running_loop(), 0.0
        while not self.draining:
            with contextlib.suppress(StorageError):  # Health reports it, and the next round tries again.
                await self._claim()
                if loop.time() >= poll_at:
                    poll_at = loop.time() + self._settings.poll_interval_s
                    await self._poll_owned()
            await asyncio.sleep(_CLAIM_PAUSE_S)
            await pause(self._look_for_work, self._settings.poll_interval_s)

    async def _claim(self) -> None:
        while (wanted := min(self._room(), _CLAIM_BATCH)) > 0:
            leases = await self.replica.claim(self.agents.names, wanted)
            for lease in leases:
                self._adopt(lease)
            if len(leases) < wanted:
                self._left_work_behind = False
                return
        self._left_work_behind = True

    def _adopt(self, lease: Lease) -> None:
        key = (lease.tenant, lease.session)
        self.abandon(key, "the session was claimed anew")
        if lease.takeovers:
            log.info("session taken over", tenant=lease.tenant, session=lease.session, tries=lease.takeovers)
            for listener in self.on_takeover:
                listener(key)
        hosted = self._open[key] = Hosted(self, lease)
        hosted.drive_if_owned()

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
        if notice and notice.head == 0:
            self.abandon((notice.tenant, notice.session), "the session was deleted")
        elif notice and session and notice.head > session.journal.head:
            session.journal.catch_up_soon()
        if notice is None or notice.listing_changed:
            self._look_for_work.set()

    def _room(self) -> int:
        room = 0 if self.draining else self._settings.max_sessions - self.owned
        self._left_work_behind |= room <= 0
        return room

    def start(self, driver: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a session's driver, apart from the context of whichever call woke it."""
        task = asyncio.create_task(driver, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def on_released(self, hosted: Hosted) -> None:
        self._close_if_unused(hosted)
        for listener in self.on_release:
            listener(hosted.key)
        if self._left_work_behind:
            self._look_for_work.set()

    def _close_if_unused(self, hosted: Hosted) -> None:
        if hosted.users or hosted.driver or (hosted.usable and hosted.lease.epoch is not None):
            return
        if self._open.get(hosted.key) is hosted:
            del self._open[hosted.key]
        if not hosted.ready:
            hosted.loaded.cancel()
        elif hosted.session.journal.settled:
            hosted.broken = True
        else:  # Its caller has gone. If the command lands, the session is due and will be claimed.
            hosted.abandon("the call was cancelled")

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
        for key in self._open:
            if session := self.driven(key):
                session.drain()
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
