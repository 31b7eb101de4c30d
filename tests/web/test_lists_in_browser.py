"""Finding requests, decisions and sessions, and answering several requests at once, in a real browser."""

import asyncio
import csv
import json
import time

import pytest
from playwright.async_api import expect

from tests.support.daemon import eventually
from tests.support.model_server import Call, HttpError
from tests.support.shop_fixtures import finished, pending
from tests.web.samples import MARKUP

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]  # The first may install the browser.


@pytest.fixture
async def ask(shop, client):
    """Call it for a waiting refund of each amount. All have the number `ask.order`, which finds them."""
    sessions = []

    async def ask(*amounts, **input):
        names = [
            shop.script(Call("refund", {"amount": n, "order": ask.order, **input}), "Done.") for n in amounts
        ]
        for name in names:
            await client.start(name, session=name)
        sessions.extend(names)
        return sorted([(await pending(client, name))[0] for name in names], key=lambda it: it.event.time)

    ask.order = time.time_ns()
    yield ask
    left = {session.id for session in await client.sessions()}
    await asyncio.gather(*(client.delete(name) for name in sessions if name in left))


async def follow(tab, control):
    async with tab.expect_navigation():
        await control.click()
    await expect(tab.locator("#connection")).to_have_text("Live")


async def search(tab, text):
    await tab.get_by_role("searchbox").fill(str(text))
    await follow(tab, tab.get_by_role("button", name="Search"))


@pytest.mark.screens("desk", "phone", "firefox")
async def test_the_inbox_is_searched_and_paged_to_its_end_and_back_keeps_the_place(
    client, console, open_tab, ask
):
    requests = await ask(*range(1, 8))
    tab = await open_tab(f"{console}/?show=3&search={ask.order}")
    cards, next_page = tab.locator(".card"), tab.get_by_role("link", name="Next page")
    await follow(tab, next_page)
    await next_page.scroll_into_view_if_needed()
    place = await tab.evaluate("scrollY")
    await follow(tab, next_page)
    await expect(cards).to_have_count(1)
    await expect(next_page).to_have_count(0)

    await tab.go_back()
    await expect(cards.first.locator(f'a[href="/sessions/{requests[3].session}"]')).to_be_visible()
    await eventually(lambda: tab.evaluate(f"scrollY > 0 && Math.abs(scrollY - {place}) < 2"))
    await client.deny(requests[3].id)
    await expect(cards.last.locator(f'a[href="/sessions/{requests[6].session}"]')).to_be_attached()

    await tab.get_by_label("Age", exact=True).select_option("Over an hour ago")
    await search(tab, ask.order)
    await expect(tab.get_by_text("No request matches")).to_be_visible()
    await tab.get_by_label("Age", exact=True).select_option("In the last hour")
    await tab.get_by_label("Tool").fill("refund")
    await search(tab, f"{ask.order} 777")
    found = next(it for it in await ask(776, 777) if it.input["amount"] == 777)
    await expect(cards).to_have_count(1)
    await client.delete(found.session)
    await expect(tab.locator(".outcome")).to_have_text("Its session was deleted.")


@pytest.mark.screens("desk", "phone", "firefox")
async def test_only_the_requests_that_the_confirmation_named_are_approved(
    shop, client, console, open_tab, accessible, ask
):
    kept, taken, stopped, late, unticked = requests = await ask(1, 2, 3, 4, 5)
    await client.steer(stopped.session, "STOP, wrong order")
    tab = await open_tab(f"{console}/?search={ask.order}")
    await follow(tab, tab.get_by_role("link", name="Answer several"))
    await tab.get_by_label("All 5 on this page").check()
    await tab.locator(f'[value="{unticked.id}"]').uncheck()
    await accessible(tab)
    await follow(tab, tab.get_by_role("button", name="Approve…"))
    await expect(tab.locator(".named .when a")).to_have_text([kept.id, taken.id, late.id])
    await expect(tab.locator(".left-out")).to_contain_text(f"{stopped.id}: admin wrote a message")
    await accessible(tab)

    await client.deny(taken.id)
    await client.steer(late.session, "Wait!")
    [newcomer] = await ask(6)
    await tab.get_by_role("button", name="Approve these 3 requests").dblclick()
    await expect(tab.get_by_role("heading", name="You approved 1 of 3 requests")).to_be_visible()
    await expect(tab.locator(".results li", has_text=taken.id)).to_contain_text("not approved")
    await finished(client, kept.session)
    assert [len(shop.journal(it.session)) for it in requests] == [1, 0, 0, 0, 0]
    assert await client.approvals(search=str(ask.order)) == [stopped, late, unticked, newcomer]
    await accessible(tab)

    await follow(tab, tab.get_by_role("link", name="Answer more"))
    await tab.get_by_label("All 4 on this page").check()
    await follow(tab, tab.get_by_role("button", name="Deny…"))
    await tab.get_by_label("Reason").fill("Duplicates")
    await follow(tab, tab.get_by_role("button", name="Deny these 4 requests"))
    assert len(await client.decisions(search=f"duplicates {ask.order}", decision="deny")) == 4


async def test_the_record_shows_who_decided_what_and_downloads_it(client, console, open_tab, ask):
    edited, denied = await ask(300, 300, token="swordfish")
    await client.approve(edited.id, input=edited.input | {"amount": 3})
    await finished(client, edited.session)
    await client.deny(denied.id, f"=1+1 Zoë {MARKUP}")
    tab = await open_tab(console)
    await follow(tab, tab.get_by_role("link", name="Decided"))
    await tab.get_by_label("Answered by").fill("admin")
    await tab.get_by_label("From (UTC)").fill("2020-01-01")
    await search(tab, ask.order)
    rows = tab.locator(".decision")
    await expect(rows.locator(".who")).to_have_text(["denied by admin", "approved as edited by admin"])
    for row in await rows.all():
        await row.locator("summary").click()
    await expect(rows.first).to_contain_text(MARKUP)
    await expect(rows.last.locator("section")).to_contain_text(
        ["As asked amount 300", "As run amount 3 order"]
    )
    await expect(rows.last.locator(".timeline li")).to_contain_text(["asked", "admin approved", "completed"])
    assert "swordfish" not in await tab.content()

    files = {}
    for name in ("CSV", "JSON lines"):
        async with tab.expect_download() as started:
            await tab.get_by_role("link", name=name).click()
        files[name] = (await (await started.value).path()).read_text("utf-8-sig").splitlines()
    assert [row["reason"][:9] for row in csv.DictReader(files["CSV"])] == ["'=1+1 Zoë", ""]
    assert [json.loads(line)["id"] for line in files["JSON lines"]] == [denied.id, edited.id]


async def test_sessions_are_found_by_later_words_and_by_failure_and_a_fork_is_marked(
    shop, client, console, open_tab
):
    name = shop.script("Hello.", HttpError(400, "No."))
    await client.send(name, session=name)
    await client.start("where is my parcel?", session=name)
    await client.fork(name, (await finished(client, name))[-1].seq)
    tab = await open_tab(f"{console}/sessions")
    await search(tab, f"parcel {name} where")
    rows = tab.locator("tbody tr")
    await expect(rows).to_contain_text([f"fork of {name} at #", "failed"])
    await expect(tab.get_by_text("leave out model calls that were cancelled or cut off")).to_be_visible()
    await tab.get_by_label("Status").select_option("failed")
    await search(tab, f"parcel {name}")
    await expect(rows).to_have_count(1)
