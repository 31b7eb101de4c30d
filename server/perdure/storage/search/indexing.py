"""Reading what is new in the logs into the search index and the history of requests.

An append does nothing for these. It moves its session's `active_at` away from `indexed_at`, which puts the
session in a partial index, and it stays there until it is at rest and has been read to its head.

Any number of processes may index at once: storing a stretch is a compare-and-swap on how far its session had
been read. The tables' foreign keys make an erasure take their rows, whichever of the two commits first.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import asyncpg

from perdure.kernel import events as e
from perdure.kernel.internal import describe
from perdure.storage.commits.projection import as_column
from perdure.storage.connection.connecting import BRIEF_LOCKS, Connection
from perdure.storage.database import Database
from perdure.storage.search.history import CALL_KINDS, REQUEST_KINDS, History, is_unfinished, lexemes_of
from perdure.storage.search.words import tag, trigrams_of, words_of
from perdure.v1.decisions_pb2 import Decision
from perdure.wire import decode_event

UNINDEXED = "indexed_at is distinct from active_at"
# Writers take turns, or two could lock the same rows in opposite orders.
TAKE_TURN = f"select pg_advisory_xact_lock({int.from_bytes(b'indexing')})"
MESSAGE_CHARS_MAX = 1_000_000
PART_WORDS_MAX = 2_000
"""A session's words are kept in parts, so that adding to a long session does not write them all again."""

_SESSIONS_AT_ONCE = 100
_EVENTS_AT_ONCE = 1_000
_BYTES_AT_ONCE = 2**20
_WHOLE_BYTES_MAX = 2**24  # Of a larger message, the preview is indexed.

# A step does not move `active_at`, so a session that may take one cannot be marked.
_AT_REST = """(
owner is null and coalesce(wake_at > now(), true) and (agent <> '' or status <> 'running') and (
    select true from perdure.request_history where session_key = s.key and unfinished and decided limit 1
) is null)"""
_DUE = f"""
select key, active_at, head, head > coalesce(seq, 0) as behind
from perdure.sessions s,
    lateral (select max(seq) as seq from perdure.indexed_sessions where session_key = s.key) read
where {UNINDEXED} and (active_at, key) < ($1, $2) and (head > coalesce(seq, 0) or {_AT_REST})
order by active_at desc, key desc limit {_SESSIONS_AT_ONCE}
"""
_MARK = f"""
update perdure.sessions set indexed_at = active_at where key = any(array(
    select key from perdure.sessions s
    where key = any($1::int8[]) and {_AT_REST}
        and head = (select seq from perdure.indexed_sessions where session_key = s.key)
    for no key update skip locked))
"""
# A fork's copy of its source's events holds no decisions of its own.
SESSIONS = """
select s.key, s.tenant, s.id, s.title, s.ancestors, s.ancestor_agents,
    case when s.forked_from = '' then 0 else s.forked_at_seq end as copied_seq,
    coalesce(i.seq, 0) as seq, coalesce(i.agent, '') as agent,
    coalesce(last.part, 1) as last_part, coalesce(last.size, 0) as last_part_size,
    array(select body from perdure.request_history where session_key = s.key and unfinished) as unfinished
from perdure.sessions s
left join lateral (select * from perdure.indexed_sessions where session_key = s.key limit 1) i on true
left join lateral (
    select part, length(words) as size from perdure.session_words
    where session_key = s.key and part > 0 order by part desc limit 1) last on true
where s.key = any($1::int8[]) order by s.key
"""
_OF_SPAN = "(e.tenant, e.session_key) = (span.tenant, span.key) and e.seq > span.after and e.seq <= span.last"
# A row with no body is one that did not fit. Tools' results are read only where a request may await them.
_EVENTS = f"""
with span as materialized (
    select *, follows_calls or (
        select true from perdure.events e
        where {_OF_SPAN} and kind in ('approval_request', 'input_request') limit 1) as wants_calls
    from unnest($1::text[], $2::int8[], $3::int[], $4::int[], $5::bool[])
        as span(tenant, key, after, last, follows_calls)
)
select key, seq, case when sum(octet_length(body)) over (order by key, seq) - octet_length(body)
    < {_BYTES_AT_ONCE} then body end
from span, lateral (
    select seq, coalesce(whole.body, e.body) as body from perdure.events e
    left join lateral (
        select body from perdure.bodies b
        where e.abridged and e.kind in ('message', 'steer') and octet_length(body) <= {_WHOLE_BYTES_MAX}
            and (b.tenant, b.session_key, b.seq) = (e.tenant, e.session_key, e.seq) limit 1) whole on true
    where {_OF_SPAN} and (kind in ('message', 'steer') or kind = any($6::text[])
        or wants_calls and kind = any($7::text[]))
    offset 0
) e order by key, seq
"""
_ADVANCE = """
with span as (
    select span.* from unnest($1::int8[], $2::int[], $3::int[], $4::text[]) as span(key, after, last, agent),
        lateral (select from perdure.sessions where key = span.key for key share skip locked) held
), begun as (
    insert into perdure.indexed_sessions select key, last, agent from span where after = 0
    on conflict do nothing returning session_key
), advanced as (
    update perdure.indexed_sessions i set seq = span.last, agent = span.agent from span
    where i.session_key = any($1) and (i.session_key, i.seq) = (span.key, span.after) returning session_key
)
select session_key from begun union all select session_key from advanced
"""
_LEXEMES = r"array_to_tsvector(string_to_array(lexemes, E'\n'))"
_ADD_WORDS = f"""
insert into perdure.session_words as old (session_key, part, words)
select key, part, {_LEXEMES} from unnest($1::int8[], $2::int[], $3::text[]) as new(key, part, lexemes)
on conflict (session_key, part) do update set words = old.words || excluded.words
    where length(old.words || excluded.words) > length(old.words)
"""
_PUT_HISTORY = f"""
insert into perdure.request_history (session_key, seq, tenant, decided_at, unfinished, words, body)
select key, seq, tenant, to_timestamp(decided_at), unfinished, {_LEXEMES}, body
from unnest($1::int8[], $2::int[], $3::text[], $4::float8[], $5::bool[], $6::text[], $7::bytea[])
    as new(key, seq, tenant, decided_at, unfinished, lexemes, body)
on conflict (session_key, seq) do update set (decided_at, unfinished, words, body)
    = (excluded.decided_at, excluded.unfinished, excluded.words, excluded.body)
"""

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Stretch:
    """What the events after `after_seq`, up to `last_seq`, add for the `session` that `SESSIONS` gave."""

    session: asyncpg.Record
    history: History
    after_seq: int
    last_seq: int
    follows_calls: bool
    words: dict[str, None] = field(default_factory=dict)
    may_have_new_title: bool = False

    @property
    def key(self) -> int:
        return int(self.session["key"])

    def take_in(self, event: e.StoredEvent) -> None:
        if isinstance(event, e.MessageEvent | e.Steer):
            self.words.update(dict.fromkeys(words_of(event.message.text[:MESSAGE_CHARS_MAX])))
            self.may_have_new_title |= event.message.role == "user"
        elif event.seq > self.session["copied_seq"] or isinstance(event, e.SessionCreated | e.Reconfigured):
            self.history.apply(event)


async def index_batches(database: Database) -> AsyncIterator[None]:
    """Index all that was committed before this began, the latest first. It yields between batches."""
    place: tuple[datetime, int] = datetime.max.replace(tzinfo=UTC), 0
    while due := await database.fetch(_DUE, *place):
        heads = {row["key"]: row["head"] for row in due if row["behind"]}
        while heads := await _index(database, heads):
            yield
        await database.fetch(_MARK, [row["key"] for row in due])
        if len(due) < _SESSIONS_AT_ONCE:
            return
        place = due[-1]["active_at"], due[-1]["key"]
        yield


async def index_all(database: Database) -> None:
    async for _ in index_batches(database):
        pass


async def read_stretches(source: Connection | Database, stretches: Sequence[Stretch]) -> None:
    """Take in each stretch's events. `last_seq` is lowered where they are too many for one reading."""
    for it in stretches:
        it.last_seq = min(it.last_seq, it.after_seq + _EVENTS_AT_ONCE)
    spans = [(it.session["tenant"], it.key, it.after_seq, it.last_seq, it.follows_calls) for it in stretches]
    rows = await source.fetch(_EVENTS, *zip(*spans, strict=True), REQUEST_KINDS, CALL_KINDS)
    await asyncio.to_thread(_take_in, {it.key: it for it in stretches}, rows)


def title_lexemes(session: asyncpg.Record) -> list[str]:
    return trigrams_of(f"{session['title']} {session['id']}")


async def _index(database: Database, heads: dict[int, int]) -> dict[int, int]:
    """Read some more of these sessions. Return those that may not yet have been read to their `heads`."""
    sessions = await database.fetch(SESSIONS, list(heads)) if heads else []
    stretches = [_stretch(row, heads[row["key"]]) for row in sessions if row["seq"] < heads[row["key"]]]
    if not stretches:
        return {}
    await read_stretches(database, stretches)
    read = [it for it in stretches if it.last_seq > it.after_seq]
    words, history = await asyncio.to_thread(_rows, read)

    async def store(connection: Connection) -> set[int]:
        async with connection.transaction():
            await connection.execute(f"{BRIEF_LOCKS}; {TAKE_TURN}")
            spans = [(it.key, it.after_seq, it.last_seq, as_column(it.history.agent)) for it in read]
            won = {row[0] for row in await connection.fetch(_ADVANCE, *zip(*spans, strict=True))}
            for sql, rows in ((_ADD_WORDS, words), (_PUT_HISTORY, history)):
                if rows := [row for row in rows if row[0] in won]:
                    await connection.execute(sql, *zip(*rows, strict=True))
            return won

    # One that was not won is being erased, or has been read by another replica, which will go on with it.
    lost = {it.key for it in read} - await database.run(store)
    return {it.key: heads[it.key] for it in stretches if it.last_seq < heads[it.key] and it.key not in lost}


def _stretch(session: asyncpg.Record, head: int) -> Stretch:
    unfinished = map(Decision.FromString, session["unfinished"])
    history = History(session["id"], session["ancestors"], session["agent"], unfinished)
    return Stretch(session, history, session["seq"], head, follows_calls=bool(session["unfinished"]))


def _take_in(stretches: dict[int, Stretch], rows: Iterable[asyncpg.Record]) -> None:
    for key, seq, body in rows:
        stretch = stretches[key]
        if body is None:
            stretch.last_seq = min(stretch.last_seq, seq - 1)
            continue
        try:
            stretch.take_in(decode_event(body))
        except Exception as error:  # Stopping at one bad event would hide all others, in every session.
            _log.warning("Event %d of %r is not indexed: %s", seq, stretch.session["id"], describe(error))


def _rows(stretches: Iterable[Stretch]) -> tuple[list[tuple[object, ...]], list[tuple[object, ...]]]:
    words: list[tuple[object, ...]] = []
    history: list[tuple[object, ...]] = []
    for it in stretches:
        tenant, above = it.session["tenant"], it.session["ancestor_agents"]
        for part, lexemes in _parts(it):
            tags = [tag("tenant", tenant), *[tag("continued")] * (part > 1)]
            words.append((it.key, part, "\n".join([*tags, *lexemes])))
        for seq, entry in it.history.entries.items():
            decided_at = entry.decided_at if entry.decision else None
            found_by = "\n".join(lexemes_of(entry, tenant, above))
            body = entry.SerializeToString()
            history.append((it.key, seq, tenant, decided_at, is_unfinished(entry), found_by, body))
    return words, history


def _parts(stretch: Stretch) -> Iterable[tuple[int, list[str]]]:
    """Part 0 holds the title and the id. New words fill the last of the others, and then begin more."""
    if stretch.may_have_new_title or not stretch.after_seq:
        yield 0, title_lexemes(stretch.session)
    words, part = list(stretch.words), stretch.session["last_part"]
    start, end = 0, max(PART_WORDS_MAX - stretch.session["last_part_size"], 0)
    while start < len(words):
        if end > start:
            yield part, words[start:end]
        part, start, end = part + 1, end, end + PART_WORDS_MAX
