"""One client for each token in use."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from perdure.client import Client, UnauthenticatedError, UnreachableError

CLIENTS_MAX = 128

_TOKEN_CHARS_MAX = 16_000  # The longest JWT that the daemon takes.
_OFFLINE_AFTER_S = 2.0
_CHECK_INTERVAL_S = 0.25


class Clients:
    """Keeps the clients last used. One is never closed while a request that asked for it is running."""

    def __init__(self, connect: Callable[[str], Client]) -> None:
        self._connect = connect
        self._kept: dict[str, tuple[Client, set[asyncio.Task[Any]]]] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def for_token(self, token: str) -> Client:
        """The client that shows `token`. Call it in the request's own task."""
        token = token.strip()
        # Given no token, a client would fall back on this process's own.
        if not (0 < len(token) <= _TOKEN_CHARS_MAX and token.isascii() and token.isprintable()):
            raise UnauthenticatedError("That is not a token. Copy it again.")
        kept = self._kept.pop(token, None)
        client, users = self._kept[token] = kept or (self._connect(token), set())
        if task := asyncio.current_task():
            users.add(task)
            task.add_done_callback(users.discard)
        if (excess := len(self._kept) - CLIENTS_MAX) > 0:
            for idle in [token for token, (_, users) in self._kept.items() if not users][:excess]:
                self._close(idle)
        return client

    async def aclose(self) -> None:
        for token in list(self._kept):
            self._close(token)
        await asyncio.gather(*self._closing)

    def _close(self, token: str) -> None:
        closing = asyncio.create_task(self._kept.pop(token)[0].close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)


@contextlib.asynccontextmanager
async def while_online(client: Client) -> AsyncIterator[None]:
    """Raise `UnreachableError` soon after the daemon is lost. A person is less patient than a client."""

    async def watch(timeout: asyncio.Timeout) -> None:
        offline_s = 0.0
        while offline_s < _OFFLINE_AFTER_S:
            await asyncio.sleep(_CHECK_INTERVAL_S)
            offline_s = 0.0 if client.online else offline_s + _CHECK_INTERVAL_S
        timeout.reschedule(0)

    try:
        async with asyncio.timeout(None) as timeout:
            watching = asyncio.create_task(watch(timeout))
            try:
                yield
            finally:
                watching.cancel()
    except TimeoutError:
        raise UnreachableError("The daemon does not answer.") from None
