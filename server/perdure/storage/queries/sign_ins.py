"""Sign-ins, kept as hashes. Every replica reads them here, so ending one ends it everywhere."""

from collections.abc import Collection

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


async def remove_sign_in(database: Database, digest: bytes) -> None:
    await database.fetch("delete from perdure.sign_ins where digest = $1", digest)
