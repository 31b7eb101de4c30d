"""The delay between a model server sending a delta and a viewer having it, in three processes."""

import asyncio
import contextlib
import itertools
import time
from statistics import median

from tests.benchmarks.figures import Figure, p99
from tests.benchmarks.helpers import DELTAS_PER_S
from tests.benchmarks.stage import cpu_s

DELAY_LIMIT_MS = 50
RAMP_S = 2.0  # Sessions start evenly over this long. Deltas count from the first on.
LADDER = (150, 200, 250, 300, 400, 500, 600, 800)

_ids = (f"stream-{number}" for number in itertools.count())


def talker_table(port):
    return f'[agents.talks]\nmodel = "openai:scripted"\nbase_url = "http://127.0.0.1:{port}/v1"\n'


async def streaming(stage):
    """Many sessions that stream, with a viewer on each; then one session with many viewers."""
    sessions, goal, viewers, seconds, rounds = stage.size((100, 400, 200, 6, 3), (3, 4, 3, 0.2, 1))
    async with _talking(stage) as (daemon, client):

        async def measure(count):
            """Each round's p99, and the daemon's CPU for a delta, with the runs' starts and ends.

            A daemon that lags joins deltas, so its CPU means little unless the delay is within the limit.
            """
            delays, costs = [], []
            for _ in range(rounds):
                spent_s = cpu_s(daemon.process.pid)
                delays.append(await _many_sessions(client, count, seconds))
                costs.append((cpu_s(daemon.process.pid) - spent_s) * 1e6 / (count * seconds * DELTAS_PER_S))
            return delays, costs

        many, cpu_us = await measure(sessions)
        watched = [await _many_viewers(client, viewers, seconds) for _ in range(rounds)]
        at_goal, cpu_at_goal_us = await measure(goal)
        most = sessions if median(many) < DELAY_LIMIT_MS else 0
        for more in stage.size(LADDER, ()) if most else ():
            if median(at_goal if more == goal else (await measure(more))[0]) >= DELAY_LIMIT_MS:
                break
            most = more
    limit = "under", DELAY_LIMIT_MS
    return [
        Figure(f"{sessions} sessions streaming: p99 delay of a delta", many, "ms", limit),
        Figure(f"{sessions} sessions streaming: the daemon's CPU", cpu_us, "µs a delta"),
        Figure(f"{goal} sessions streaming: p99 delay of a delta", at_goal, "ms", limit),
        Figure(f"{goal} sessions streaming: the daemon's CPU", cpu_at_goal_us, "µs a delta", ("under", 80)),
        Figure("Most sessions streaming within that delay", [most], "", ("at least", goal)),
        Figure(f"{viewers} viewers of one session: p99 delay at the worst", watched, "ms", limit),
    ]


@contextlib.asynccontextmanager
async def _talking(stage):
    with (
        stage.database() as url,
        stage.helper("http") as port,
        stage.daemon(url, talker_table(port)) as daemon,
    ):
        async with daemon.client() as client:
            await client.send("1", agent="talks")  # The first call imports the model's SDK.
            yield daemon, client


async def _many_sessions(client, count, seconds):
    deltas = round(seconds * DELTAS_PER_S)

    async def talk(index):
        await asyncio.sleep(min(RAMP_S, seconds) * index / count)
        return await delays_ms(client.run(str(deltas), session=next(_ids), agent="talks"), deltas)

    return p99([delay for delays in await asyncio.gather(*map(talk, range(count))) for delay in delays])


async def _many_viewers(client, count, seconds):
    session, deltas = next(_ids), round(seconds * DELTAS_PER_S)
    await client.send("1", session=session, agent="talks")
    last_seq = (await client.log(session))[-1].seq
    async with contextlib.AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(client.watch(session, last_seq - 1)) for _ in range(count)]
        await asyncio.gather(*map(anext, streams))
        watching = asyncio.gather(*(delays_ms(stream, deltas) for stream in streams))
        await client.start(str(deltas), session=session)
        return max(map(p99, await watching))


async def delays_ms(stream, expected):
    """The text of each delta is the time at which it was sent, by a clock that all processes share."""
    delays = []
    async with stream:
        async for item in stream:
            if item.type == "text_delta":
                delays += [(time.monotonic() - float(sent)) * 1000 for sent in item.text.split()]
            elif item.type == "done":
                break
    assert len(delays) == expected, f"a viewer had {len(delays)} of {expected} deltas"
    return delays
