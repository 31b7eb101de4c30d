"""What a budget is checked against: the daily totals, and the ends of the logs that are not yet in them.

Both are read at one instant, so a check counts every call that is committed, and it locks and writes nothing.
"""

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import date, timedelta

from perdure.kernel import User
from perdure.storage.commits.projection import as_column
from perdure.storage.connection.connecting import Connection
from perdure.storage.database import Database
from perdure.storage.usage.metering import UNMETERED
from perdure.storage.usage.tally import COUNTS, SESSIONS, SPENDING_KINDS, Raise, Sums, Tally, read_all

DAYS_READ = 31
_SESSIONS_BEHIND_MAX = 5_000
_EVENTS_BEHIND_MAX = 100_000

_DAILY = """
select * from perdure.daily_usage where (tenant, user_id, user_issuer) = ($1, $2, $3) and day >= $4
union all
select * from perdure.daily_usage
where (tenant, user_id, user_issuer) = ($1, '', '') and day >= $4 and $2 <> ''
"""
_RAISES = f"""
select {", ".join(Raise._fields)} from perdure.budget_raises
where (tenant, user_id, user_issuer) = ($1, $2, $3) and period >= $4
"""
_BEHIND = f"{SESSIONS} where {UNMETERED} and s.head > coalesce(m.seq, 0) and s.tenant = $1"
_LIMIT = f"limit {_SESSIONS_BEHIND_MAX + 1}"
_OF_TENANT = f"{_BEHIND} {_LIMIT}"
_OF_USER = f"{_BEHIND} and s.user_id = $2 and s.user_issuer = $3 {_LIMIT}"


@dataclass(frozen=True, slots=True)
class Spending:
    """A user's or a tenant's last `DAYS_READ` days. `tenants` is what a user's tenant had metered in them."""

    days: dict[date, Sums]
    raises: list[Raise]
    tenants: Sums


async def read_spending(database: Database, tenant: str, user: User | None, today: date) -> Spending | None:
    """A user's spending, or with `None` the tenant's. There is none yet while the meter is far behind."""
    person = (as_column(user.id), as_column(user.issuer)) if user else ("", "")
    read = functools.partial(_read, tenant=tenant, person=person, since=today - timedelta(DAYS_READ))
    return await database.run(read, patient=True)


async def _read(connection: Connection, tenant: str, person: tuple[str, str], since: date) -> Spending | None:
    async with connection.transaction(isolation="repeatable_read", readonly=True):
        behind = await (
            connection.fetch(_OF_USER, tenant, *person) if person[0] else connection.fetch(_OF_TENANT, tenant)
        )
        tallies = [Tally(row, row["head"]) for row in behind]
        for tally in tallies:
            tally.seq = max(tally.seq, tally.session["copied_seq"])
        events = sum(it.goal_seq - it.seq for it in tallies)
        if len(tallies) > _SESSIONS_BEHIND_MAX or events > _EVENTS_BEHIND_MAX:
            return None
        await read_all(connection, tallies, SPENDING_KINDS)
        totals = await connection.fetch(_DAILY, tenant, *person, since)
        raises = [Raise(*row) for row in await connection.fetch(_RAISES, tenant, *person, f"{since:%Y-%m}")]
    days: defaultdict[date, Sums] = defaultdict(Counter)
    tenants: Sums = Counter()
    for row in totals:
        sums = days[row["day"]] if row["user_id"] == person[0] else tenants
        sums.update({name: row[name] for name in COUNTS})
    for tally in tallies:
        raises += [it for it in tally.raises if (it.user_id, it.user_issuer) == person]
        for (day, _, _), sums in tally.sums.items():
            days[day].update(sums)
    return Spending(dict(days), raises, tenants)
