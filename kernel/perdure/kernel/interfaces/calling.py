"""Calling a user's function, whether it is async or plain."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import logging
import threading
from collections.abc import Callable
from typing import Any

from perdure.kernel.interfaces import stuck_threads
from perdure.kernel.interfaces.stuck_threads import Work

logger = logging.getLogger(__name__)

hold_for_thread: contextvars.ContextVar[Callable[[], Callable[[], None]] | None] = contextvars.ContextVar(
    "hold_for_thread", default=None
)
"""Keeps a call's resources open for a thread, which may outlive the call. It returns what lets them go."""


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def accepts(function: Callable[..., Any], count: int) -> bool:
    """Whether `function` can be called with this many positional arguments."""
    if inspect.ismethod(function):
        return _method_accepts(function.__func__, count + 1)
    return _accepts(function, count)


async def call_without_blocking(function: Callable[..., Any], *arguments: object) -> Any:
    """Await an async function. Run a plain one in a thread, and await its result if that is awaitable."""
    call = functools.partial(function, *arguments)
    name = getattr(function, "__qualname__", type(function).__qualname__)
    result = call() if is_async(function) else await in_thread(call, Work("", name))
    return await result if inspect.isawaitable(result) else result


async def in_thread(
    call: Callable[[], object],
    work: Work,
    on_late: Callable[[object, BaseException | None], None] | None = None,
) -> object:
    """A thread of its own, as one that never returns must neither use up a pool nor hold up exit.

    `on_late` gets the value or the error of a call that ends after the wait for it was cancelled.
    Raises `ToolError`, and starts nothing, if too many such calls of the same `work` are still running.
    """
    stuck_threads.check_room(work)
    first_to_leave = threading.Lock()  # Taken by the thread as it ends, or by the caller as it gives up.
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[tuple[object, BaseException | None]] = loop.create_future()

    def deliver(value: object, error: BaseException | None) -> None:
        if let_go:
            let_go()
        if not outcome.done():
            outcome.set_result((value, error))
        elif inspect.iscoroutine(value):  # Its work has not begun, and is no longer wanted.
            value.close()
        elif on_late:
            on_late(value, error)
        elif error:
            logger.warning("%s failed after the wait for it had ended", work.name, exc_info=error)

    def run() -> None:
        value, error = None, None
        try:
            value = call()
        except BaseException as raised:
            error = raised
        if not first_to_leave.acquire(blocking=False):
            stuck_threads.remove(work)
        with contextlib.suppress(RuntimeError):  # The event loop has closed.
            loop.call_soon_threadsafe(deliver, value, error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    let_go = hold() if (hold := hold_for_thread.get()) else None
    try:
        value, error = await outcome
    except asyncio.CancelledError:
        if first_to_leave.acquire(blocking=False):
            stuck_threads.add(work)
        raise
    if error:
        raise error
    return value


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


_method_accepts = functools.lru_cache(256)(_accepts)  # Reading a signature takes far longer than a call.
