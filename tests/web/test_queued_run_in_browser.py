"""A run that waits for a place, in a real Chromium."""

import pytest
from playwright.async_api import expect

from perdure.web.console import running_console
from tests.support.daemon import TOKEN
from tests.support.model_server import Call
from tests.support.shop_fixtures import logged

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]  # The first may install the browser.


@pytest.mark.screens("desk")
async def test_a_queued_run_says_so_until_it_gets_a_place(own_shop, start_daemon, open_tab, tmp_path):
    daemon = start_daemon(own_shop.config(), **own_shop.daemon_options(max_sessions=1))
    gate = own_shop.new_gate()
    first, second = (own_shop.script(Call("deploy", {"gate": each}), "Done.") for each in (gate, "never"))
    async with (
        daemon.client() as client,
        running_console("127.0.0.1:0", daemon.client, own_token=TOKEN) as at,
    ):
        await client.start(first, session=first)
        await logged(client, first, "tool_call_start")  # Until it has the place, the second could take it.
        await client.start(second, session=second)
        listing, tab = await open_tab(f"{at}/sessions"), await open_tab(f"{at}/sessions/{second}")
        await expect(listing.locator("tbody tr", has_text=second)).to_contain_text("queued")
        await expect(tab.locator("main")).to_contain_text("This run is queued.")
        await tab.screenshot(path=tmp_path / "queued.png")

        own_shop.open_gate(gate)
        await expect(listing.locator("tbody tr", has_text=second)).to_contain_text("running")
        await expect(tab.locator(".status")).to_have_text("running")
        await expect(tab.locator("main")).not_to_contain_text("This run is queued.")
