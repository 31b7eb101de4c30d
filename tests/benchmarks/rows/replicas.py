"""What a step costs the one Postgres that several replicas share, and what its backends wait for."""

import asyncio
import contextlib
import os
import re
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

import asyncpg

from perdure.storage.search import indexing
from perdure.storage.usage import metering
from tests.benchmarks.figures import Comparison, Figure
from tests.benchmarks.race import event_commits
from tests.benchmarks.stage import cpu_s, take_steps
from tests.support.daemon import eventually

STEPS_A_RUN = 10
SAMPLE_EVERY_S = 0.02

_WAL_BYTES = "select pg_current_wal_lsn() - '0/0'"
_FSYNCS = "select wal_sync from pg_stat_wal"
_FSYNCS_SINCE_18 = "select sum(fsyncs) from pg_stat_io where object = 'wal'"
_BEHIND = f"""
select exists(select from perdure.sessions where {indexing.UNINDEXED} or {metering.UNMETERED})
"""
_BUSY = """
select case
    when wait_event is null then 'running, or waiting for a core'
    when wait_event ilike 'wal%' then 'waiting for the WAL'
    when wait_event_type in ('Lock', 'LWLock') then 'waiting for a lock'
    else 'waiting for something else' end
from pg_stat_activity
where datname = current_database() and state = 'active' and pid <> pg_backend_pid()
"""
# Indexing and metering each hold one of these, so all the replicas take turns at them.
_TURNS_HELD = """
select (classid::int8 << 32) + objid::int8 from pg_locks where locktype = 'advisory' and granted
    and (classid::int8 << 32) + objid::int8 = any($1::int8[])
"""
_TURNS = {
    int(re.search(r"\d+", sql)[0]): name
    for name, sql in (("indexing", indexing.TAKE_TURN), ("metering", metering.TAKE_TURN))
}
_STATES = (
    "running, or waiting for a core",
    "waiting for the WAL",
    "waiting for a lock",
    "waiting for something else",
)
_POSTGRES_CPU, _DAEMONS_CPU = ("Postgres's CPU", "ms a step"), ("The daemons' CPU", "ms a step")
_WAL, _SYNCS = ("WAL", "kB a step"), ("fsyncs of the WAL", "a step")


async def replicas(stage):
    """One, two and four replicas on one Postgres."""
    sessions, runs, rounds = stage.size((50, 400, 4), (2, 8, 1))
    cases = {
        "1 replica, 1 session": (1, 1, runs // 4),
        "1 replica": (1, sessions, runs),
        "2 replicas": (2, sessions, runs),
        "4 replicas": (4, sessions, runs),
    }
    measures = defaultdict(dict)
    for case, shape in cases.items():
        for measure, samples in (await _load(stage, *shape, rounds)).items():
            measures[measure][case] = samples
    return [*(Comparison(*measure, samples) for measure, samples in measures.items()), *_derived(measures)]


def _derived(measures):
    """What the costs of a step come to, where the cores are too few to show it."""

    def of(measure, case="4 replicas"):
        return median(measures[measure][case])

    rate = 1000 / of(_POSTGRES_CPU)
    held_ms = max(of(_held(name), "1 replica") for name in _TURNS.values())
    title = "Derived, for each core of Postgres"
    found = [
        Figure(f"{title}: steps a second", [rate]),
        Figure(f"{title}: busy replicas", [of(_DAEMONS_CPU) / of(_POSTGRES_CPU)]),
        Figure(f"{title}: WAL", [rate * of(_WAL) / 1000], "MB a second"),
        Figure(f"{title}: fsyncs a second", [rate * of(_SYNCS)]),
        Figure(
            f"{title}: steps a second if no commit is shared",
            [1000 / of(_POSTGRES_CPU, "1 replica, 1 session")],
        ),
    ]
    if held_ms:  # A tiny run may never be seen to hold one.
        found.append(
            Figure("Derived: steps a second that indexing and metering keep up with", [1000 / held_ms])
        )
    return found


def _held(name):
    return f"The lock for {name} is held", "ms a step"


async def _load(stage, count, sessions, runs, rounds):
    """The samples of each measure, from `count` replicas that each keep so many sessions running."""
    samples = defaultdict(list)
    with stage.database() as url:
        async with contextlib.AsyncExitStack() as stack:
            daemons = [stack.enter_context(stage.daemon(url)) for _ in range(count)]
            clients = [await stack.enter_async_context(daemon.client()) for daemon in daemons]
            watcher = await asyncpg.connect(url)
            stack.push_async_callback(watcher.close)
            fsyncs = _fsyncs(stage)
            for number in range(rounds + 1):  # The first warms up.
                ids = [f"round-{number}-{index}" for index in range(runs)]
                costs = await _round(stage, watcher, daemons, clients * sessions, ids)
                costs["Commits of events", "a step"] = (
                    event_commits(stage.postgres, url, ids) / runs / STEPS_A_RUN
                )
                for measure, value in costs.items() if number else ():
                    samples[measure].append(value)
        # A backend reports its fsyncs late, but at the latest when it ends.
        await eventually(
            lambda: stage.value(
                "select count(*) = 1 from pg_stat_activity where datname = current_database()", url
            )
        )
        samples[_SYNCS].append((_fsyncs(stage) - fsyncs) / ((rounds + 1) * runs * STEPS_A_RUN))
    return samples


async def _round(stage, watcher, daemons, clients, ids):
    def spent():
        postgres_s = _tree_cpu_s(stage.postgres.embedded.pid) - cpu_s(watcher.get_server_pid())
        return postgres_s, sum(cpu_s(daemon.process.pid) for daemon in daemons)

    async def keep_running(client):
        for session in waiting:
            await take_steps(client, session, STEPS_A_RUN)

    async def caught_up():
        return not await watcher.fetchval(_BEHIND)

    async def work():
        await asyncio.gather(*map(keep_running, clients))
        return time.perf_counter() - began

    steps, waiting, seen = len(ids) * STEPS_A_RUN, iter(ids), Counter()
    wal_bytes, before, began = await watcher.fetchval(_WAL_BYTES), spent(), time.perf_counter()
    working = asyncio.ensure_future(work())
    looks = 0
    # What is left to index and meter is part of the cost, though not of the time.
    async with asyncio.timeout(300):
        while not (working.done() and await caught_up()):
            seen.update(state for (state,) in await watcher.fetch(_BUSY))
            seen.update(_TURNS[key] for (key,) in await watcher.fetch(_TURNS_HELD, list(_TURNS)))
            looks += 1
            await asyncio.sleep(SAMPLE_EVERY_S)
    ms_a_look = (time.perf_counter() - began) * 1000 / looks
    postgres_s, daemons_s = (now - then for now, then in zip(spent(), before, strict=True))
    return {
        ("Throughput", "steps a second"): steps / working.result(),
        _DAEMONS_CPU: daemons_s * 1000 / steps,
        _POSTGRES_CPU: postgres_s * 1000 / steps,
        _WAL: float(await watcher.fetchval(_WAL_BYTES) - wal_bytes) / 1000 / steps,
        **{(f"Backends {state}", "ms a step"): seen[state] * ms_a_look / steps for state in _STATES},
        **{_held(name): seen[name] * ms_a_look / steps for name in _TURNS.values()},
    }


def _fsyncs(stage):
    return float(
        stage.value(_FSYNCS if int(stage.value("show server_version_num")) < 180_000 else _FSYNCS_SINCE_18)
    )


def _tree_cpu_s(pid):
    """The CPU time of a process and its children, living and ended: autovacuum's workers come and go."""
    ticks = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = stat.read_text().rpartition(")")[2].split()
            if pid in (int(stat.parent.name), int(fields[1])):
                ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")
