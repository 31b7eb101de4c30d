"""Usage added up by one thing, and the feedback that stands."""

from dataclasses import dataclass
from datetime import date

import asyncpg

from perdure.kernel import Feedback, RefusedError
from perdure.kernel.internal import checked_labels
from perdure.storage.database import Database
from perdure.storage.queries.paging import BAD_TOKEN, Conditions, Page, checked_size
from perdure.storage.reads import decode_all
from perdure.storage.usage.metering import SUMS
from perdure.storage.usage.tally import COUNTS

_ROWS_MAX = 10_000
_RATINGS_MAX = 200  # With the longest comments, a page still fits in a gRPC message.
_KEYS = {"day": "to_char(day, 'YYYY-MM-DD')", "user": "user_id", "agent": "agent", "model": "model"}
_LABEL = """coalesce((select substr(label, length({0}::text) + 1) from unnest(labels) label
    where starts_with(label, {0}::text) limit 1), '')"""
_DEAREST_FIRST = "cost_nanousd desc, input_tokens + output_tokens desc, calls desc, key, issuer"
_TOTALS = ", ".join(f"(sum({name}) over ())::int8 as all_{name}" for name in COUNTS)
_RATINGS = """
select session_key, seq, (select id from perdure.sessions where key = r.session_key),
    (select body from perdure.events e
     where (e.tenant, e.session_key, e.seq) = (r.tenant, r.session_key, r.seq))
from perdure.ratings r where {} order by session_key desc, seq desc limit {}
"""


@dataclass(frozen=True, slots=True)
class UsageRow:
    key: str = ""
    issuer: str = ""
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost_usd: float | None = 0.0
    unpriced_calls: int = 0
    unmetered_calls: int = 0


@dataclass(frozen=True, slots=True)
class UsageReport:
    rows: list[UsageRow]
    total: UsageRow
    rows_left_out: int = 0


@dataclass(frozen=True, slots=True)
class Rating:
    session: str
    target_seq: int
    score: float
    comment: str
    by: str
    seq: int
    time: float


async def usage_report(
    database: Database,
    tenant: str,
    by: str = "day",
    since: date = date.min,
    until: date = date.max,
    user_id: str = "",
    limit: int = 1000,
) -> UsageReport:
    """Both days are included. `by` is one of `_KEYS`, or `label:KEY`."""
    where = Conditions()
    where.add("tenant = {} and day between {} and {}", tenant, since, until)
    if user_id:
        where.add("user_id = {} and user_id <> ''", user_id)
    if by.startswith("label:"):
        checked_labels({by.removeprefix("label:"): "any"})
        key = where.bind(_LABEL, by.removeprefix("label:") + "=")
    elif not (key := _KEYS.get(by, "")):
        raise RefusedError("invalid", f"by is one of {', '.join(_KEYS)} and label:KEY, not {by!r:.80}")
    issuer = "user_issuer" if by == "user" else "''::text"
    found = await database.fetch(
        f"""
        select *, {_TOTALS}, count(*) over () as rows
        from (select {key} as key, {issuer} as issuer, {SUMS}
              from perdure.usage where {where} group by 1, 2) summed
        order by {"key desc" if by == "day" else _DEAREST_FIRST}
        limit {where.parameter(min(limit, _ROWS_MAX))}
        """,
        *where.arguments,
    )
    if not found:
        return UsageReport([], UsageRow())
    rows = [_row(it["key"], it["issuer"], it, "") for it in (found[::-1] if by == "day" else found)]
    return UsageReport(rows, _row("", "", found[0], "all_"), found[0]["rows"] - len(rows))


async def list_ratings(
    database: Database,
    tenant: str,
    session: str = "",
    min_score: float | None = None,
    max_score: float | None = None,
    page_size: int = 0,
    page_token: str = "",
) -> Page[Rating]:
    where, size = Conditions(), min(checked_size(page_size), _RATINGS_MAX)
    where.add("tenant = {}", tenant)
    if session:
        where.add("session_key = (select key from perdure.sessions where (tenant, id) = ($1, {}))", session)
    if min_score is not None:
        where.add("score >= {}", min_score)
    if max_score is not None:
        where.add("score <= {}", max_score)
    if page_token:
        where.add("session_key <= {0} and (session_key, seq) < ({0}, {1}::int8)", *_place(page_token))
    rows = await database.fetch(_RATINGS.format(where, size + 1), *where.arguments)
    ratings = [
        Rating(id, it.target_seq, it.score, it.comment, it.by, it.seq, it.time)
        for _, _, id, body in rows[:size]
        for it in decode_all([body], id)
        if isinstance(it, Feedback)
    ]
    return Page(ratings, f"{rows[size - 1][0]}.{rows[size - 1][1]}" if len(rows) > size else "")


def _row(key: str, issuer: str, found: asyncpg.Record, prefix: str) -> UsageRow:
    sums = {name: found[prefix + name] for name in COUNTS}
    cost_usd = sums.pop("cost_nanousd") / 1e9
    is_known = sums["calls"] > sums["unpriced_calls"] + sums["unmetered_calls"]
    return UsageRow(key, issuer, cost_usd=cost_usd if is_known else None, **sums)


def _place(token: str) -> list[int]:
    parts = token.split(".")
    if len(parts) != 2 or not all(it.isascii() and it.isdigit() and len(it) < 19 for it in parts):
        raise RefusedError("invalid", BAD_TOKEN)
    return [int(it) for it in parts]
