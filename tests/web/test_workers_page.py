"""The page of workers, in a browser, and the same facts on the command line and in metrics."""

import asyncio
import json

import httpx2
import pytest
from playwright.async_api import expect

from perdure.kernel import define_tool
from perdure.web.console import running_console
from tests.support.daemon import free_port
from tests.support.model_server import Call
from tests.support.shop_fixtures import logged
from tests.support.worker_fixtures import serving

pytestmark = pytest.mark.system


async def test_it_follows_workers_and_calls_and_an_admin_forgets_a_tool(yard, open_tab, accessible):
    async def charge() -> None:
        await asyncio.Future()

    async with running_console("127.0.0.1:0", yard.daemon.client) as console:
        tab = await open_tab(f"{console}/workers", yard.admin_token)
        card = tab.get_by_role("article", name="billing")
        await expect(card).to_contain_text("no worker connected")

        async with (
            serving(yard, charge, define_tool(charge, name="refund"), name="<b>old</b>", concurrency=1),
            serving(yard, define_tool(charge, version=2), name="new"),
        ):
            session = yard.script([Call("charge"), Call("charge")])
            await yard.client.start(session, session=session)
            await expect(card).to_contain_text("1 running, the oldest from")
            await expect(card).to_contain_text("1 waiting, the oldest from")
            await expect(card).to_contain_text("<b>old</b> joined")
            await expect(card).to_contain_text("new has another version of charge")
            await expect(card.get_by_role("button")).to_have_count(0)
            await accessible(tab)
            await yard.client.cancel(session)

        await card.get_by_role("button", name="Forget refund").dblclick()
        await expect(card.locator(".tool code")).to_have_text(["charge"])
        await accessible(tab)
        await tab.close()


async def test_the_command_line_and_the_metrics_show_the_oldest_call(yard, start_daemon):
    metrics = f"127.0.0.1:{free_port()}"
    start_daemon(yard.config(), database_url=yard.database_url, **yard.daemon_options(metrics=metrics))
    async with serving(yard, define_tool(lambda: "", name="ping")):
        pass
    session = yard.script(Call("ping"))
    await yard.client.start(session, session=session)
    await logged(yard.client, session, "call_offered")
    env = yard.daemon.env | {"PERDURE_TOKEN": yard.admin_token}

    listed = yard.daemon.cli("pools", env=env)
    assert listed.stdout.splitlines()[1].split()[:4] == ["billing", "0", "0", "1"]
    assert "billing: No worker is connected." in listed.stderr
    assert json.loads(yard.daemon.cli("pools", "--json", env=env).stdout)["waiting"] == 1
    async with httpx2.AsyncClient(trust_env=False) as http:
        lines = (await http.get(f"http://{metrics}/metrics")).text.splitlines()
    (oldest,) = [line for line in lines if line.startswith("perdure_cluster_pool_oldest_waiting_seconds{")]
    assert 'perdure_pool="billing"' in oldest and float(oldest.split()[-1]) > 0

    yard.daemon.cli("pools", "forget", "billing/ping", env=env)
    assert "no tool named" in (await logged(yard.client, session, "tool_result")).content
    await yard.client.cancel(session)
