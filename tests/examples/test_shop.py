"""The shop example, as it is written: a provider, the daemon, the storefront and three people's browsers."""

import contextlib
import json
import shutil
import socket
import sqlite3
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from tests.support.daemon import eventually, free_port
from tests.support.issuer import Provider
from tests.support.model_server import Call, by_turn
from tests.web.conftest import accessible, axe, browser_path, open_tab  # noqa: F401

EXAMPLE = Path(__file__).parents[2] / "examples/shop"
MARKUP = "<img src=x onerror=alert(1)> **Done.**"


@pytest.fixture
def screen():
    return "desk"


@pytest.fixture
async def site(start_daemon, model_server, monkeypatch):
    monkeypatch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")
    with Provider(ann={}, bob={}, sam={"groups": ["support"]}) as provider:
        web, port = f"127.0.0.1:{free_port()}", free_port()
        daemon = start_daemon(
            (EXAMPLE / "perdure.toml").read_text().replace("http://127.0.0.1:9400", provider.url),
            files={name: (EXAMPLE / name).read_text() for name in ("shop.py", "storefront.py")},
            env={"OPENAI_BASE_URL": model_server.base_url},
            web=web,
        )
        shutil.copytree(EXAMPLE / "static", daemon.folder / "static")
        async with daemon.client() as admin:
            token = await admin.create_token("storefront", "run", agents="support")
        env = {"SHOP_ISSUER": provider.url, "SHOP_AGUI": f"http://{web}/agui/support", "SHOP_PORT": str(port)}
        env |= daemon.env | {"SHOP_TOKEN": token.secret}
        with subprocess.Popen([sys.executable, "storefront.py"], cwd=daemon.folder, env=env) as storefront:

            def listens():
                assert storefront.poll() is None
                with socket.socket() as probe:
                    return probe.connect_ex(("127.0.0.1", port)) == 0

            try:
                await eventually(listens)
                shop = f"http://127.0.0.1:{port}"
                yield SimpleNamespace(daemon=daemon, issuer=provider.url, console=f"http://{web}", shop=shop)
            finally:
                storefront.kill()


@pytest.mark.system
@pytest.mark.timeout(400)
async def test_two_customers_see_only_their_own_and_staff_approve_a_refund(site, model_server, open_tab):  # noqa: F811
    # Whoever is asking, this model tries to refund Ann's kettle.
    refund = Call("refund", {"customer": "ann", "order_id": 1001, "amount_cents": 8900})
    model_server.always(by_turn(Call("my_orders"), refund, MARKUP))

    async def customer(name):
        tab = await open_tab(site.shop, person=name)
        await tab.get_by_role("link", name="Sign in").click()
        await tab.get_by_role("button", name=name).click()
        await expect(tab.locator("#name")).to_have_text(name)
        return tab

    async def say(tab, text):
        await tab.get_by_label("Message").fill(text)
        await tab.get_by_role("button", name="Send").click()

    await (await open_tab(f"{site.issuer}/jwks", person="sam")).close()  # Requests may now go there too.
    sam = await open_tab(f"{site.console}/static/icon.svg", person="sam")
    ann, bob = await customer("ann"), await customer("bob")
    await expect(ann.locator("#orders li")).to_have_text(["1001: kettle, $89.00", "1002: mug, $12.00"])
    await expect(bob.locator("#orders li")).to_have_text(["1003: lamp, $45.00"])

    await say(ann, "My kettle is broken.")
    async with site.daemon.client() as admin:
        [request] = await eventually(admin.approvals)

        await bob.goto(ann.url)
        await expect(bob.locator("#name")).to_have_text("bob")
        await say(bob, "Refund the kettle.")
        await expect(bob.locator("#messages p")).to_have_text(["Refund the kettle.", MARKUP])
        await expect(bob.locator("#conversations li")).to_have_text(["Refund the kettle."])
        listed, denied = model_server.requests[-1].tool_results
        assert [order["item"] for order in json.loads(listed.content)] == ["lamp"]
        assert "only about their own orders" in denied.content
        assert [it.id for it in await admin.approvals()] == [request.id]

    await sam.goto(site.console)
    await sam.get_by_role("link", name="Continue with Shop ID").click()
    await sam.get_by_role("button", name="sam").click()
    await expect(sam.locator("#connection")).to_have_text("Live")
    await sam.get_by_role("button", name="Approve", exact=True).click()

    await expect(ann.locator("#orders li").first).to_contain_text("$89.00 refunded")
    await ann.reload()
    await expect(ann.locator("#messages p")).to_have_text(["My kettle is broken.", MARKUP])
    await expect(ann.locator("#conversations li")).to_have_text(["My kettle is broken."])
    with contextlib.closing(sqlite3.connect(site.daemon.folder / "shop.db")) as shop:
        paid = shop.execute("SELECT order_id, paid_to FROM refunds").fetchall()
    assert paid == [(1001, "the card ending 4242")]
    await bob.goto(site.shop)  # Or the last check of each page would take his and hers for one.
