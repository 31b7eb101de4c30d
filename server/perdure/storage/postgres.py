"""The `Checkpointer` on Postgres."""

import asyncio
import builtins
import contextlib
import logging
import zlib
from collections.abc import Sequence
from typing import Self

from perdure.kernel import CheckpointConflictError, StoredEvent
from perdure.storage.commits.writes import Outcome, prepare_write
from perdure.storage.database import Database
from perdure.storage.erasure import erase
from perdure.storage.reads import OF_SESSION, read_events

# The lock keeps a snapshot from outliving a session that is being erased, and does not hold up appends.
_SAVE_SNAPSHOT = """
insert into perdure.snapshots (tenant, session_key, version, seq, data)
select tenant, key, $3, $4, $5 from perdure.sessions
where (tenant, id) = ($1, $2) and head >= $4 and ($6::int8 is null or epoch = $6) for key share
on conflict (tenant, session_key) do update set version = $3, seq = $4, data = $5
"""

_log = logging.getLogger(__name__)


class PostgresCheckpointer:
    """One tenant's logs, as a `Checkpointer` and `SnapshotCache`.

    Its appends never make a session due, so daemons on the same database leave its sessions alone.
    """

    def __init__(self, database: Database, tenant: str = "default") -> None:
        self.database = database
        self.tenant = tenant
        self.epoch: int | None = None  # Only a `Lease` ever has one.
        self._owns_database = False

    @staticmethod
    async def connect(url: str | None = None, tenant: str = "default") -> "PostgresCheckpointer":
        """Connect, creating or upgrading the schema. Use the result in `async with`, or `close` it."""
        checkpointer = PostgresCheckpointer(await Database.connect(url), tenant)
        checkpointer._owns_database = True
        return checkpointer

    async def append(
        self, session: str, events: Sequence[StoredEvent], expected_head: int | None = None
    ) -> int:
        if expected_head is not None:
            outcome = await self._write(session, events, expected_head)
            # Appending nothing to a session that does not exist is no conflict.
            if outcome.verdict == "conflict" and outcome.head != expected_head:
                raise CheckpointConflictError(session, expected_head, outcome.head)
            return expected_head + len(events)
        # An event's bytes hold its seq, so the head must be known first. Taking turns saves retries.
        async with self.database.append_turns.setdefault((self.tenant, session), asyncio.Lock()):
            while True:
                with contextlib.suppress(CheckpointConflictError):
                    return await self.append(session, events, await self.head(session))

    async def _write(self, session: str, events: Sequence[StoredEvent], head: int) -> Outcome:
        write = prepare_write(self.tenant, session, head, events, announce=self.database.announce)
        return await self.database.committer.submit(write)

    async def read(self, session: str, since_seq: int = 0, limit: int | None = None) -> Sequence[StoredEvent]:
        return await read_events(self.database, self.tenant, session, since_seq, limit)

    async def head(self, session: str) -> int:
        sql = "select head from perdure.sessions where (tenant, id) = ($1, $2)"
        rows = await self.database.fetch(sql, self.tenant, session, patient=True)
        return rows[0][0] if rows else 0

    async def list(self) -> builtins.list[str]:
        sql = "select id from perdure.sessions where tenant = $1"
        return sorted(row[0] for row in await self.database.fetch(sql, self.tenant, patient=True))

    async def delete(self, session: str) -> None:
        await erase(self.database, self.tenant, session)

    async def load_snapshot(self, session: str, version: str) -> bytes | None:
        sql = f"select data from perdure.snapshots where {OF_SESSION} and version = $3"
        rows = await self.database.fetch(sql, self.tenant, session, version, patient=True)
        try:
            return zlib.decompress(rows[0][0]) if rows else None
        except zlib.error:  # The log can always be folded again.
            _log.warning("Ignoring a damaged snapshot of session %r.", session)
            return None

    async def save_snapshot(self, session: str, version: str, seq: int, data: bytes) -> None:
        # Smaller than Postgres makes it, and sooner.
        packed = await asyncio.to_thread(zlib.compress, data, 1)
        arguments = self.tenant, session, version, seq, packed, self.epoch
        await self.database.fetch(_SAVE_SNAPSHOT, *arguments, patient=True)

    async def close(self) -> None:
        """Close the database, if `connect` opened it."""
        if self._owns_database:
            await self.database.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
