"""The record of firings, and the claims by which one replica at a time works on a schedule.

A time enters the record in the statement that moves the schedule past it, so it does so once. Every
statement here is safe to repeat, and those of an owner do nothing once the schedule has another.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from perdure.storage.commits.projection import as_column
from perdure.storage.database import Database
from perdure.storage.queries.schedules import (
    FIRING,
    OPEN_STATUS,
    PATH,
    SCHEDULE,
    WATCHED_SESSION,
    Firing,
    Schedule,
    read_firing,
    read_schedule,
)

FIRINGS_KEPT = 1000
UNSETTLED_MAX = 100

_UNSETTLED = "outcome in ('pending', 'queued', 'starting')"
# $1 has the replica's agents, and $2 the schedules in its config.
_CAN_FIRE = f"s.agent = any($1::text[]) and (s.created_by <> '' or {PATH} = any($2::text[]))"
_WITH_FIRINGS = "perdure.firings f join perdure.schedules s on s.key = f.schedule_key"
_READY = f"""array(
    select key from perdure.schedules s where next_at <= perdure.clock() and {_CAN_FIRE}
    union all
    select key from {_WITH_FIRINGS}
    where {_UNSETTLED} and {_CAN_FIRE} and (outcome <> 'queued' or {OPEN_STATUS} is null))"""
_OUTLOOK = f"""
select cardinality({_READY}) > 0,
    (select extract(epoch from min(next_at) - perdure.clock())::float8 from perdure.schedules s
     where next_at > perdure.clock() and {_CAN_FIRE}),
    array(select array[s.tenant, {WATCHED_SESSION}] from {_WITH_FIRINGS}
          where {_UNSETTLED} and outcome = 'queued' and {_CAN_FIRE})
"""
_CLAIM = f"""
update perdure.schedules set owner = $3 where key = any(array(
    select key from perdure.schedules
    where key = any({_READY}) and key <> all($4::int8[])
        and (owner is null or owner = $3 or owner <> all(array(select id from perdure.replicas)))
        and exists (select from perdure.replicas where id = $3)
    order by next_at nulls first limit $5 for no key update skip locked
)) returning key
"""
_READ_OWNED = f"""
select {SCHEDULE},
    array(select {FIRING}::text from perdure.firings f where schedule_key = s.key and {_UNSETTLED}
          order by number) as unsettled
from perdure.schedules s where (key, owner) = ($1, $2)
"""
_ADD = f"""
with counted as (
    update perdure.schedules set firings = firings + cardinality($2::float8[]) {{also}}
    where key = $1 and {{condition}} returning firings
), forgotten as (
    delete from perdure.firings
    where schedule_key = $1 and number <= (select firings from counted) - {FIRINGS_KEPT} and not {_UNSETTLED}
)
insert into perdure.firings (
    schedule_key, number, nominal_at, command_id, session, outcome, reason, triggered_by, traceparent)
select $1, firings - cardinality($2) + position, to_timestamp(nominal), command_id, session, outcome, reason,
    triggered_by, traceparent
from counted, unnest($2, $3::text[], $4::text[], $5::text[], $6::text[], $7::text[], $8::text[])
    with ordinality
    as new (nominal, command_id, session, outcome, reason, triggered_by, traceparent, position)
on conflict do nothing returning 1
"""
_ADD_TIMES = _ADD.format(
    also=", next_at = to_timestamp($9)", condition="(owner, digest, next_at) = ($10, $11, to_timestamp($12))"
)
_ADD_TRIGGER = _ADD.format(
    also="",
    condition=f"""
        not exists (select from perdure.firings where schedule_key = $1 and command_id = any($3::text[]))
        and (select count(*) from perdure.firings where schedule_key = $1 and {_UNSETTLED}) < {UNSETTLED_MAX}
    """,
)
_MOVE = """
with owned as (
    update perdure.schedules set last_session = case when $5 = 'started' then $7 else last_session end
    where (key, owner) = ($1, $2) returning tenant, session <> '' as is_shared
)
update perdure.firings f set outcome = $5, reason = $6, updated_at = perdure.clock(),
    run = case when is_shared then (select runs from perdure.sessions where (tenant, id) = (owned.tenant, $7))
               else 1 end
from owned where (schedule_key, number) = ($1, $3) and outcome in ($4, $5) returning 1
"""


class Outlook(NamedTuple):
    """Whether a schedule has work now, when the next will, and the sessions that firings wait behind."""

    has_work: bool
    next_in_s: float | None
    awaited: frozenset[tuple[str, str]]


async def outlook(database: Database, agents: Collection[str], configured: Collection[str]) -> Outlook:
    """For the schedules that a replica with these agents, and these schedules in its config, can fire."""
    ((has_work, next_in_s, awaited),) = await database.fetch(_OUTLOOK, list(agents), list(configured))
    return Outlook(has_work, next_in_s, frozenset((tenant, session) for tenant, session in awaited))


async def claim_schedules(
    database: Database,
    agents: Collection[str],
    configured: Collection[str],
    replica: int,
    under_way: Collection[int],
    limit: int,
) -> list[int]:
    """Take schedules that have work and no live owner, and return their keys."""
    rows = await database.fetch(_CLAIM, list(agents), list(configured), replica, list(under_way), limit)
    return [row[0] for row in rows]


async def release_schedule(database: Database, key: int, replica: int) -> None:
    await database.fetch(
        "update perdure.schedules set owner = null where (key, owner) = ($1, $2)", key, replica
    )


async def read_owned(database: Database, key: int, replica: int) -> tuple[Schedule, list[Firing]] | None:
    """A schedule and its unsettled firings, oldest first, if it is still this replica's."""
    for row in await database.fetch(_READ_OWNED, key, replica):
        fields = dict(row)
        unsettled = list(map(read_firing, fields.pop("unsettled")))
        return read_schedule(fields), unsettled
    return None


async def add_times(
    database: Database, schedule: Schedule, replica: int, firings: Sequence[Firing], next_time: float | None
) -> bool:
    """Record the times that have come and move on to `next_time`, unless the schedule has changed."""
    unchanged = replica, schedule.digest, schedule.next_time
    return bool(await database.fetch(_ADD_TIMES, schedule.key, *_columns(firings), next_time, *unchanged))


async def add_trigger(database: Database, key: int, firing: Firing) -> None:
    """It does nothing if a firing has that command id, or too many are unsettled."""
    await database.fetch(_ADD_TRIGGER, key, *_columns([firing]))


async def move_firing(database: Database, key: int, replica: int, old: Firing, new: Firing) -> bool:
    """Give a firing its next outcome, unless something else has."""
    change = old.number, old.outcome, new.outcome, as_column(new.reason), new.session
    return bool(await database.fetch(_MOVE, key, replica, *change))


async def find_firing(database: Database, key: int, command_id: str) -> Firing | None:
    sql = f"select {FIRING} from {_WITH_FIRINGS} where (key, f.command_id) = ($1, $2)"
    return next((read_firing(row[0]) for row in await database.fetch(sql, key, command_id)), None)


async def list_firings(database: Database, key: int, limit: int) -> list[Firing]:
    sql = f"select {FIRING} from {_WITH_FIRINGS} where key = $1 order by number desc limit $2"
    return [read_firing(row[0]) for row in await database.fetch(sql, key, limit)]


def _columns(firings: Sequence[Firing]) -> list[list[object]]:
    names = "nominal_time", "command_id", "session", "outcome", "reason", "triggered_by", "traceparent"
    return [[getattr(firing, name) for firing in firings] for name in names]
