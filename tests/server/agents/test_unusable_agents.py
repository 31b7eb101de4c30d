"""An agent that stops being usable while it has sessions."""

import signal

import pytest

from perdure.kernel import RefusedError
from perdure.storage import Database
from perdure.storage.queries.hosting import is_hosted
from perdure.storage.queries.listings import counts
from tests.support.daemon import agent_table, eventually
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, logged, of_type, pending

FRAGILE = """
from perdure.kernel import Agent
from perdure.providers import make_provider

def spoil() -> str:
    "Swaps in a part that is no use."
    agent.codec = "json"
    return "spoilt"

agent = Agent(make_provider("openai:scripted", base_url={url!r}), tools=[spoil])
"""


async def test_its_runs_end_with_the_reason_and_lose_no_result(own_shop, start_daemon):
    shop, options = own_shop, own_shop.daemon_options()
    options["files"]["fragile.py"] = FRAGILE.format(url=shop.model.base_url)
    config = agent_table(shop.model, tools=["shop_tools:deploy", "shop_tools:refund"], ask=["refund"])
    config += '[agents.fragile]\nagent = "fragile:agent"\n'
    daemon = start_daemon(config + agent_table(shop.model, "spare", model="openai:spare"), **options)
    async with daemon.client() as client:
        name = shop.script(Call("spoil"), "Fine.")
        for _ in range(2):  # In mid-run, and then from the start of one.
            result = await client.send(name, session=name, agent="fragile")
            assert result.stop_reason == "error" and "'fragile' was changed and is unusable" in result.error
        assert [result.content for result in of_type(await client.log(name), "tool_result")] == ["spoilt"]
        await client.reconfigure(name, agent="default")
        assert (await client.send("And now?", session=name)).text == "Fine."
        with pytest.raises(RefusedError, match="unusable"):
            await client.reconfigure(name, agent="fragile")

        gate = shop.new_gate()
        running, waiting = (
            shop.script(Call("deploy", {"gate": gate})),
            shop.script(Call("refund", {"amount": 1})),
        )
        for name in (running, waiting):
            await client.create_session(name, model="openai:spare")
            await client.start(name, session=name)
        await eventually(lambda: shop.journal(running))
        await pending(client, waiting)
        daemon.configure(config)
        daemon.signal(signal.SIGHUP)
        await eventually(lambda: daemon.logged("reloaded"))
        shop.open_gate(gate)
        await client.cancel(waiting)

        log = await finished(client, running)
        assert [result.status for result in of_type(log, "tool_result")] == ["completed"]
        assert "'openai:spare', is not configured here" in log[-1].error
        assert (await finished(client, waiting))[-1].reason == "aborted"
    assert not daemon.logged("session stopped")


async def test_an_approval_is_kept_until_the_config_is_repaired(own_shop, start_daemon):
    shop = own_shop
    tools = [f"shop_tools:{name}" for name in ("refund", "build", "deploy")]
    broken = agent_table(shop.model, tools=tools, ask=["refund"])
    whole = broken + agent_table(shop.model, "spare", model="openai:spare", tools=tools)
    daemon = start_daemon(whole, **shop.daemon_options())

    async def reload(config):
        reloads = len(daemon.logged("reloaded"))
        daemon.configure(config)
        daemon.signal(signal.SIGHUP)
        await eventually(lambda: len(daemon.logged("reloaded")) > reloads)

    async with daemon.client() as client:
        waiting = shop.script(Call("refund", {"amount": 1}), "Refunded.")
        await client.create_session(waiting, model="openai:spare")
        await client.start(waiting, session=waiting)
        [request] = await pending(client, waiting)
        # Its agent goes too, while a task that outlasts the repair keeps it from being handed over.
        gate, endless = shop.new_gate(), shop.new_gate()
        busy = shop.script(Call("build", {"gate": endless}), Call("deploy", {"gate": gate}), "Deployed.")
        await client.start(busy, session=busy, agent="spare")
        await eventually(lambda: any("deploy" in line for line in shop.journal(busy)))

        await reload(broken)
        await client.approve(request.id)
        shop.open_gate(gate)
        await eventually(lambda: daemon.logged("session stopped"))
        await logged(client, busy, "turn_start", 3)
        stuck = await client.session(waiting)
        assert stuck.status == "stuck" and "'openai:spare', is not configured here" in stuck.problem

        await reload(whole)
        assert (await logged(client, busy, "done")).text == "Deployed."
        assert (await client.send("Go on.", session=waiting)).text == "Refunded."
        assert shop.journal(waiting) == ["refund 1 0"]


@pytest.mark.system
async def test_a_session_whose_agent_no_daemon_has_is_stuck_and_says_so(own_shop, start_daemon, database_url):
    shop = own_shop
    without = agent_table(shop.model)
    whole = without + agent_table(shop.model, "spare")
    daemon = start_daemon(whole, **shop.daemon_options())

    async def hosted(expected):
        return await is_hosted(database, "spare") == expected

    async with daemon.client() as client, await Database.connect(database_url) as database:
        name = shop.script("Hello.")
        await client.create_session(name, agent="spare")
        daemon.configure(without)
        daemon.signal(signal.SIGHUP)
        await eventually(lambda: hosted(False))
        assert ((await client.session(name)).status, (await counts(database)).stuck) == ("idle", 0)

        await client.start(name, session=name)
        [stuck] = await client.sessions(status="stuck")
        assert (stuck.id, stuck.status, (await counts(database)).stuck) == (name, "stuck", 1)
        assert "no running daemon has its agent, 'spare'" in stuck.problem
        assert stuck.problem in (await client.log(name))[-1].message
        assert not await client.sessions(status="queued")

        daemon.configure(whole)
        daemon.signal(signal.SIGHUP)
        assert (await logged(client, name, "done")).text == "Hello."
        assert ((await client.session(name)).problem, (await counts(database)).stuck) == ("", 0)
