"""Checking the tables of usage against the logs, and making them again. A deleted session's rows stand."""

from perdure.storage.commits.read_marks import head_to_have_read
from perdure.storage.connection.connecting import BRIEF_LOCKS, Connection
from perdure.storage.usage.metering import (
    COLUMNS,
    DAILY_SUMS,
    INTO_DAILY,
    OF_KEYS,
    TAKE_TURN,
    UNMETERED,
    store,
)
from perdure.storage.usage.spending import DAYS_READ
from perdure.storage.usage.tally import COUNTS, Tally, read_all

_RECENT = f"day > current_date - {DAYS_READ + 2}"  # No budget reads further back.
_EXPECTED = f"with spent as not materialized (select * from perdure.usage where {_RECENT}) {DAILY_SUMS}"
_WRONG_TOTALS = f"""
select tenant, count(*) from ({_EXPECTED}) expected
full join (select * from perdure.daily_usage where {_RECENT}) stored using (tenant, user_id, user_issuer, day)
where ({", ".join(f"expected.{name}" for name in COUNTS)})
    is distinct from ({", ".join(f"stored.{name}" for name in COUNTS)})
group by tenant
"""
_USAGE = f"select day, agent, model, user_id, user_issuer, labels, {COLUMNS} from perdure.usage"
_RATINGS = "select target_seq, author, seq, score from perdure.ratings where (tenant, session_key) = ($1, $2)"


async def compare_usage(
    connection: Connection, key: int, *, repair: bool
) -> dict[str, tuple[object, object]]:
    """What is stored and what is expected, for as much of the log as is said to have been read."""
    if repair:
        await connection.execute(TAKE_TURN)
    [session] = await connection.fetch(OF_KEYS, [key])
    is_due = await connection.fetchval(f"select {UNMETERED} from perdure.sessions where key = $1", key)
    read, head = session["seq"], session["head"]
    last_seq = (
        min(read, head) if is_due else await head_to_have_read(connection, session["tenant"], key, read, head)
    )
    tally = Tally(session, last_seq)
    tally.seq, tally.agent, tally.model, tally.caller = 0, "", "", None
    await read_all(connection, [tally])
    whose = session["user_id"], session["user_issuer"], session["labels"]
    expected = [(*of, *whose, *(sums[name] for name in COUNTS)) for of, sums in tally.sums.items()]
    stored = await connection.fetch(f"{_USAGE} where session_key = $1", key)
    ratings = await connection.fetch(_RATINGS, session["tenant"], key)
    pairs: dict[str, tuple[object, object]] = {
        "metered": (session["seq"], tally.seq),
        "usage": (sorted(map(tuple, stored)), sorted(expected)),
        "ratings": (sorted(map(tuple, ratings)), sorted((*of, *it) for of, it in tally.ratings.items())),
    }
    if repair and any(pair[0] != pair[1] for pair in pairs.values()):
        await connection.execute("delete from perdure.usage where session_key = $1", key)
        sql = "delete from perdure.ratings where (tenant, session_key) = ($1, $2)"
        await connection.execute(sql, session["tenant"], key)
        await store(connection, [tally])  # The daily totals are too high until `compare_totals` has run.
    return pairs


async def compare_totals(connection: Connection, *, repair: bool) -> dict[str, int]:
    """For each tenant that has any, how many of its daily totals differ from its sessions' usage."""
    async with connection.transaction():
        if repair:
            await connection.execute(f"{BRIEF_LOCKS}; {TAKE_TURN}")
        wrong = {row[0]: row[1] for row in await connection.fetch(_WRONG_TOTALS)}
        if wrong and repair:
            await connection.execute(f"delete from perdure.daily_usage where {_RECENT}")
            await connection.execute(f"{INTO_DAILY} {_EXPECTED}")
        return wrong
