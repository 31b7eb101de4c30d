"""Finding all that is a person's, and the record of erasures."""

from collections.abc import Sequence
from dataclasses import dataclass

from perdure.storage.connection.connecting import BRIEF_LOCKS, Connection
from perdure.storage.database import Database
from perdure.storage.usage.forgetting import forget_user

_BATCH = 500
_LISTED_MAX = 1_000
_OF_USER = "tenant = $1 and user_id <> '' and user_id = $2"
_COLUMNS = """number, by, extract(epoch from started_at)::float8, extract(epoch from finished_at)::float8,
    sessions, schedules"""


@dataclass(frozen=True, slots=True)
class Erasure:
    number: int
    by: str
    started_at: float
    finished_at: float | None
    sessions: int
    schedules: int


async def issuers_of(database: Database, tenant: str, user_id: str) -> set[str]:
    """The usage of a deleted session still names its user, and staff may have only a sign-in."""
    sql = f"""select user_issuer from perdure.sessions where {_OF_USER}
        union select user_issuer from perdure.usage where {_OF_USER}
        union select user_issuer from perdure.people_sign_ins where {_OF_USER}"""
    return {row[0] for row in await database.fetch(sql, tenant, user_id)}


async def sessions_of(database: Database, tenant: str, user_id: str, issuers: Sequence[str]) -> list[str]:
    """Some of their sessions, subagents last. It is empty only once none is left."""
    sql = f"""select id from perdure.sessions where {_OF_USER} and user_issuer = any($3::text[])
        order by parent <> '' limit {_BATCH}"""
    return [row[0] for row in await database.fetch(sql, tenant, user_id, list(issuers))]


async def schedules_in(database: Database, tenant: str, sessions: Sequence[str]) -> dict[int, str]:
    """The names, by key, of the schedules that run in these sessions."""
    sql = "select key, name from perdure.schedules where tenant = $1 and session = any($2::text[])"
    return {row[0]: row[1] for row in await database.fetch(sql, tenant, list(sessions))}


async def remove_chat_token(database: Database, tenant: str, user_id: str) -> None:
    sql = "delete from perdure.tokens where (tenant, name) = ($1, $2) and roles = '{chat}'"
    await database.fetch(sql, tenant, user_id)


async def remove_sign_ins(database: Database, tenant: str, user_id: str, issuers: Sequence[str]) -> None:
    sql = f"delete from perdure.people_sign_ins where {_OF_USER} and user_issuer = any($3::text[])"
    await database.fetch(sql, tenant, user_id, list(issuers))


async def forget_usage(database: Database, tenant: str, user_id: str, issuers: Sequence[str]) -> None:
    async def forget(connection: Connection) -> None:
        async with connection.transaction():
            await connection.execute(BRIEF_LOCKS)
            await forget_user(connection, tenant, user_id, issuers)

    await database.run(forget)


async def start_erasure(database: Database, tenant: str, by: str) -> int:
    """The number is drawn first, so that an insert whose reply is lost is safe to repeat."""
    [(number,)] = await database.fetch("select nextval(pg_get_serial_sequence('perdure.erasures', 'number'))")
    sql = """insert into perdure.erasures (number, tenant, by) overriding system value values ($1, $2, $3)
        on conflict do nothing"""
    await database.fetch(sql, number, tenant, by)
    return int(number)


async def finish_erasure(database: Database, number: int, sessions: int, schedules: int) -> Erasure:
    sql = f"""update perdure.erasures set finished_at = now(), sessions = $2, schedules = $3
        where number = $1 returning {_COLUMNS}"""
    return Erasure(*(await database.fetch(sql, number, sessions, schedules))[0])


async def list_erasures(database: Database, tenant: str) -> list[Erasure]:
    sql = (
        f"select {_COLUMNS} from perdure.erasures where tenant = $1 order by number desc limit {_LISTED_MAX}"
    )
    return [Erasure(*row) for row in await database.fetch(sql, tenant)]
