"""An agent's resources, such as a database pool: opened once, and closed only when no call is using them."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, TypeAlias

from perdure.kernel.core.state import State
from perdure.kernel.events import StoredEvent
from perdure.kernel.interfaces.calling import accepts, hold_for_thread
from perdure.kernel.interfaces.middleware import Middleware, NextToolCall, Observer
from perdure.kernel.interfaces.tool import ToolContext, ToolOutput
from perdure.kernel.types.errors import ToolError

LifespanFunction: TypeAlias = Callable[[], AbstractAsyncContextManager[Any]]

NOT_OPEN = "The agent has a lifespan, which is not open. Use the agent inside `async with agent:`."
_OPEN_TIMEOUT_S = 120.0
_CLOSE_WAIT_S = 10.0

logger = logging.getLogger(__name__)


class Lifespan(Middleware):
    """Gives what a lifespan function yields to each call, as `ctx.deps`. Each `open` needs an `aclose`."""

    def __init__(self, function: LifespanFunction) -> None:
        if inspect.isasyncgenfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError("a lifespan must yield its value, and be decorated with @asynccontextmanager")
        if not (callable(function) and accepts(function, 0)):
            raise TypeError(f"a lifespan must be a function of no arguments, not {function!r}")
        self.function = function
        self._opened: _Opened | None = None
        self._owners = 0

    def __call__(self) -> AbstractAsyncContextManager[Any]:
        return self.function()

    @property
    def is_open(self) -> bool:
        return self._opened is not None and self._opened.ready.done()

    async def open(self) -> None:
        """Raise what the function raises, or `TimeoutError`."""
        self._owners += 1
        opened = self._opened = self._opened or _Opened(self.function)
        try:
            first = [opened.ready, opened.task]
            await asyncio.wait(first, timeout=_OPEN_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
            if opened.task.done():
                opened.task.result()
            if not opened.ready.done():
                raise TimeoutError(f"the lifespan did not yield within {_OPEN_TIMEOUT_S:g} s")
        except BaseException:
            if self._disown():
                opened.task.cancel()
            raise

    async def aclose(self) -> None:
        """Wait a while for calls that are still running. If they run on, the last of them closes it."""
        if (opened := self._opened) and self._disown():
            opened.owner.close()
            if (await asyncio.wait([opened.task], timeout=_CLOSE_WAIT_S))[0]:
                return opened.task.result()
            logger.warning("a lifespan is still in use or still closing, and is left to end by itself")
            _closing.add(opened.task)
            opened.task.add_done_callback(_report_late_end)

    async def __aenter__(self) -> None:
        await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @contextmanager
    def in_use(self) -> Iterator[Any]:
        """The value, held open for the block and for any thread that a call starts in it."""
        if not (self.is_open and (opened := self._opened)):
            raise ToolError(NOT_OPEN)
        if opened.task.done():
            raise ToolError(
                "The agent's lifespan has failed and closed its resources, so the call was not run."
            )
        use, outer = _Use(opened), hold_for_thread.set(lambda: _Use(opened).close)
        try:
            yield opened.ready.result()
        finally:
            hold_for_thread.reset(outer)
            use.close()

    async def wrap_tool_call(self, ctx: ToolContext, next: NextToolCall) -> ToolOutput:
        with self.in_use() as deps:
            return await next(ctx.replace(deps=deps))

    def observe(self, session_id: str) -> Observer | None:
        """A call may have handed the value to a background task, which lasts no longer than this."""
        return _Use(self._opened) if self._opened else None

    def _disown(self) -> bool:
        self._owners -= 1
        if not self._owners:
            self._opened = None
        return not self._owners


class _Opened:
    """It is entered and left in one task of its own, as anyio's cancel scopes demand."""

    def __init__(self, function: LifespanFunction) -> None:
        self.ready: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.uses: set[_Use] = set()
        self.unused = asyncio.Event()
        self.owner = _Use(self)
        self.task = asyncio.create_task(self._keep(function))
        self.task.add_done_callback(self._report_early_end)

    async def _keep(self, function: LifespanFunction) -> None:
        if not isinstance(manager := function(), AbstractAsyncContextManager):
            raise TypeError(f"a lifespan must return an async context manager, not {manager!r:.200}")
        try:
            async with manager as value:
                self.ready.set_result(value)
                await self.unused.wait()
        except SystemExit as error:  # In a task, it would stop the event loop.
            raise RuntimeError(f"the lifespan called sys.exit({error.code!r})") from error

    def _report_early_end(self, task: asyncio.Task[None]) -> None:
        """As when a task group that is open around the `yield` loses a task."""
        if self.ready.done() and not self.unused.is_set() and not task.cancelled():
            logger.error("a lifespan ended early, and its tools now fail", exc_info=task.exception())


class _Use:
    def __init__(self, opened: _Opened) -> None:
        self._opened = opened
        opened.uses.add(self)

    def on_record(self, event: StoredEvent, state: State) -> StoredEvent:
        return event

    def on_commit(self, events: Sequence[StoredEvent], started: float, ended: float) -> None:
        pass

    def close(self) -> None:
        self._opened.uses.discard(self)
        if not self._opened.uses:
            self._opened.unused.set()


_closing: set[asyncio.Task[None]] = set()  # The event loop holds its tasks only weakly.


def _report_late_end(task: asyncio.Task[None]) -> None:
    _closing.discard(task)
    if not task.cancelled() and (error := task.exception()):
        logger.error("a lifespan failed as it closed", exc_info=error)
