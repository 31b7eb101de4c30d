"""Opening connections, and telling a fault that will pass from one that won't."""

import asyncio
import random
import re
import shlex
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from urllib.parse import parse_qs, urlencode

import asyncpg

from perdure.storage.errors import DatabaseUnavailableError, StorageError

Connection: TypeAlias = (
    "asyncpg.Connection[asyncpg.Record] | asyncpg.pool.PoolConnectionProxy[asyncpg.Record]"
)

CONNECT_TIMEOUT_S = 10.0
STATEMENT_TIMEOUT_S = 60.0
BRIEF_LOCKS = "set local idle_in_transaction_session_timeout = '5s'"
"""For a transaction that locks sessions, so that a process that freezes in it cannot keep them."""

# Settings of other drivers, which asyncpg would pass on to a server that refuses them.
_FOREIGN_SETTINGS = re.compile(r"(?<=[?&])(connect_timeout|keepalives\w*|pgbouncer)=[^&]*&?")
# Lost connection, rollback, lack of resources, shutdown, failed I/O; a read-only standby; timeouts.
_PASSING_STATES = ("08", "40", "53", "57", "58", "25006", "55P03", "25P03")
_BAD_URL = (
    "the database URL cannot be read. Write it as postgresql://USER:PASSWORD@HOST:PORT/NAME, "
    "with any special characters in the password percent-encoded."
)


@dataclass(frozen=True, slots=True)
class Target:
    """A database to connect to. One that is `pooled` may give each transaction another connection."""

    dsn: str = field(repr=False)
    pooled: bool = True

    @classmethod
    def parse(cls, url: str | None) -> "Target":
        """Read a URL or `key=value` pairs. What they leave out comes from the PG* variables."""
        text = (url or "").strip()
        if scheme := re.match(r"postgres(ql)?(\+\w+)?://", text):
            rest = text[scheme.end() :]
        elif not text or re.match(r"\w+=", text):
            try:
                rest = "?" + urlencode(dict(pair.split("=", 1) for pair in shlex.split(text)))
            except ValueError:
                raise StorageError(_BAD_URL) from None
        else:
            raise StorageError(_BAD_URL)
        return cls("postgresql://" + _FOREIGN_SETTINGS.sub("", rest).rstrip("?&"))

    def __str__(self) -> str:
        rest = re.sub(r"password=[^&]*", "", self.dsn.removeprefix("postgresql://"))
        place, _, query = rest.rpartition("@")[2].partition("?")
        named = [f"{key}={values[0]}" for key, values in parse_qs(query).items() if key in ("host", "dbname")]
        return " ".join([place, *named]).strip() or "the address that the PG* variables give"

    async def connect(self, *_: object, **pool_options: Any) -> "asyncpg.Connection[asyncpg.Record]":
        """Open a connection, or raise `StorageError` with the cause."""
        try:
            connection: asyncpg.Connection[asyncpg.Record] = await asyncpg.connect(
                self.dsn,
                timeout=CONNECT_TIMEOUT_S,
                command_timeout=STATEMENT_TIMEOUT_S,
                statement_cache_size=0 if self.pooled else 200,
                max_cached_statement_lifetime=0,
                **pool_options,
            )
        except (ValueError, OverflowError):  # Its message could quote a part of the password.
            raise StorageError(_BAD_URL) from None
        except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
            is_missing = isinstance(error, asyncpg.InvalidCatalogNameError)
            remedy = "or make it with `createdb`" if is_missing else "and that Postgres is running"
            raise DatabaseUnavailableError(
                f"cannot connect to the database at {self}: {cause_of(error)}. Check the URL, {remedy}."
            ) from None
        if not self.pooled:
            try:
                # For speed alone: a plan that is cached while a table is small must not go on scanning it.
                await connection.execute("set enable_seqscan = off; set jit = off")
            except BaseException:
                connection.terminate()
                raise
        return connection


class Line:
    """One job's own connection, opened on demand and dropped at any fault. For one caller at a time."""

    def __init__(self, target: Target, *, direct_setup: str = "") -> None:
        self._target = target
        self._setup = "" if target.pooled else direct_setup
        self._connection: asyncpg.Connection[asyncpg.Record] | None = None

    async def fetch(self, sql: str, *arguments: object) -> list[asyncpg.Record]:
        try:
            if self._connection is None or self._connection.is_closed():
                self._connection = await self._target.connect()
                if self._setup:
                    await self._connection.execute(self._setup)
            return await self._connection.fetch(sql, *arguments)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._connection:
            self._connection.terminate()
        self._connection = None


def will_pass(error: BaseException) -> bool:
    """Whether the same statement may work if it is tried again."""
    if isinstance(error, asyncpg.PostgresError):
        return str(error.sqlstate).startswith(_PASSING_STATES)
    lost = (OSError, DatabaseUnavailableError, asyncpg.InterfaceError, asyncpg.InternalClientError)
    return isinstance(error, lost) and not isinstance(error, ValueError)


def storage_error(error: Exception, target: Target) -> StorageError:
    """The error to give a caller for one of the driver's."""
    if isinstance(error, StorageError):
        return error
    if will_pass(error):
        return DatabaseUnavailableError(f"the database at {target} is not available: {cause_of(error)}")
    return StorageError(f"the database at {target} refused a statement: {cause_of(error)}")


def cause_of(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


async def back_off(failures: int) -> None:
    """Wait before the next try: briefly after the first failure, and never more than a second."""
    await asyncio.sleep(min(0.01 * 2 ** min(failures, 7), 1.0) * random.uniform(0.5, 1.0))
