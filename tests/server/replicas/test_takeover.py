"""Replicas that freeze, die or are asked to leave."""

import asyncio
import signal

import pytest

from perdure.client import Client
from tests.server.replicas.pair import statuses, text_until, until_ready
from tests.support.daemon import TOKEN, agent_table, eventually
from tests.support.model_server import Call, Hold, Reply
from tests.support.shop_fixtures import finished, logged, of_type


async def test_a_frozen_owner_is_fenced_and_a_steer_sent_meanwhile_is_kept(pair):
    hold = Hold()
    name, gate = await pair.start_deploying(pair.on_a, Reply(hold, Call("deploy")))
    pair.a.signal(signal.SIGSTOP)
    seq = await pair.on_b.steer(name, "Carry on.")
    await hold.reached()

    pair.shop.open_gate(gate)
    pair.a.signal(signal.SIGCONT)
    await eventually(lambda: any(line["session"] == name for line in pair.a.logged("session lost")))
    hold.release()

    log = await finished(pair.on_a, name)
    assert (statuses(log), log[seq - 1].type, log[-1].reason) == (["unknown", "completed"], "steer", "stop")
    assert pair.shop.journal(name) == ["deploy", "deploy"]  # One for each of its two calls.
    assert [request.user_texts.count("Carry on.") for request in pair.shop.requests(name)] == [0, 1, 1]
    await until_ready(pair.a)
    assert (await pair.on_a.send(pair.shop.script("Back."), agent="rare")).text == "Back."


async def test_an_owner_that_wakes_up_late_does_not_start_the_tool_that_its_model_asked_for(pair):
    hold, gate = Hold(), pair.shop.new_gate()
    name = pair.shop.script(Reply(hold, Call("deploy")), "Done.")
    await pair.on_a.start(name, session=name)
    await hold.reached()
    await pair.on_a.steer(name, "Go.")
    task = await pair.on_a.start_task(name, "lookup", {"gate": gate})
    updates = pair.on_b.watch_task(name, task.task_id)
    while not (await anext(updates)).output:
        pass

    pair.a.signal(signal.SIGSTOP)
    hold.release()
    await finished(pair.on_b, name)
    pair.shop.open_gate(gate)
    assert [update async for update in updates][-1].task.status == "completed"
    pair.a.signal(signal.SIGCONT)
    await eventually(lambda: any(line["session"] == name for line in pair.a.logged("session lost")))

    assert pair.shop.journal(name).count("deploy") == 1
    assert statuses(await finished(pair.on_a, name)) == ["completed"]


async def test_a_dead_replicas_sessions_move_and_those_of_an_agent_that_died_with_it_wait(pair):
    async def is_stuck():
        return (await pair.on_b.session(rare)).status == "stuck"

    hold = Hold()
    streaming, rare = (pair.shop.script(Reply("All ", hold, "done.")) for _ in range(2))
    await pair.on_a.start(rare, session=rare, agent="rare")
    await pair.on_a.start(streaming, session=streaming)
    deploying, _ = await pair.start_deploying(pair.on_a)
    async with pair.on_b.watch(streaming) as events:
        await text_until(events, "All ")
        await hold.reached(times=2)
        pair.a.kill()
        assert await text_until(events, "All ") == "All "
    hold.release()

    assert (await finished(pair.on_b, streaming))[-1].text == "All done."
    broken, repeated = pair.shop.requests(streaming)
    assert repeated.raw == broken.raw
    assert statuses(await finished(pair.on_b, deploying)) == ["unknown"]
    assert pair.shop.journal(deploying) == ["deploy"]
    await eventually(is_stuck)
    assert len(pair.shop.requests(rare)) == 1
    await asyncio.to_thread(pair.start)
    assert (await finished(pair.on_b, rare))[-1].text == "All done."


async def test_a_rolling_restart_lets_tools_end_and_viewers_reconnect(pair):
    gates = [pair.shop.new_gate() for _ in pair.daemons]
    name = pair.shop.script(*(Call("deploy", {"gate": gate}) for gate in gates), "Done.")

    async def view():
        async with Client(f"{pair.a.address},{pair.b.address}", TOKEN) as client:
            return [event async for event in client.run(name, session=name) if hasattr(event, "seq")]

    viewing = asyncio.create_task(view())
    for calls, (daemon, gate) in enumerate(zip(pair.daemons, gates, strict=True), 1):
        await eventually(lambda calls=calls: len(pair.shop.journal(name)) == calls)
        await asyncio.to_thread(pair.start)
        daemon.signal(signal.SIGTERM)
        await until_ready(daemon, False)
        pair.shop.open_gate(gate)
        assert await asyncio.to_thread(daemon.process.wait, 60) == 0

    seen = await viewing
    assert seen == await pair.on_a.log(name)
    assert (statuses(seen), seen[-1].text) == (["completed"] * 2, "Done.")
    assert not [
        line for d in pair.daemons for line in d.logged("session taken over") if name in line.values()
    ]


@pytest.mark.system
async def test_a_tool_that_outlasts_the_grace_period_is_unknown_and_a_draining_owner_hears_cancels(
    own_shop, start_daemon
):
    options = own_shop.daemon_options(drain_s=8, notifications=False, lease_ttl_s=600)
    leaving, staying = [start_daemon(own_shop.config(), wait=False, **options) for _ in range(2)]
    leaving.wait_until_ready(), staying.wait_until_ready()
    endless, cancelled = (own_shop.script(Call("deploy", {"gate": "never"}), "Done.") for _ in range(2))
    async with leaving.client() as starter, staying.client() as client:
        for name in (endless, cancelled):
            await starter.start(name, session=name)
            await eventually(lambda name=name: own_shop.journal(name))
        leaving.signal(signal.SIGTERM)
        await until_ready(leaving, False)

        await client.cancel(cancelled)
        assert (await logged(client, cancelled, "done")).reason == "aborted"
        assert not leaving.logged("leaving sessions with work under way")
        assert statuses(await finished(client, endless)) == ["unknown"]
    assert own_shop.journal(endless) == ["deploy"]


HAZARDS = '''
import asyncio, os
from perdure.kernel import define_tool

@define_tool(retry_safe=True)
async def crash() -> str:
    """Ends the process."""
    await asyncio.sleep(0.3)
    os._exit(1)

@define_tool(retry_safe=True)
async def dawdle() -> str:
    """Takes longer than the other takes to crash."""
    await asyncio.sleep(2)
    return "ok"
'''


@pytest.mark.system
@pytest.mark.timeout(300)
async def test_a_session_that_keeps_crashing_its_owner_is_stopped_and_its_neighbours_are_not(
    own_shop, start_daemon
):
    config = agent_table(own_shop.model, tools=["hazards:crash", "hazards:dawdle"])
    daemon, hold = start_daemon(config, files={"hazards.py": HAZARDS}), Hold()
    tools = ("dawdle", "crash", "dawdle")
    names = [own_shop.script(Reply(hold, Call(tool)), "Done.") for tool in tools]
    async with daemon.client() as client:
        for name in names:
            await client.start(name, session=name)
        hold.release()
        logs, deaths = asyncio.gather(*(finished(client, name) for name in names)), 0
        while not (await asyncio.wait([logs], timeout=0.05))[0]:
            if daemon.process.poll() is not None:
                deaths += 1
                daemon.start(wait=False)

    assert [log[-1].reason for log in logs.result()] == ["stop", "error", "stop"]
    assert "died 6 times in a row" in of_type(logs.result()[1], "error")[0].message
    assert deaths == 6
