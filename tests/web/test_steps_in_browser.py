"""A call that takes steps and waits, in a real Chromium."""

import httpx2
import pytest
from playwright.async_api import expect

from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, of_type
from tests.support.shop_waits_fixtures import waiting

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]  # The first may install the browser.


async def test_the_pages_follow_an_order_and_a_person_sends_its_signal(courier, open_tab, tmp_path):
    topic = "rated:<b>mug</b>"
    name = courier.script(Call("ship", {"seconds": 3 * 86_400, "topic": topic}), "Done.")
    async with courier.daemon.client() as client, httpx2.AsyncClient(trust_env=False) as http:
        await client.start(name, session=name)
        await waiting(client, name, "callback")
        listing, tab = [await open_tab(f"{courier.url}/sessions{end}") for end in ("", f"/{name}")]
        row, stages = listing.locator("tbody tr", has_text=name), tab.locator(".stages li")
        await expect(row).to_contain_text("For the callback: shipped")
        await expect(stages).to_contain_text(["charge-1", "book", "Callback: shipped"])

        await http.post(courier.journal(name)[0], json={"parcel": "<i>P-17</i>"})
        await expect(row).to_contain_text("Sleeping: cool-off, until")
        await expect(stages.nth(2)).to_contain_text('{"parcel":"<i>P-17</i>"}')
        await expect(stages.nth(3)).to_contain_text("in 2 d 23 h")
        await listing.screenshot(path=tmp_path / "list.png")

        await client.move_clock(name)
        panel = tab.locator("section.wait")
        await expect(panel).to_contain_text(f"For the signal: {topic}")
        await tab.screenshot(path=tmp_path / "waiting.png")
        await panel.locator("[name=data]").fill("five")
        await panel.get_by_role("button").click()
        await expect(tab.locator("body")).to_contain_text("The data must be JSON")
        await panel.locator("[name=data]").fill("5")
        await panel.get_by_role("button").click()
        assert [it.data for it in of_type(await finished(client, name), "signal_received")][1:] == ["5"]
        await expect(panel).to_have_count(0)

        await tab.goto(f"{courier.url}/sessions/{name}?view=timing")
        labels = ["step charge", "step book", "callback shipped", "sleep cool-off", f"signal {topic}"]
        await expect(tab.locator(".span .label")).to_contain_text(labels)
        await tab.screenshot(path=tmp_path / "timing.png")
