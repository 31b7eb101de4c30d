"""Reaching a session, which lives on one event loop, from any thread."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")


class LoopThread:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._ident = threading.get_ident()

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self._ident

    def call(self, action: Callable[[], _T]) -> _T:
        """Run `action` in this thread, and return its result."""
        if self.is_current:
            return action()
        result: concurrent.futures.Future[_T] = concurrent.futures.Future()

        def run() -> None:
            try:
                result.set_result(action())
            except BaseException as error:
                result.set_exception(error)

        self.loop.call_soon_threadsafe(run)
        return result.result()

    def block_on(self, method: str, work: Coroutine[Any, Any, _T]) -> _T:
        """The blocking form of a context's async `method`, for a tool that runs in a thread."""
        if self.is_current:
            work.close()
            raise RuntimeError(
                f"{method}_blocking would freeze the event loop: use `await ctx.{method}(...)` here"
            )
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()
