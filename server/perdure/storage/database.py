"""A process's connection to Postgres: a pool for reads, the committer for writes, and their health."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable
from typing import Self, TypeVar
from weakref import WeakValueDictionary

import asyncpg

from perdure.storage.commits.committer import BatchListener, CommitListener, Committer
from perdure.storage.connection.connecting import SILENCE_S, Connection, Target
from perdure.storage.connection.faults import (
    DRIVER_ERRORS,
    asked_too_much,
    back_off,
    cause_of,
    is_transient,
    storage_error,
)
from perdure.storage.connection.health import Health
from perdure.storage.connection.pool import Pool
from perdure.storage.errors import ReadTooSlowError, SilentConnectionError, StorageError
from perdure.storage.schema import ensure_schema

_T = TypeVar("_T")

_BRIEF_PATIENCE_S = 2.0  # Enough to replace connections that died in the pool.
_READ_FAULT_STANDS_S = 15.0  # There may be no later read to show that it has passed.
_TRIES_TOO_SLOW_MAX = 3
_SMALLEST_READ = "select from perdure.sessions, perdure.events, perdure.bodies, perdure.snapshots limit 0"


class Database:
    """Made by `connect`, and used from the event loop that made it.

    Append a function to `on_commit` to be called, before the appender resumes, with each append that
    this process commits; and to `on_batch` to be told the size and duration of each statement.
    """

    def __init__(self, target: Target, pool: Pool, announce: bool, patience_s: float | None) -> None:
        self.target = target
        self.pool = pool
        self.health = pool.health
        self.announce = announce
        self.committer = Committer(pool, patience_s)
        self.on_commit: list[CommitListener] = self.committer.on_commit
        self.on_batch: list[BatchListener] = self.committer.on_batch
        self.append_turns: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._patience_s = math.inf if patience_s is None else patience_s
        self._closed = False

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
            await ensure_schema(connection, target, migrate=migrate)
        except DRIVER_ERRORS as error:
            raise storage_error(error, target) from error
        finally:
            connection.terminate()
        # A program that was pointed at a standby may read it. One that began on the primary follows it.
        target = Target(target.url, connection.behind_pooler, primary_only=not connection.read_only)
        pool = Pool(target, Health(str(target), connection.server), pool_size)
        return cls(target, pool, announce, patience_s)

    @property
    def reachable(self) -> bool:
        """Whether the last read, write and heartbeat each reached the database."""
        return not self.health.out_of_reach

    @property
    def healthy(self) -> bool:
        """False from when the database is found out of reach, or refuses writes, until it works again."""
        return not self.health.problem and not self._closed

    async def run(self, work: Callable[[Connection], Awaitable[_T]], *, patient: bool = False) -> _T:
        """Do `work`, which must be safe to repeat. A fault is retried briefly, or for `patience_s`."""
        deadline, silences, too_slow = math.inf, 0, 0
        for failures in itertools.count():
            if self._closed:
                break
            try:
                async with self.pool.connection() as connection:
                    connection.silence_s = SILENCE_S * 2 ** min(silences, 5)  # The link may only be slow.
                    result = await work(connection)
            except Exception as error:
                if not is_transient(error):
                    if isinstance(error, asyncpg.PostgresError | asyncpg.InterfaceError):
                        self.health.note("reads", error)
                        raise storage_error(error, self.target) from error
                    raise
                if self._closed:
                    break
                silences += isinstance(error, SilentConnectionError)
                if asked_too_much(error) and await self._answers():
                    self.health.note("reads", error)
                    if (too_slow := too_slow + 1) == _TRIES_TOO_SLOW_MAX:
                        problem = (
                            f"the database at {self.target} cannot finish a statement: {cause_of(error)}"
                        )
                        raise ReadTooSlowError(problem) from error
                else:
                    self.health.failed("reads", error, stands_for_s=_READ_FAULT_STANDS_S)
                patience_s = min(self._patience_s, math.inf if patient else _BRIEF_PATIENCE_S)
                if time.monotonic() > (deadline := min(deadline, time.monotonic() + patience_s)):
                    raise storage_error(error, self.target) from error
                await back_off(failures)
            else:
                self.health.worked("reads")
                return result
        raise StorageError("the connection to the database has been closed")

    async def fetch(self, sql: str, *arguments: object, patient: bool = False) -> list[asyncpg.Record]:
        """Run one statement that is safe to repeat, as `run` does, and return its rows."""
        return await self.run(lambda connection: connection.fetch(sql, *arguments), patient=patient)

    async def close(self) -> None:
        """Let queued writes finish if the database takes them, then close every connection."""
        self._closed = True
        await self.committer.close()
        self.pool.close()

    async def _answers(self) -> bool:
        """Whether the tables can be read at all. If so, a read that keeps timing out is no outage."""
        try:
            async with self.pool.connection() as connection:
                await connection.fetch(_SMALLEST_READ)
        except (*DRIVER_ERRORS, StorageError):  # The caller reports its own error, which says the same.
            return False
        return True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
