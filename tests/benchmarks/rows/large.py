"""A database with a long past: what the common reads cost, and how soon a daemon is ready on it."""

import contextlib
import json
import time
from types import SimpleNamespace

import asyncpg

from perdure.storage import Database
from perdure.storage.queries.listings import list_sessions
from perdure.storage.queries.requests import RequestFilter, pending_requests
from perdure.storage.reads import read_rows
from perdure.storage.replicas.positions import positions
from perdure.storage.replicas.replica import Replica
from tests.benchmarks.figures import Figure
from tests.benchmarks.rows.parking import park
from tests.benchmarks.stage import take_steps

PAGE = 50
DUE_AGENT = "elsewhere"  # No daemon has it, so its sessions stay due.

# One in ten copies waits for a person, and one in a hundred is due. Each has the whole log of `finished`.
_COPY = f"""
create temporary table copies as
select nextval('perdure.session_keys') as key, n, n % 10 = 0 as asks, n % 100 = 1 as due
from generate_series(1, {{count}}) n;

insert into perdure.sessions ({{columns}}, key, id, agent, running, pending, wake_at, active_at, indexed_at)
select {{columns}}, c.key, 'copy-' || n, case when due then '{DUE_AGENT}' else agent end, asks or due,
    asks::int, case when due then now() end, active_at - n * interval '1 s', active_at - n * interval '1 s'
from copies c, perdure.sessions where id = 'finished';

insert into perdure.events (tenant, session_key, seq, kind, time, body, abridged)
select e.tenant, c.key, seq, kind, time, body, abridged
from copies c, lateral (
    select * from perdure.events
    where session_key = (select key from perdure.sessions where id = 'finished') and c.n > 0
        and tenant = 'default' offset 0) e;

insert into perdure.requests (tenant, session_key, seq, id, time, body)
select tenant, c.key, (select head from perdure.sessions where id = 'finished'), 'copy-' || n,
    time - n * interval '1 s', body
from copies c, perdure.requests where asks;

analyze
"""
_SET_BY_COPY = ("key", "id", "agent", "running", "pending", "wake_at", "active_at", "indexed_at")
_OTHER_COLUMNS = """
select string_agg(column_name, ', ') from information_schema.columns
where (table_schema, table_name, is_generated) = ('perdure', 'sessions', 'NEVER')
    and column_name <> all($1::text[])
"""


async def large(stage):
    """List, inbox, attach and claim among 100,000 sessions and 5 million events; and start-up."""
    count, tries = stage.size((100_000, 19), (300, 1))
    with stage.database() as url:
        with stage.daemon(url) as daemon:
            async with daemon.client() as client:
                await fill(client, url, count)
                times = await _time_calls(client, url, count, tries)
            starts = [_time_start(daemon) for _ in range(stage.size(3, 1))]
        events, found = stage.value("select count(*) from perdure.events", url), await plans(url)
    title = f"{count:,} sessions, {events / 1e6:.2g} million events"
    return [
        *(Figure(f"{title}: {name}", samples, "ms", ("under", 20)) for name, samples in times.items()),
        Figure(f"{title}: most rows that a scan reads", [max(scan.rows for scan in found)]),
        Figure(f"{title}: scans without an index", [sum(not s.index for s in found)], "", ("at most", 0)),
        Figure(f"{title}: `perdure serve` ready", starts, "s", ("under", 2)),
    ]


async def embedded(stage):
    """Start-up with every default: the embedded Postgres, on existing data, and the web console."""
    with stage.daemon(None, web="127.0.0.1:0") as daemon:
        async with daemon.client() as client:
            await take_steps(client, "earlier", 10)
        starts = [_time_start(daemon) for _ in range(stage.size(5, 1))]
    return [Figure("`perdure serve` ready, with its own Postgres and the console", starts, "s", ("under", 2))]


async def fill(client, url, count):
    """Copy one real session of about 50 events, and one real request, many times over."""
    await take_steps(client, "finished", 5)
    await park(client, 1, "asking")
    connection = await asyncpg.connect(url)
    await connection.execute(_COPY.format(count=count, columns=await other_columns(connection, _SET_BY_COPY)))
    await connection.close()


async def other_columns(connection, these):
    return await connection.fetchval(_OTHER_COLUMNS, these)


async def _time_calls(client, url, count, tries):
    ids = (f"copy-{number}" for number in range(2, count, 100))

    async def attach():
        assert len([event async for event in client.watch(next(ids), until_idle=True)]) >= 50

    async with await Database.connect(url) as database, Replica(database) as replica:

        async def claim():
            assert await replica.claim([DUE_AGENT], PAGE // 2)

        calls = {
            "list": lambda: client.sessions_page(page_size=PAGE),
            "inbox": lambda: client.approvals_page(page_size=PAGE),
            "attach": attach,
            "claim": claim,
        }
        return {name: [await time_ms(call) for _ in range(tries)] for name, call in calls.items()}


async def time_ms(call):
    began = time.perf_counter()
    await call()
    return (time.perf_counter() - began) * 1000


def _time_start(daemon):
    daemon.stop()
    began = time.perf_counter()
    daemon.start()
    return time.perf_counter() - began


async def plans(url):
    """Every table scan that the daemon's own statements make."""
    async with await Database.connect(url) as database, Replica(database) as replica:
        with explaining(database) as scans:
            for filters in (
                {},
                {"agent": "asks"},
                {"status": "waiting"},
                {"parent": ""},
                {"parent": "copy-2"},
            ):
                await list_sessions(database, "default", page_size=PAGE, **filters)
            for filters in ({}, {"session": "copy-10"}):
                await pending_requests(database, "default", RequestFilter(**filters), PAGE)
            await positions(database, [("default", "copy-2")])
            await read_rows(database, "default", "copy-2")
            await replica.claim([DUE_AGENT], PAGE)
    return scans


@contextlib.contextmanager
def explaining(database, *, run_too=False):
    """Collect the scans of each statement. Unless it is to be `run_too`, its caller gets no rows."""
    scans, run = [], database.run
    database.run = lambda work, **_: run(lambda connection: work(_Explaining(connection, scans, run_too)))
    try:
        yield scans
    finally:
        database.run = run


class _Explaining:
    """Stands in for a connection, and notes how each statement is run."""

    def __init__(self, connection, scans, run_too):
        self._connection, self._scans, self._run_too = connection, scans, run_too

    async def fetch(self, sql, *arguments):
        ((explained,),) = await self._connection.fetch(f"explain (analyze, format json) {sql}", *arguments)
        nodes = [json.loads(explained)[0]["Plan"]]
        for node in nodes:
            nodes += node.get("Plans", ())
            if "Scan" in node["Node Type"] and node.get("Relation Name", "replicas") != "replicas":
                rows = (node["Actual Rows"] + node.get("Rows Removed by Filter", 0)) * node["Actual Loops"]
                index = node["Node Type"] != "Seq Scan"
                self._scans.append(SimpleNamespace(sql=sql, arguments=arguments, index=index, rows=rows))
        return await self._connection.fetch(sql, *arguments) if self._run_too else []
