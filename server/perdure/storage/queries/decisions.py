"""Listing the requests that have been decided."""

from dataclasses import dataclass

from perdure.storage.database import Database
from perdure.storage.queries.matching import Listing, read_page, request_search
from perdure.storage.queries.paging import IN_FAMILY, Conditions, Page, checked_size, read_token, write_token
from perdure.storage.search.words import all_of, tagged, terms_of

_PAGE_BYTES_MAX = 2**20
_ORDER = "decided_at desc, session_key desc, seq desc"
# A row that does not fit comes without its body, and shows that there is another page.
_BYTES_BEFORE = (
    f"sum(octet_length(body)) over (order by {_ORDER} rows unbounded preceding) - octet_length(body)"
)
_DECISIONS = Listing(
    "request_history",
    f"decided_at, session_key, seq, case when {_BYTES_BEFORE} < {_PAGE_BYTES_MAX} then body end",
    _ORDER,
    walks="decided",
)


@dataclass(frozen=True, slots=True)
class DecisionFilter:
    """An empty field filters nothing. `by` is anyone who voted, and `until` is exclusive."""

    search: str = ""
    by: str = ""
    agent: str = ""
    tool: str = ""
    session: str = ""
    decision: str = ""
    since: float = 0.0
    until: float = 0.0


async def list_decisions(
    database: Database, tenant: str, wanted: DecisionFilter, page_size: int = 50, page_token: str = ""
) -> Page[bytes]:
    """A tenant's decisions as encoded `perdure.v1.Decision`s, the latest first, in a page of about 1 MB."""
    place = read_token(page_token, numbers=2) if page_token else None
    terms = terms_of(wanted.search)
    if wanted.search.strip() and not terms:
        return Page([], "")
    tags = {
        "by": wanted.by.casefold(),
        "agent": wanted.agent,
        "tool": wanted.tool,
        "decision": wanted.decision,
    }
    terms += [tagged(name, value) for name, value in tags.items() if value]
    where = Conditions()
    where.add("tenant = {} and decided_at is not null", tenant)
    search = None
    if terms:
        test = where.bind("ts_match_vq(words, {}::text::tsquery)", all_of(terms))
        search = request_search(database, test, all_of([tagged("decided", tenant), *terms]))
    within = where.bind(IN_FAMILY, tenant, wanted.session) if wanted.session else ""
    if wanted.since:
        where.add("decided_at >= to_timestamp({})", wanted.since)
    if wanted.until:
        where.add("decided_at < to_timestamp({})", wanted.until)
    if place:
        where.add("(decided_at, session_key, seq) < ({}, {}::int8, {}::int8)", *place)
    size = checked_size(page_size)
    rows = await read_page(database, _DECISIONS, where, size + 1, search, within)
    bodies = [row[3] for row in rows[:size] if row[3] is not None]
    return Page(bodies, write_token(*rows[len(bodies) - 1][:3]) if len(rows) > len(bodies) else "")
