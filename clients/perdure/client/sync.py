"""The client for code that has no event loop."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Self

from perdure.client.client import Client
from perdure.client.errors import ClientError


class _Blocking:
    """Stands for an async object that lives on another thread's loop."""

    def __init__(self, target: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._target = target
        self._loop = loop

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._target, name)
        if not inspect.ismethod(attribute):
            return attribute

        @functools.wraps(attribute)
        def call(*args: Any, **kwargs: Any) -> Any:
            if inspect.iscoroutinefunction(attribute):
                return self._wait(functools.partial(attribute, *args, **kwargs))
            return _BlockingStream(attribute(*args, **kwargs), self._loop)

        return call

    def _wait(self, start: Callable[[], Awaitable[Any]]) -> Any:
        async def run() -> Any:
            return await start()

        if self._loop.is_closed():
            raise ClientError("This client is closed. Make a new one.")
        future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C the call must not go on unseen.


class _BlockingStream(_Blocking):
    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            return self._wait(self._target.__anext__)
        except StopAsyncIteration:
            raise StopIteration from None

    def __enter__(self) -> Self:
        if hasattr(self._target, "__aenter__"):
            self._wait(self._target.__aenter__)
        return self

    def __exit__(self, *_: object) -> None:
        self._wait(getattr(self._target, "__aexit__", None) or self._target.aclose)


class SyncClient(_Blocking):
    """`Client`, with the same arguments and methods, but blocking: use `for` and `with`, and no `await`.

    It may be shared between threads. Callbacks run on its own thread, and must not call it.
    """

    def __init__(self, server: str | None = None, token: str | None = None, **options: Any) -> None:
        super().__init__(Client(server, token, **options), asyncio.new_event_loop())
        self._thread = threading.Thread(target=self._serve, name="perdure-client", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):  # It ends whatever is left on the loop.
            self._loop.run_forever()

    def close(self) -> None:
        """Cancel the calls that are still open, and end the client's thread. Runs carry on."""
        if self._thread.is_alive():
            self._wait(self._target.close)
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
