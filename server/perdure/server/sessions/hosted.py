"""One session that is open on this replica: the kernel's session, its lease, and the daemon as its host."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import structlog

from perdure.kernel import Delta, ErrorEvent, RefusedError, State, StoredEvent
from perdure.kernel.internal import (
    Cancel,
    Host,
    LeaseLost,
    Log,
    Plan,
    Session,
    SessionCommand,
    describe,
    wake_time,
)
from perdure.server.failures import reported
from perdure.server.sessions.crash_loops import Progress
from perdure.storage import DatabaseUnavailableError, StorageError
from perdure.storage.erasure import is_orphan
from perdure.storage.replicas.lease import Lease
from perdure.storage.replicas.notifier import Notice

if TYPE_CHECKING:
    from perdure.server.sessions.runtime import Runtime

Key: TypeAlias = tuple[str, str]
"""A tenant and a session id."""

_RESEND_AFTER_S = 0.2
_LEFT_TO_NEWER_S = 10.0  # In a rolling upgrade, the next to claim a session may know its new events.
_LONE_DEATHS_UNREADABLE = 2  # After the first, a session is only read and stopped.

log = structlog.get_logger()


class Hosted(Host):
    durable = True
    session: Session

    def __init__(self, runtime: Runtime, lease: Lease) -> None:
        self.tenant = lease.tenant
        self.key: Key = (lease.tenant, lease.session)
        self.lease = lease
        self.users = 0
        self.driver: asyncio.Task[None] | None = None
        self.broken = False  # It takes no more commands, and the next one opens the session afresh.
        self._runtime = runtime
        self._plan: Plan | None = None
        self._agent_is_gone = False
        self._drained = False
        self.loaded = asyncio.create_task(self._load())

    def plan_for(self, state: State) -> Plan:
        try:
            self._plan = self._runtime.agents.plan_for(state, driving=self.session.driving)
        except RefusedError:
            if not (self._plan and self.session.driving):
                raise
            # Its agent has gone from here in mid-run. Raising would lose results that are not yet committed.
            if not self._agent_is_gone:
                self._agent_is_gone = True
                asyncio.get_running_loop().call_soon(self.drain_or_carry_on)  # Before a new job's first step.
        return self._plan

    def look_for_agent(self) -> None:
        """Carry on if the agent is back while a hand-over still waits for a tool or a task to end."""
        if self._agent_is_gone and self.session.driving and not self._runtime.draining:
            with contextlib.suppress(RefusedError):
                self._runtime.agents.agent_for(self.session.state)
                self._agent_is_gone = False
                self.drain_or_carry_on()

    def drain_or_carry_on(self) -> None:
        """Start handing the session over, or stop doing so, as things now stand."""
        if self._handing_over:
            self._drained = True
            self.session.drain()
        elif self._drained and self.session.driving:
            self._drained = False
            self.session.stop_draining()

    def show_events(self, events: Sequence[StoredEvent]) -> None:
        """Viewers hear of commits from the database. Here one may mean that a command claimed the session."""
        self.drive_if_owned()

    def show_delta(self, delta: Delta) -> None:
        self._runtime.show_delta(self.key, delta)

    async def send(self, session_id: str, command: SessionCommand) -> None:
        """A fault that will pass is waited out, since raising it would stop this session too."""
        while True:
            try:
                await self._runtime.submit((self.tenant, session_id), command)
                return
            except DatabaseUnavailableError:
                await asyncio.sleep(_RESEND_AFTER_S)

    @property
    def ready(self) -> bool:
        return hasattr(self, "session")

    @property
    def usable(self) -> bool:
        return not self.broken and not (self.ready and self.session.journal.failure)

    @property
    def _handing_over(self) -> bool:
        return self._runtime.turns_away(self) or self._agent_is_gone

    def drive_if_owned(self) -> None:
        if self.lease.epoch is not None and self.driver is None and self.usable:
            self.driver = self._runtime.start(self.tenant, self._own())
            self._runtime.on_claimed(self)

    def abandon(self, why: str) -> None:
        """Stop at once, as a crash would. Commands under way are tried again."""
        self.broken = True
        if self.ready:
            self.session.abandon(LeaseLost(why))

    async def _load(self) -> None:
        try:
            await self._runtime.isolate_if_due(self)
            if self.lease.lone_deaths >= _LONE_DEATHS_UNREADABLE:
                raise RuntimeError("its daemon keeps dying while it reads it")
            self.session = await Session.open(self.lease.session, self.lease, self)
        except BaseException as error:
            self.broken = True
            if isinstance(error, DatabaseUnavailableError) or not isinstance(error, Exception):
                raise
            remedy = "Fork it from an earlier event, or delete it; `perdure doctor` checks every log."
            problem = f"session {self.key[1]!r} cannot be read ({describe(error)}). {remedy}"
            raise RefusedError("state", problem) from error
        if self.broken:
            self.abandon("the session was taken over while it was being read")

    async def _own(self) -> None:
        structlog.contextvars.bind_contextvars(tenant=self.tenant, session=self.lease.session)
        try:
            try:
                await self._drive_until_released()
            except (LeaseLost, asyncio.CancelledError):
                raise
            except BaseException as error:  # Whatever a tool or a middleware saw fit to raise.
                await self._give_up(error)
        except (LeaseLost, StorageError) as loss:
            self.abandon(str(loss))
            self._runtime.replica.disown(self.lease)
            self.lease.epoch = None
            log.warning("session lost", reason=str(loss))
        finally:
            self.driver = None
            self._runtime.on_released(self)
        self.drive_if_owned()

    async def _drive_until_released(self) -> None:
        await self.loaded
        session = self.session
        await self._erase_if_orphaned()
        if self.lease.takeovers:
            self.lease.is_progress = Progress(session).is_in
        if self.lease.lone_deaths:
            self._stop_its_work()
        while True:
            self.drain_or_carry_on()
            session.drive()
            self.drain_or_carry_on()  # A hand-over that was called off ends only once the session is driven.
            await session.until(lambda: session.at_rest)
            session.pause()
            # This is a compare-and-swap, so a command that has just landed is never left unnoticed.
            wake_at = self.now() if self._drained else wake_time(session.state)
            if await self.lease.release(session.journal.head, wake_at):
                break
            await session.journal.catch_up()
        if self._drained:
            self._runtime.changes.announce(Notice(*self.key, session.journal.head, listing_changed=True))

    async def _erase_if_orphaned(self) -> None:
        """A subagent's first events can land just after its parent was erased with all that it knew of."""
        state = self.session.state
        ancestors = state.created.ancestors if state.created else ()
        has_begun = state.last_done or (state.run and state.run.turns)
        if (
            ancestors
            and not has_begun
            and await is_orphan(self._runtime.replica.database, self.tenant, ancestors)
        ):
            await self._runtime.erase(self.key)
            raise LeaseLost("its parent was deleted")

    def _stop_its_work(self) -> None:
        cause = (
            f"stopped because its daemon died {self.lease.takeovers} times in a row while running it, "
            "at least once with no other session running"
        )
        tools = sorted({each.call.name for each in self.session.state.calls.values() if each.started})
        cause += f"; it was calling {', '.join(tools)}" if tools else ""
        log.warning("session keeps killing its daemon", deaths=self.lease.takeovers, tools=tools)
        self.session.commands.post(Log(ErrorEvent(cause, "CrashLoop")))
        for task_id in list(self.session.state.tasks):
            self.session.commands.post(Cancel(task_id, cause))

    async def _give_up(self, error: BaseException) -> None:
        """One bad session must not touch another, nor be claimed over and over."""
        self.abandon(describe(error))
        elsewhere = self.ready and self.session.state.agent not in self._runtime.agents.names
        if elsewhere and await self.lease.release(None, self.now()):
            return  # It was switched to an agent that another replica has.
        wake_at = self.now() + _LEFT_TO_NEWER_S if self.ready and self.session.state.unknown_seq else None
        await self.lease.stop(describe(error), wake_at)  # This raises if another has taken over.
        is_expected = isinstance(error, RefusedError | StorageError)
        log.error("session stopped", problem=describe(error), exc_info=not is_expected)
        self._runtime.changes.announce(Notice(*self.key, 1, listing_changed=True))
        if self.ready and isinstance(error, StorageError):  # A short write may work, and tells whoever waits.
            once_a_run = f"unstored-{self.session.state.runs}"  # Its end may be refused too.
            with reported("ending a run that cannot be stored", RefusedError):
                await self.send(self.key[1], Log(ErrorEvent(str(error), type(error).__name__), id=once_a_run))
