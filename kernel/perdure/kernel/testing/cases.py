"""What the cases of both conformance suites share: any test runner can call one."""

import asyncio
import contextlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

_Factory = TypeVar("_Factory")


class Case(ABC, Generic[_Factory]):
    def __init__(self, check: Callable[..., Awaitable[None]]) -> None:
        self._check = check
        self.__name__ = check.__name__.lstrip("_")  # pytest names the test by it.

    def __repr__(self) -> str:
        return self.__name__

    def __call__(self, factory: _Factory) -> None:
        """Run the case to its end, on an event loop of its own."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self, factory).result()
        asyncio.run(self.run(factory))

    @abstractmethod
    async def run(self, factory: _Factory) -> None:
        """Run the case on the caller's event loop."""


def expect(found: object, wanted: object, what: str) -> None:
    if found != wanted:
        raise AssertionError(f"{what}: expected {wanted!r:.500}, got {found!r:.500}")


@contextlib.asynccontextmanager
async def opened(made: Any) -> AsyncIterator[Any]:
    """What a factory made: the thing itself, an awaitable of it, or an async context manager."""
    made = await made if inspect.isawaitable(made) else made
    is_managed = isinstance(made, contextlib.AbstractAsyncContextManager)
    async with made if is_managed else contextlib.nullcontext(made) as thing:
        yield thing
