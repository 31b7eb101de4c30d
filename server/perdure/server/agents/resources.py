"""Things that outlive one reading of the config: providers, MCP servers and concurrency limits."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from perdure.kernel import Middleware, Observer, State, StoredEvent
from perdure.kernel.internal import call_without_blocking
from perdure.machine.logs import get_logger

_T = TypeVar("_T")
_log = get_logger()


class Resources:
    """What one reading of the config uses, by the settings that made it. Making one must start nothing."""

    def __init__(self, earlier: "Resources | None" = None, *, adopts: bool = True) -> None:
        self._adopts = adopts
        self._earlier = earlier._held if earlier else {}
        self._held: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """The one thing for `key`, which is the earlier reading's if it had one."""
        if key not in self._held:
            self._held[key] = self._earlier[key] if key in self._earlier else make()
        thing: _T = self._held[key]
        return thing

    def adopt(self, *things: object) -> None:
        """Close these too, which the user's code made, unless the next reading meets the same objects."""
        if self._adopts:
            self._held |= {id(thing): thing for thing in things}

    def closers(self, kept_by: "Resources | None" = None) -> list[Callable[[], Awaitable[None]]]:
        """What closes each thing that `kept_by` has not taken over."""
        kept = set(map(id, kept_by._held.values())) if kept_by else set()
        things = {id(thing): thing for thing in self._held.values() if id(thing) not in kept}
        return [close for thing in things.values() if (close := closer_of(thing, thing))]


def closer_of(thing: Any, kind: Any) -> Callable[[], Awaitable[None]] | None:
    """Its `aclose`, or a context manager's `close`. Any other `close` might close a customer's account.

    The methods are looked for on `kind`: the thing itself, or its class where it may be a lazy proxy.
    """
    if inspect.iscoroutinefunction(getattr(kind, "aclose", None)):
        return lambda: thing.aclose()
    if callable(getattr(kind, "close", None)) and (hasattr(kind, "__exit__") or hasattr(kind, "__aexit__")):
        return lambda: call_without_blocking(thing.close)
    return None


class Retirement(Middleware):
    """Closes what a reload replaced, once every session that may be using it has come to rest."""

    def __init__(self) -> None:
        self._driven: set[_Drive] = set()
        self._closing: set[asyncio.Task[None]] = set()

    def observe(self, session_id: str) -> Observer:
        return _Drive(self._driven)

    def close_when_unused(self, closers: Sequence[Callable[[], Awaitable[None]]]) -> None:
        task = asyncio.create_task(_close_after(list(self._driven), closers))
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    async def aclose(self) -> None:
        """Wait for no session any longer."""
        for drive in list(self._driven):
            drive.close()
        await asyncio.gather(*self._closing)


class _Drive(asyncio.Event):
    """Set once its session has come to rest."""

    def __init__(self, driven: set["_Drive"]) -> None:
        super().__init__()
        self._driven = driven
        driven.add(self)

    def on_record(self, event: StoredEvent, state: State) -> StoredEvent:
        return event

    def on_commit(self, events: Sequence[StoredEvent], started: float, ended: float) -> None:
        pass

    def close(self) -> None:
        self._driven.discard(self)
        self.set()


async def _close_after(drives: Iterable[_Drive], closers: Iterable[Callable[[], Awaitable[None]]]) -> None:
    for drive in drives:
        await drive.wait()
    for outcome in await asyncio.gather(*(close() for close in closers), return_exceptions=True):
        if isinstance(outcome, BaseException):
            _log.warning("could not close something that a reload replaced", error=repr(outcome))
