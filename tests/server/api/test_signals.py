"""Signals, sleeps and the status that shows them, over the API and the command line."""

import asyncio
import json
import time

import pytest

from perdure.kernel import ClockMoved, RefusedError, SignalReceived
from perdure.storage import Database, PostgresCheckpointer, check_projections
from perdure.storage.erasure import erase, expired
from tests.support.daemon import agent_table, eventually
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, of_type
from tests.support.shop_waits_fixtures import waiting

_AT_REST = "select from perdure.sessions where owner is null and wake_at is null"


@pytest.fixture
async def client(courier):
    async with courier.daemon.client() as client:
        yield client


async def start(courier, client, *calls):
    name = courier.script(*calls, "Done.")
    await client.start(name, session=name)
    return name


async def test_the_status_says_what_a_session_waits_for_and_a_signal_ends_that_once(courier, client):
    name = await start(courier, client, Call("wait_for_signal", {"topic": "paid", "timeout_s": 3600}))
    wait, session = await waiting(client, name, "signal"), await client.session(name)
    assert (session.status, session.pending_requests, wait.topic) == ("waiting", 0, "paid")
    assert wait.deadline - wait.since == pytest.approx(3600, abs=30)
    assert name in [each.id for each in await client.sessions(status="waiting")]

    seq = await client.signal(name, "paid", {"cents": 5, "by": "Zoë"}, command_id="once")
    assert await client.signal(name, "paid", "again", command_id="once") == seq
    log = await finished(client, name)
    assert [json.loads(it.data) for it in of_type(log, "signal_received")] == [{"cents": 5, "by": "Zoë"}]
    assert "Zoë" in of_type(log, "tool_result")[0].content
    assert ((session := await client.session(name)).status, session.waits) == ("idle", ())


async def test_a_signal_can_come_before_its_session_and_starts_a_run_only_if_asked(courier, client):
    name = courier.script(Call("wait_for_signal", {"topic": "early"}), "Done.")
    with pytest.raises(RefusedError, match="there is no session"):
        await client.signal(name, "early", 1)
    await client.signal(name, "early", 2, agent="default")
    assert (await client.session(name)).runs == 0

    await client.send(name, session=name)
    await client.signal(name, "late", wake=True)
    log = await finished(client, name)
    assert of_type(log, "tool_result")[0].content.endswith(": 2") and len(of_type(log, "done")) == 2


async def test_a_bad_signal_is_refused_with_its_cause_and_nothing_is_logged(client):
    session = await client.create_session()
    for topic, data, cause in [
        ("", None, "a topic is 1 to 200"),
        ("a\nb", None, "printable"),
        ("t", "x" * 70_000, "the limit is 65536"),
        ("t", float("nan"), "cannot be written as JSON"),
    ]:
        with pytest.raises(RefusedError, match=cause):
            await client.signal(session, topic, data)
    with pytest.raises(RefusedError, match="waits for no deadline"):
        await client.move_clock(session)
    assert (await client.session(session)).head == 1


async def test_timers_fall_due_with_no_poll_and_the_later_is_not_forgotten(courier, client):
    names = [await start(courier, client, Call("sleep", {"seconds": seconds})) for seconds in (0.7, 0.3)]
    async with asyncio.timeout(60):
        logs = [await finished(client, name) for name in names]
    for log in logs:
        assert of_type(log, "wait_ended")[0].time >= of_type(log, "wait_started")[0].deadline


async def test_a_sleep_follows_the_clock_outlasts_retention_and_is_not_forked(courier, client):
    name = await start(courier, client, Call("sleep", {"seconds": 86_400}))
    before = await waiting(client, name, "sleep")
    await client.move_clock(name, 3600)
    session = await client.session(name)
    assert session.waits[0].deadline == pytest.approx(before.deadline - 3600, abs=0.001)
    fork = await client.session((await client.fork(name, session.head)).session)
    assert (fork.status, fork.waits, fork.pending_requests) == ("idle", (), 0)

    async with await Database.connect(courier.database_url) as database:
        old = await expired(database, 0)
        assert ("default", fork.id) in old and ("default", name) not in old
        assert await erase(database, "default", name, age_s=0) == []
        assert [it for it in await check_projections(database) if it.session in (name, fork.id)] == []

    seq = await client.move_clock(name, command_id="rest")
    assert of_type(await finished(client, name), "wait_ended")[0].outcome == "expired"
    assert await client.move_clock(name, command_id="rest") == seq


async def test_a_cancel_clears_the_status(courier, client):
    name = await start(courier, client, Call("sleep", {"seconds": 86_400}))
    await waiting(client, name, "sleep")
    await client.cancel(name)
    await finished(client, name)
    assert ((session := await client.session(name)).status, session.waits) == ("idle", ())


@pytest.mark.system
async def test_a_timer_that_a_dead_daemon_set_falls_due_with_no_poll(courier, client):
    name = await start(courier, client, Call("sleep", {"seconds": 6}))
    await waiting(client, name, "sleep")
    await asyncio.to_thread(courier.daemon.restart)
    async with asyncio.timeout(60):
        assert of_type(await finished(client, name), "wait_ended")[0].outcome == "expired"


@pytest.mark.system
async def test_the_command_line_shows_a_wait_and_sends_its_signal(courier, client):
    cli = courier.daemon.cli
    name = await start(courier, client, Call("wait_for_signal", {"topic": "paid", "timeout_s": 7300}))
    day = time.strftime("%Y-%m-%d", time.localtime((await waiting(client, name, "signal")).deadline))

    assert "waiting (signal paid, 2h left)" in cli("sessions", "--search", name).stdout
    assert f"for the signal paid until {day}" in cli("session", "show", name).stdout
    assert json.loads(cli("session", "show", name, "--json").stdout)["waits"][0]["topic"] == "paid"
    assert "--data must be JSON" in cli("signal", name, "paid", "--data", "yes", check=False).stderr
    cli("signal", name, "paid", "--data", "-5")
    shown = cli("watch", name).stdout
    assert "Waiting for the signal paid until" in shown and "Signal on paid: -5" in shown

    name = courier.script(Call("sleep", {"seconds": 3600}))
    ran = cli("run", name, "--session", name, "--until", "waiting", check=False)
    assert (ran.returncode, ran.stderr.count("Waiting in the sleep")) == (3, 1)
    await client.cancel(name)


@pytest.mark.system
async def test_a_crowd_of_timers_leaves_a_slot_for_other_runs(own_shop, start_daemon, database_url):
    config = own_shop.config().replace('"ask_user"]', '"ask_user", "sleep"]')
    daemon, gate = start_daemon(config, **own_shop.daemon_options(max_sessions=10)), own_shop.new_gate()
    calls = Call("sleep", {"seconds": 3600}), Call("deploy", {"gate": gate})
    async with daemon.client() as client:
        crowd = [await start(own_shop, client, *calls) for _ in range(14)]
        for name in crowd:
            await waiting(client, name, "sleep")
        daemon.stop()
        async with await Database.connect(database_url) as database:  # The hour passes with no daemon.
            for name in crowd:
                await PostgresCheckpointer(database, "default").append(name, [ClockMoved(3600)])
            await database.fetch("update perdure.sessions set wake_at = now()")
        daemon.start()
        await eventually(lambda: sum(bool(own_shop.journal(name)) for name in crowd) >= 9)

        # The first takes the slot that is left, so the second is queued, behind five timers.
        first_gate = own_shop.new_gate()
        first = await start(own_shop, client, Call("deploy", {"gate": first_gate}))
        await eventually(lambda: own_shop.journal(first))
        second = await start(own_shop, client)
        assert (await client.session(second)).status == "queued"
        own_shop.open_gate(first_gate)
        async with asyncio.timeout(60):
            assert (await finished(client, second))[-1].reason == "stop"
            assert sum(bool(own_shop.journal(name)) for name in crowd) == 9
            own_shop.open_gate(gate)
            assert {(await finished(client, name))[-1].reason for name in crowd} == {"stop"}


BESIDE = """
import asyncio
from perdure.kernel import ToolContext, define_tool


@define_tool(resumable=True)
async def both(ctx: ToolContext) -> object:
    slept, child = await asyncio.gather(ctx.sleep("nap", 3600), ctx.delegate("helper", "Help."))
    return [slept, child.text]
"""


@pytest.mark.system
async def test_a_subagent_beside_a_sleep_does_not_cut_it_short(start_daemon, model_server):
    model_server.script(Call("both", {}), "Helped.", "Done.")
    config = agent_table(model_server, tools=["beside:both"], subagents=["helper"])
    daemon = start_daemon(config + agent_table(model_server, "helper"), files={"beside.py": BESIDE})
    async with daemon.client() as client:
        await client.start("Go.", session="s")
        await waiting(client, "s", "sleep")
        await client.move_clock("s")
        assert of_type(await finished(client, "s"), "tool_result")[0].content == '[true,"Helped."]'


@pytest.fixture
async def signalled(start_daemon, model_server, postgres, database_url):
    """A client, the log and its head, where session "s" has a waking signal and no daemon has been woken."""
    daemon = start_daemon(agent_table(model_server.always("Noted.")))
    async with daemon.client() as client, await PostgresCheckpointer.connect(database_url) as log:
        await client.send("Hello.", session="s")
        await eventually(lambda: postgres.query(_AT_REST, url=database_url))
        yield client, log, await log.append("s", [SignalReceived("news", wakes=True)])


@pytest.mark.parametrize(("before", "after"), [(0, 0), (1, 0), (0, 1)])
async def test_a_watch_until_idle_stays_for_the_run_that_a_signal_is_about_to_start(
    signalled, postgres, database_url, before, after
):
    client, log, head = signalled
    if before:
        await log.append("s", [SignalReceived("other")])
    async with client.watch("s", head - 1, until_idle=True) as events:
        assert (await anext(events)).topic == "news"
        if after:
            await log.append("s", [SignalReceived("other")])
        if before or after:
            assert (await anext(events)).topic == "other"
        postgres.query("update perdure.sessions set wake_at = now()", url=database_url)
        assert [it.run async for it in events if it.type == "done"] == [2]


async def test_a_watch_until_idle_ends_when_the_waking_signal_is_withdrawn(signalled):
    client, _, head = signalled
    async with asyncio.timeout(30), client.watch("s", head - 1, until_idle=True) as events:
        assert (await anext(events)).topic == "news"
        await client.withdraw("s", head)
        assert len([it async for it in events]) == 1
    assert (await client.session("s")).runs == 1
