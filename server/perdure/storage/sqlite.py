"""The `Checkpointer` in one SQLite file, for agents that run as a library."""

import asyncio
import builtins
import contextlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeVar

from perdure.kernel import CheckpointConflictError, StoredEvent, store_events
from perdure.storage.errors import StorageError
from perdure.storage.reads import decode_all
from perdure.wire import encode_event

_T = TypeVar("_T")

_LOCK_TIMEOUT_S = 30.0
_SCHEMA = """
pragma journal_mode = wal;
pragma synchronous = full;
pragma fullfsync = on;
create table if not exists perdure_events (
    session text not null, seq integer not null, kind text not null, body blob not null,
    primary key (session, seq)
);
create table if not exists perdure_snapshots (
    session text primary key, version text not null, seq integer not null, data blob not null
);
create trigger if not exists perdure_append_only before update on perdure_events
begin select raise(abort, 'perdure_events is append-only'); end;
"""


class SqliteCheckpointer:
    """Logs in the file at `path`, which is made at first use. It is also a `SnapshotCache`.

    An append is on the disk before it returns. Several processes may share the file.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="perdure-sqlite")
        self._connection: sqlite3.Connection | None = None

    async def append(
        self, session: str, events: Sequence[StoredEvent], expected_head: int | None = None
    ) -> int:
        def insert(db: sqlite3.Connection) -> int:
            with _writing(db):
                head = _head(db, session)
                if expected_head is not None and expected_head != head:
                    raise CheckpointConflictError(session, expected_head, head)
                rows = [(session, e.seq, e.type, encode_event(e)) for e in store_events(events, head)]
                db.executemany("insert into perdure_events values (?, ?, ?, ?)", rows)
            return head + len(rows)

        return await self._run(insert)

    async def read(self, session: str, since_seq: int = 0, limit: int | None = None) -> Sequence[StoredEvent]:
        sql = "select body from perdure_events where session = ? and seq > ? order by seq limit ?"
        arguments = session, since_seq, -1 if limit is None else limit
        return await self._run(lambda db: decode_all([row[0] for row in db.execute(sql, arguments)], session))

    async def head(self, session: str) -> int:
        return await self._run(lambda db: _head(db, session))

    async def list(self) -> builtins.list[str]:
        sql = "select distinct session from perdure_events order by session"
        return await self._run(lambda db: [row[0] for row in db.execute(sql)])

    async def delete(self, session: str) -> None:
        def erase(db: sqlite3.Connection) -> None:
            with _writing(db):
                db.execute("delete from perdure_events where session = ?", (session,))
                db.execute("delete from perdure_snapshots where session = ?", (session,))

        await self._run(erase)

    async def load_snapshot(self, session: str, version: str) -> bytes | None:
        sql = "select data from perdure_snapshots where session = ? and version = ?"
        rows = await self._run(lambda db: db.execute(sql, (session, version)).fetchall())
        return rows[0][0] if rows else None

    async def save_snapshot(self, session: str, version: str, seq: int, data: bytes) -> None:
        sql = """
            insert or replace into perdure_snapshots
            select session, ?, seq, ? from perdure_events where session = ? and seq = ?
        """
        await self._run(lambda db: db.execute(sql, (version, data, session, seq)).close())

    async def close(self) -> None:
        """Close the file. A later call opens it again."""

        def disconnect() -> None:
            if self._connection:
                self._connection.close()
            self._connection = None

        await asyncio.wrap_future(self._thread.submit(disconnect))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, work: Callable[[sqlite3.Connection], _T]) -> _T:
        def on_thread() -> _T:
            try:
                self._connection = self._connection or _open(self.path)
                return work(self._connection)
            except (sqlite3.Error, OSError) as error:
                raise StorageError(f"cannot use {self.path} as a log: {error}") from error

        return await asyncio.wrap_future(self._thread.submit(on_thread))


def _open(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(parents=True, exist_ok=True)
    db = sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S, isolation_level=None, check_same_thread=False)
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    while True:
        try:
            db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            # When processes race to turn on WAL, SQLite refuses one at once rather than wait.
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                db.close()
                raise
            time.sleep(0.01)
        else:
            return db


@contextlib.contextmanager
def _writing(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("begin immediate")
    with db:
        yield


def _head(db: sqlite3.Connection, session: str) -> int:
    return (
        db.execute("select max(seq) from perdure_events where session = ?", (session,)).fetchall()[0][0] or 0
    )
