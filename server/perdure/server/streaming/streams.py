"""Shaping the streams that services return."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any

from perdure.server.streaming.viewer_memory import Account, size_in_chunks

CHUNK_BYTES = 1_000_000


async def chunks(
    read: Callable[[], Awaitable[bytes]], account: Account, heartbeat_s: float
) -> AsyncGenerator[bytes, None]:
    """What `read` returns, in pieces that fit a client's default message limit.

    It stays in memory until the client has taken it all. So while there is no room, it is dropped to be
    read again, and the pieces are empty.
    """
    data = await read()
    while not account.has_room_for(size := size_in_chunks(len(data), CHUNK_BYTES)):
        del data
        while not await account.wait_for_room(size, heartbeat_s):
            yield b""
        data = await read()
    try:
        account.hold(size)
        for start in range(0, len(data) or 1, CHUNK_BYTES):
            yield data[start : start + CHUNK_BYTES]
    finally:
        account.hold(0)


@contextlib.asynccontextmanager
async def merged(
    lead: AsyncGenerator[Any, None], other: AsyncGenerator[Any, None]
) -> AsyncIterator[AsyncIterator[Any]]:
    """The items of two streams as they come, until `lead` ends. Neither runs ahead of the reader."""
    end = object()
    pending = {asyncio.ensure_future(anext(source, end)): source for source in (lead, other)}

    async def items() -> AsyncIterator[Any]:
        while True:
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in sorted(done, key=lambda task: pending[task] is lead):
                source = pending.pop(task)
                if (item := task.result()) is not end:
                    yield item
                    pending[asyncio.ensure_future(anext(source, end))] = source
                elif source is lead:
                    return

    try:
        yield items()
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        await lead.aclose()
        await other.aclose()


class Heartbeat:
    """Says when a stream has been quiet for long enough to need one. The first is due at once."""

    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._sent_at = float("-inf")

    def should_send(self, has_news: object) -> bool:
        now = asyncio.get_running_loop().time()
        if not has_news and now - self._sent_at < self._interval_s:
            return False
        self._sent_at = now
        return True
