"""Erasing whole sessions, the only way that an event ever leaves the log."""

from collections.abc import Callable, Sequence

from perdure.storage.connection.connecting import BRIEF_LOCKS, Connection
from perdure.storage.database import Database
from perdure.storage.usage.forgetting import settle_usage

_FAMILY = """
select key from perdure.sessions where (tenant, id) = ($1, $2)
union
select key from perdure.sessions where tenant = $1 and parent <> '' and ancestors @> array[$2]
"""
_LOCK_FAMILY = f"""
select key, id,
    status = 'idle' and wake_at is null and active_at < now() - make_interval(secs => $3) as rested
from perdure.sessions where key = any(array({_FAMILY})) order by key for update
"""
_EXPIRED = """
select tenant, id from perdure.sessions s
where parent = '' and agent <> '' and status = 'idle' and wake_at is null
    and active_at < now() - make_interval(secs => $1)
    and (select true from perdure.sessions below
         where below.parent <> '' and below.ancestors @> array[s.id] and below.tenant = s.tenant
             and (below.status <> 'idle' or below.wake_at is not null
                  or below.active_at >= now() - make_interval(secs => $1))
         limit 1) is null
order by active_at limit $2
"""
# A firing is safe to send again because its session's log knows it. One that loses that log is not sent.
_SETTLE_FIRINGS = """
update perdure.firings f
set outcome = 'failed', reason = 'its session was deleted while it was starting', updated_at = perdure.clock()
from perdure.schedules s
where s.key = f.schedule_key and f.outcome = 'starting' and s.tenant = $1 and f.session = any($2::text[])
"""


async def erase(
    database: Database,
    tenant: str,
    session: str,
    *,
    age_s: float | None = None,
    before: Callable[[list[str]], object] = lambda ids: None,
) -> list[str]:
    """Erase a session and its descendants, and return their ids. Their owners are fenced; forks stay.

    With `age_s`, erase nothing unless all have rested for that long. `before` is told the ids first.
    """
    erased: set[str] = set()  # Kept across tries, since one whose reply was lost may have done the work.

    async def delete(connection: Connection) -> None:
        async with connection.transaction():
            await connection.execute(BRIEF_LOCKS)
            # The lock waits for appends under way, whose events the next statements then see.
            family = await connection.fetch(_LOCK_FAMILY, tenant, session, age_s)
            if not family or (age_s is not None and not all(row["rested"] for row in family)):
                return
            # A subagent may have begun while that waited. Any later one finds its ancestor locked, then gone.
            family = await connection.fetch(_LOCK_FAMILY, tenant, session, age_s)
            keys, ids = [row["key"] for row in family], [row["id"] for row in family]
            before(ids)
            await settle_usage(connection, tenant, keys)
            await connection.execute("delete from perdure.sessions where key = any($1::int8[])", keys)
            for table in ("events", "bodies", "snapshots", "requests", "offers", "outbox"):
                sql = f"delete from perdure.{table} where tenant = $1 and session_key = any($2::int8[])"
                await connection.execute(sql, tenant, keys)
            await connection.execute(_SETTLE_FIRINGS, tenant, ids)
            erased.update(ids)

    await database.run(delete)
    return sorted(erased)


async def is_orphan(database: Database, tenant: str, ancestors: Sequence[str]) -> bool:
    """Whether a new subagent's ancestor has been erased without it. It waits for an erasure under way."""
    sql = "select from perdure.sessions where tenant = $1 and id = any($2::text[]) order by key for key share"
    return len(await database.fetch(sql, tenant, list(ancestors), patient=True)) < len(set(ancestors))


async def expired(database: Database, age_s: float, limit: int = 100) -> list[tuple[str, str]]:
    """Each hosted top-level (tenant, session) that, with all below it, has rested for `age_s`."""
    return [(tenant, session) for tenant, session in await database.fetch(_EXPIRED, age_s, limit)]
