"""The TypeScript client while a replica is cut off from its database, and through a failover."""

import asyncio
import json

import pytest

from tests.server.replicas.outages import play

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


async def test_a_stream_moves_off_a_replica_that_is_cut_off_and_is_told_of_lost_events(app):
    async def outage(stage):
        database = await stage.replicated()
        proxy = stage.proxy(database.front)
        cut_off, other = await stage.daemon(proxy.url()), await stage.daemon(database.url())
        client = await stage.client(other)
        moving, _ = await stage.start_deploying(await stage.client(cut_off))
        losing = stage.shop.script("One.", "Two.")
        replicas = f"{cut_off.address},{other.address}"
        process = await app.start("failover", cut_off, moving, losing, PERDURE_SERVER=replicas)
        async with asyncio.timeout(100):
            assert await process.stdout.readline() == b"toolCallStart\n"
            proxy.partition()
            seen = json.loads(await process.stdout.readline())
            log = await client.log(moving)
            assert seen == [event.seq for event in log] and log[-1].type == "done"

            await client.send(losing, session=losing)
            database.catch_up()
            database.replication.partition()
            await client.send("Lost.", session=losing)
            process.stdin.close()
            assert [await process.stdout.readline() for _ in range(2)] == [b"done\n"] * 2
            await asyncio.to_thread(database.fail_over)
            assert await process.wait() == 0

    await play(outage)
