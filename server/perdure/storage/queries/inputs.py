"""Finding what people sent among a session's events. Large events come as previews."""

from collections.abc import Collection

from perdure.kernel import StoredEvent
from perdure.storage.database import Database
from perdure.storage.reads import OF_SESSION, SEQ_MAX, decode_all
from perdure.v1 import events_pb2

# A run's first input comes straight after its start, which spares reading the model's messages.
_INPUTS = f"""
select body from perdure.events e where {OF_SESSION} and seq > $3 and seq <= $4 and (
    kind in ('steer', 'hidden', 'rewound') or kind = 'message' and exists (
        select from perdure.events before
        where (before.tenant, before.session_key, before.seq) = (e.tenant, e.session_key, e.seq - 1)
            and before.kind = 'run_start'
    )
) order by seq desc limit $5
"""
_AT = f"select body from perdure.events where {OF_SESSION} and seq = any($3::integer[]) order by seq"
_TURN_START = f"""
select seq from perdure.events where {OF_SESSION} and seq <= $3 and kind = 'turn_start'
order by seq desc limit 1
"""
_SUBAGENT_START = f"""
select seq from perdure.events where {OF_SESSION} and kind = 'subagent_started' and position($3 in body) > 0
order by seq limit 1
"""


async def read_inputs(
    database: Database, tenant: str, session: str, after_seq: int, last_seq: int, limit: int
) -> list[StoredEvent]:
    """The last `limit` events of a stretch that are input or take some back, oldest first."""
    rows = await database.fetch(_INPUTS, tenant, session, after_seq, last_seq, limit)
    return decode_all([row[0] for row in reversed(rows)], session)


async def read_at(database: Database, tenant: str, session: str, seqs: Collection[int]) -> list[StoredEvent]:
    rows = await database.fetch(_AT, tenant, session, list(seqs)) if seqs else []
    return decode_all([row[0] for row in rows], session)


async def turn_start_before(database: Database, tenant: str, session: str, seq: int) -> int:
    """The last `turn_start` up to and including `seq`, or 0."""
    rows = await database.fetch(_TURN_START, tenant, session, min(seq, SEQ_MAX))
    return int(rows[0][0]) if rows else 0


async def subagent_start(database: Database, tenant: str, session: str, child: str) -> int:
    """The event that started the subagent `child`, or 0."""
    field = events_pb2.SubagentStarted(session=child).SerializeToString()
    rows = await database.fetch(_SUBAGENT_START, tenant, session, field)
    return int(rows[0][0]) if rows else 0
