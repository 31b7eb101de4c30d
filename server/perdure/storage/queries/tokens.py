"""Access tokens, kept as hashes, the secret that replicas show each other, and the key for callback URLs."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from perdure.storage.database import Database

_COLUMNS = """
name, tenant, roles, extract(epoch from created_at)::float8, groups, extract(epoch from expires_at)::float8,
agents, pool
"""


@dataclass(frozen=True, slots=True)
class Token:
    name: str
    tenant: str
    roles: tuple[str, ...]
    created_at: float = 0.0
    groups: tuple[str, ...] = ()
    expires_at: float | None = None
    agents: tuple[str, ...] = ()  # All that it reaches, if there are any.
    pool: str = ""  # The one that it serves, with the role `work`.


async def add_token(database: Database, token: Token, digest: bytes) -> bool:
    """Store a token, unless its tenant has another of that name which has not expired."""
    expired = (
        "delete from perdure.tokens where (tenant, name) = ($1, $2) and expires_at <= now() and digest <> $3"
    )
    await database.fetch(expired, token.tenant, token.name, digest)
    sql = """
    insert into perdure.tokens (tenant, name, roles, digest, groups, expires_at, agents, pool)
    values ($1, $2, $3, $4, $5, to_timestamp($6), $7, $8)
    on conflict (tenant, name) do update set digest = $4 where tokens.digest = $4 returning 1
    """
    values = token.tenant, token.name, list(token.roles), digest, list(token.groups), token.expires_at
    return bool(await database.fetch(sql, *values, list(token.agents), token.pool))


async def find_tokens(database: Database, digests: Collection[bytes]) -> dict[bytes, Token]:
    sql = f"select digest, {_COLUMNS} from perdure.tokens where digest = any($1::bytea[])"
    return {row[0]: _token(*row[1:]) for row in await database.fetch(sql, list(digests))}


async def list_tokens(database: Database, tenant: str) -> list[Token]:
    sql = f"select {_COLUMNS} from perdure.tokens where tenant = $1 order by name"
    return [_token(*row) for row in await database.fetch(sql, tenant)]


async def has_other_tenants(database: Database, tenant: str) -> bool:
    sql = "select min(tenant) <> $1 or max(tenant) <> $1 from perdure.tokens"
    return bool((await database.fetch(sql, tenant))[0][0])


async def remove_token(database: Database, tenant: str, name: str) -> bool:
    sql = "delete from perdure.tokens where (tenant, name) = ($1, $2) returning 1"
    return bool(await database.fetch(sql, tenant, name))


async def callback_key(database: Database) -> str:
    return str((await database.fetch("select secret from perdure.callback_key"))[0][0])


async def relay_secret(database: Database) -> str:
    return str((await database.fetch("select secret from perdure.relay"))[0][0])


def _token(*columns: Any) -> Token:
    name, tenant, roles, created_at, groups, expires_at, agents, pool = columns
    return Token(name, tenant, tuple(roles), created_at, tuple(groups), expires_at, tuple(agents), pool)
