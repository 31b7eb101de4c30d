"""Reading the projections: sessions, pending requests and counts."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

import asyncpg

from perdure.kernel import RefusedError, Usage
from perdure.storage.commits.projection import as_column
from perdure.storage.commits.takeovers import TAKEOVERS_TRUSTED
from perdure.storage.database import Database
from perdure.storage.queries.hosting import missing_agent, unhosted

_T = TypeVar("_T")
SessionStatus: TypeAlias = Literal["idle", "queued", "running", "waiting", "stopping", "stuck"]

PAGE_SIZE_MAX = 1000
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)

_STOPPED = "problem <> '' and status <> 'idle'"
_UNHOSTED = f"""wake_at <= now() and problem = ''
    and (owner is null or owner <> all(array(select id from perdure.replicas))) and {unhosted("agent")}"""
# A session whose owner has just died is about to be taken over, unless it may be in a crash loop, and waits.
_STATUS = f"""
case when {_STOPPED} or {_UNHOSTED} then 'stuck'
    when status = 'running' and wake_at <= now() and (owner is null
        or takeovers >= {TAKEOVERS_TRUSTED} and owner <> all(array(select id from perdure.replicas)))
    then 'queued' else status end
"""
_SESSION_COLUMNS = f"""
key, tenant, id, agent, model, title, stop_reason, runs, parent, ancestors, pending, head, problem,
input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, cost_nanousd, created_at, active_at,
{_STATUS} as status
"""
_COUNTS = f"""
select
    (select count(*) from perdure.sessions where active_at > '-infinity' and status = 'running'),
    (select count(*) from perdure.sessions where active_at > '-infinity' and status = 'waiting'),
    (select count(*) from perdure.sessions where active_at > '-infinity' and status = 'stopping'),
    (select count(*) from perdure.sessions
     where wake_at <= now() and (owner is null or owner <> all(array(select id from perdure.replicas)))),
    count(*),
    coalesce(extract(epoch from now() - min(time))::float8, 0),
    (select count(*) from perdure.outbox),
    (select count(*) from perdure.replicas where expires_at > now()),
    (select count(*) from perdure.sessions where {_STOPPED})
        + (select count(*) from perdure.sessions where {_UNHOSTED})
from perdure.requests
"""


@dataclass(frozen=True, slots=True)
class SessionInfo:
    """A session at a glance. It is `waiting` while it has a request pending, and `queued` while its run
    waits for a replica to take it. It is `stuck` if no replica can do its work, and `problem` says why.

    `active_at` moves with input, requests and the start and end of runs, not with each step.
    """

    tenant: str
    id: str
    agent: str
    model: str
    title: str
    status: SessionStatus
    stop_reason: str
    runs: int
    parent: str
    ancestors: tuple[str, ...]
    pending_requests: int
    usage: Usage
    created_at: float
    active_at: float
    head: int
    problem: str


@dataclass(frozen=True, slots=True)
class PendingRequest:
    """An unanswered `approval_request` or `input_request`. `body` is the event's stored bytes."""

    id: str
    session: str
    agent: str
    ancestors: tuple[str, ...]
    seq: int
    time: float
    body: bytes


class Page(NamedTuple, Generic[_T]):
    """`next_page_token` is empty on the last page."""

    items: list[_T]
    next_page_token: str


class Counts(NamedTuple):
    """Figures over all tenants. `unclaimed` sessions are due and have no live owner."""

    running: int
    waiting: int
    stopping: int
    unclaimed: int
    pending_requests: int
    oldest_request_age_s: float
    outbox: int
    replicas: int
    stuck: int


async def get_session(database: Database, tenant: str, session: str) -> SessionInfo | None:
    """The session, or `None` if the tenant has none of that id."""
    sql = f"select {_SESSION_COLUMNS} from perdure.sessions where (tenant, id) = ($1, $2)"
    rows = await database.fetch(sql, tenant, session)
    return _session_info(rows[0]) if rows else None


async def list_sessions(
    database: Database,
    tenant: str,
    agent: str = "",
    status: str = "",
    parent: str | None = None,
    search: str = "",
    active_after: float | None = None,
    page_size: int = 50,
    page_token: str = "",
) -> Page[SessionInfo]:
    """A tenant's sessions, the most recently active first.

    `parent` is a session for its children, "" for top-level sessions only, or `None` for all.
    `search` is text to find in the title or the id, in any case.
    """
    where = _Conditions("active_at > '-infinity'")
    where.add("tenant = {}", tenant)
    if agent:
        where.add("agent = {}", agent)
    if status == "stuck":  # Spelt out, so that each half follows an index.
        where.add(f"({_STOPPED} or {_UNHOSTED})")
    elif status:
        where.add("status = {}", "running" if status == "queued" else status)
    if status in ("queued", "running"):
        where.add(_STATUS + " = {}", status)
    if parent is not None:
        where.add("parent = {}", parent)
    if search:
        where.add("strpos(lower(title || ' ' || id), lower({})) > 0", search)
    if active_after:
        where.add("active_at > to_timestamp({})", active_after)
    if page_token:
        where.add("(active_at, key) < ({}, {}::int8)", *_read_token(page_token, numbers=1))
    size = _page_size(page_size)
    rows = await database.fetch(
        f"select {_SESSION_COLUMNS} from perdure.sessions where {where} "
        f"order by active_at desc, key desc limit {where.parameter(size + 1)}",
        *where.arguments,
    )
    token = _token(rows[size - 1]["active_at"], rows[size - 1]["key"]) if len(rows) > size else ""
    return Page([_session_info(row) for row in rows[:size]], token)


async def pending_requests(
    database: Database,
    tenant: str,
    agent: str = "",
    session: str = "",
    page_size: int = PAGE_SIZE_MAX,
    page_token: str = "",
) -> Page[PendingRequest]:
    """A tenant's pending requests, oldest first. Both filters take in the subagents below what they name."""
    where = _Conditions("r.time > '-infinity'")
    where.add("r.tenant = {}", tenant)
    if agent:
        where.add("(s.agent = {0} or {0} = any(s.ancestor_agents))", agent)
    if session:
        where.add(
            """r.session_key = any(array(
                select key from perdure.sessions where (tenant, id) = ($1, {0}) union all
                select key from perdure.sessions where parent <> '' and ancestors @> array[{0}]))""",
            session,
        )
    if page_token:
        where.add("(r.time, r.session_key, r.seq) > ({}, {}::int8, {}::int8)", *_read_token(page_token, 2))
    size = _page_size(page_size)
    rows = await database.fetch(
        "select r.time, r.session_key, r.seq, r.id, s.id, s.agent, s.ancestors, r.body "
        f"from perdure.requests r join perdure.sessions s on s.key = r.session_key where {where} "
        f"order by r.time, r.session_key, r.seq limit {where.parameter(size + 1)}",
        *where.arguments,
    )
    items = [
        PendingRequest(request, asker, its_agent, tuple(ancestors), seq, time.timestamp(), body)
        for time, _, seq, request, asker, its_agent, ancestors, body in rows[:size]
    ]
    return Page(items, _token(*rows[size - 1][:3]) if len(rows) > size else "")


async def counts(database: Database) -> Counts:
    """What is going on now, for metrics. Its cost does not grow with the number of idle sessions."""
    return Counts(*(await database.fetch(_COUNTS))[0])


class _Conditions:
    """A WHERE clause of only the filters in use, so each mix gets its own plan. Values are parameters."""

    def __init__(self, first: str) -> None:
        self.arguments: list[object] = []
        self._clauses = [first]

    def parameter(self, value: object) -> str:
        self.arguments.append(as_column(value) if isinstance(value, str) else value)
        return f"${len(self.arguments)}"

    def add(self, clause: str, *values: object) -> None:
        self._clauses.append(clause.format(*map(self.parameter, values)))

    def __str__(self) -> str:
        return " and ".join(self._clauses)


def _page_size(wanted: int) -> int:
    return min(wanted, PAGE_SIZE_MAX) if wanted > 0 else 50


def _token(time: datetime, *numbers: int) -> str:
    return ".".join(f"{number:x}" for number in ((time - _EPOCH) // _MICROSECOND, *numbers))


def _read_token(token: str, numbers: int) -> list[Any]:
    try:
        microseconds, *rest = [int(part, 16) for part in token.split(".")]
        if len(rest) == numbers and all(0 <= number < 2**63 for number in rest):
            return [_EPOCH + microseconds * _MICROSECOND, *rest]
    except (ValueError, OverflowError):
        pass
    raise RefusedError(
        "invalid", "the page token is not one that this listing gave out; start again without it"
    )


def _session_info(row: asyncpg.Record) -> SessionInfo:
    tokens = [row[f"{kind}_tokens"] for kind in ("input", "output", "cache_read", "cache_write")]
    cost_usd = None if row["cost_nanousd"] is None else row["cost_nanousd"] / 1e9
    same = ("tenant", "id", "agent", "model", "title", "status", "stop_reason", "runs", "parent", "head")
    return SessionInfo(
        **{name: row[name] for name in same},
        problem=row["problem"] or (missing_agent(row["agent"]) if row["status"] == "stuck" else ""),
        ancestors=tuple(row["ancestors"]),
        pending_requests=row["pending"],
        usage=Usage(tokens[0], tokens[1], tokens[2], tokens[3], cost_usd),
        created_at=row["created_at"].timestamp(),
        active_at=row["active_at"].timestamp(),
    )
