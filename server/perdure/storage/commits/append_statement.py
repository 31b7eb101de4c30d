"""The statement that appends to, claims and releases sessions, any number at a time.

Each write is a compare-and-swap on its session's head and, for an owner, its epoch. Each gets a verdict
of its own: `ok`, `conflict`, `fenced`, or `busy` when another transaction holds the row. Held rows are
skipped and new ones are inserted in order, so batches neither deadlock nor wait for one slow session.

$1 is the writes as JSON. $2 and $3 hold the bytes of all their events: the row's, and the whole ones if any
differ. A write's event `seq` is at index `seq + shift`.
"""

import functools

from perdure.storage.commits.counts import TOKENS
from perdure.storage.commits.takeovers import TAKEOVERS_TRUSTED

# Each column's new value, from the write `w` and the row `old`, which is null for a new session.
_COLUMNS = {
    "head": "coalesce((old).head, 0) + w.count",
    "owner": "case when w.claims then w.replica when w.releases is not true then (old).owner end",
    "epoch": "case when w.claims then nextval('perdure.epochs') else (old).epoch end",
    "ticket": "case when w.claims then w.ticket else (old).ticket end",
    "wake_at": """case when w.releases then to_timestamp(w.wake_at)
                       when w.wakes then least((old).wake_at, now()) else (old).wake_at end""",
    "takeovers": """case when w.claims then case when (old).owner is null then 0 else (old).takeovers + 1 end
                         when w.progressed then 0 else coalesce((old).takeovers, 0) end""",
    "problem": "case when w.wakes then '' else coalesce(w.problem, (old).problem, '') end",
    "title": "coalesce(nullif((old).title, ''), w.title, '')",
    **{name: f"coalesce(w.{name}, (old).{name}, '')" for name in ("agent", "model", "parent", "stop_reason")},
    **{
        name: f"coalesce(w.{name}, (old).{name}, '{{}}')"
        for name in ("ancestors", "ancestor_agents", "labels")
    },
    **{name: f"coalesce(w.{name}, (old).{name}, '')" for name in ("user_id", "user_issuer")},
    **{name: f"coalesce(w.{name}, (old).{name}, false)" for name in ("running", "stopping", "internal")},
    **{name: f"coalesce(to_timestamp(w.{name}), (old).{name})" for name in ("created_at", "active_at")},
    **{name: f"coalesce(w.{name}, (old).{name}, 0)" for name in ("runs", "forked_at_seq")},
    "forked_from": "coalesce(w.forked_from, (old).forked_from, '')",
    **{
        name: f"coalesce(w.{name}, 0) + case when w.forked then 0 else coalesce((old).{name}, 0) end"
        for name in ("pending", *TOKENS)
    },
    "waits": """coalesce(
        case when w.forked then null when w.clock_moved_us is null then (old).waits else (
            select jsonb_object_agg(key, value || jsonb_build_object(
                'deadline_us', (value->>'deadline_us')::int8 - w.clock_moved_us))
            from jsonb_each((old).waits)) end,
        '{}') - coalesce(w.waits_ended, '{}') || coalesce(w.waits, '{}')""",
    "cost_nanousd": """case when w.forked then w.cost_nanousd else
        coalesce((old).cost_nanousd + w.cost_nanousd, (old).cost_nanousd, w.cost_nanousd) end""",
}

_LOGGED = """logged as (
    insert into perdure.events (tenant, session_key, seq, kind, time, body, abridged)
    select w.tenant, w.key, w.head + e.n, e.kind, to_timestamp(e.time), e.body, e.whole is not null
    from won w, unnest(
        w.kinds,
        w.times,
        ($2::bytea[])[w.head + w.shift + 1 : w.head + w.shift + w.count],
        ($3::bytea[])[w.head + w.shift + 1 : w.head + w.shift + w.count]
    ) with ordinality as e(kind, time, body, whole, n)
)"""

_CORE = f"""
with found as materialized (
    select w.*, s.old, (select true from perdure.replicas where id = (s.old).owner) is not null as owned
    from json_to_recordset($1::json) as w(
        n int, tenant text, session text, head int, count int, shift int, kinds text[], times float8[],
        replica int8, epoch int8, ticket int8, wakes bool, releases bool, wake_at float8, problem text,
        progressed bool, forked bool, opened json, closed text[], announced int[],
        waits jsonb, waits_ended text[], clock_moved_us int8, offers json,
        agent text, model text, title text, parent text, ancestors text[], ancestor_agents text[],
        runs int, running bool, stopping bool, stop_reason text, created_at float8, active_at float8,
        pending int, input_tokens int8, output_tokens int8, cache_read_tokens int8, cache_write_tokens int8,
        cost_nanousd int8, forked_from text, forked_at_seq int, user_id text, user_issuer text, labels text[],
        internal bool, cuts jsonb)
    left join lateral (
        select s as old from perdure.sessions s
        where (s.tenant, s.id) = (w.tenant, w.session) for no key update skip locked
    ) s on true
),
judged as materialized (
    select w.*,
        coalesce((old).key, nextval('perdure.session_keys')) as key,
        w.ticket is not null and not owned and ((old).owner is null or (old).takeovers < {TAKEOVERS_TRUSTED})
            and (select true from perdure.replicas where id = w.replica) is not null as claims,
        case
            when (old).key is null
                and (select true from perdure.sessions s where (s.tenant, s.id) = (w.tenant, w.session))
                then 'busy'
            when w.epoch is not null and not (owned and w.epoch = (old).epoch) then 'fenced'
            when w.head <> coalesce((old).head, 0) or ((old).key is null and w.count = 0) then 'conflict'
            else 'ok'
        end as verdict
    from found w
),
stored as (
    insert into perdure.sessions as s (key, tenant, id, {", ".join(_COLUMNS)})
    select w.key, w.tenant, w.session, {", ".join(_COLUMNS.values())}
    from judged w where verdict = 'ok' order by w.tenant, w.session
    on conflict (tenant, id) do update set {", ".join(f"{name} = excluded.{name}" for name in _COLUMNS)}
        where s.key = excluded.key  -- Otherwise someone else has just created it.
    returning key, epoch, takeovers
),
won as not materialized (select * from judged where key = any(array(select key from stored))),
{_LOGGED}"""

# Most batches need none of these, and Postgres would pay to set each one up.
_PARTS = {
    "bodies": """
kept as (
    insert into perdure.bodies (tenant, session_key, seq, body, own, shared)
    select w.tenant, w.key, seq, coalesce(substr($3[seq + w.shift], 1, own_at), $3[seq + w.shift]),
        substr($3[seq + w.shift], own_at + 1, shared_at - own_at),
        perdure.share_body(w.tenant, substr($3[seq + w.shift], shared_at + 1))
    from won w, generate_series(w.head + 1, w.head + w.count) seq,
        cast(w.cuts -> seq::text ->> 0 as int) own_at, cast(w.cuts -> seq::text ->> 1 as int) shared_at
    where $3[seq + w.shift] is not null
)""",
    "opened": """
opened as (
    insert into perdure.requests (tenant, session_key, seq, id, time, body)
    select w.tenant, w.key, r.seq::int, r.id,
        to_timestamp(w.times[r.seq::int - w.head]), $2[r.seq::int + w.shift]
    from won w, json_each_text(w.opened) as r(id, seq)
)""",
    "closed": """
closed as (
    delete from perdure.requests r using won w
    where (r.tenant, r.session_key) = (w.tenant, w.key) and (w.forked or r.id = any(w.closed))
)""",
    "offers": """
offer_changes as (
    select w.tenant, w.key, w.session, o.* from won w, json_to_recordset(w.offers)
        as o(id text, pool text, digest text, time float8, claim text, executor text, closed bool)
),
offered as (
    insert into perdure.offers (tenant, session_key, session, id, pool, digest, time, claim, executor)
    select tenant, key, session, id, coalesce(pool, ''), coalesce(digest, ''),
        to_timestamp(coalesce(time, 0)), claim, executor
    from offer_changes where closed is null
    on conflict (tenant, session_key, id) do update set claim = excluded.claim, executor = excluded.executor
),
offers_closed as (
    delete from perdure.offers o using offer_changes c
    where (o.tenant, o.session_key, o.id) = (c.tenant, c.key, c.id) and c.closed
)""",
    "forked": """
offers_left_behind as (
    delete from perdure.offers o using won w
    where (o.tenant, o.session_key) = (w.tenant, w.key) and w.forked
        and o.id not in (select id from json_to_recordset(w.offers) as anew(id text))
)""",
    "announced": """
announced as (
    insert into perdure.outbox (tenant, session_key, seq) select tenant, key, unnest(announced) from won
)""",
}

# A claim is reported if this statement made it, or an earlier try whose reply was lost.
_VERDICTS = """
select n,
    case when verdict = 'ok' and key <> all(array(select key from stored)) then 'busy' else verdict end,
    coalesce((old).head, 0),
    case when claims then (select array[epoch, takeovers] from stored where stored.key = w.key)
         when ((old).owner, (old).ticket) = (w.replica, w.ticket) then array[(old).epoch, (old).takeovers] end
from judged w
"""


@functools.cache
def append_statement(parts: frozenset[str]) -> str:
    """The statement, with the optional `parts` that a batch needs."""
    return ",".join([_CORE, *(sql for name, sql in _PARTS.items() if name in parts)]) + _VERDICTS


STEP_FIELDS = {
    **dict.fromkeys(("tenant", "session"), "text"),
    **dict.fromkeys(("n", "head", "count", "shift"), "int"),
    **dict.fromkeys(("epoch", "cost_nanousd", *TOKENS), "int8"),
    "progressed": "bool",
    "kinds": "text[]",
    "times": "float8[]",
    "offers": "json",
}
"""All that a write from the middle of a step has."""

# Postgres spends longer setting the statement above up than running it. This is the part of it that a step
# needs. It reports only the writes that it made, and the rest get their verdict from the whole statement.
_STEP = f"""
with won as (
    update perdure.sessions s set
        head = s.head + w.count,
        takeovers = case when w.progressed then 0 else s.takeovers end,
        {", ".join(f"{name} = s.{name} + coalesce(w.{name}, 0)" for name in TOKENS)},
        cost_nanousd = coalesce(s.cost_nanousd + w.cost_nanousd, s.cost_nanousd, w.cost_nanousd)
    from json_to_recordset($1::json) as w({", ".join(map(" ".join, STEP_FIELDS.items()))}),
        lateral (
            select key from perdure.sessions old
            where (old.tenant, old.id, old.head) = (w.tenant, w.session, w.head) and (
                w.epoch is null
                or old.epoch = w.epoch and (select true from perdure.replicas where id = old.owner))
            for no key update skip locked
        ) held
    where s.key = held.key
    returning w.n, w.tenant, s.key, w.head, w.count, w.shift, w.kinds, w.times, w.session, w.offers
),
{_LOGGED}"""
STEP_PARTS = frozenset({"offers"})


@functools.cache
def step_statement(parts: frozenset[str] = frozenset()) -> str:
    return ",".join([_STEP, *(_PARTS[name] for name in parts)]) + "\nselect n, 'ok', head, null from won"
