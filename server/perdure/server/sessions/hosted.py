"""What the daemon is to one open session: its agent, its log, and the way to viewers and other sessions."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeAlias

from perdure.kernel import CallOffered, Delta, RefusedError, State, StoredEvent
from perdure.kernel.internal import Host, LeaseLost, Plan, Session, SessionCommand, Shortfall, describe
from perdure.server.agents import Agents
from perdure.server.callbacks import CallbackTarget
from perdure.server.sessions.budgets import Budgets
from perdure.server.sessions.slots import Slots
from perdure.storage import DatabaseUnavailableError
from perdure.storage.errors import ReadTooSlowError
from perdure.storage.replicas.lease import Lease

Key: TypeAlias = tuple[str, str]
"""A tenant and a session id."""

BeforeLoad: TypeAlias = Callable[[Lease], Awaitable[None]] | None

_RESEND_AFTER_S = 0.2
_LONE_DEATHS_UNREADABLE = 2  # After the first, a session is only read and stopped.


class RuntimeHandle(Protocol):
    agents: Agents
    budgets: Budgets
    slots: Slots
    show_delta: Callable[[Key, Delta], None]
    announce_offer: Callable[[Key, CallOffered], None]
    callback_url: Callable[[CallbackTarget], str]

    async def submit(self, key: Key, command: SessionCommand) -> int: ...
    def drive_if_owned(self, hosted: "Hosted") -> None: ...


class Hosted(Host):
    durable = True
    session: Session

    def __init__(self, runtime: RuntimeHandle, lease: Lease, before_load: BeforeLoad = None) -> None:
        self.tenant = lease.tenant
        self.key: Key = (lease.tenant, lease.session)
        self.lease = lease
        self.users = 0
        self.driven = False
        self.drained = False  # It is being handed over.
        self.broken = False  # It takes no more commands, and the next one opens the session afresh.
        self._runtime = runtime
        self._plan: Plan | None = None
        self._agent_is_gone = False
        self.loaded = asyncio.create_task(self._load(before_load))

    def plan_for(self, state: State) -> Plan:
        try:
            self._plan = self._runtime.agents.plan_for(state, driving=self.session.driving)
        except RefusedError:
            if not (self._plan and self.session.driving):
                raise
            # Its agent has gone from here in mid-run. Raising would lose results that are not yet committed.
            if not self._agent_is_gone:
                self._agent_is_gone = True
                asyncio.get_running_loop().call_soon(self.review_hand_over)  # Before a new job's first step.
        return self._plan

    def needs_second_person(self, state: State) -> bool:
        return self._runtime.agents.needs_second_person(state)

    def shares_budgets(self, state: State) -> bool:
        return self._runtime.budgets.apply_to(state.user)

    async def shortfall(self, state: State) -> Shortfall | None:
        return await self._runtime.budgets.shortfall(self.tenant, state.user)

    def look_for_agent(self) -> None:
        """Carry on if the agent is back while a hand-over still waits for a tool or a task to end."""
        if self._agent_is_gone and self.session.driving and not self._runtime.slots.draining:
            with contextlib.suppress(RefusedError):
                self._runtime.agents.agent_for(self.session.state)
                self._agent_is_gone = False
                self.review_hand_over()

    def review_hand_over(self) -> None:
        """Start handing the session over, or stop doing so, as things now stand."""
        if self._runtime.slots.excludes(self.lease) or self._agent_is_gone:
            self.drained = True
            self.session.drain()
        elif self.drained and self.session.driving:
            self.drained = False
            self.session.stop_draining()

    def show_events(self, events: Sequence[StoredEvent]) -> None:
        """Viewers hear of commits from the database. Here one may mean that a command claimed the session."""
        self._runtime.drive_if_owned(self)

    def announce_offer(self, offer: CallOffered) -> None:
        self._runtime.announce_offer(self.key, offer)

    def show_delta(self, delta: Delta) -> None:
        self._runtime.show_delta(self.key, delta)

    async def callback_url(self, plan: Plan, session_id: str, callback_id: str) -> str:
        return self._runtime.callback_url(CallbackTarget(self.tenant, session_id, callback_id))

    async def send(self, session_id: str, command: SessionCommand) -> None:
        """A transient fault is waited out, since raising it would stop this session too."""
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

    def abandon(self, why: str) -> None:
        """Stop at once, as a crash would. Commands under way are tried again."""
        self.broken = True
        if self.ready:
            self.session.abandon(LeaseLost(why))

    async def _load(self, before_load: BeforeLoad) -> None:
        try:
            if before_load:
                await before_load(self.lease)
            if self.lease.lone_deaths >= _LONE_DEATHS_UNREADABLE:
                raise RuntimeError("its daemon keeps dying while it reads it")
            self.session = await Session.open(self.lease.session, self.lease, self)
        except BaseException as error:
            self.broken = True
            if isinstance(error, DatabaseUnavailableError) or not isinstance(error, Exception):
                raise
            remedy = "Fork it from an earlier event, or delete it; `perdure doctor` checks every log."
            if isinstance(error, ReadTooSlowError):
                remedy = "Any work that it has is tried again. If this lasts, raise the statement_timeout."
            problem = f"session {self.key[1]!r} cannot be read ({describe(error)}). {remedy}"
            raise RefusedError("state", problem) from error
        if self.broken:
            self.abandon("the session was taken over while it was being read")
