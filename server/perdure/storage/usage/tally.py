"""Reading a stretch of a log into sums of model calls, raised budgets and ratings.

A session counts only its own calls. So a subagent's report to its parent, and what a fork copied from its
source, add nothing.
"""

import asyncio
import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import date
from typing import NamedTuple, TypeAlias

import asyncpg
from google.protobuf.message import DecodeError

from perdure.kernel.internal import people_in
from perdure.storage.commits.counts import TOKENS, counted_nanousd, counted_tokens
from perdure.storage.commits.projection import as_column
from perdure.storage.connection.connecting import Connection
from perdure.v1 import events_pb2

Sums: TypeAlias = Counter[str]
"""By the names in `COUNTS`."""

COUNTS = ("calls", *TOKENS, "cost_nanousd", "unpriced_calls", "unmetered_calls")
SPENDING_KINDS = ("model_call_start", "model_call_end", "done", "compaction", "budget_raised")
_NAMING_KINDS = ("session_created", "configured", "reconfigured")
_ALL_KINDS = (*SPENDING_KINDS, *_NAMING_KINDS, "feedback")

_EVENTS_AT_ONCE = 500  # Of each session.
_BYTES_AT_ONCE = 2**21
_ROWS_ON_THE_LOOP_MAX = 500
_NAME_CHARS_MAX = 250  # Two of them must fit in an index's row.
_REPLAYED = "recorded"  # The stand-in for a model in an offline eval, which costs nothing.

SESSIONS = """
select s.key, s.tenant, s.id, s.user_id, s.user_issuer, s.labels, s.head,
    case when s.forked_from = '' then 0 else s.forked_at_seq end as copied_seq,
    coalesce(m.seq, 0) as seq, coalesce(m.agent, '') as agent, coalesce(m.model, '') as model, m.caller
from perdure.sessions s
left join lateral (select * from perdure.metered_sessions where session_key = s.key limit 1) m on true
"""
# A row with no body is one that did not fit. A preview has all that is read here.
_EVENTS = f"""
select key, seq, kind, (time at time zone 'utc')::date,
    case when sum(octet_length(body)) over (order by key, seq) - octet_length(body) < {_BYTES_AT_ONCE}
    then body end
from unnest($1::text[], $2::int8[], $3::int[], $4::int[]) as span(tenant, key, after, last), lateral (
    select seq, kind, time, case when kind in ('model_call_start', 'done') then '' else body end as body
    from perdure.events e
    where (e.tenant, e.session_key) = (span.tenant, span.key) and e.seq > span.after and e.seq <= span.last
        and kind = any($5::text[])
    offset 0
) e order by key, seq
"""

_log = logging.getLogger(__name__)


class Raise(NamedTuple):
    """New caps for one window of a budget. The user is empty if the budget is the tenant's."""

    user_id: str
    user_issuer: str
    period: str
    budget: str
    max_tokens: int | None
    max_cost_usd: float | None


class Tally:
    """What the events after a row of `SESSIONS`, up to `goal_seq`, add. `seq` is how far it has read."""

    def __init__(self, session: asyncpg.Record, goal_seq: int) -> None:
        self.session = session
        self.key: int = session["key"]
        self.goal_seq = goal_seq
        self.seq: int = session["seq"]
        self.agent: str = session["agent"]
        self.model: str = session["model"]
        self.caller: str | None = session["caller"]  # The agent whose call is under way.
        self.sums: defaultdict[tuple[date, str, str], Sums] = defaultdict(Counter)  # By day, agent and model.
        self.raises: list[Raise] = []
        self.ratings: dict[tuple[int, str], tuple[int, float]] = {}  # Reply and author to event and score.

    def take_in(self, seq: int, kind: str, day: date, body: bytes) -> None:
        if seq <= self.session["copied_seq"] and kind not in _NAMING_KINDS:
            return
        if kind in ("model_call_start", "done"):
            self.lose_open_call(day)
            self.caller = self.agent if kind == "model_call_start" else None
            return
        try:
            event = events_pb2.Event.FromString(body)
        except DecodeError:  # Stopping here would hide the usage of every session. A call counts as lost.
            _log.warning("Event %d of %r is damaged, and is not metered.", seq, self.session["id"])
            return
        match kind:
            case "model_call_end":
                self._end_call(day, event.model_call_end)
            case "compaction":
                summary = event.compaction
                if summary.model or summary.usage.ListFields():
                    self._count(day, self.agent, _name(summary.model) or self.model, summary.usage)
            case "session_created" | "reconfigured":
                self.agent = _name(getattr(event, kind).agent) or self.agent
            case "configured":
                self.model = _name(event.configured.model)
            case "budget_raised":
                self._raise(event.budget_raised)
            case "feedback":
                author = hashlib.sha256(people_in(event.feedback.by)[0].encode()).hexdigest()[:32]
                self.ratings[min(event.feedback.target_seq, seq), author] = seq, event.feedback.score

    def lose_open_call(self, day: date) -> None:
        """A call that will never end may still have been paid for."""
        if self.caller is not None:
            self._count(day, self.caller, self.model, events_pb2.Usage())
            self.caller = None

    def _end_call(self, day: date, end: events_pb2.ModelCallEnd) -> None:
        agent, self.caller = self.agent if self.caller is None else self.caller, None
        was_refused = end.error and not end.finish_reason and not end.usage.ListFields()
        if not was_refused:
            self._count(day, agent, _name(end.model) or self.model, end.usage)

    def _count(self, day: date, agent: str, model: str, usage: events_pb2.Usage) -> None:
        if model == _REPLAYED:
            return
        sums = self.sums[day, agent, model]
        sums["calls"] += 1
        for name in TOKENS:
            sums[name] += counted_tokens(getattr(usage, name))
        if usage.HasField("cost_usd") and (cost := counted_nanousd(usage.cost_usd)) is not None:
            sums["cost_nanousd"] += cost
        else:
            sums["unpriced_calls" if usage.input_tokens or usage.output_tokens else "unmetered_calls"] += 1

    def _raise(self, raised: events_pb2.BudgetRaised) -> None:
        budget, is_users = raised.budget, raised.budget.per == "user"
        if is_users and not self.session["user_id"]:  # It would pass for the tenant's.
            return
        self.raises.append(
            Raise(
                self.session["user_id"] if is_users else "",
                self.session["user_issuer"] if is_users else "",
                _name(budget.window),
                _name(budget.name),
                min(raised.max_tokens, 2**63 - 1) or None,
                raised.max_cost_usd or None,
            )
        )


async def read_some(
    connection: Connection, tallies: Sequence[Tally], kinds: Sequence[str] = _ALL_KINDS
) -> list[Tally]:
    """Take in a bounded number of events, and return the tallies that are still short of their goals."""
    if not (tallies := [it for it in tallies if it.seq < it.goal_seq]):
        return []
    ends = {it.key: min(it.goal_seq, it.seq + _EVENTS_AT_ONCE) for it in tallies}
    spans = [(it.session["tenant"], it.key, it.seq, ends[it.key]) for it in tallies]
    rows = await connection.fetch(_EVENTS, *zip(*spans, strict=True), kinds)
    if len(rows) > _ROWS_ON_THE_LOOP_MAX:
        await asyncio.to_thread(_take_in, tallies, ends, rows)
    else:
        _take_in(tallies, ends, rows)
    return [it for it in tallies if it.seq < it.goal_seq]


async def read_all(
    connection: Connection, tallies: Sequence[Tally], kinds: Sequence[str] = _ALL_KINDS
) -> None:
    while tallies := await read_some(connection, tallies, kinds):
        pass


def _take_in(tallies: Sequence[Tally], ends: dict[int, int], rows: Iterable[asyncpg.Record]) -> None:
    by_key = {it.key: it for it in tallies}
    for key, seq, kind, day, body in rows:
        if body is None:
            ends[key] = min(ends[key], seq - 1)
        else:
            by_key[key].take_in(seq, kind, day, body)
    for it in tallies:
        it.seq = ends[it.key]


def _name(text: str) -> str:
    return as_column(text[:_NAME_CHARS_MAX])
