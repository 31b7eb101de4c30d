"""Reading a session's events. An unknown session has none."""

from collections.abc import Collection, Iterable

from google.protobuf.message import DecodeError

from perdure.kernel import StoredEvent
from perdure.storage.database import Database
from perdure.storage.errors import StorageError
from perdure.wire import decode_event

SEQ_MAX = 2**31 - 1

OF_SESSION = "tenant = $1 and session_key = (select key from perdure.sessions where (tenant, id) = ($1, $2))"
WHOLE_BODY = """
case when e.abridged then
    (select coalesce(b.body || b.own || common.body, b.body) from perdure.bodies b
     left join perdure.shared_bodies common on (common.tenant, common.digest) = (b.tenant, b.shared)
     where (b.tenant, b.session_key, b.seq) = (e.tenant, e.session_key, e.seq))
else e.body end
"""

_EVENTS = (
    f"select {WHOLE_BODY} from perdure.events e where {OF_SESSION} and seq > $3 and seq <= $4 order by seq"
)
_KINDS = f"""
select {WHOLE_BODY} from perdure.events e where {OF_SESSION} and seq > $3 and kind = any($4::text[])
order by seq
"""
_ROWS = f"""
select body from (
    select seq, body, sum(octet_length(body)) over (order by seq) as bytes
    from perdure.events where {OF_SESSION} and seq > $3 and seq <= $4
) page where bytes <= $5 or seq = $3 + 1 order by seq
"""
_ROWS_OF_KINDS = f"""
select body from (
    select seq, body, sum(octet_length(body)) over (order by seq) - octet_length(body) as bytes_before
    from perdure.events where {OF_SESSION} and seq > $3 and kind = any($4::text[]) order by seq limit $5
) page where bytes_before < $6 order by seq
"""


async def read_events(
    database: Database, tenant: str, session: str, after_seq: int = 0, limit: int | None = None
) -> list[StoredEvent]:
    """The whole events after `after_seq`, or the first `limit` of them. It waits out an outage."""
    rows = await database.fetch(_EVENTS, tenant, session, *_span(after_seq, limit), patient=True)
    return decode_all([row[0] for row in rows], session)


async def read_rows(
    database: Database,
    tenant: str,
    session: str,
    after_seq: int = 0,
    limit: int = 500,
    bytes_max: int = 2**20,
) -> list[bytes]:
    """The stored bytes of the events from `after_seq + 1` on, large ones as previews.

    They come to at most `bytes_max`, but there is always one if the log has one.
    """
    return [
        row[0] for row in await database.fetch(_ROWS, tenant, session, *_span(after_seq, limit), bytes_max)
    ]


async def read_rows_of_kinds(
    database: Database, tenant: str, session: str, kinds: Collection[str], after_seq: int, limit: int
) -> list[bytes]:
    """`read_rows`, for the events whose `type` is one of `kinds`."""
    rows = await database.fetch(_ROWS_OF_KINDS, tenant, session, after_seq, list(kinds), limit, 2**20)
    return [row[0] for row in rows]


async def read_kinds(
    database: Database, tenant: str, session: str, kinds: Collection[str], after_seq: int = 0
) -> list[StoredEvent]:
    """The whole events after `after_seq` whose `type` is one of `kinds`."""
    rows = await database.fetch(_KINDS, tenant, session, min(after_seq, SEQ_MAX), list(kinds))
    return decode_all([row[0] for row in rows], session)


async def read_latest(
    database: Database, tenant: str, session: str, kinds: Collection[str], up_to_seq: int, limit: int
) -> list[StoredEvent]:
    """The last events of these `kinds` up to a place, the latest first, large ones as previews."""
    sql = f"""select body from perdure.events where {OF_SESSION} and seq <= $3 and kind = any($4::text[])
    order by seq desc limit $5"""
    rows = await database.fetch(sql, tenant, session, min(up_to_seq, SEQ_MAX), list(kinds), limit)
    return decode_all([row[0] for row in rows], session)


async def read_body(database: Database, tenant: str, session: str, seq: int) -> bytes | None:
    """The bytes of one whole event, whatever its size, or `None` if there is no such event."""
    rows = await database.fetch(_EVENTS, tenant, session, *_span(seq - 1, 1))
    return rows[0][0] if rows else None


def decode_all(bodies: Iterable[bytes], session: str) -> list[StoredEvent]:
    try:
        return list(map(decode_event, bodies))
    except DecodeError as error:
        raise StorageError(f"the log of session {session!r} holds a damaged event") from error


def _span(after_seq: int, limit: int | None) -> tuple[int, int]:
    return min(after_seq, SEQ_MAX - 1), SEQ_MAX if limit is None else min(after_seq + limit, SEQ_MAX)
