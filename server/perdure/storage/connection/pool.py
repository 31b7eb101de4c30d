"""A process's connections: one each for the jobs that must never wait, and a pool that the rest share.

asyncpg's own pool cannot shrink, so where Postgres allows few connections, reads would take them all.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable

import asyncpg

from perdure.storage.connection.connecting import SILENCE_S, Connection, Target
from perdure.storage.connection.faults import DRIVER_ERRORS, is_out_of_reach
from perdure.storage.connection.health import Health, tell
from perdure.storage.connection.watchdog import Watchdog
from perdure.storage.errors import TooManyConnectionsError

SHORTAGE_S = 60.0
"""For how long fewer connections are used, once Postgres has refused one."""

_RECONNECT_TIMEOUT_S = 5.0
_IDLE_MAX_S = 300.0

_log = logging.getLogger(__name__)


class Pool:
    """Up to `size` connections, opened on demand. `on_shortage` is told when it has none left to give up."""

    def __init__(self, target: Target, health: Health, size: int) -> None:
        self.target = target
        self.health = health
        self.on_shortage: list[Callable[[], object]] = []
        self._size = self._limit = size
        self._places = asyncio.Semaphore(size)
        self._withheld = 0  # Places that are kept out of use during a shortage.
        self._open: set[Connection] = set()
        self._idle: list[tuple[Connection, float]] = []
        self._recovering: set[asyncio.Task[None]] = set()
        self._growing: asyncio.TimerHandle | None = None
        self._closed = False
        self._loop = asyncio.get_running_loop()

    @contextlib.asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        connection = await self._take()
        try:
            yield connection
        except asyncio.CancelledError:
            self._recovering.add(task := asyncio.create_task(self._put_back_once_cancelled(connection)))
            task.add_done_callback(self._recovering.discard)
            raise
        except BaseException as error:
            _distrust_if_read_only(self.health, error)
            if is_out_of_reach(error):  # It may not know that it is closed, if the last packet was lost.
                connection.terminate()
            self._put_back(connection)
            raise
        self._put_back(connection)

    async def connect(self, job: str = "") -> Connection:
        """Open a connection that the watchdog looks after. It works on any thread's event loop."""
        connection = await self.target.connect(_RECONNECT_TIMEOUT_S, statement_timeout_s=None)
        connection.generation, connection.server_changes = self.health.reached(connection.server)
        connection.watchdog = Watchdog(self.target, self.health, job)
        return connection

    def is_usable(self, connection: Connection) -> bool:
        return not connection.is_closed() and connection.generation == self.health.generation

    def make_room(self) -> None:
        """Give up a connection for a job that needs it more. It may be called from any thread."""
        self._loop.call_soon_threadsafe(self._shrink, 1)

    def close(self) -> None:
        self._closed = True
        if self._growing:
            self._growing.cancel()
        for task in self._recovering:
            task.cancel()
        for connection in tuple(self._open):
            self._discard(connection)

    async def _take(self) -> Connection:
        while True:
            await self._places.acquire()
            if self._withheld < self._size - self._limit:
                self._withheld += 1
                continue
            while self._idle:
                if self.is_usable(connection := self._idle.pop()[0]):
                    return connection
                self._discard(connection)
            try:
                self._open.add(connection := await self.connect())
                return connection
            except BaseException as error:
                self._places.release()
                if not isinstance(error, TooManyConnectionsError):
                    raise
                can_share = bool(self._open)
                self._shrink(0)
                if not can_share:
                    raise
                self.health.note("reads", error)

    def _put_back(self, connection: Connection) -> None:
        now, connection.silence_s = time.monotonic(), SILENCE_S
        is_wanted = len(self._open) <= self._limit and not self._closed
        if is_wanted and self.is_usable(connection) and not connection.is_in_transaction():
            self._idle.append((connection, now))
        else:
            self._discard(connection)
        if self._idle and self._idle[0][1] < now - _IDLE_MAX_S:
            self._discard(self._idle.pop(0)[0])
        self._places.release()

    async def _put_back_once_cancelled(self, connection: Connection) -> None:
        """asyncpg has asked Postgres to cancel the statement, and holds the next one until it has."""
        try:
            async with asyncio.timeout(SILENCE_S / 2):
                await connection.execute("select")
        except DRIVER_ERRORS:  # Nobody waits for this connection, and another takes its place.
            connection.terminate()
        finally:
            self._put_back(connection)

    def _discard(self, connection: Connection) -> None:
        self._open.discard(connection)
        connection.terminate()

    def _shrink(self, by: int) -> None:
        if self._closed:
            return
        if len(self._open) <= by:
            tell(self.on_shortage)
        if self._growing:
            self._growing.cancel()
        else:
            _log.warning("Postgres allows too few connections, so reads will share fewer for a while.")
        self._growing = self._loop.call_later(SHORTAGE_S, self._grow)
        self._limit = max(min(self._limit, len(self._open) - by), 1)
        while self._idle and len(self._open) > self._limit:
            self._discard(self._idle.pop(0)[0])

    def _grow(self) -> None:
        self._growing, self._limit = None, self._size
        for _ in range(self._withheld):
            self._places.release()
        self._withheld = 0


class Line:
    """One job's own connection, opened on demand and dropped at any fault. For one caller at a time.

    A line with the name of a `job` is vital: its stalls count against health, and the pool makes room for it.
    """

    def __init__(self, pool: Pool, job: str = "", *, direct_setup: str = "") -> None:
        self._pool = pool
        self._job = job
        self._setup = "" if pool.target.pooled else direct_setup
        self._connection: Connection | None = None

    async def open(self) -> Connection:
        """The connection, for a caller that calls `close` if its statement fails."""
        if self._connection and self._pool.is_usable(self._connection):
            return self._connection
        self.close()
        try:
            self._connection = await self._pool.connect(self._job)
        except TooManyConnectionsError:
            if self._job:
                self._pool.make_room()
            raise
        if self._setup:
            await self._connection.execute(self._setup)
        return self._connection

    async def fetch(self, sql: str, *arguments: object) -> list[asyncpg.Record]:
        try:
            return await (await self.open()).fetch(sql, *arguments)
        except BaseException as error:
            self.close(error)
            raise

    def close(self, error: BaseException | None = None) -> None:
        _distrust_if_read_only(self._pool.health, error)
        if self._connection:
            self._connection.terminate()
        self._connection = None


def _distrust_if_read_only(health: Health, error: BaseException | None) -> None:
    """Reads would go on working there, and be stale."""
    if isinstance(error, asyncpg.ReadOnlySQLTransactionError):
        health.distrust_connections()
