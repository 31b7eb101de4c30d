"""The sessions that are open on this replica: each is opened for a command or a claim, and closed after.

A session is open only while a call is using it or this replica owns it. One that waits is just rows.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Callable
from typing import TypeAlias

from perdure.kernel import (
    CallOffered,
    CheckpointConflictError,
    Delta,
    Diagnostic,
    RefusedError,
    SessionCreated,
    State,
)
from perdure.kernel.internal import Answer, Cancel, LeaseLost, Log, Send, SendSignal, Session, SessionCommand
from perdure.machine.logs import get_logger
from perdure.server.access import DEFAULT_TENANT
from perdure.server.agents import Agents
from perdure.server.callbacks import CallbackTarget
from perdure.server.config import Config
from perdure.server.failures import reported
from perdure.server.hints import Hints
from perdure.server.sessions.budgets import Budgets
from perdure.server.sessions.changes import Changes
from perdure.server.sessions.driver import Driver
from perdure.server.sessions.hosted import BeforeLoad, Hosted, Key
from perdure.server.sessions.slots import Slots
from perdure.storage import DatabaseUnavailableError, StorageError
from perdure.storage.errors import WriteTooLargeError
from perdure.storage.queries.hosting import is_hosted, missing_agent
from perdure.storage.replicas.lease import Lease
from perdure.storage.replicas.notifier import Notice
from perdure.storage.replicas.replica import Replica

Check: TypeAlias = Callable[[Session], object] | None

_SUBMIT_TRIES = 5

log = get_logger()


class _ChangedHandsError(DatabaseUnavailableError):
    """A session was released or taken over in the middle of a call, which may be made again."""


class Runtime:
    callback_url: Callable[[CallbackTarget], str]  # The daemon sets this.

    def __init__(self, replica: Replica, agents: Agents, changes: Changes, config: Config) -> None:
        self.replica = replica
        self.agents = agents
        self.changes = changes
        self.budgets = Budgets(replica.database, config)
        self.slots = Slots(config.server.max_sessions)
        self.slots.shared = _issues_for_other_tenants(config)
        self.work = Hints[None](config.server.poll_interval_s)  # That there may be sessions to claim.
        self.driver = Driver(replica, agents, changes, self.work)
        self.show_delta: Callable[[Key, Delta], None] = lambda key, delta: None
        self.announce_offer: Callable[[Key, CallOffered], None] = lambda key, offer: None
        self.on_takeover: list[Callable[[Key], object]] = []
        self._drain_s = config.server.drain_s
        self._open: dict[Key, Hosted] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        replica.on_lost = lambda: self.abandon_all("this replica's lease ran out")

    # Commands

    async def submit(self, key: Key, command: SessionCommand, check: Check = None) -> int:
        """Commit a command and return its first event's seq. `check` may refuse it first."""
        for _ in range(_SUBMIT_TRIES):
            try:
                async with self.replica.database.health.guard(writes=True), self.open(key) as hosted:
                    agent = await self._agent_of(hosted.session, command)
                    if check:
                        check(hosted.session)
                    crowded = agent in self.agents.names and not self._may_claim(hosted)
                    hosted.lease.wants_claim = agent in self.agents.names and not crowded
                    seq = await hosted.session.commands.submit(command)
                    if crowded:  # A slot may have come free while the command was being committed.
                        self.work.wake()
                    if (
                        seq
                        and agent not in self.agents.names
                        and isinstance(command, Send | Answer | Cancel | SendSignal)
                    ):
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
        return hosted.session if hosted and hosted.driven and hosted.ready else None

    @property
    def open_sessions(self) -> list[Hosted]:
        return [hosted for hosted in self._open.values() if hosted.usable]

    @property
    def owned(self) -> int:
        return len(self._tasks)

    @property
    def driven_sessions(self) -> list[Hosted]:
        return [hosted for hosted in self._open.values() if hosted.driven and hosted.ready]

    def adopt(self, lease: Lease, before_load: BeforeLoad) -> None:
        """Run a session that has just been claimed."""
        key = (lease.tenant, lease.session)
        self.abandon(key, "the session was claimed anew")
        hosted = self._open[key] = Hosted(self, lease, before_load)
        self.drive_if_owned(hosted)
        self.changes.announce(Notice(*key, 1, listing_changed=True))  # It is no longer queued.

    def drive_if_owned(self, hosted: Hosted) -> None:
        if (lease := hosted.lease).epoch is None or hosted.driven or not hosted.usable:
            return
        hosted.driven = True
        self.slots.reserved.discard(lease)
        self.slots.running[lease.tenant] += 1
        if lease.was_asleep:
            self.slots.woken.add(lease)
        # It runs apart from the context of whichever call woke it.
        self._tasks.add(task := asyncio.create_task(self._drive(hosted), context=contextvars.Context()))
        task.add_done_callback(self._tasks.discard)
        if lease.takeovers:
            log.info("session taken over", tenant=lease.tenant, session=lease.session, tries=lease.takeovers)
            for listener in self.on_takeover:
                listener(hosted.key)

    def review_hand_overs(self) -> None:
        for hosted in self.driven_sessions:
            hosted.review_hand_over()

    async def _drive(self, hosted: Hosted) -> None:
        try:
            await self.driver.drive(hosted)
        finally:
            hosted.driven = False
            self.slots.running[hosted.tenant] -= 1
            self.slots.woken.discard(hosted.lease)
            if hosted.users and hosted.usable and hosted.lease.wants_claim:
                self.slots.reserved.add(hosted.lease)
            self._close_if_unused(hosted)
        self.drive_if_owned(hosted)

    def _may_claim(self, hosted: Hosted) -> bool:
        """Whether a command may claim the session. One that is owned may be on the point of release."""
        return (hosted.driven or self.slots.reserve(hosted.lease)) and not self.slots.excludes(hosted.lease)

    def _close_if_unused(self, hosted: Hosted) -> None:
        if hosted.users or hosted.driven or (hosted.usable and hosted.lease.epoch is not None):
            return
        if self._open.get(hosted.key) is hosted:
            del self._open[hosted.key]
        self.slots.reserved.discard(hosted.lease)
        if self.slots.ran_out:
            self.work.wake()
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
        self.slots.shared |= _issues_for_other_tenants(config)
        self.budgets.configure(config)
        self.work.wake()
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
        self.slots.draining = True
        self.review_hand_overs()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._drain_s):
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


def _issues_for_other_tenants(config: Config) -> bool:
    """Such a tenant may have no token, by which its share of the slots would be kept for it."""
    return any(table.tenant_claim or table.tenant != DEFAULT_TENANT for table in config.auth.values())
