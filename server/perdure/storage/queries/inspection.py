"""What an operator's checks ask of the database. Nothing here writes."""

from collections.abc import AsyncIterator

from perdure.storage.connection.connecting import Target
from perdure.storage.connection.faults import DRIVER_ERRORS, storage_error
from perdure.storage.database import Database

_MISSING_GUARDS = """
select guard || ' on perdure.' || guarded
from unnest(array['events', 'bodies', 'shared_bodies']) guarded,
    unnest(array['append_only', 'whole_sessions_only']) guard
where (guarded, guard) <> ('shared_bodies', 'whole_sessions_only') and not exists (
    select from pg_trigger
    where tgrelid = to_regclass('perdure.' || guarded) and tgname = guard and tgenabled in ('O', 'A')
)
"""


async def server_settings(target: Target) -> dict[str, str]:
    """Postgres's parameters, by name. It needs no schema."""
    connection = await target.connect()
    try:
        return {row[0]: row[1] for row in await connection.fetch("select name, setting from pg_settings")}
    except DRIVER_ERRORS as error:
        raise storage_error(error, target) from error
    finally:
        connection.terminate()


async def missing_guards(database: Database) -> list[str]:
    """The triggers that should keep the log append-only, and are gone or turned off."""
    return [row[0] for row in await database.fetch(_MISSING_GUARDS)]


async def live_replicas(database: Database) -> list[str]:
    sql = "select distinct address from perdure.replicas where expires_at > now() order by 1"
    return [row[0] for row in await database.fetch(sql)]


async def log_sizes(database: Database) -> tuple[int, int]:
    """How many sessions there are, and how many events."""
    (row,) = await database.fetch("select count(*), coalesce(sum(head), 0) from perdure.sessions")
    return row[0], row[1]


async def stopped_sessions(database: Database) -> list[tuple[str, str, str]]:
    """The tenant, id and problem of each session that a daemon gave up running."""
    sql = "select tenant, id, problem from perdure.sessions where problem <> '' order by key"
    return [(row[0], row[1], row[2]) for row in await database.fetch(sql)]


async def open_sessions(database: Database) -> AsyncIterator[tuple[str, str]]:
    """The tenant and id of each hosted session that has a run open or a request pending."""
    sql = """
    select key, tenant, id from perdure.sessions
    where active_at > '-infinity' and status in ('running', 'waiting') and agent <> '' and key > $1
    order by key limit 1000
    """
    after = 0
    while rows := await database.fetch(sql, after):
        after = rows[-1][0]
        for _, tenant, session in rows:
            yield tenant, session
