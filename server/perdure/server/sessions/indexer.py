"""Keeping tables close behind the logs: the search index and the history of requests, or usage."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable

from perdure.server.failures import reported
from perdure.server.hints import Hints
from perdure.storage import Database, StorageError
from perdure.storage.search.indexing import index_batches

_WAIT_S = 2.0
_TIME_SHARE = 0.25  # Of a long backlog. The agents come first.


class Indexer:
    def __init__(
        self,
        database: Database,
        poll_interval_s: float,
        batches: Callable[[Database], AsyncIterator[None]] = index_batches,
        activity: str = "indexing",
    ) -> None:
        self._batches, self._activity = batches, activity
        self._database = database
        self._wanted = Hints[None](poll_interval_s)
        self._next_round = asyncio.Event()
        self._began = math.inf

    async def catch_up(self) -> bool:
        """Wait briefly until all that is committed has been indexed, and return whether it has."""
        done = self._next_round
        self._wanted.add()
        with contextlib.suppress(TimeoutError):
            # A round that has been long at work has a backlog, and is not waited for.
            async with asyncio.timeout_at(min(self._began, asyncio.get_running_loop().time()) + _WAIT_S):
                await done.wait()
        return done.is_set()

    async def keep_indexing(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await self._wanted.take()
            if not self._database.healthy:  # Writes that it refuses must not count against reads.
                continue
            done, self._next_round = self._next_round, asyncio.Event()
            self._began = batch_began = loop.time()
            with reported(self._activity, StorageError):
                async for _ in self._batches(self._database):
                    if loop.time() > self._began + _WAIT_S:
                        await asyncio.sleep((loop.time() - batch_began) * (1 / _TIME_SHARE - 1))
                    batch_began = loop.time()
                done.set()
            self._began = math.inf
