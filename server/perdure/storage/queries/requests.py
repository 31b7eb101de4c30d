"""Listing the requests that wait for a person."""

from dataclasses import dataclass

import asyncpg

from perdure.kernel import Requirement, events as e
from perdure.storage.database import Database
from perdure.storage.queries.matching import Listing, read_page, request_search
from perdure.storage.queries.paging import (
    IN_FAMILY,
    PAGE_SIZE_MAX,
    Conditions,
    Page,
    checked_size,
    read_token,
    write_token,
)
from perdure.storage.reads import decode_all
from perdure.storage.search.words import all_of, any_of, tagged, terms_of

_OTHERS = "~"  # Begins the token of a page that is past what its reader can answer.
_MATCHES = """(select ts_match_vq(words, {}::text::tsquery) from perdure.request_history h
    where (h.session_key, h.seq) = (listed.session_key, listed.seq))"""
_OF_AGENT = """(select agent = {0} or {0} = any(ancestor_agents) from perdure.sessions
    where key = listed.session_key)"""
# A session that has parked on its request has no later events to read. They are a column of their own,
# because a new connection cannot decode an array of bytes inside a record.
_COLUMNS = """time, session_key, seq, id, body, (
    select (s.id, s.agent, s.ancestors) from perdure.sessions s where s.key = listed.session_key), (
    select array(
        select body from perdure.events e where (e.tenant, e.session_key) = (s.tenant, s.key)
            and e.seq > listed.seq and kind in ('vote', 'escalated') order by e.seq desc)
    from perdure.sessions s where s.key = listed.session_key and s.head > listed.seq) as later"""
_REQUESTS = Listing("requests", _COLUMNS, "time, session_key, seq", walks="time > '-infinity'")


@dataclass(frozen=True, slots=True)
class PendingRequest:
    """An unanswered `approval_request` or `input_request`. `body` is the event's stored bytes.

    `requirements` are set once a vote or an escalation has changed those in `body`.
    """

    id: str
    session: str
    agent: str
    ancestors: tuple[str, ...]
    seq: int
    time: float
    body: bytes
    requirements: tuple[Requirement, ...] | None = None


@dataclass(frozen=True, slots=True)
class RequestFilter:
    """An empty field filters nothing. `agent` and `session` take in the subagents below what they name."""

    agent: str = ""
    session: str = ""
    tool: str = ""
    search: str = ""
    asked_after: float = 0.0
    asked_before: float = 0.0


@dataclass(frozen=True, slots=True)
class Reader:
    """Whoever reads the inbox. With `approves` false, they can answer only questions."""

    name: str
    groups: tuple[str, ...]
    approves: bool

    @property
    def query(self) -> str:
        """Matches the requests that they can answer."""
        if not self.approves:
            return tagged("kind", "question")
        wanted = any_of([tagged("for"), *(tagged("for", group) for group in self.groups)])
        return all_of([wanted, f"!{tagged('not', self.name.casefold())}"])


async def pending_requests(
    database: Database,
    tenant: str,
    wanted: RequestFilter = RequestFilter(),
    page_size: int = PAGE_SIZE_MAX,
    page_token: str = "",
    reader: Reader | None = None,
) -> Page[PendingRequest]:
    """A tenant's pending requests, oldest first. With a `reader`, those that they can answer come first."""
    size = checked_size(page_size)
    if reader is None:
        return await _page(database, tenant, wanted, size, page_token)
    first: list[PendingRequest] = []
    if not page_token.startswith(_OTHERS):
        first, page_token = await _page(database, tenant, wanted, size, page_token, reader.query)
        if page_token:
            return Page(first, page_token)
    room, place = size - len(first), page_token.removeprefix(_OTHERS)
    others, token = await _page(database, tenant, wanted, max(room, 1), place, unless=reader.query)
    if not room:
        return Page(first, _OTHERS if others else "")
    return Page(first + others, token and _OTHERS + token)


async def _page(
    database: Database,
    tenant: str,
    wanted: RequestFilter,
    size: int,
    page_token: str,
    query: str = "",
    unless: str = "",
) -> Page[PendingRequest]:
    where = Conditions()
    where.add("tenant = {}", tenant)
    if page_token:
        where.add("(time, session_key, seq) > ({}, {}::int8, {}::int8)", *read_token(page_token, 2))
    within = where.bind(IN_FAMILY, tenant, wanted.session) if wanted.session else ""
    if wanted.asked_after:
        where.add("time >= to_timestamp({})", wanted.asked_after)
    if wanted.asked_before:
        where.add("time < to_timestamp({})", wanted.asked_before)
    terms = terms_of(wanted.search)
    if wanted.search.strip() and not terms:
        return Page([], "")
    terms += filter(None, [query, wanted.tool and tagged("tool", wanted.tool)])
    tests = [where.bind(_MATCHES, all_of(terms))] if terms else []
    if unless:  # A request that is not indexed yet is among these.
        tests.append(where.bind(f"{_MATCHES} is not true", unless))
        terms.append(f"!{unless}")
    if wanted.agent:
        tests.append(where.bind(_OF_AGENT, wanted.agent))
        terms.append(tagged("agent", wanted.agent))
    narrowing = all_of([tagged("open", tenant), *terms])
    search = request_search(database, " and ".join(tests), narrowing, with_unindexed=True) if tests else None
    rows = await read_page(database, _REQUESTS, where, size + 1, search, within)
    items = [
        PendingRequest(
            id, session, agent, tuple(above), seq, time.timestamp(), body, _latest(id, session, later)
        )
        for time, _, seq, id, body, (session, agent, above), later, *_ in rows[:size]
    ]
    return Page(items, write_token(*rows[size - 1][:3]) if len(rows) > size else "")


def _latest(id: str, session: str, later: list[bytes] | None) -> tuple[Requirement, ...] | None:
    events = decode_all(later or (), session)
    return next(
        (it.requirements for it in events if isinstance(it, e.Vote | e.Escalated) and it.id == id), None
    )


async def is_anything_pending(database: Database, tenant: str, session: str) -> bool:
    """Whether a session, or a subagent below it, waits for a person, a time or a signal."""
    sql = f"""
    select from (select key as session_key, tenant, pending from perdure.sessions) s
    where {IN_FAMILY.format("$1", "$2")} and tenant = $1 and pending > 0 limit 1
    """
    return bool(await database.fetch(sql, tenant, session))


async def requests_ending(
    database: Database, suffix: str, after: tuple[str, int] = ("", 0), limit: int = 200
) -> list[asyncpg.Record]:
    """Every tenant's pending requests whose ids end so, in order of `tenant` and `session_key`."""
    sql = """
    select r.tenant, r.session_key, r.id, s.id as session, s.user_id, s.user_issuer
    from perdure.requests r, lateral (select * from perdure.sessions where key = r.session_key limit 1) s
    where (r.tenant, r.session_key) > ($1, $2) and right(r.id, length($3)) = $3 order by 1, 2 limit $4
    """
    return await database.fetch(sql, *after, suffix, limit)
