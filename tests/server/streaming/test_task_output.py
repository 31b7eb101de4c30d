"""Following a task's live output."""

import asyncio
from types import SimpleNamespace

import pytest

from perdure.kernel.interfaces.task_output import OutputRing
from perdure.server.streaming.task_output import local_output


@pytest.mark.parametrize("ticks", range(4))
async def test_a_follower_that_is_cancelled_just_as_its_task_ends_stops(ticks):
    ring = OutputRing()
    tasks = SimpleNamespace(handle=lambda _: SimpleNamespace(output=ring))

    async def follow():
        async for _ in local_output(SimpleNamespace(tasks=tasks, driving=True), "t", 0):
            pass
        await asyncio.Event().wait()  # The stream would go on to look for the task on another replica.

    following = asyncio.create_task(follow())
    for _ in range(3):
        await asyncio.sleep(0)
    ring.close()
    for _ in range(ticks):
        await asyncio.sleep(0)
    following.cancel()

    await asyncio.wait([following], timeout=5)
    assert following.cancelled()
