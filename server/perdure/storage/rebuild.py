"""Checking the projections against the log, and making them again from it. Daemons may keep running."""

import functools
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from perdure.kernel import State, StoredEvent
from perdure.kernel.internal import apply, describe, too_new
from perdure.storage.commits.counts import TOKENS
from perdure.storage.commits.projection import Change, project
from perdure.storage.connection.connecting import BRIEF_LOCKS, Connection
from perdure.storage.database import Database
from perdure.storage.errors import StorageError
from perdure.storage.reads import WHOLE_BODY, decode_all
from perdure.storage.search.checking import compare_index, forget_index
from perdure.storage.search.indexing import index_all
from perdure.storage.usage.checking import compare_totals, compare_usage
from perdure.storage.usage.metering import meter_all

_PAGE = 1000
_TIMES = ("created_at", "active_at")
_EMPTY: dict[str, Any] = {
    **dict.fromkeys(("agent", "model", "title", "parent", "stop_reason", "forked_from"), ""),
    **dict.fromkeys(("runs", "forked_at_seq", "pending", *TOKENS, *_TIMES), 0),
    **dict.fromkeys(("running", "stopping", "internal"), False),
    **dict.fromkeys(("user_id", "user_issuer"), ""),
    "labels": [],
    "ancestors": [],
    "ancestor_agents": [],
    "cost_nanousd": None,
    "head": 0,
    "waits": {},
}

_OF_KEY = "(tenant, session_key) = ($1, $2)"
_EVENTS = (
    f"select {WHOLE_BODY}, seq from perdure.events e where {_OF_KEY} and seq > $3 order by seq limit {_PAGE}"
)
_SET_ROW = "update perdure.sessions set {} where key = $1".format(
    ", ".join(
        f"{name} = to_timestamp(${n})" if name in _TIMES else f"{name} = ${n}"
        for n, name in enumerate(_EMPTY, 2)
    )
)
_ADD_REQUESTS = f"""
insert into perdure.requests (tenant, session_key, seq, id, time, body)
select tenant, session_key, seq, opened.id, time, body
from perdure.events join unnest($3::text[], $4::int[]) as opened(id, seq) using (seq) where {_OF_KEY}
"""
_ADD_OFFERS = """
insert into perdure.offers (tenant, session_key, session, id, pool, digest, time, claim, executor)
select $1, $2, $3, key, value->>'pool', value->>'digest', to_timestamp((value->>'time')::float8),
    value->>'claim', value->>'executor'
from json_each($4::json)
"""


class Difference(NamedTuple):
    """Something stored about a session that its log does not bear out.

    `what` is a column, "requests", "offers", "decisions", "words", "indexed", "usage", "ratings" or
    "metered". With no `session` it is "daily usage", and `stored` counts the tenant's totals that are wrong.
    """

    tenant: str
    session: str
    what: str
    stored: object
    expected: object


async def check_projections(database: Database, *, fold: bool = False) -> list[Difference]:
    """Read every log and report where the projections differ from it.

    A damaged log is reported as "log". With `fold`, so is one that this version could not run.
    """
    return await _compare_all(database, repair=False, fold=fold)


async def rebuild_projections(database: Database, *, fold: bool = False) -> list[Difference]:
    """Make the projections what the logs say, and return what differed."""
    differences = await _compare_all(database, repair=True, fold=fold)
    await index_all(database)
    await meter_all(database)
    return differences


async def _compare_all(database: Database, *, repair: bool, fold: bool) -> list[Difference]:
    differences: list[Difference] = []
    after = 0
    sql = f"select key from perdure.sessions where key > $1 order by key limit {_PAGE}"
    while keys := [row[0] for row in await database.fetch(sql, after)]:
        for key in keys:
            differences += await database.run(functools.partial(_compare, key=key, repair=repair, fold=fold))
        after = keys[-1]
    totals = await database.run(functools.partial(compare_totals, repair=repair))
    return differences + [Difference(tenant, "", "daily usage", count, 0) for tenant, count in totals.items()]


async def _compare(connection: Connection, key: int, repair: bool, fold: bool) -> list[Difference]:
    # A repair holds appends off. A check only needs to see one instant.
    async with connection.transaction(isolation="read_committed" if repair else "repeatable_read"):
        await connection.execute(BRIEF_LOCKS)
        lock = "for no key update" if repair else ""
        row = await connection.fetchrow(f"select * from perdure.sessions where key = $1 {lock}", key)
        if row is None:
            return []
        tenant, session = row["tenant"], row["id"]
        try:
            change, head = await _project_log(connection, tenant, session, key, fold)
        except StorageError as error:
            return [Difference(tenant, session, "log", str(error), "a readable log")]
        expected = {**_EMPTY, **change.columns, **change.added, "head": head, "waits": change.waits}
        stored = {name: row[name] for name in _EMPTY} | {"waits": json.loads(row["waits"])}
        for name in _TIMES:  # Postgres keeps whole microseconds.
            seconds = stored[name].timestamp()
            stored[name] = expected[name] if abs(seconds - expected[name]) < 1e-5 else seconds
        requests = await connection.fetch(
            f"select id, seq from perdure.requests where {_OF_KEY}", tenant, key
        )
        pairs = {name: (stored[name], expected[name]) for name in _EMPTY}
        pairs["requests"] = {request["id"]: request["seq"] for request in requests}, change.opened
        offers = await connection.fetch(f"select id, claim from perdure.offers where {_OF_KEY}", tenant, key)
        pairs["offers"] = (
            {it["id"]: it["claim"] for it in offers},
            {id: it["claim"] for id, it in change.offers.items()},
        )
        pairs |= await compare_index(connection, key)
        found = [
            Difference(tenant, session, what, *pair) for what, pair in pairs.items() if pair[0] != pair[1]
        ]
        if found and repair:
            expected["waits"] = json.dumps(change.waits)
            await connection.execute(_SET_ROW, key, *(expected[name] for name in _EMPTY))
            await connection.execute(f"delete from perdure.requests where {_OF_KEY}", tenant, key)
            await connection.execute(_ADD_REQUESTS, tenant, key, [*change.opened], [*change.opened.values()])
            await connection.execute(f"delete from perdure.offers where {_OF_KEY}", tenant, key)
            await connection.execute(_ADD_OFFERS, tenant, key, session, json.dumps(change.offers))
            await forget_index(connection, key)
        pairs = await compare_usage(connection, key, repair=repair)  # It reads the row as repaired.
        return found + [
            Difference(tenant, session, what, *pair) for what, pair in pairs.items() if pair[0] != pair[1]
        ]


async def _project_log(
    connection: Connection, tenant: str, session: str, key: int, fold: bool
) -> tuple[Change, int]:
    change, state, head = Change(), State(), 0
    while rows := await connection.fetch(_EVENTS, tenant, key, head):
        head += len(rows)
        if rows[-1]["seq"] != head:
            raise StorageError(f"the log of session {session!r} has a gap before event {rows[-1]['seq']}")
        events = decode_all([row[0] for row in rows], session)
        if fold:
            _fold(state, events)
        project(events, change)
    return change, head


def _fold(state: State, events: Iterable[StoredEvent]) -> None:
    for event in events:
        try:
            apply(state, event)
        except Exception as error:
            raise StorageError(f"event {event.seq} does not fold: {describe(error)}") from error
        if state.unknown_seq:
            raise StorageError(too_new(state))
