"""A session that is open in this process: its log, its commands, and those who wait on its state."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable

from perdure.kernel.core.commands import SessionCommand
from perdure.kernel.core.state import State
from perdure.kernel.events import StoredEvent
from perdure.kernel.interfaces.middleware import Observer
from perdure.kernel.interfaces.strategies import Checkpointer
from perdure.kernel.interfaces.thread import LoopThread
from perdure.kernel.log.journal import Journal, JournalListener
from perdure.kernel.runtime.host import Host
from perdure.kernel.runtime.intake import Intake
from perdure.kernel.runtime.partial import NO_REPLY


class OpenSession(JournalListener):
    """What jobs may use of a session. `Session` adds the driver that runs them."""

    def __init__(self, id: str, log: Checkpointer, host: Host, state: State, unsnapshotted: int) -> None:
        self.id = id
        self.host = host
        self.thread = LoopThread()
        self.journal = Journal(log, id, state, self, host.now, unsnapshotted)
        self.commands = Intake(self.journal, self.record, self.advance, self.vet)
        self.partial = NO_REPLY
        self.provider_cache: dict[object, object] = {}
        self.observers: list[Observer] = []
        self.error: Exception | None = None  # What ended the last run that failed here.
        self.left_work_running = False  # Work that was given up on may still read the state.
        self._waiters: list[tuple[Callable[[], object], asyncio.Future[None]]] = []

    @property
    def state(self) -> State:
        return self.journal.state

    @property
    @abstractmethod
    def driving(self) -> bool: ...

    @abstractmethod
    def advance(self) -> None: ...

    @abstractmethod
    async def vet(self, command: SessionCommand) -> SessionCommand:
        """Check what a pure function cannot, such as an approver's edit."""

    @abstractmethod
    def record(self, event: StoredEvent, *, keep_on_conflict: bool) -> None: ...

    def new_request_id(self) -> str:
        """A request's id names its session, so that an answer needs nothing else to find it."""
        return f"{self.id}.{self.host.new_id()}"

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` holds, or raise what stopped the session."""
        while not self.journal.failure and not condition():
            waiter = (condition, self.thread.loop.create_future())
            self._waiters.append(waiter)
            try:
                await waiter[1]
            finally:
                self._waiters.remove(waiter)
        if self.journal.failure:
            raise self.journal.failure

    def wake_waiters(self) -> None:
        for condition, future in self._waiters:
            if not future.done() and (self.journal.failure or condition()):
                future.set_result(None)
