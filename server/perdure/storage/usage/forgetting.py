"""What becomes of usage when its session is deleted, and when its user is erased. Neither is a refund."""

from collections.abc import Sequence
from datetime import UTC, datetime

from perdure.storage.connection.connecting import Connection
from perdure.storage.usage.metering import ADDED, INTO_DAILY, INTO_USAGE, OF_KEYS, SUMS, TAKE_TURN, store
from perdure.storage.usage.tally import Tally, read_all

_SESSIONS_AT_ONCE = 100
_THEIRS = "tenant = $1 and user_id = $2 and user_id <> '' and user_issuer = any($3::text[])"
_MAKE_ANONYMOUS = f"""
with gone as (
    delete from perdure.usage u
    where {_THEIRS} and (select true from perdure.sessions where key = u.session_key) is null returning *
)
{INTO_USAGE} select 0, tenant, day, agent, model, '', '', '{{}}'::text[], {SUMS} from gone
group by tenant, day, agent, model
on conflict (session_key, tenant, day, agent, model) do update set {ADDED}
"""
_TOTAL_AGAIN = f"""
{INTO_DAILY} select tenant, user_id, user_issuer, day, {SUMS} from perdure.usage where {_THEIRS}
group by 1, 2, 3, 4
"""


async def settle_usage(connection: Connection, tenant: str, keys: Sequence[int]) -> None:
    """Count all that these sessions have spent. Call it between locking their rows and deleting them."""
    await connection.execute(TAKE_TURN)
    for start in range(0, len(keys), _SESSIONS_AT_ONCE):
        sessions = await connection.fetch(OF_KEYS, keys[start : start + _SESSIONS_AT_ONCE])
        tallies = [Tally(row, row["head"]) for row in sessions]
        await read_all(connection, tallies)
        for tally in tallies:
            tally.lose_open_call(datetime.now(UTC).date())
        await store(connection, tallies)
    await connection.execute("delete from perdure.metered_sessions where session_key = any($1::int8[])", keys)
    sql = "delete from perdure.ratings where tenant = $1 and session_key = any($2::int8[])"
    await connection.execute(sql, tenant, keys)


async def forget_user(connection: Connection, tenant: str, user_id: str, issuers: Sequence[str]) -> None:
    """In the caller's transaction, turn the usage of a person's deleted sessions into nobody's.

    Only the day, the agent and the model stay. A session that they have begun since is still theirs.
    """
    person = tenant, user_id, list(issuers)
    await connection.execute(TAKE_TURN)
    await connection.execute(_MAKE_ANONYMOUS, *person)
    for table in ("daily_usage", "budget_raises"):
        await connection.execute(f"delete from perdure.{table} where {_THEIRS}", *person)
    await connection.execute(_TOTAL_AGAIN, *person)
