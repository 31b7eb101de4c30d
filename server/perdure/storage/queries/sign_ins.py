"""Sign-ins, kept as hashes. Every replica reads them here, so ending one ends it everywhere."""

from collections.abc import Collection
from dataclasses import dataclass

from perdure.kernel import User
from perdure.storage.database import Database

_ADD = """
with ended as (
    delete from perdure.sign_ins where digest <> $1 and (expires_at <= now() or digest in (
        select digest from perdure.sign_ins where token_digest is not distinct from $2 and digest <> $1
        order by expires_at desc offset $4 - 1
    ))
)
insert into perdure.sign_ins select $1, $2, now() + make_interval(secs => $3)
where $2 is null or exists (select from perdure.tokens where digest = $2 for key share)
on conflict (digest) do update set expires_at = excluded.expires_at
returning extract(epoch from expires_at)::float8
"""
_ADD_PERSON = """
with ended as (
    delete from perdure.people_sign_ins where digest <> $1 and (expires_at <= now() or digest in (
        select digest from perdure.people_sign_ins
        where (tenant, user_id, user_issuer) = ($3, $4, $5) and digest <> $1
        order by created_at desc offset $8 - 1
    ))
)
insert into perdure.people_sign_ins (digest, auth_name, tenant, user_id, user_issuer, groups, expires_at)
values ($1, $2, $3, $4, $5, $6, to_timestamp($7)) on conflict do nothing
"""


@dataclass(frozen=True, slots=True)
class SignedIn:
    """A person for whom the issuer of the table `[auth.auth_name]` vouched."""

    auth_name: str
    tenant: str
    user: User
    expires_at: float


async def add_sign_in(
    database: Database, digest: bytes, token_digest: bytes | None, life_s: float, most: int
) -> float | None:
    """Return when it expires, or `None` if the token was revoked. Beyond `most`, the token's oldest end."""
    rows = await database.fetch(_ADD, digest, token_digest, life_s, most)
    return float(rows[0][0]) if rows else None


async def find_sign_ins(database: Database, digests: Collection[bytes]) -> dict[bytes, bytes | None]:
    """Those that still hold, each with the digest of its token."""
    sql = """
    select digest, token_digest from perdure.sign_ins where digest = any($1::bytea[]) and expires_at > now()
    """
    return {row[0]: row[1] for row in await database.fetch(sql, list(digests))}


async def add_person(database: Database, digest: bytes, person: SignedIn, most: int) -> None:
    """Beyond `most`, the person's oldest sign-ins end."""
    user = person.user
    values = person.auth_name, person.tenant, user.id, user.issuer, list(user.groups), person.expires_at
    await database.fetch(_ADD_PERSON, digest, *values, most)


async def find_people(database: Database, digests: Collection[bytes]) -> dict[bytes, SignedIn]:
    """People's sign-ins that still hold."""
    sql = """
    select digest, auth_name, tenant, user_id, user_issuer, groups, extract(epoch from expires_at)::float8
    from perdure.people_sign_ins where digest = any($1::bytea[]) and expires_at > now()
    """
    return {
        digest: SignedIn(name, tenant, User(id, issuer, tuple(groups)), expires_at)
        for digest, name, tenant, id, issuer, groups, expires_at in await database.fetch(sql, list(digests))
    }


async def find_credentials(database: Database, digests: Collection[bytes]) -> set[bytes]:
    """Those that belong to a token or to a sign-in of either kind, whether or not it has expired."""
    sql = """
    select digest from perdure.tokens where digest = any($1::bytea[])
    union all select digest from perdure.sign_ins where digest = any($1::bytea[])
    union all select digest from perdure.people_sign_ins where digest = any($1::bytea[])
    """
    return {row[0] for row in await database.fetch(sql, list(digests))}


async def remove_sign_in(database: Database, digest: bytes) -> None:
    sql = """
    with of_token as (delete from perdure.sign_ins where digest = $1)
    delete from perdure.people_sign_ins where digest = $1
    """
    await database.fetch(sql, digest)
