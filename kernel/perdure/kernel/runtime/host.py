"""What a session needs from the program that it runs in: the library or the daemon."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from perdure.kernel.core.commands import SessionCommand
from perdure.kernel.core.state import State
from perdure.kernel.core.waits.shared_budget import Shortfall
from perdure.kernel.events import CallOffered, Delta, StoredEvent
from perdure.kernel.runtime.plan import Plan
from perdure.kernel.types.errors import ToolError


class Host(ABC):
    tenant: str = "default"
    durable: bool = False
    """Whether people can reach a session that nobody is watching. If so, a request with no handler
    waits for an answer instead of being denied, and a task's completion starts a run."""
    handler_lock: AbstractContextManager[object] = nullcontext()
    """Held while a handler that is a plain function runs, as it may be reading the terminal."""

    def now(self) -> float:
        return time.time()

    def new_id(self) -> str:
        return secrets.token_hex(5)

    def needs_second_person(self, state: State) -> bool:
        """Whether those who start work in this session may not approve it."""
        return False

    def shares_budgets(self, state: State) -> bool:
        """Whether the session counts against any budget besides its own."""
        return False

    async def shortfall(self, state: State) -> Shortfall | None:
        """Which of those budgets is spent, going by all that any session has committed."""
        return None

    async def callback_url(self, plan: Plan, session_id: str, callback_id: str) -> str:
        """The URL that stands for a callback. It must be the same whenever it is asked for."""
        if plan.callback_url is None:
            raise ToolError("A callback needs a URL. Give the agent callback_url, a function that makes one.")
        return plan.callback_url(session_id, callback_id)

    def announce_offer(self, offer: CallOffered) -> None:  # noqa: B027
        """Told just before it is recorded, so that a waiting executor's claim can share its commit."""

    @abstractmethod
    def plan_for(self, state: State) -> Plan:
        """The parts of the agent that runs this session. Asked again before each turn."""

    @abstractmethod
    def show_events(self, events: Sequence[StoredEvent]) -> None:
        """Pass committed events on to viewers, without waiting."""

    @abstractmethod
    def show_delta(self, delta: Delta) -> None:
        """Pass a delta on to viewers, without waiting."""

    @abstractmethod
    async def send(self, session_id: str, command: SessionCommand) -> None:
        """Commit a command to any session, running or not."""
