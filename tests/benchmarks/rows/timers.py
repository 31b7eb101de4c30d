"""Sessions that sleep cost nothing, wake on time, and do not crowd out others when they wake together."""

import asyncio
import itertools
import time
from statistics import median

from tests.benchmarks.figures import Figure, p99
from tests.benchmarks.rows.parking import SENDERS
from tests.benchmarks.stage import cpu_s, resident_mb, take_steps

_BACKENDS = "select array_agg(pid) from pg_stat_activity where datname = current_database()"
_ASLEEP = "select count(*) from perdure.sessions where wake_at > now() and owner is null"
_ANY_DUE = "select exists (select from perdure.sessions where wake_at <= now())"
_YEAR_S = 365 * 86_400
_TIMER_GAP_S = 0.1


async def timers(stage):
    """100,000 sleeping sessions: memory, idle CPU, how late a timer is, and 10,000 that fall due together."""
    count, timed, crowd, idle_s = stage.size((100_000, 300, 10_000, 30), (20, 3, 20, 0.2))
    with stage.database() as url, stage.daemon(url) as daemon:
        async with daemon.client() as client:
            await _lateness_ms(client, "warm-up", 3)
            idle_mb, idle_cpu = (
                resident_mb(daemon.process.pid),
                await _cpu_percent(stage, url, daemon, idle_s),
            )
            began = time.time()
            await _put_to_sleep(stage, url, client, "asleep", count, began + _YEAR_S)
            each_s = (time.time() - began) / count
            asleep_cpu, asleep_mb = (
                await _cpu_percent(stage, url, daemon, idle_s),
                resident_mb(daemon.process.pid),
            )
            late_ms = await _lateness_ms(client, "timed", timed)

            alone_ms = [await _run_ms(client, f"alone-{number}") for number in range(timed)]
            due = time.time() + 1.5 * each_s * crowd + 2
            await _put_to_sleep(stage, url, client, "crowd", crowd, due, already=count)
            await asyncio.sleep(due - time.time())
            beside_ms = await _runs_while_due(stage, url, client)
            drained_s = time.time() - due
    title, together = f"{count:,} sleeping sessions", f"{crowd:,} timers due together"
    return [
        Figure(f"{title}: memory more than idle", [asleep_mb - idle_mb], "MB", ("under", 20)),
        Figure(
            f"{title}: CPU more than idle, with Postgres's",
            [asleep_cpu - idle_cpu],
            "% of a core",
            ("under", 0.5),
        ),
        Figure(f"{title}: p99 from a deadline to its tool", [p99(late_ms)], "ms", ("under", 100)),
        Figure(f"{together}: all their runs ended", [drained_s], "s"),
        Figure(f"{together}: another run, median", [median(beside_ms) / median(alone_ms)], "× alone"),
        Figure(f"{together}: another run, p99", [p99(beside_ms)], "ms", ("under", 1000)),
    ]


async def _put_to_sleep(stage, url, client, name, count, until, already=0):
    ids = iter([f"{name}-{number}" for number in range(count)])

    async def send():
        for session in ids:
            await client.start(f"{until} 1", session=session, agent="sleeps")

    await asyncio.gather(*(send() for _ in range(SENDERS)))
    while stage.value(_ASLEEP, url) < already + count:
        assert time.time() < until, "they fell due before all of them were asleep"
        await asyncio.sleep(0.2)


async def _cpu_percent(stage, url, daemon, seconds):
    await asyncio.sleep(seconds / 3)  # For what the work before has left to do.
    before = {pid: cpu_s(pid) for pid in (daemon.process.pid, *stage.value(_BACKENDS, url))}
    await asyncio.sleep(seconds)
    return 100 * sum(max(cpu_s(pid) - spent, 0) for pid, spent in before.items()) / seconds


async def _lateness_ms(client, name, count):
    """All are asleep before the first is due, and nobody watches them until the last has been."""
    first = time.time() + 1 + count / 100
    deadlines = {f"{name}-{number}": first + number * _TIMER_GAP_S for number in range(count)}
    for session, deadline in deadlines.items():
        await client.start(f"{deadline} 1", session=session, agent="sleeps")
    await asyncio.sleep(first + count * _TIMER_GAP_S - time.time())
    return [
        (float(event.content) - deadline) * 1000
        for session, deadline in deadlines.items()
        async for event in client.watch(session, until_idle=True)
        if event.type == "tool_result"
    ]


async def _run_ms(client, session):
    began = time.perf_counter()
    await take_steps(client, session, 1)
    return (time.perf_counter() - began) * 1000


async def _runs_while_due(stage, url, client):
    times_ms = []
    for number in itertools.count():
        times_ms.append(await _run_ms(client, f"beside-{number}"))
        await asyncio.sleep(0.1)
        if not stage.value(_ANY_DUE, url):
            return times_ms
