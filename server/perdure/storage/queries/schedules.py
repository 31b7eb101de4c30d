"""Schedules: defining, pausing, removing and reading them. `firings` has what the clock does to them."""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import asyncpg

from perdure.storage.database import Database
from perdure.storage.queries.hosting import unhosted

Outcome: TypeAlias = Literal["pending", "queued", "starting", "started", "skipped", "missed", "failed"]

ON_TIME_S = 60
"""A firing that is no later than this is on time, whatever its `catch_up_s`."""

# In these, `s` is a schedule and `f` a firing.
PATH = "s.tenant || '/' || s.name"
WATCHED_SESSION = "coalesce(nullif(s.session, ''), s.last_session)"
# In a session of its own, the firing's run is the first. A later one is somebody's follow-up.
OPEN_STATUS = f"""(
    select status from perdure.sessions
    where (tenant, id) = (s.tenant, {WATCHED_SESSION}) and running and (s.session <> '' or runs = 1))"""
FIRING = """json_build_object(
    'number', f.number, 'outcome', f.outcome, 'reason', f.reason, 'session', f.session,
    'triggered_by', f.triggered_by, 'command_id', f.command_id, 'traceparent', f.traceparent,
    'nominal_time', extract(epoch from f.nominal_at), 'updated_at', extract(epoch from f.updated_at),
    'run_status', case when f.outcome <> 'started' then '' else coalesce((
        select case when runs <> f.run then '' when running then status else stop_reason end
        from perdure.sessions where (tenant, id) = (s.tenant, f.session)), 'deleted') end)"""
_DECLARED = f"array(select schedules ->> ({PATH}) from perdure.replicas where schedules ? ({PATH}))"
SCHEDULE = f"""
s.key, s.tenant, s.name, s.agent, s.prompt, s.cron, s.every_s, s.timezone, s.overlap, s.catch_up_s, s.session,
s.digest, s.created_by, s.paused_by, extract(epoch from s.next_at)::float8 as next_time,
extract(epoch from perdure.clock())::float8 as now, {_DECLARED} as declared,
{unhosted("s.agent")} as unhosted,
{WATCHED_SESSION} as watched_session, coalesce({OPEN_STATUS}, '') as open_status,
(select {FIRING} from perdure.firings f where f.schedule_key = s.key order by number desc limit 1)
    as last_firing
"""

# Only a change of its times makes a schedule start from now.
_DEFINE = """
insert into perdure.schedules as s (
    tenant, name, agent, prompt, cron, every_s, timezone, overlap, catch_up_s, session,
    digest, next_at, created_by, command_id)
values ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, to_timestamp($12), $13, $14)
on conflict (tenant, name) do update
set (agent, prompt, cron, every_s, timezone, overlap, catch_up_s, session, digest, created_by, command_id)
        = ($3, $4, $5, $6, $7, $8, $9, $10, $11, $13, $14),
    next_at = case when s.paused_by <> '' or (s.cron, s.every_s, s.timezone) = ($5, $6, $7) then s.next_at
                   else excluded.next_at end
where {may_change} returning 1
"""
_IS_CONFIGURED = f"(s.created_by = '' and cardinality({_DECLARED}) > 0)"
_CREATE = _DEFINE.format(
    may_change=f"(s.command_id, s.digest) = ($14, $11) or ($15 and not {_IS_CONFIGURED})"
)
# A definition stands for as long as any replica has it, so replicas never take turns to impose theirs.
_ADOPT = _DEFINE.format(may_change=f"s.created_by = '' and (s.digest = $11 or s.digest <> all({_DECLARED}))")
_PAUSE = """
with paused as (
    update perdure.schedules set paused_by = $3, next_at = null
    where (tenant, name) = ($1, $2) and paused_by = '' returning key
)
update perdure.firings set outcome = 'skipped', reason = $4, updated_at = perdure.clock()
where schedule_key = (select key from paused) and outcome in ('pending', 'queued') and triggered_by = ''
"""
_OVERDUE = f"""
select count(*) from perdure.schedules s
where next_at < perdure.clock() - interval '{ON_TIME_S} s' and (created_by <> '' or {_IS_CONFIGURED})
"""


@dataclass(frozen=True, slots=True)
class Definition:
    """All that the config or a caller says of a schedule."""

    tenant: str
    name: str
    agent: str
    prompt: str
    cron: str
    every_s: int
    timezone: str
    overlap: str
    catch_up_s: int
    session: str

    @property
    def path(self) -> str:
        return f"{self.tenant}/{self.name}"

    def fields(self) -> list[Any]:
        return [getattr(self, field.name) for field in dataclasses.fields(Definition)]

    def new_digest(self) -> str:
        return hashlib.sha256(json.dumps(self.fields()).encode()).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class Firing:
    """`schedules.proto` describes the fields. `command_id` is that of the input which it sends."""

    nominal_time: float
    command_id: str
    session: str
    outcome: Outcome = "pending"
    reason: str = ""
    triggered_by: str = ""
    traceparent: str = ""
    number: int = 0
    updated_at: float = 0.0
    run_status: str = ""


@dataclass(frozen=True, slots=True)
class Schedule(Definition):
    """A schedule as it stood at `now`. `declared` has a digest for each replica whose config has its name."""

    key: int
    digest: str
    created_by: str
    paused_by: str
    next_time: float | None
    now: float
    declared: list[str]
    unhosted: bool
    watched_session: str
    open_status: str
    last_firing: Firing | None


def read_schedule(row: Mapping[str, Any] | asyncpg.Record) -> Schedule:
    fields = dict(row)
    fields["last_firing"] = row["last_firing"] and read_firing(row["last_firing"])
    return Schedule(**fields)


def read_firing(text: str) -> Firing:
    return Firing(**json.loads(text))


async def clock(database: Database) -> float:
    return float((await database.fetch("select extract(epoch from perdure.clock())"))[0][0])


async def get_schedule(database: Database, tenant: str, name: str) -> Schedule | None:
    sql = f"select {SCHEDULE} from perdure.schedules s where (tenant, name) = ($1, $2)"
    return next(map(read_schedule, await database.fetch(sql, tenant, name)), None)


async def list_schedules(database: Database, tenant: str, after: str, limit: int) -> list[Schedule]:
    sql = f"select {SCHEDULE} from perdure.schedules s where tenant = $1 and name > $2 order by name limit $3"
    return list(map(read_schedule, await database.fetch(sql, tenant, after, limit)))


async def scheduled_tenants(database: Database) -> list[str]:
    return [
        row[0] for row in await database.fetch("select distinct tenant from perdure.schedules order by 1")
    ]


async def count_others(database: Database, tenant: str, name: str) -> int:
    sql = "select count(*) from perdure.schedules where tenant = $1 and name <> $2"
    return int((await database.fetch(sql, tenant, name))[0][0])


async def count_overdue(database: Database) -> int:
    return int((await database.fetch(_OVERDUE))[0][0])


async def create_schedule(
    database: Database, new: Definition, first: float | None, by: str, command_id: str, *, replace: bool
) -> bool:
    """Store a caller's schedule, unless its name is taken. `first` is its first time from now."""
    return bool(
        await database.fetch(_CREATE, *new.fields(), new.new_digest(), first, by, command_id, replace)
    )


async def declare_schedules(database: Database, replica: int, configured: Collection[Definition]) -> None:
    """Say which schedules this replica's config has."""
    digests = json.dumps({each.path: each.new_digest() for each in configured})
    await database.fetch("update perdure.replicas set schedules = $2::jsonb where id = $1", replica, digests)


async def adopt_schedule(database: Database, new: Definition, first: float | None) -> bool:
    """Store a config's schedule, unless another replica's config or a caller has the name for another."""
    return bool(await database.fetch(_ADOPT, *new.fields(), new.new_digest(), first, "", ""))


async def pause_schedule(database: Database, tenant: str, name: str, by: str) -> None:
    await database.fetch(_PAUSE, tenant, name, by, f"{by} paused the schedule before it could start")


async def resume_schedule(database: Database, paused: Schedule, first: float | None) -> None:
    """It does nothing if the schedule has changed since `paused` was read."""
    sql = """
    update perdure.schedules set paused_by = '', next_at = to_timestamp($3)
    where (key, digest) = ($1, $2) and paused_by <> ''
    """
    await database.fetch(sql, paused.key, paused.digest, first)


async def delete_schedule(database: Database, key: int) -> None:
    """It does nothing if the schedule comes from the config of a replica that is alive."""
    await database.fetch(f"delete from perdure.schedules s where key = $1 and not {_IS_CONFIGURED}", key)
