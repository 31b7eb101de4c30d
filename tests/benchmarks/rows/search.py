"""A busy approval desk: what a search or a page costs, for rare words and for common ones."""

import functools
import time
from statistics import median

import asyncpg

from perdure.kernel import events as e
from perdure.storage import Database, PostgresCheckpointer
from perdure.storage.queries.decisions import DecisionFilter, list_decisions
from perdure.storage.queries.listings import list_sessions
from perdure.storage.queries.requests import Reader, RequestFilter, pending_requests
from perdure.storage.search.indexing import index_all
from tests.benchmarks.figures import Figure
from tests.benchmarks.rows.large import PAGE, explaining, other_columns, time_ms

WAITS_ONE_IN = 5

_REQUEST = e.ApprovalRequest(
    "s.2",
    "call00001",
    "refund",
    '{"order":4711,"amount":640,"reason":"The parcel came with its lid broken. There is a photo."}',
    preamble="The order is within the return period, so I will refund it in full and tell the customer.",
    rules=(e.MatchedRule("large-refunds", "Refunds over 500 need a person."),),
)
_DECISION = (
    e.ApprovalResolved("s.2", "call00001", "allow", by="ann"),
    e.ToolCallStart("call00001"),
    e.ToolResult("call00001", "refund", "refunded"),
)

# Session n is n seconds old, has one decision, and may have a request waiting. All have "parcel" and their
# number. "fortieth" is in just too many to sort, and "sixtieth" in nearly as many as are sorted. The other
# words are drawn from 50,000, the k-th with a chance that falls as 1/k. The logs are not copied, as no search
# reads them.
_COPY = f"""
select setseed(0);
set maintenance_work_mem = '256MB';
create function pg_temp.drawn(count int) returns text[] volatile language sql as $$
    select array_agg(translate(to_hex(exp(random() * ln(50000))::int + 65536), '0123456789', 'ghijklmnop'))
    from generate_series(1, count) $$;

create temporary table copies as
select nextval('perdure.session_keys') as key, n, n % {WAITS_ONE_IN} = 0 as asks, 'copy-' || n as id,
    now() - n * interval '1 s' as time,
    'where is parcel ' || n || ' ' || array_to_string(pg_temp.drawn(4), ' ') as title,
    case when n % 1000 = 0 then 'seldom' else 'asks' end as agent,
    case when n % 1000 = 5 then 'wire' else 'refund' end as tool,
    case when n % 1000 = 5 then 'zoe' else 'ann' end as approver,
    array['where', 'parcel', n::text] || case when n % 40 = 0 then array['fortieth'] end
        || case when n % 60 = 0 then array['sixtieth'] end
        || case when n > {{count}} * 0.9 then array['bygone'] end as words
from generate_series(1, {{count}}) n;

insert into perdure.sessions (
    {{columns}}, key, id, agent, title, running, pending, stop_reason, active_at, indexed_at)
select {{columns}}, c.key, c.id, c.agent, c.title, asks, asks::int,
    case when n % 1000 = 1 then 'error' else 'stop' end, time, time
from copies c, perdure.sessions s where s.id = 'decided';

insert into perdure.session_words
select key, part, array_to_tsvector('=tenant:default'::text || lexemes) from copies, lateral (values
    (0, array(select '#' || substr(title || ' ' || id, at, 3)
              from generate_series(1, length(title || id) + 1) at)),
    (1, words || pg_temp.drawn(40))) parts(part, lexemes);

insert into perdure.request_history (session_key, seq, tenant, decided_at, unfinished, words, body)
select key, h.seq + (not decided)::int * 100, tenant, case when decided then time end, unfinished,
    array_to_tsvector(c.words || pg_temp.drawn(20)
        || array['=kind:approval', '=agent:' || agent, '=tool:' || tool]
        || case when decided then array['=decided:default', '=decision:allow', '=by:' || approver]
                else array['=open:default', case when n % 100 = 0 then '=for:' else '=for:finance' end] end),
    body
from copies c, perdure.request_history h where decided or asks;

insert into perdure.requests (tenant, session_key, seq, id, time, body)
select tenant, key, seq + 100, c.id, c.time, body from copies c, perdure.requests where asks
"""
_SET_BY_COPY = ("key", "id", "agent", "title", "running", "pending", "stop_reason", "active_at", "indexed_at")
_GIN_INDEXES = "select indexname, indexdef from pg_indexes where indexname like '%search'"
_WORDS = {
    "a word in all": "parcel",
    "three words in all": "parcel where par",
    "a word in 1 of 40": "fortieth",
    "a word in 1 of 60": "sixtieth",
    "a word in all and one in 1 of 60": "parcel sixtieth",
    "a word in the oldest tenth": "bygone",
    "a word in one": "205",
    "a word in none": "zeppelin",
}
_SEARCHES = {name: {"search": text} for name, text in _WORDS.items()}
SESSIONS = {"a page": {}, "failed": {"status": "failed"}, "part of an id": {"search": "py-205"}, **_SEARCHES}
WAITING = {"a page": {}, "a rare agent": {"agent": "seldom"}, "a rare tool": {"tool": "wire"}, **_SEARCHES}
DECIDED = {"a page": {}, "a rare approver": {"by": "zoe"}, "a common approver": {"by": "ann"}, **_SEARCHES}


async def search(stage):
    """Searches and pages with 20,000 requests waiting, 100,000 decided and 100,000 sessions."""
    (count, tries), figures = stage.size((100_000, 19), (300, 1)), []
    with stage.database() as url:
        await fill(url, count)
        with stage.daemon(url) as daemon:
            async with daemon.client() as client:
                async for title, calls in _calls(client, count):
                    times = {
                        name: [await time_ms(call) for _ in range(tries)] for name, call in calls.items()
                    }
                    slowest = max(times, key=lambda name: median(times[name]))
                    shown = {name: times[name] for name in ("a page", "a word in all", "a word in one")}
                    shown[f"the slowest of {len(times)} cases ({slowest})"] = times[slowest]
                    figures += [
                        Figure(f"{title}: {name}", it, "ms", ("under", 50)) for name, it in shown.items()
                    ]
        unindexed = sum(not scan.index for scan in await plans(url))
    return [*figures, Figure("Searches: scans without an index", [unindexed], "", ("at most", 0))]


async def fill(url, count):
    """Copy one decided request and one that waits many times over, with words drawn for each copy."""
    async with await PostgresCheckpointer.connect(url) as log:
        await log.append("decided", [e.SessionCreated("asks"), _REQUEST, *_DECISION])
        await log.append("waiting", [e.SessionCreated("asks"), _REQUEST])
        await index_all(log.database)
    connection = await asyncpg.connect(url)
    indexes = await connection.fetch(_GIN_INDEXES)
    columns = await other_columns(connection, _SET_BY_COPY)
    steps = [f"drop index perdure.{name}" for name, _ in indexes]  # Building them afterwards is far quicker.
    steps.append(_COPY.format(count=count, columns=columns))
    await connection.execute(";".join([*steps, *(definition for _, definition in indexes)]))
    await connection.execute("vacuum analyze")
    await connection.close()


async def _calls(client, count):
    waiting = functools.partial(client.approvals_page, answerable_first=True)
    long_ago = time.time() - count * 0.9
    for title, read, cases in (
        (f"{count:,} sessions", client.sessions_page, SESSIONS),
        (
            f"{count // WAITS_ONE_IN:,} waiting",
            waiting,
            WAITING | {"by age": {"asked_after": time.time() - 3600}},
        ),
        (f"{count:,} decided", client.decisions_page, DECIDED | {"by date": {"until": long_ago}}),
    ):
        token = ""
        for _ in range(10):
            token = (await read(page_size=count // 110, page_token=token)).next_page_token
        cases = cases | {"a later page": {"page_token": token}}
        yield title, {name: functools.partial(read, page_size=PAGE, **it) for name, it in cases.items()}


async def plans(url):
    """Every table scan that the searches make, and the indexer's look for work."""
    async with await Database.connect(url) as database:
        with explaining(database, run_too=True) as scans:
            for filters in SESSIONS.values():
                await list_sessions(database, "default", page_size=PAGE, **filters)
            for filters in WAITING.values():
                reader = Reader("ann", ("finance",), approves=True)
                await pending_requests(database, "default", RequestFilter(**filters), PAGE, reader=reader)
            for filters in DECIDED.values():
                await list_decisions(database, "default", DecisionFilter(**filters), PAGE)
            await index_all(database)
    return scans
