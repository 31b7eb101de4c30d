"""Sessions that wait for a person cost nothing while they wait."""

import asyncio
import random
import time

from tests.benchmarks.figures import Figure, p99
from tests.benchmarks.stage import resident_mb

SENDERS = 50


async def parking(stage):
    """10,000 sessions parked on approvals: tasks, memory, and the time from an answer to its tool."""
    count, answers = stage.size((10_000, 300), (20, 3))
    with stage.database() as url, stage.daemon(url) as daemon:
        async with daemon.client() as client:
            idle_tasks, idle_mb = await count_tasks(client), resident_mb(daemon.process.pid)
            pending = await park(client, count)
            parked_tasks, parked_mb = await count_tasks(client), resident_mb(daemon.process.pid)
            delays = [await answer_to_tool_ms(client, request) for request in random.sample(pending, answers)]
    title = f"{count:,} parked sessions"
    return [
        Figure(f"{title}: tasks more than idle", [parked_tasks - idle_tasks], "", ("under", 10)),
        Figure(f"{title}: memory more than idle", [parked_mb - idle_mb], "MB", ("under", 20)),
        Figure(f"{title}: p99 from an answer to its tool", [p99(delays)], "ms", ("under", 50)),
    ]


async def park(client, count, name="parked"):
    """Park `count` sessions, and return their requests."""
    ids = iter([f"{name}-{number}" for number in range(count)])

    async def send():
        for session in ids:
            await client.start(f"{session} 1", session=session, agent="asks")

    await asyncio.gather(*(send() for _ in range(SENDERS)))
    async with asyncio.timeout(300):
        while len(pending := await client.approvals(agent="asks")) < count:
            await asyncio.sleep(0.2)
    return pending


async def count_tasks(client):
    results = [
        event async for event in client.run("- 1", agent="counts_tasks") if event.type == "tool_result"
    ]
    return int(results[0].content)


async def answer_to_tool_ms(client, request):
    began = time.monotonic()
    seq = await client.approve(request.id)
    events = [event async for event in client.watch(request.session, seq, until_idle=True)]
    (started,) = [float(event.content) for event in events if event.type == "tool_result"]
    return (started - began) * 1000
