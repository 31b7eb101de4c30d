"""Choosing how a search is run.

Results come in order of time, which a GIN index does not know. So it is first asked whether few sessions
match. If so, those are sorted. If many do, the listing walks its own index and soon fills a page. Postgres
cannot be left to choose, since it knows nothing of rare words and keeps one plan for all.
"""

from perdure.storage.commits.projection import as_column
from perdure.storage.database import Database
from perdure.storage.queries.paging import Conditions
from perdure.storage.search.indexing import UNINDEXED
from perdure.storage.search.words import all_of, any_of, substring_query, tagged, terms_of

FEW = 2_000

_IN_TITLE = "strpos(lower(title || ' ' || id), lower({})) > 0"
# The function, unlike the operator `@@`, cannot be answered from the GIN index.
_HAS_WORD = """(select true from perdure.session_words
    where session_key = key and part > 0 and ts_match_vq(words, {}::text::tsquery) limit 1) is not null"""
_SESSIONS = f"""
select array(
    select session_key from perdure.session_words where words @@ $1::text::tsquery union all
    select key from perdure.sessions where {UNINDEXED} and tenant || '' = $2 and {_IN_TITLE.format("$3")}
    limit {FEW + 1})
"""
_REQUESTS = f"""
select array(
    select session_key from perdure.request_history where words @@ $1::text::tsquery union all
    select key from perdure.sessions where $2 and {UNINDEXED} and pending > 0
    limit {FEW + 1})
"""


async def match_sessions(database: Database, where: Conditions, tenant: str, search: str) -> list[int] | None:
    """Add the search to `where`. Return the keys of the only sessions that can match, if they are few."""
    terms = terms_of(search)
    has_words = " and ".join([_HAS_WORD] * len(terms)) or "false"
    where.add(f"({_IN_TITLE} or {has_words})", search, *terms)
    ways = [substring_query(search), *([all_of(terms)] if terms else [])]
    if len(terms) > 1:  # The words may be in different parts.
        ways.append(all_of([tagged("continued"), any_of(terms)]))
    query = all_of([tagged("tenant", tenant), any_of(ways)])
    return _if_few((await database.fetch(_SESSIONS, query, tenant, as_column(search)))[0][0])


async def match_requests(database: Database, query: str, *, with_unindexed: bool = False) -> list[int] | None:
    """The keys of the only sessions whose requests can match `query`, if they are few."""
    return _if_few((await database.fetch(_REQUESTS, query, with_unindexed))[0][0])


def _if_few(keys: list[int]) -> list[int] | None:
    return keys if len(keys) <= FEW else None
