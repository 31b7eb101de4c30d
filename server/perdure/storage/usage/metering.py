"""Adding what is new in the logs to the tables of usage.

An append does nothing for these, so no step waits for a row that its tenant shares. As with the search index,
a session is due while its `active_at` differs from `metered_at`. Whoever writes the tables holds `TAKE_TURN`,
and moves a session's place in the same transaction, so each call counts once.
"""

import functools
import json
from collections.abc import AsyncIterator, Sequence

from perdure.storage.connection.connecting import BRIEF_LOCKS, Connection
from perdure.storage.database import Database
from perdure.storage.usage.tally import COUNTS, SESSIONS, Tally, read_some

UNMETERED = "metered_at is distinct from active_at"
TAKE_TURN = f"select pg_advisory_xact_lock({int.from_bytes(b'metering')})"
OF_KEYS = f"{SESSIONS} where s.key = any($1::int8[])"

COLUMNS = ", ".join(COUNTS)
SUMS = ", ".join(f"sum({name})::int8 as {name}" for name in COUNTS)
ADDED = ", ".join(f"{name} = old.{name} + excluded.{name}" for name in COUNTS)
INTO_USAGE = f"""insert into perdure.usage as old
    (session_key, tenant, day, agent, model, user_id, user_issuer, labels, {COLUMNS})"""
INTO_DAILY = f"insert into perdure.daily_usage as old (tenant, user_id, user_issuer, day, {COLUMNS})"
DAILY_SUMS = f"""
select tenant, ''::text as user_id, ''::text as user_issuer, day, {SUMS} from spent group by tenant, day
union all
select tenant, user_id, user_issuer, day, {SUMS} from spent where user_id <> '' group by 1, 2, 3, 4
"""
"""The rows of `daily_usage` for some rows of `usage`, which are named `spent`."""

_SESSIONS_AT_ONCE = 100
# A step does not move `active_at`, so a session that may take one cannot be marked. One that is being handed
# over is due by its daemon's clock, which may be ahead.
_AT_REST = """(owner is null and coalesce(wake_at > now() + interval '1 minute', true)
    and (agent <> '' or status <> 'running'))"""
_DUE = f"""
select tenant, user_id, key, head, head > coalesce(seq, 0) as behind
from perdure.sessions s,
    lateral (select max(seq) as seq from perdure.metered_sessions where session_key = s.key) read
where {UNMETERED} and (tenant, user_id, key) > ($1, $2, $3) and (head > coalesce(seq, 0) or {_AT_REST})
order by tenant, user_id, key limit {_SESSIONS_AT_ONCE}
"""
_MARK = f"""
update perdure.sessions set metered_at = active_at where key = any(array(
    select key from perdure.sessions s
    where key = any($1::int8[]) and {_AT_REST}
        and head = (select seq from perdure.metered_sessions where session_key = s.key)
    for no key update skip locked))
"""
_ADVANCE = """
insert into perdure.metered_sessions
select * from unnest($1::int8[], $2::int[], $3::text[], $4::text[], $5::text[])
on conflict (session_key) do update
set (seq, agent, model, caller) = (excluded.seq, excluded.agent, excluded.model, excluded.caller)
"""
_ADD_USAGE = f"""
with spent as materialized (
    select * from json_to_recordset($1::json) as spent(
        key int8, tenant text, day date, agent text, model text, user_id text, user_issuer text,
        labels text[], {", ".join(f"{name} int8" for name in COUNTS)})
), daily as (
    {INTO_DAILY} {DAILY_SUMS} on conflict (tenant, user_id, user_issuer, day) do update set {ADDED}
)
{INTO_USAGE} select * from spent on conflict (session_key, tenant, day, agent, model) do update set {ADDED}
"""
_ADD_RAISES = """
insert into perdure.budget_raises as old
select tenant, user_id, user_issuer, period, budget, max(max_tokens), max(max_cost_usd)
from unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::text[], $6::int8[], $7::float8[])
    as raised(tenant, user_id, user_issuer, period, budget, max_tokens, max_cost_usd)
group by 1, 2, 3, 4, 5
on conflict (tenant, user_id, user_issuer, period, budget) do update set
    max_tokens = greatest(old.max_tokens, excluded.max_tokens),
    max_cost_usd = greatest(old.max_cost_usd, excluded.max_cost_usd)
"""
_PUT_RATINGS = """
insert into perdure.ratings (tenant, session_key, target_seq, author, seq, score)
select * from unnest($1::text[], $2::int8[], $3::int[], $4::text[], $5::int[], $6::float8[])
on conflict (tenant, session_key, target_seq, author) do update set seq = excluded.seq, score = excluded.score
"""


async def meter_batches(database: Database) -> AsyncIterator[None]:
    """Meter all that was committed before this began. It yields between batches."""
    place: tuple[object, ...] = "", "", 0
    while due := await database.fetch(_DUE, *place):
        heads = {row["key"]: row["head"] for row in due if row["behind"]}
        while heads and (heads := await database.run(functools.partial(_meter_some, heads=heads))):
            yield
        await database.fetch(_MARK, [row["key"] for row in due])
        if len(due) < _SESSIONS_AT_ONCE:
            return
        place = tuple(due[-1])[:3]
        yield


async def meter_all(database: Database) -> None:
    async for _ in meter_batches(database):
        pass


async def store(connection: Connection, tallies: Sequence[Tally]) -> None:
    """Add tallies to the tables, in a transaction that had `TAKE_TURN` before it read their sessions."""
    spent = [
        {name: it.session[name] for name in ("key", "tenant", "user_id", "user_issuer", "labels")}
        | {"day": day.isoformat(), "agent": agent, "model": model}
        | {name: sums[name] for name in COUNTS}
        for it in tallies
        for (day, agent, model), sums in it.sums.items()
    ]
    if spent:
        await connection.execute(_ADD_USAGE, json.dumps(spent, ensure_ascii=False))
    places = [(it.key, it.seq, it.agent, it.model, it.caller) for it in tallies]
    raises = [(it.session["tenant"], *raised) for it in tallies for raised in it.raises]
    ratings = [
        (it.session["tenant"], it.key, *of, *given) for it in tallies for of, given in it.ratings.items()
    ]
    for sql, rows in ((_ADVANCE, places), (_ADD_RAISES, raises), (_PUT_RATINGS, ratings)):
        if rows:
            await connection.execute(sql, *zip(*rows, strict=True))


async def _meter_some(connection: Connection, heads: dict[int, int]) -> dict[int, int]:
    """Read some more of these sessions. Return those that have not yet been read to their `heads`."""
    async with connection.transaction():
        await connection.execute(f"{BRIEF_LOCKS}; {TAKE_TURN}")
        sessions = await connection.fetch(OF_KEYS, list(heads))
        tallies = [Tally(row, min(heads[row["key"]], row["head"])) for row in sessions]
        unfinished = await read_some(connection, tallies)
        await store(connection, [it for it in tallies if it.seq > it.session["seq"]])
    return {it.key: it.goal_seq for it in unfinished}
