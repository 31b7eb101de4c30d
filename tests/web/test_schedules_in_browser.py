"""The pages of schedules, in a browser."""

import re
import secrets

import pytest
from playwright.async_api import expect

from tests.support.schedule_fixtures import settled
from tests.support.shop_fixtures import pending

pytestmark = pytest.mark.system


async def test_an_admin_makes_a_schedule_sees_it_held_up_and_deletes_it(office, open_tab, accessible):
    tab = await open_tab(f"http://{office.web}/schedules")
    await tab.get_by_role("link", name="New schedule").click()
    await tab.get_by_label("Name").fill("refunds")
    await tab.get_by_label("Prompt").fill("Refund <b>late</b> orders.\nThen write to each customer.")
    await tab.get_by_label("Cron line").fill("0 25 * * *")
    await tab.get_by_label("Time zone").fill("Europe/Oslo")
    await tab.get_by_role("button", name="Create").click()
    await expect(tab.get_by_role("alert")).to_contain_text("the hour field cannot be '25'")
    await accessible(tab)

    await tab.get_by_label("Cron line").fill("0 * * * *")
    await tab.get_by_role("button", name="Create").dblclick()
    await expect(tab.get_by_role("heading", name="refunds")).to_be_visible()
    await expect(tab.get_by_text("Refund <b>late</b> orders.")).to_be_visible()
    await expect(tab.get_by_text(re.compile(r"Jan 2030, \d\d:00 CET"))).to_have_count(3)

    async with office.daemon.client() as client:
        office.clock.advance(2 * 3600)
        _, started = await settled(client, "refunds", 2)
        await pending(client, started.session)
        await tab.get_by_role("button", name="Run now").click()
        await expect(tab.locator(".firings .pill")).to_have_text(["skipped", "started", "missed"])
        await expect(tab.locator(".notice").get_by_role("link", name=started.session)).to_be_visible()
        await accessible(tab)

        watcher = await client.create_token(f"watcher-{secrets.token_hex(2)}", ["view"])
        other = await open_tab(f"http://{office.web}/schedules", watcher.secret, person="watcher")
        await tab.get_by_role("button", name="Pause").click()
        await expect(other.get_by_role("article", name="refunds")).to_contain_text("paused by admin")
        await expect(other.get_by_role("main").get_by_role("button")).to_have_count(0)
        await tab.get_by_role("link", name="Schedules").first.click()
        await tab.get_by_role("button", name="Resume").click()
        await expect(other.get_by_role("article", name="refunds")).to_contain_text("active")
        await accessible(tab)

        await client.cancel(started.session)
        await expect(tab.locator(".notice")).to_have_count(0)
        await tab.get_by_role("article", name="refunds").get_by_role("button", name="Run now").dblclick()
        await tab.wait_for_url(re.compile("/sessions/refunds-"))
        assert (await settled(client, "refunds", 4))[-1].outcome == "started"

        await tab.goto(f"http://{office.web}/schedules/refunds")
        await tab.get_by_role("button", name="Delete").click()
        await tab.wait_for_url(re.compile("/schedules$"))
        await expect(other.get_by_role("article")).to_have_count(1)
