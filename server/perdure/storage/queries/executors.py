"""Who is there to run tools elsewhere, and which version of each tool a pool lists.

An executor is alive for as long as it has a row, as a replica is. A tool stays listed in one version until
no worker has that one and some worker has another.
"""

import dataclasses
import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

from perdure.kernel import RemoteToolSpec
from perdure.storage.database import Database

_JOIN = """
insert into perdure.executors (tenant, pool, id, name, digests, tools, specs, expires_at)
values ($1, $2, $3, $4, $5, $6, $7, now() + make_interval(secs => $8))
on conflict (tenant, pool, id) do update set expires_at = excluded.expires_at
"""
_MISMATCHED = """array(
    select t.name from perdure.pool_tools t
    where (t.tenant, t.pool) = (e.tenant, e.pool) and t.name = any(e.tools) and t.digest <> all(e.digests)
    order by t.name)"""
_RENEW = f"""
update perdure.executors e set expires_at = now() + make_interval(secs => $4)
where (tenant, pool, id) = ($1, $2, $3) returning {_MISMATCHED}
"""
_IS_OFFERED = """exists (
    select from perdure.executors e
    where (e.tenant, e.pool) = (t.tenant, t.pool) and t.digest = any(e.digests))"""
_LIST_TOOLS = f"""
insert into perdure.pool_tools as t (tenant, pool, name, digest, spec)
select distinct on (tenant, pool, o.name) tenant, pool, o.name, o.digest, o.spec
from perdure.executors, unnest(tools, digests, specs) as o(name, digest, spec)
where (tenant, pool) = ($1, $2) order by tenant, pool, o.name, joined_at desc
on conflict (tenant, pool, name) do update set digest = excluded.digest, spec = excluded.spec
    where not {_IS_OFFERED}
"""
# Nobody could send a heartbeat while Postgres was down.
_EXPEL = """
delete from perdure.executors
where expires_at < now() and pg_postmaster_start_time() < now() - make_interval(secs => $1)
returning tenant, pool, name
"""
_LISTED = """
select tenant, pool, name, digest, case when digest <> all($1::text[]) then spec end,
    (select count(*) from perdure.executors e
     where (e.tenant, e.pool) = (t.tenant, t.pool) and t.digest = any(e.digests))
from perdure.pool_tools t where $2 in ('', tenant) order by tenant, pool, name
"""
_WORKERS = f"""
select pool, id, name, extract(epoch from joined_at)::float8, {_MISMATCHED},
    (select count(*) from perdure.offers o where (o.tenant, o.pool, o.executor) = (e.tenant, e.pool, e.id)),
    tenant
from perdure.executors e where $1 in ('', tenant) and pool <> '' order by joined_at
"""
_FORGET = f"""
delete from perdure.pool_tools t where (tenant, pool, name) = ($1, $2, $3) and not {_IS_OFFERED} returning 1
"""


class ExecutorId(NamedTuple):
    tenant: str
    pool: str  # Empty for a frontend.
    id: str


class ListedTool(NamedTuple):
    """`spec` is left out if the reader has said that it knows the `digest`."""

    tenant: str
    pool: str
    name: str
    digest: str
    spec: RemoteToolSpec | None
    workers: int


class Worker(NamedTuple):
    pool: str
    id: str
    name: str
    joined_at: float
    mismatched: list[str]
    running: int
    tenant: str


async def join(
    database: Database, who: ExecutorId, name: str, specs: Sequence[RemoteToolSpec], ttl_s: float
) -> None:
    stored = [json.dumps(dataclasses.asdict(spec)) for spec in specs]
    await database.fetch(
        _JOIN, *who, name, [it.digest for it in specs], [it.name for it in specs], stored, ttl_s
    )
    if specs:
        await relist_tools(database, who.tenant, who.pool)


async def renew(database: Database, who: ExecutorId, ttl_s: float) -> list[str] | None:
    """Return its tools that are listed in another version, or `None` if it has been expelled."""
    rows = await database.fetch(_RENEW, *who, ttl_s)
    return list(rows[0][0]) if rows else None


async def leave(database: Database, who: ExecutorId) -> None:
    await database.fetch("delete from perdure.executors where (tenant, pool, id) = ($1, $2, $3)", *who)
    if who.pool:
        await relist_tools(database, who.tenant, who.pool)


async def relist_tools(database: Database, tenant: str, pool: str) -> None:
    await database.fetch(_LIST_TOOLS, tenant, pool)


async def expel_silent(database: Database, ttl_s: float) -> list[tuple[str, str, str]]:
    """Return the tenant, pool and name of each."""
    return [(row[0], row[1], row[2]) for row in await database.fetch(_EXPEL, ttl_s)]


async def listed_tools(database: Database, known: Collection[str] = (), tenant: str = "") -> list[ListedTool]:
    rows = await database.fetch(_LISTED, list(known), tenant)
    return [ListedTool(row[0], row[1], row[2], row[3], row[4] and _spec(row[4]), row[5]) for row in rows]


async def list_workers(database: Database, tenant: str = "") -> list[Worker]:
    return [Worker(*row) for row in await database.fetch(_WORKERS, tenant)]


async def forget_tool(database: Database, tenant: str, pool: str, name: str) -> bool:
    return bool(await database.fetch(_FORGET, tenant, pool, name))


def _spec(stored: str) -> RemoteToolSpec:
    values = json.loads(stored)
    known = {it.name: values[it.name] for it in dataclasses.fields(RemoteToolSpec) if it.name in values}
    known.update(paths=tuple(known["paths"]), commands=tuple(known["commands"]))
    return RemoteToolSpec(**known)
