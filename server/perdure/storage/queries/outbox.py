"""Requests, what becomes of them, and finished runs that are still to be announced, at least once each."""

from dataclasses import dataclass, field

from perdure.kernel import StoredEvent
from perdure.storage.database import Database
from perdure.wire import decode_event

_TAKE = """
with due as (
    select tenant, session_key, seq from perdure.outbox
    where due_at <= now() order by due_at limit $1 for update skip locked
), taken as (
    update perdure.outbox o set due_at = now() + make_interval(secs => $2), attempts = attempts + 1
    from due where (o.tenant, o.session_key, o.seq) = (due.tenant, due.session_key, due.seq) returning o.*
)
select t.tenant, s.id, s.agent, s.ancestors, e.body, t.attempts, t.session_key
from taken t join perdure.sessions s on s.key = t.session_key
    join perdure.events e on (e.tenant, e.session_key, e.seq) = (t.tenant, t.session_key, t.seq)
order by e.time, e.seq
"""
_ENTRY = "(tenant, session_key, seq) = ($1, $2, $3)"


@dataclass(frozen=True, slots=True)
class OutboxEntry:
    """An event, as a preview if it is large. `attempts` counts this one."""

    tenant: str
    session: str
    agent: str
    ancestors: tuple[str, ...]
    event: StoredEvent
    attempts: int
    session_key: int = field(repr=False)

    @property
    def id(self) -> str:
        """The same at every attempt, and never that of another entry."""
        return f"{self.session_key}-{self.event.seq}"


async def take_announcements(database: Database, limit: int = 20, lease_s: float = 60.0) -> list[OutboxEntry]:
    """Take due entries. Each is due again after `lease_s`, unless it is finished or postponed first."""
    return [
        OutboxEntry(tenant, session, agent, tuple(ancestors), decode_event(body), attempts, key)
        for tenant, session, agent, ancestors, body, attempts, key in await database.fetch(
            _TAKE, limit, lease_s
        )
    ]


async def finish_announcement(database: Database, entry: OutboxEntry) -> None:
    """Remove an entry that was delivered, or given up on."""
    sql = f"delete from perdure.outbox where {_ENTRY}"
    await database.fetch(sql, entry.tenant, entry.session_key, entry.event.seq)


async def postpone_announcement(database: Database, entry: OutboxEntry, delay_s: float) -> None:
    """Make an entry due again in `delay_s`."""
    sql = f"update perdure.outbox set due_at = now() + make_interval(secs => $4) where {_ENTRY}"
    await database.fetch(sql, entry.tenant, entry.session_key, entry.event.seq, delay_s)
