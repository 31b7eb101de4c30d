"""Reading the projections: sessions, and counts for metrics."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import asyncpg

from perdure.kernel import Usage, User
from perdure.kernel.internal import labels_by_key
from perdure.storage.commits.counts import TOKENS
from perdure.storage.commits.takeovers import TAKEOVERS_TRUSTED
from perdure.storage.database import Database
from perdure.storage.queries.hosting import missing_agent, unhosted
from perdure.storage.queries.matching import Listing, read_page, session_search
from perdure.storage.queries.paging import Conditions, Page, checked_size, read_token, write_token

SessionStatus: TypeAlias = Literal["idle", "queued", "running", "waiting", "stopping", "stuck"]
StatusFilter: TypeAlias = Literal[SessionStatus, "failed", "cancelled"]

_STOP_REASONS = {"failed": "error", "cancelled": "aborted"}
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
forked_from, forked_at_seq, waits, user_id, user_issuer, labels, internal, ancestor_agents,
 {_STATUS} as status
"""
_SESSIONS = Listing(
    "sessions",
    _SESSION_COLUMNS,
    "active_at desc, key desc",
    "active_at > '-infinity'",
    "key = any({}::int8[])",
)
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
class WaitInfo:
    """A call that has parked until a time, a signal or a callback."""

    kind: str
    name: str
    topic: str
    since: float
    deadline: float | None


@dataclass(frozen=True, slots=True)
class SessionInfo:
    """A session at a glance. It is `waiting` while it has a request pending or `waits`, and `queued` while
    its run waits for a replica to take it. It is `stuck` if no replica can do its work: `problem` says why.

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
    forked_from: str
    forked_at_seq: int
    waits: tuple[WaitInfo, ...]
    user: User | None
    labels: dict[str, str]
    agents: tuple[str, ...]  # Those of its ancestors, and then its own.
    internal: bool  # It is a user's subagent, or a fork of one.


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
    *,
    user_id: str = "",
    issuer: str | None = None,
    labels: Sequence[str] = (),
    agents: Sequence[str] = (),
    with_internal: bool = True,
) -> Page[SessionInfo]:
    """A tenant's sessions, the most recently active first.

    `parent` is a session for its children, "" for top-level sessions only, or `None` for all.
    `search` is text to find in the title or the id, or words that are all in its messages, in any case.
    """
    where = Conditions()
    where.add("tenant = {}", tenant)
    if agent:
        where.add("agent = {}", agent)
    if status == "stuck":  # Spelt out, so that each half follows an index.
        where.add(f"({_STOPPED} or {_UNHOSTED})")
    elif status in _STOP_REASONS:
        where.add("status = 'idle' and stop_reason in ('error', 'aborted')")
        where.add("stop_reason = {}", _STOP_REASONS[status])
    elif status:
        where.add("status = {}", "running" if status == "queued" else status)
    if status in ("queued", "running"):
        where.add(_STATUS + " = {}", status)
    if parent is not None:
        where.add("parent = {}", parent)
    if active_after:
        where.add("active_at > to_timestamp({})", active_after)
    if page_token:
        where.add("(active_at, key) < ({}, {}::int8)", *read_token(page_token, numbers=1))
    if not with_internal:
        where.add("not internal")
    if issuer is not None:
        where.add("user_issuer = {}", issuer)
    if agents:
        where.add("(ancestor_agents || agent) && {}::text[]", list(agents))
    within = [where.bind("user_id <> '' and user_id = {}", user_id)] if user_id else []
    within += [where.bind("labels <> '{{}}' and labels @> {}::text[]", list(labels))] if labels else []
    size = checked_size(page_size)
    words = session_search(database, where, tenant, search) if search else None
    rows = await read_page(database, _SESSIONS, where, size + 1, words, " and ".join(within))
    token = write_token(rows[size - 1]["active_at"], rows[size - 1]["key"]) if len(rows) > size else ""
    return Page([_session_info(row) for row in rows[:size]], token)


async def counts(database: Database) -> Counts:
    """What is going on now, for metrics. Its cost does not grow with the number of idle sessions."""
    return Counts(*(await database.fetch(_COUNTS))[0])


def _session_info(row: asyncpg.Record) -> SessionInfo:
    cost_usd = None if row["cost_nanousd"] is None else row["cost_nanousd"] / 1e9
    same = ("tenant", "id", "agent", "model", "title", "status", "stop_reason", "runs", "parent", "head")
    waits = sorted(map(_wait_info, json.loads(row["waits"]).values()), key=lambda wait: wait.since)
    return SessionInfo(
        **{name: row[name] for name in (*same, "forked_from", "forked_at_seq")},
        problem=row["problem"] or (missing_agent(row["agent"]) if row["status"] == "stuck" else ""),
        ancestors=tuple(row["ancestors"]),
        pending_requests=row["pending"] - len(waits),
        waits=tuple(waits),
        user=User(row["user_id"], row["user_issuer"]) if row["user_id"] else None,
        internal=row["internal"],
        labels=labels_by_key(row["labels"]),
        agents=(*row["ancestor_agents"], row["agent"]),
        usage=Usage(**{name: row[name] for name in TOKENS}, cost_usd=cost_usd),
        created_at=row["created_at"].timestamp(),
        active_at=row["active_at"].timestamp(),
    )


def _wait_info(stored: dict[str, Any]) -> WaitInfo:
    deadline = None if stored["deadline_us"] is None else stored["deadline_us"] / 1e6
    return WaitInfo(stored["kind"], stored["name"], stored["topic"], stored["since_us"] / 1e6, deadline)
