"""Schedules on real daemons that are killed. Only the database's clock function is the test's."""

import asyncio
import contextlib
import random
from collections import Counter

import asyncpg
import pytest

from perdure.client import Client
from perdure.storage import Database
from perdure.storage.erasure import erase
from tests.support.daemon import TOKEN, agent_table, eventually
from tests.support.schedule_fixtures import POLLING, TOOLS, Clock, agents, at, reply, settled
from tests.support.shop_fixtures import finished, of_type, pending

pytestmark = pytest.mark.system

BRIEF_LEASES = POLLING | {"lease_ttl_s": 2}
# The clocks change at 01:00 UTC: in March from 02:00 to 03:00, and in October from 03:00 back to 02:00.
NIGHTS = {
    "2030-03-31": {
        "30 2 * * *": "01:00",
        "0,30 1-3 * * *": "00:00 00:30 01:00 01:30",
        "0 */2 * * *": "01:00 02:00",
        "30 * * * *": "00:30 01:30",
        "*/15 * * * *": "00:00 00:15 00:30 00:45 01:00 01:15 01:30 01:45 02:00",
    },
    "2030-10-27": {
        "30 2 * * *": "00:30",
        "0,30 1-3 * * *": "00:00 00:30 02:00",
        "0 */2 * * *": "00:00",
        "30 * * * *": "00:30 01:30",
        "*/15 * * * *": "00:00 00:15 00:30 00:45 01:00 01:15 01:30 01:45 02:00",
    },
}
BUSY = """
select (select count(*) from perdure.schedules where next_at <= perdure.clock())
     + (select count(*) from perdure.firings where outcome in ('pending', 'starting'))
"""
WORKING = "select address from perdure.replicas where id in (select owner from perdure.schedules)"


@pytest.mark.timeout(600)  # It starts fifteen daemons.
async def test_three_replicas_killed_at_random_fire_each_time_once_across_both_clock_changes(
    start_daemon, model_server, postgres, database_url
):
    clock, chance = Clock(postgres, database_url, "2030-03-30T23:59Z"), random.Random(21)
    schedules = {
        f"s{number}{'-shared' * shared}": (cron, f'session = "all-of-s{number}"\n' * shared)
        for number, cron in enumerate(NIGHTS["2030-03-31"])
        for shared in (False, True)
    }
    config = agent_table(model_server.always("Done.")) + "".join(
        f'[schedules.{name}]\nprompt = "Go."\ncron = "{cron}"\ntimezone = "Europe/Oslo"\n'
        f'overlap = "allow"\n{rest}'
        for name, (cron, rest) in schedules.items()
    )
    daemons = [start_daemon(config, server=BRIEF_LEASES, wait=False) for _ in range(3)]
    database, kills = await asyncpg.connect(database_url), Counter()

    async def kill_one():
        """A replica that is at work on a firing if one can be caught at it, and otherwise any."""
        working = []
        while not working and await database.fetchval(BUSY):
            working = [row[0] for row in await database.fetch(WORKING)]
        victim = chance.choice([each for each in daemons if each.address in working] or daemons)
        await asyncio.sleep(chance.uniform(0, 0.03))
        victim.kill()
        kills[
            "in mid-firing" if victim.address in [row[0] for row in await database.fetch(WORKING)] else "idle"
        ] += 1
        victim.start(wait=False)

    async def is_quiet():
        return not await database.fetchval(BUSY)

    async with (
        Client(",".join(each.address for each in daemons), TOKEN) as client,
        contextlib.AsyncExitStack() as end,
    ):
        end.push_async_callback(database.close)
        for night in NIGHTS:
            for daemon in daemons:
                daemon.wait_until_ready()
            for name in schedules:  # The summer goes by with the schedules paused.
                await client.pause_schedule(name)
            clock.set(at(f"{night}T00:00Z") - 60)
            for name in schedules:
                await client.resume_schedule(name)
            for step in range(9):
                if is_killing := step % 2 == 0 or step == 5:
                    for daemon in daemons:
                        daemon.wait_until_ready()
                clock.set(at(f"{night}T00:00Z") + 900 * step + chance.uniform(0, 800))
                if is_killing:
                    await kill_one()
                await eventually(is_quiet)

        sent = Counter()
        for session in await client.sessions():
            log = await client.log(session.id)
            sent.update(
                event.command_id for event in log if event.type in ("run_start", "steer") and event.command_id
            )
        expected = Counter()
        for name, (cron, _) in schedules.items():
            times = [f"{night}T{time}:00Z" for night, lines in NIGHTS.items() for time in lines[cron].split()]
            expected.update(f"schedule:{name}:{time}" for time in times)
            firings = await settled(client, name, len(times))
            assert [(it.nominal_time, it.outcome) for it in firings] == [
                (at(time), "started") for time in times
            ]
    print(kills, expected.total(), "firings")
    assert sent == expected
    assert kills["in mid-firing"], "no kill tested anything"


@contextlib.asynccontextmanager
async def stalled_before(outcome, url):
    """Hold up the statement that would give a firing this outcome. It is lost when the block ends."""
    database = await asyncpg.connect(url)
    await database.execute(
        f"""
        create function public.stall() returns trigger language plpgsql
            as 'begin perform pg_advisory_xact_lock(21); return new; end';
        create trigger stall before update on perdure.firings for each row
            when (new.outcome = '{outcome}') execute function public.stall();
        select pg_advisory_lock(21)
        """
    )
    waiting = "from pg_stat_activity where wait_event = 'advisory' and datname = current_database()"
    try:
        yield lambda: database.fetchval(f"select count(*) {waiting}")
        await database.execute(f"select pg_terminate_backend(pid, 5000) {waiting}")
        await database.execute("drop function public.stall cascade")
    finally:
        await database.close()


async def test_a_daemon_that_dies_at_each_stage_of_a_firing(
    start_daemon, model_server, postgres, database_url
):
    clock = Clock(postgres, database_url, "2030-01-07T06:00Z")
    daemon = start_daemon(agent_table(model_server.always("Done.")), server=POLLING)

    async def dies(before, down_s, meanwhile=None):
        async with stalled_before(before, database_url) as is_stalled:
            clock.set((clock.now // 3600 + 1) * 3600)
            await eventually(is_stalled)
            daemon.kill()
        clock.advance(down_s)
        if meanwhile:
            await meanwhile()
        daemon.start()

    async def erase_its_session():
        async with await Database.connect(database_url) as database:
            assert await erase(database, "default", "one") == ["one"]

    async with daemon.client() as client:
        await client.create_schedule("hourly", "Go.", cron="0 * * * *", session="one", catch_up_s=600)
        for count, (before, down_s) in enumerate(
            [("starting", 0), ("started", 0), ("started", 900), ("starting", 900)], 1
        ):
            await dies(before, down_s)
            firings = await settled(client, "hourly", count)
            log = await finished(client, "one")
        assert [firing.outcome for firing in firings] == ["started", "started", "started", "missed"]
        assert len(of_type(log, "run_start")) == 3 and not of_type(log, "steer")

        await dies("started", 0, erase_its_session)
        assert "its session was deleted" in (await settled(client, "hourly", 5))[-1].reason
        assert await client.sessions() == []


async def test_on_the_real_clock_and_by_hints_alone_the_replica_that_has_the_agent_fires(
    start_daemon, model_server, tmp_path
):
    options = {"server": {"poll_interval_s": 600}, "files": TOOLS, "env": {"SHOP_FOLDER": str(tmp_path)}}
    host = start_daemon(agents(model_server.always(reply)), wait=False, **options)
    other = start_daemon(agent_table(model_server, "other"), **options)
    async with host.wait_until_ready().client() as near, other.client() as far:
        await near.create_schedule("ticks", "Hello.", every_s=1, overlap="allow")
        await near.create_schedule("queues", "Refund.", cron="0 0 29 2 *", overlap="queue")

        first, second = await far.trigger_schedule("queues"), await far.trigger_schedule("queues")
        assert (first.outcome, second.outcome) == ("started", "queued")
        await far.approve((await pending(far, first.session))[0].id)

        async def have_fired():
            ticks = [it for it in await far.firings("ticks") if it.outcome == "started"]
            return len(ticks) >= 3 and (await far.firings("queues"))[0].outcome == "started"

        await eventually(have_fired)
        host.stop()
        stuck = await far.schedule("ticks")
        assert stuck.status == "stuck" and "No running daemon has its agent, 'default'" in stuck.problem
