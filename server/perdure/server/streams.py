"""Shaping the streams that services return."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

CHUNK_BYTES = 1_000_000


def chunks(data: bytes) -> Iterator[bytes]:
    """Pieces that fit a client's default message limit."""
    return (data[start : start + CHUNK_BYTES] for start in range(0, len(data) or 1, CHUNK_BYTES))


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
