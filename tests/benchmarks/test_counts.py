"""What a step, a parked session and a listing cost, in counts. Times are for `make bench`."""

import asyncio
import cProfile
import gc
import pstats
from dataclasses import replace

import pytest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanProcessor

from perdure.server.observability.light_spans import LightTracerProvider
from perdure.server.observability.span_encoding import SpanEncoder
from perdure.storage import PostgresCheckpointer
from perdure.storage.queries.matching import FEW
from perdure.telemetry import Tracing
from tests.benchmarks import agents
from tests.benchmarks.rows import large, parking, search
from tests.benchmarks.stage import Stage, take_steps
from tests.support.daemon import eventually

EVENT_COMMITS = """
select count(distinct e.xmin::text) from perdure.events e join perdure.sessions s on s.key = e.session_key
where s.id like $1
"""
# A row's header, its place in its page, and its entry in the primary key, with that index's free space.
STORED_BYTES = """
select (select sum(pg_column_size(e.*) + 56) from perdure.events e)
     + (select sum(pg_column_size(data)) from perdure.snapshots)
"""


class CountingLog(PostgresCheckpointer):
    events_read = 0

    async def read(self, *arguments):
        events = await super().read(*arguments)
        self.events_read += len(events)
        return events


async def test_the_library_commits_twice_a_step_reads_nothing_back_and_stores_little(postgres, database_url):
    steps = 500
    async with await PostgresCheckpointer.connect(database_url) as connected:
        log = CountingLog(connected.database)
        agent = replace(agents.steps, checkpointer=log)
        await agent.send(f"long {steps}", session="long", raises=True)
        assert log.events_read == 0
        assert postgres.query(EVENT_COMMITS, "long", url=database_url)[0][0] <= 2 * steps + 3
        assert postgres.query(STORED_BYTES, url=database_url)[0][0] / steps <= 2800

        assert (await agent.state(session="long")).seq > 9 * steps
        assert log.events_read < 2 * 9 * steps / 3, "a long session opens from its snapshot"

        await asyncio.gather(*(agent.send("many 10", session=f"many-{n}", raises=True) for n in range(50)))
        assert postgres.query(EVENT_COMMITS, "many-%", url=database_url)[0][0] / 500 < 0.5


class KeptSpans(SpanProcessor):
    def __init__(self):
        self.spans = []

    def on_end(self, span):
        self.spans.append(span)


async def python_calls(agent, session, then=lambda: None):
    """The calls a step of Python functions, ours and others', but for the event loop's own."""
    steps, profile = 50, cProfile.Profile(builtins=False)
    await agent.send("warm 2", session=f"warm-{session}", raises=True)
    gc.collect()
    with profile:
        await agent.send(f"counted {steps}", session=session, raises=True)
        then()
    stats = pstats.Stats(profile).stats.items()
    return sum(calls for (file, *_), (_, calls, *_) in stats if not _is_of_the_loop(file)) / steps


async def test_a_step_makes_few_calls_traced_or_not(database_url):
    """The limits are a tenth above what Python 3.11 counts. Raise one only for work that a step needs."""
    kept, resource = KeptSpans(), Resource({})
    tracing, encode = Tracing(LightTracerProvider(resource, kept)), SpanEncoder(resource)
    async with await PostgresCheckpointer.connect(database_url) as log:
        agent = replace(agents.steps, checkpointer=log)
        plain = await python_calls(agent, "plain")
        traced = await python_calls(
            replace(agent, middleware=[tracing]), "traced", lambda: encode(kept.spans)
        )
    assert plain <= 720
    assert len(kept.spans) > 5 * 50
    assert traced - plain <= 280


async def test_a_daemon_commits_as_seldom_parks_without_tasks_and_reads_by_index(
    postgres, database_url, tmp_path
):
    with Stage(postgres, tmp_path).daemon(database_url) as daemon:
        async with daemon.client() as client:
            await take_steps(client, "one", 20)
            assert postgres.query(EVENT_COMMITS, "one", url=database_url)[0][0] <= 2 * 20 + 3

            await large.fill(client, database_url, 2000)
            scans = await large.plans(database_url)
            assert len(scans) >= 10
            assert [scan for scan in scans if not scan.index or scan.rows > 2 * large.PAGE] == []

            idle = await parking.count_tasks(client)
            await parking.park(client, 100)
            await eventually(lambda: _has_at_most(client, idle))


@pytest.mark.system
async def test_every_search_and_page_reads_few_rows_and_by_an_index(database_url):
    await search.fill(database_url, 4 * FEW)
    scans = await search.plans(database_url)
    assert sum("words @@" in scan.sql for scan in scans) >= 20
    assert [scan for scan in scans if not scan.index or scan.rows > FEW] == []


async def _has_at_most(client, tasks):
    return await parking.count_tasks(client) <= tasks


def _is_of_the_loop(file):
    """How often the loop turns depends on timing."""
    return "/asyncio/" in file or file.endswith("selectors.py")
