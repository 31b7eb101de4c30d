"""Noticing that a log has gone back, as after a failover to a standby that lacked the last commits.

The head cannot show it, since others may have appended since. An event's time tells it from any other
that has taken its seq.
"""

from typing import NamedTuple

from perdure.kernel.internal import LeaseLost
from perdure.storage.database import Database
from perdure.storage.errors import DatabaseUnavailableError
from perdure.storage.reads import OF_SESSION, SEQ_MAX

_TIME_MAX = 1e12  # A client may send any number, and Postgres refuses one past its calendar.
_IS_KEPT = f"select from perdure.events where {OF_SESSION} and seq = $3 and time = to_timestamp($4)"
_SNAPSHOT_END = f"""
select seq, extract(epoch from time)::float8 from perdure.events
where {OF_SESSION} and seq = (select seq from perdure.snapshots where {OF_SESSION})
"""


class LogWentBackError(LeaseLost, DatabaseUnavailableError):
    """What is held of a session rests on events that the database has lost. It must be read again."""


class Seen(NamedTuple):
    """An event, and which server had it, by `Health`'s count. Seq 0 is the start of any log."""

    server_changes: int
    seq: int = 0
    time: float = 0.0


async def is_kept(database: Database, tenant: str, session: str, seq: int, time: float) -> bool:
    """Whether the log has this very event, and so all that came before it."""
    if not (seq <= SEQ_MAX and 0 <= time < _TIME_MAX):
        return False
    return not seq or bool(await database.fetch(_IS_KEPT, tenant, session, seq, time, patient=True))


async def snapshot_end(database: Database, tenant: str, session: str) -> tuple[int, float]:
    """The seq and time of the last event that the session's snapshot stands for."""
    rows = await database.fetch(_SNAPSHOT_END, tenant, session, patient=True)
    return (rows[0][0], rows[0][1]) if rows else (0, 0.0)
