"""A daemon at rest, under ten minutes of everything at once, and at rest again."""

import asyncio
import contextlib
import itertools
import time
from statistics import median

from tests.benchmarks.figures import Figure
from tests.benchmarks.rows.streaming import delays_ms, talker_table
from tests.benchmarks.stage import cpu_s, resident_mb, take_steps

PAUSE_S = 0.2  # Between one user's jobs.


async def soak(stage):
    """Ten minutes of mixed load, with the idle daemon's memory and CPU before and after."""
    load_s, idle_s = stage.size((600, 10), (1, 0.2))
    with (
        stage.database() as url,
        stage.helper("http") as port,
        stage.daemon(url, talker_table(port), web="127.0.0.1:0") as daemon,
    ):
        pid = daemon.restart().process.pid  # Only the very first start loads the migration tools.
        before = await _at_rest("Idle", pid, idle_s)
        async with daemon.client() as client, asyncio.TaskGroup() as group:
            until = time.monotonic() + load_s
            users = [group.create_task(_use(client, job, f"{job.__name__}{n}", until)) for job, n in _USERS]
            memory = []
            for _ in range(100):
                await asyncio.sleep(load_s / 100)
                memory.append(resident_mb(pid))
        after = await _at_rest("Idle after that load", pid, idle_s)
    jobs, growth = sum(user.result() for user in users), median(memory[-10:]) / median(memory[10:20])
    return [
        *before,
        Figure("Mixed load: jobs done", [jobs]),
        Figure("Mixed load: memory in the last tenth", [growth], "× the second tenth", ("at most", 1.05)),
        *after,
    ]


async def _at_rest(title, pid, seconds):
    await asyncio.sleep(seconds / 5)
    spent_s = cpu_s(pid)
    await asyncio.sleep(seconds)
    return [
        Figure(f"{title}: memory", [resident_mb(pid)], "MB", ("under", 150)),
        Figure(f"{title}: CPU", [(cpu_s(pid) - spent_s) / seconds * 100], "% of a core", ("under", 1)),
    ]


async def _use(client, job, user, until):
    for done in itertools.count(1):
        await job(client, f"{user}-{done}")
        if time.monotonic() > until:
            return done
        await asyncio.sleep(PAUSE_S)


async def work(client, session):
    await take_steps(client, session, 10)


async def talk(client, session):
    await delays_ms(client.run("25", session=session, agent="talks"), 25)


async def approve(client, session):
    async for event in client.run(f"{session} 2", session=session, agent="asks"):
        if event.type == "approval_request":
            await client.approve(event.id)


async def cancel(client, session):
    async with client.run("1000", session=session, agent="talks") as run:
        async for item in run:
            if item.type == "text_delta":
                break
    await client.cancel(session)


async def browse(client, session):
    await take_steps(client, session, 3)
    await client.sessions_page()
    await client.fork(session, 10)
    async with contextlib.aclosing(client.watch_approvals()) as inbox:
        await anext(inbox)
    await client.delete(session)


_USERS = [
    (job, n)
    for job, users in {work: 8, talk: 20, approve: 4, cancel: 2, browse: 1}.items()
    for n in range(users)
]
