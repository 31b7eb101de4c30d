"""Running a search whose results come in order of time, which a GIN index does not know.

For a common word, walking the listing's own index soon fills a page. For a rare one, it is quicker to get all
its matches from the GIN index and sort them. Postgres cannot be left to choose, since it knows nothing of
rare words and keeps one plan for all. So a short walk comes first, and what it finds decides the rest.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeAlias

import asyncpg

from perdure.storage.commits.projection import as_column
from perdure.storage.database import Database
from perdure.storage.queries.paging import Conditions
from perdure.storage.search.indexing import UNINDEXED
from perdure.storage.search.words import all_of, any_of, substring_query, tagged, terms_of

WALK_ROWS = 500
"""For a page of 50. A second walk is ten times as long."""
FEW = 2_000
"""With no more matches than this, sorting them is quicker than a second walk."""

_Candidates: TypeAlias = Callable[[int | None], Awaitable[list[int]]]

_IN_TITLE = "strpos(lower(title || ' ' || id), lower({})) > 0"
# The function, unlike the operator `@@`, cannot be answered from the GIN index.
_HAS_WORD = """(select true from perdure.session_words
    where session_key = key and part > 0 and ts_match_vq(words, {}::text::tsquery) limit 1) is not null"""
_SESSIONS = f"""
select array(select session_key from perdure.session_words where words @@ $2::text::tsquery limit $1)
    || array(select key from perdure.sessions
             where {UNINDEXED} and tenant || '' = $3 and {_IN_TITLE.format("$4")} limit $1)
"""
_REQUESTS = f"""
select array(select session_key from perdure.request_history where words @@ $2::text::tsquery limit $1)
    || array(select key from perdure.sessions where $3 and {UNINDEXED} and pending > 0 limit $1)
"""


@dataclass(frozen=True, slots=True)
class Listing:
    """How to read a table, which its other parts call `listed`.

    The index of its `order` is partial, and only a statement that says `walks` can use it. `of_sessions`
    narrows it to an array of sessions' keys.
    """

    table: str
    columns: str
    order: str
    walks: str
    of_sessions: str = "session_key = any({}::int8[])"


@dataclass(frozen=True, slots=True)
class Search:
    """`test` is true of a row that matches. `candidates` gives up to so many keys of sessions that may."""

    test: str
    candidates: _Candidates


async def read_page(
    database: Database,
    listing: Listing,
    where: Conditions,
    rows_max: int,
    search: Search | None = None,
    within: str = "",
) -> list[asyncpg.Record]:
    """The first rows that meet `where` and match the search. `within` narrows them to a few sessions."""
    order = f"order by {listing.order}"

    async def fetch(rows: str, test: str, *more: object, also: str = "") -> list[asyncpg.Record]:
        limit = f"${len(where.arguments) + len(more) + 1}"
        sql = f"select {listing.columns}{also} from ({rows}) listed where {test} {order} limit {limit}"
        return await database.fetch(sql, *where.arguments, *more, rows_max)

    async def among_first(
        length: int, scope: str, test: str, *more: object
    ) -> tuple[list[asyncpg.Record], bool]:
        """The matches among the first `length` rows, and whether those settle the page."""
        # The last row is given whether it matches or not, to say that the listing goes on.
        is_last = f"row_number() over ({order}) = {length} as is_last"
        rows = f"select *, {is_last} from ({scope} {order} limit {length}) first"
        found = await fetch(rows, f"(is_last or {test})", *more, also=", is_last")
        return (found[:-1], False) if found and found[-1]["is_last"] else (found, True)

    source = f"select * from perdure.{listing.table} where {where}"
    walk = f"{source} and {within or listing.walks}"
    if within or search is None:
        return await fetch(walk, search.test if search else "true")
    length = WALK_ROWS * max(rows_max // 50, 1)
    for longer in (False, True):
        rows, is_settled = await among_first(length * 10 if longer else length, walk, search.test)
        if is_settled:
            return rows
        # If the walk met no match, any that there are lie together further on, and another would not help.
        most = FEW if rows and not longer else None
        keys = await search.candidates(most)
        if most is None or len(keys) < most:
            break
    candidates = f"{source} and {listing.of_sessions.format(f'${len(where.arguments) + 1}')}"
    # Most candidates match, and picking the first few is far quicker than sorting and testing them all.
    rows, is_settled = await among_first(length, candidates, search.test, keys)
    return rows if is_settled else await fetch(candidates, search.test, keys)


def session_search(database: Database, where: Conditions, tenant: str, text: str) -> Search:
    """Text in a session's title or id, or words that are all in its messages."""
    terms = terms_of(text)
    has_words = " and ".join([_HAS_WORD] * len(terms)) or "false"
    ways = [substring_query(text), *([all_of(terms)] if terms else [])]
    if len(terms) > 1:  # The words may be in different parts.
        ways.append(all_of([tagged("continued"), any_of(terms)]))
    query = all_of([tagged("tenant", tenant), any_of(ways)])

    async def candidates(most: int | None) -> list[int]:
        return list((await database.fetch(_SESSIONS, most, query, tenant, as_column(text)))[0][0])

    return Search(where.bind(f"({_IN_TITLE} or {has_words})", text, *terms), candidates)


def request_search(database: Database, test: str, query: str, *, with_unindexed: bool = False) -> Search:
    """`query` matches the history of all requests that pass `test`, unless they are not indexed yet."""

    async def candidates(most: int | None) -> list[int]:
        return list((await database.fetch(_REQUESTS, most, query, with_unindexed))[0][0])

    return Search(test, candidates)
