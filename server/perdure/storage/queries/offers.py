"""Reading the open offers: calls that wait for an executor, or that one has claimed."""

from collections.abc import Collection
from typing import NamedTuple

from perdure.storage.database import Database

_OF_POOL = "(tenant, pool) = ($1, $2)"
_OF_SESSION = """(tenant, pool) = ($1, '')
    and session_key = (select key from perdure.sessions where (tenant, id) = ($1, $2))"""
# Claimed by an executor that has gone, or waiting for a version that its pool no longer lists.
_STRANDED = """
select tenant, session, id, claim from perdure.offers o
where executor <> '' and not exists (
        select from perdure.executors e where (e.tenant, e.pool, e.id) = (o.tenant, o.pool, o.executor))
    or claim = '' and pool <> '' and not exists (
        select from perdure.pool_tools t where (t.tenant, t.pool, t.digest) = (o.tenant, o.pool, o.digest))
limit $1
"""
_BACKLOGS = """
select tenant, pool, count(*) filter (where claim = ''), count(*) filter (where claim <> ''),
    extract(epoch from min(time) filter (where claim = ''))::float8,
    extract(epoch from min(time) filter (where claim <> ''))::float8
from perdure.offers where $1 in ('', tenant) and pool <> '' group by tenant, pool
"""


class Queue(NamedTuple):
    """Whose calls: a pool's, or those of one session's frontend."""

    tenant: str
    pool: str
    session: str = ""


class Backlog(NamedTuple):
    tenant: str
    pool: str
    waiting: int
    running: int
    oldest_waiting_at: float | None
    oldest_running_at: float | None


async def unclaimed(
    database: Database, queue: Queue, digests: Collection[str], limit: int
) -> list[tuple[str, str]]:
    """The session and id of each, oldest first."""
    sql = f"""select session, id from perdure.offers
    where {_where(queue)} and claim = '' and digest = any($3::text[]) order by time limit $4"""
    rows = await database.fetch(sql, queue.tenant, queue.pool or queue.session, list(digests), limit)
    return [(row[0], row[1]) for row in rows]


async def held_by(database: Database, queue: Queue, executor: str) -> list[tuple[str, str, str]]:
    """The session, id and claim of each."""
    sql = f"select session, id, claim from perdure.offers where {_where(queue)} and executor = $3"
    rows = await database.fetch(sql, queue.tenant, queue.pool or queue.session, executor)
    return [(row[0], row[1], row[2]) for row in rows]


async def stranded(database: Database, limit: int) -> list[tuple[str, str, str, str]]:
    """The tenant, session, id and any claim of calls that nobody is going to end."""
    return [(row[0], row[1], row[2], row[3]) for row in await database.fetch(_STRANDED, limit)]


async def backlogs(database: Database, tenant: str = "") -> list[Backlog]:
    return [Backlog(*row) for row in await database.fetch(_BACKLOGS, tenant)]


def _where(queue: Queue) -> str:
    return _OF_POOL if queue.pool else _OF_SESSION
