"""The library's host: runs an agent's sessions in this process, for the caller that is iterating."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple

from perdure.kernel.core.commands import SessionCommand
from perdure.kernel.core.state import State
from perdure.kernel.core.waits import wake_time
from perdure.kernel.events import AgentEvent, Delta, Event, StoredEvent, WaitOpened
from perdure.kernel.interfaces.strategies import Checkpointer
from perdure.kernel.log.checkpointer import read_page
from perdure.kernel.runtime.host import Host
from perdure.kernel.runtime.parts import Until
from perdure.kernel.runtime.plan import Plan
from perdure.kernel.runtime.session import Session
from perdure.kernel.types.messages import Message, Usage

_FEED_EVENTS_MAX = 10_000

logger = logging.getLogger(__name__)


class Waiting(NamedTuple):
    """A run as it stood when its caller left it to wait."""

    usage: Usage
    waits: tuple[WaitOpened, ...]
    wake_at: float | None


class Feed:
    """Events on their way to a caller. One that falls far behind loses deltas and rereads the log.

    With `ends_only`, it has nothing but `Done` events, and its caller sleeps through the rest.
    """

    def __init__(self, session: Session, *, until_waiting: bool, ends_only: bool) -> None:
        self._ends_only = ends_only
        self.closed = False
        self.waiting: Waiting | None = None
        self._until_waiting = until_waiting
        self.error: Exception | None = None
        self.messages: tuple[Message, ...] = ()
        self._session = session
        self._cursor = session.journal.head
        self._items: deque[AgentEvent] = deque()

    def put(self, items: Sequence[AgentEvent]) -> None:
        if self._ends_only:
            items = [item for item in items if item.type == "done"]
        elif len(self._items) >= _FEED_EVENTS_MAX:
            self._items.clear()
        self._items.extend(items)

    def close(self) -> None:
        """Keep how the run ended, as the next caller may change the session before this one has looked."""
        if not self.closed:
            self.closed, self.error = True, self._session.error
            self.messages = self._session.state.view.messages
            if self._can_only_wait() and (state := self._session.state).run:
                waits = tuple(wait.payload for wait in state.waits.values())
                self.waiting = Waiting(state.run.usage, waits, wake_time(state))

    def _can_only_wait(self) -> bool:
        session = self._session
        return self._until_waiting and session.only_waits and session.state.run is not None

    async def get(self, runs_before: int) -> AgentEvent | None:
        """The next event. `None` means a closed and empty feed, a run that is left to wait, or no run."""
        journal = self._session.journal
        if not self._items:
            await self._session.until(
                lambda: (
                    self._items or self.closed or journal.state.runs <= runs_before or self._can_only_wait()
                )
            )
        if self._ends_only:
            return self._items.popleft() if self._items else None
        while self._items and isinstance(first := self._items[0], Event) and first.seq > self._cursor + 1:
            missed = min(first.seq - self._cursor - 1, _FEED_EVENTS_MAX // 2)
            page = await read_page(journal.log, self._session.id, self._cursor, missed)
            self._items.extendleft(reversed(page))
        item = self._items.popleft() if self._items else None
        if isinstance(item, Event):
            self._cursor = item.seq
        return item


class LocalHost(Host):
    """The host of one open session."""

    session: Session

    def __init__(self, sessions: LocalSessions) -> None:
        self.feed: Feed | None = None
        self.output: Any = None  # The current run's own output type, if it has one.
        self.until: Until | None = None  # Likewise.
        self.users = 0
        self.is_left_waiting = False  # Its run is open, and has no caller.
        self.loop = asyncio.get_running_loop()
        self.handler_lock = sessions.handler_lock
        self._sessions = sessions

    def plan_for(self, state: State) -> Plan:
        self.session.journal.next_log = self._sessions.log
        return self._sessions.plan(output=self.output, until=self.until).for_run(state)

    def show_events(self, events: Sequence[StoredEvent]) -> None:
        if self.feed:
            self.feed.put(events)

    def show_delta(self, delta: Delta) -> None:
        if self.feed:
            self.feed.put([delta])
            self.session.wake_waiters()

    async def send(self, session_id: str, command: SessionCommand) -> None:
        async with self._sessions.open(session_id) as host:
            await host.session.commands.submit(command)


class LocalSessions:
    """An agent's open sessions. One stays open while it has a caller or a background task."""

    def __init__(self, log: Callable[[], Checkpointer], plan: Callable[..., Plan]) -> None:
        self._current_log, self.plan = log, plan
        self.handler_lock = threading.Lock()
        self._open: dict[str, LocalHost] = {}
        self._closers: set[asyncio.Task[None]] = set()
        self._logs: list[Checkpointer] = []  # Every log that the agent has had, the current one last.

    @property
    def log(self) -> Checkpointer:
        current = self._current_log()
        if not self._logs or self._logs[-1] is not current:
            self._logs = [*(log for log in self._logs if log is not current), current]
        return current

    async def home(self, session_id: str) -> Checkpointer:
        """The log that has the most of a session: the current one, unless it has just been swapped in."""
        current = self.log
        if len(self._logs) == 1:
            return current
        heads = [(await log.head(session_id), index) for index, log in enumerate(self._logs)]
        return self._logs[max(heads)[1]]

    @contextlib.asynccontextmanager
    async def open(self, session_id: str) -> AsyncIterator[LocalHost]:
        host = self._usable(session_id)
        if host is None:
            fresh = LocalHost(self)
            fresh.session = await Session.open(session_id, await self.home(session_id), fresh)
            host = self._open[session_id] = self._usable(session_id) or fresh
        host.users += 1
        try:
            yield host
        finally:
            if host.session.at_rest or host.session.journal.failure:
                self._leave(host)
            else:
                closer = asyncio.create_task(self._leave_at_rest(host))
                self._closers.add(closer)
                closer.add_done_callback(self._closers.discard)

    def _usable(self, session_id: str) -> LocalHost | None:
        host = self._open.get(session_id)
        return host if host and not (host.session.journal.failure or host.loop.is_closed()) else None

    async def _leave_at_rest(self, host: LocalHost) -> None:
        try:
            await host.session.until(lambda: host.session.at_rest)
        except Exception as error:  # Nobody waits for it, and the next caller opens the session afresh.
            logger.warning("session %s stopped with work under way: %r", host.session.id, error)
        finally:
            self._leave(host)

    def _leave(self, host: LocalHost) -> None:
        host.users -= 1
        if host.users == 0:
            host.session.pause()
            if self._open.get(host.session.id) is host:
                del self._open[host.session.id]
