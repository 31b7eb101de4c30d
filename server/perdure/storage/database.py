"""A process's connection to Postgres: a pool for reads, and the committer for writes."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable
from typing import Self, TypeVar
from weakref import WeakValueDictionary

import asyncpg

from perdure.storage.committer import BatchListener, CommitListener, Committer
from perdure.storage.connections import Connection, Target, back_off, storage_error, will_pass
from perdure.storage.errors import StorageError
from perdure.storage.schema import ensure_schema

_T = TypeVar("_T")

_BRIEF_PATIENCE_S = 2.0  # Enough to replace connections that died in the pool.


class Database:
    """Made by `connect`, and used from the event loop that made it.

    Append a function to `on_commit` to be called, before the appender resumes, with each append that
    this process commits; and to `on_batch` to be told the size and duration of each statement.
    """

    def __init__(
        self, target: Target, pool: "asyncpg.Pool[asyncpg.Record]", announce: bool, patience_s: float | None
    ) -> None:
        self.target = target
        self.announce = announce
        self.committer = Committer(target, patience_s)
        self.on_commit: list[CommitListener] = self.committer.on_commit
        self.on_batch: list[BatchListener] = self.committer.on_batch
        self.reachable = True  # As the last read, write or heartbeat found it.
        self.append_turns: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._pool = pool
        self._patience_s = math.inf if patience_s is None else patience_s
        self._closed = False
        self.on_batch.append(lambda *_: setattr(self, "reachable", True))

    @classmethod
    async def connect(
        cls,
        url: str | None = None,
        *,
        migrate: bool = True,
        announce: bool = False,
        patience_s: float | None = 30.0,
        pool_size: int = 8,
    ) -> Self:
        """Connect and check the schema, or raise `StorageError` with one line that says what to do.

        With `announce`, appends queue new requests and finished runs in the outbox. During an outage, a
        log's appends and reads wait for up to `patience_s`; with `None`, until they are cancelled.
        """
        target = Target.parse(url)
        connection = await target.connect()
        try:
            # A pooler makes up the process id that it gives a new client.
            pooled = await connection.fetchval("select pg_backend_pid()") != connection.get_server_pid()
            await ensure_schema(connection, target, migrate=migrate)
        except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
            raise storage_error(error, target) from error
        finally:
            connection.terminate()
        target = Target(target.dsn, pooled)
        pool = await asyncpg.create_pool(
            min_size=0, max_size=pool_size, connect=target.connect, reset=_nothing_to_reset
        )
        return cls(target, pool, announce, patience_s)

    @property
    def healthy(self) -> bool:
        """False from when the database is found out of reach, or refuses writes, until it works again."""
        return self.reachable and not self.committer.failures and not self._closed

    async def run(self, work: Callable[[Connection], Awaitable[_T]], *, patient: bool = False) -> _T:
        """Do `work`, which must be safe to repeat. A fault is retried briefly, or for `patience_s`."""
        deadline = time.monotonic() + min(self._patience_s, math.inf if patient else _BRIEF_PATIENCE_S)
        for failures in itertools.count():
            if self._closed:
                break
            try:
                async with self._pool.acquire() as connection:
                    result = await work(connection)
            except Exception as error:
                if not will_pass(error):
                    if isinstance(error, asyncpg.PostgresError | asyncpg.InterfaceError):
                        raise storage_error(error, self.target) from error
                    raise
                self.reachable = False
                if time.monotonic() > deadline:
                    raise storage_error(error, self.target) from error
                await back_off(failures)
            else:
                self.reachable = True
                return result
        raise StorageError("the connection to the database has been closed")

    async def fetch(self, sql: str, *arguments: object, patient: bool = False) -> list[asyncpg.Record]:
        """Run one statement that is safe to repeat, as `run` does, and return its rows."""
        return await self.run(lambda connection: connection.fetch(sql, *arguments), patient=patient)

    async def close(self) -> None:
        """Let queued writes finish if the database takes them, then close every connection."""
        self._closed = True
        await self.committer.close()
        self._pool.terminate()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _nothing_to_reset(connection: object) -> None:
    """Saves the round trip that asyncpg would spend on each release: we leave no state on a connection."""
