"""Opening a connection: to the primary among the URL's hosts, or with a message that says why not."""

import asyncio
import random
import socket
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

import asyncpg

from perdure.storage.connection.faults import DRIVER_ERRORS, cause_of
from perdure.storage.connection.url import BAD_URL, DatabaseUrl, Host
from perdure.storage.errors import DatabaseUnavailableError, StorageError, TooManyConnectionsError

_T = TypeVar("_T")

CONNECT_TIMEOUT_S = 10.0
STATEMENT_TIMEOUT_S = 60.0
SILENCE_S = 2.0
BRIEF_LOCKS = "set local idle_in_transaction_session_timeout = '5s'"
"""For a transaction that locks sessions, so that a process that freezes in it cannot keep them."""

_NEXT_HOST_AFTER_S = 0.5
_GREETING = "select pg_backend_pid(), pg_postmaster_start_time(), current_setting('transaction_read_only')"
# The first line is for speed alone: a plan that is cached while a table is small must not go on scanning
# it, and starting parallel workers takes longer than a search. The second has Postgres drop a connection
# whose client has vanished, which would otherwise keep its slot.
_DIRECT_SETUP = """
set enable_seqscan = off; set jit = off; set max_parallel_workers_per_gather = 0;
set tcp_keepalives_idle = 30; set tcp_keepalives_interval = 10; set tcp_keepalives_count = 3
"""
_NO_PRIMARY = "it is read-only, as a standby is"

if TYPE_CHECKING:
    _Driver = asyncpg.Connection[asyncpg.Record]
else:
    _Driver = asyncpg.Connection


class Connection(_Driver):
    """It runs `watchdog` beside any statement that has had no reply for `silence_s`."""

    server: datetime  # When its Postgres started, which tells one server from another.
    read_only: bool
    behind_pooler: bool
    generation = server_changes = 0  # What `Health` had counted when this was opened.
    silence_s = SILENCE_S
    watchdog: "Callable[[Connection], Coroutine[Any, Any, None]] | None" = None
    _dropped_for: Exception | None = None

    def __init__(self, protocol: Any, transport: Any, *rest: Any) -> None:
        super().__init__(protocol, transport, *rest)
        self.socket: socket.socket = transport.get_extra_info("socket")

    def drop(self, error: Exception) -> None:
        """Close it, and have the statement under way raise `error`. Postgres is not told to cancel."""
        self._dropped_for = error
        self.terminate()

    if not TYPE_CHECKING:  # The signatures are asyncpg's.

        def execute(self, *arguments, **options):
            return self._watched(super().execute(*arguments, **options))

        def fetch(self, *arguments, **options):
            return self._watched(super().fetch(*arguments, **options))

        def fetchrow(self, *arguments, **options):
            return self._watched(super().fetchrow(*arguments, **options))

        def fetchval(self, *arguments, **options):
            return self._watched(super().fetchval(*arguments, **options))

    async def _watched(self, statement: Awaitable[_T]) -> _T:
        if (watchdog := self.watchdog) is None:
            return await statement
        started: list[asyncio.Task[None]] = []
        timer = asyncio.get_running_loop().call_later(
            self.silence_s, lambda: started.append(asyncio.create_task(watchdog(self)))
        )
        try:
            return await statement
        except Exception:
            if self._dropped_for:
                raise self._dropped_for from None
            raise
        finally:
            timer.cancel()
            if started and not self._dropped_for:  # Otherwise it is clearing up.
                started[0].cancel()


@dataclass(frozen=True, slots=True)
class Target:
    """A database to connect to. One that is `pooled` may give each transaction another connection.

    A host that takes writes is preferred, and with `primary_only` no other will do.
    """

    url: DatabaseUrl
    pooled: bool = True
    primary_only: bool = False

    @classmethod
    def parse(cls, url: str | None) -> "Target":
        return cls(DatabaseUrl.parse(url))

    def __str__(self) -> str:
        return str(self.url)

    async def connect(
        self, timeout_s: float = CONNECT_TIMEOUT_S, statement_timeout_s: float | None = STATEMENT_TIMEOUT_S
    ) -> Connection:
        """Open a connection, or raise `StorageError` with the cause. Each host gets `timeout_s`."""
        hosts = self.url.hosts
        is_random = self.url.option("load_balance_hosts") == "random"
        wants_standby = self.url.option("target_session_attrs") in ("read-only", "standby", "prefer-standby")
        untried = random.sample(hosts, len(hosts)) if is_random else list(hosts)
        timeout_s = self.url.number("connect_timeout") or timeout_s
        trying: dict[asyncio.Task[Connection], Host] = {}
        failures: dict[Host, Exception] = {}
        second_best: list[Connection] = []
        try:
            while untried or trying:
                if untried:  # A host that is slow to answer does not keep the next one waiting.
                    host = untried.pop(0)
                    trying[asyncio.create_task(self._open(host, timeout_s, statement_timeout_s))] = host
                wait_s = _NEXT_HOST_AFTER_S if untried else None
                for task in (await asyncio.wait(trying, timeout=wait_s, return_when="FIRST_COMPLETED"))[0]:
                    host = trying.pop(task)
                    try:
                        connection = task.result()
                    except (*DRIVER_ERRORS, ValueError, OverflowError, DatabaseUnavailableError) as error:
                        failures[host] = error
                        continue
                    if connection.read_only == wants_standby:
                        hosts[:] = sorted(hosts, key=lambda each: each != host)  # Next time it goes first.
                        return connection
                    second_best.append(connection)
            if second_best:
                return second_best.pop(0)
            raise self._explain(failures)
        finally:
            for connection in second_best:
                connection.terminate()
            for task in trying:
                task.cancel()
                task.add_done_callback(_discard)

    async def _open(self, host: Host, timeout_s: float, statement_timeout_s: float | None) -> Connection:
        async with asyncio.timeout(timeout_s):
            try:
                connection = await asyncpg.connect(
                    self.url.dsn,
                    host=host[0],
                    port=host[1],
                    ssl=self.url.tls_context(),
                    timeout=timeout_s,
                    command_timeout=statement_timeout_s,
                    statement_cache_size=0 if self.pooled else 200,
                    max_cached_statement_lifetime=0,
                    connection_class=Connection,
                )
            except asyncpg.TargetServerAttributeNotMatched:
                raise DatabaseUnavailableError("it is not what target_session_attrs asks for") from None
            try:
                await self._set_up(connection)
            except BaseException:
                connection.terminate()
                raise
        return connection

    async def _set_up(self, connection: Connection) -> None:
        if connection.socket.family != socket.AF_UNIX:
            for option in self.url.socket_options():
                connection.socket.setsockopt(*option)
        pid, connection.server, read_only = (await connection.fetch(_GREETING))[0]
        connection.behind_pooler = pid != connection.get_server_pid()  # A pooler makes up the one it gives.
        connection.read_only = read_only == "on"
        if connection.read_only and self.primary_only:
            raise DatabaseUnavailableError(_NO_PRIMARY)
        if not self.pooled:
            await connection.execute(_DIRECT_SETUP)

    def _explain(self, failures: dict[Host, Exception]) -> StorageError:
        cannot = f"cannot connect to the database at {self}"
        errors = list(failures.values())
        for error in errors:
            if isinstance(error, FileNotFoundError | PermissionError) and (option := self.url.missing_file()):
                return DatabaseUnavailableError(f"{cannot}: the file of {option} cannot be read.")
            if isinstance(error, ValueError | OverflowError) and not isinstance(error, ssl.SSLError):
                if str(error).startswith("root certificate file"):
                    return DatabaseUnavailableError(
                        f"{cannot}: sslmode={self.url.option('sslmode')} needs the authority that signed its "
                        "certificate. Add sslrootcert=FILE, or sslrootcert=system for a public one."
                    )
                # Any other message could quote a part of the password.
                names_an_option = str(error).startswith(("`ssl", "direct TLS", "No such TLS", "gsslib"))
                return StorageError(f"{cannot}: {cause_of(error)}." if names_an_option else BAD_URL)
        causes = "; ".join(
            f"{name}:{port}: {cause_of(error)}" if name else cause_of(error)
            for (name, port), error in failures.items()
        )
        if any(isinstance(error, asyncpg.TooManyConnectionsError) for error in errors):
            return TooManyConnectionsError(f"{cannot}: {causes}. Raise the limit.")
        remedy = "Check the URL, and that Postgres is running"
        if any(isinstance(error, asyncpg.InvalidCatalogNameError) for error in errors):
            remedy = "Check the URL, or make it with `createdb`"
        elif any(isinstance(error, ssl.SSLError) for error in errors):
            remedy = "Check the host's name, and the options that begin with ssl"
        elif any(isinstance(error, DatabaseUnavailableError) for error in errors):
            remedy = "The URL must lead to the primary"
        return DatabaseUnavailableError(f"{cannot}: {causes}. {remedy}.")


def _discard(task: asyncio.Task[Connection]) -> None:
    if not task.cancelled() and not task.exception():
        task.result().terminate()
