"""A session's page tells the log's story, and is comfortable to work in."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from perdure.web.console.logs import WINDOW_EVENTS
from tests.support.daemon import eventually
from tests.support.model_server import Call, Hold, Reply
from tests.support.shop_fixtures import finished, logged, pending
from tests.web.test_inbox_in_browser import button

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]  # The first may install the browser.


@pytest.fixture
def open_session(console, open_tab):
    return lambda name, query="", **options: open_tab(f"{console}/sessions/{name}{query}", **options)


def fact(tab, name):
    return tab.locator(f".facts dt:text-is('{name}') + dd")


async def test_input_stands_below_the_reply_that_never_saw_it_and_a_selection_outlasts_streaming(
    shop, client, open_session
):
    first, second = Hold(), Hold()
    name = shop.script(Reply("Order 4711 is ", first, "on its ", second, "way."), "Steered.")
    await client.start(name, session=name)
    tab = await open_session(name)
    await expect(tab.locator("#draft")).to_contain_text("4711 is")
    await client.steer(name, "Meanwhile.")
    await client.start("Afterwards.", session=name, if_busy="follow_up")
    await tab.locator("#draft p").evaluate(
        "(p) => getSelection().setBaseAndExtent(p.firstChild, 6, p.firstChild, 10)"
    )

    first.release()
    await expect(tab.locator("#draft")).to_contain_text("on its")
    assert await tab.evaluate("getSelection().toString()") == "4711"
    second.release()
    await expect(tab.locator(".said > :is(.text, .markdown)")).to_have_text(
        [name, "Order 4711 is on its way.", "Meanwhile.", "Afterwards.", "Steered."]
    )
    assert await tab.evaluate("getSelection().toString()") == "4711"
    assert shop.requests(name)[-1].user_texts == [name, "Meanwhile.", "Afterwards."]
    done = (await finished(client, name))[-1]
    await expect(tab.locator(".seq").last).to_have_text(f"#{done.seq}")


async def test_an_edit_keeps_the_model_s_arguments_a_draft_is_kept_and_timing_has_totals(
    shop, client, open_session, accessible
):
    name = shop.script(Call("refund", {"amount": 300}), "Done.")
    await client.start(name, session=name)
    await client.approve((await pending(client, name))[0].id, input={"amount": 3})
    await finished(client, name)
    tab = await open_session(name)
    await tab.locator(".call summary").click()
    await expect(tab.locator(".call .fields dd")).to_have_text(["3", "300"])
    await expect(tab.locator(".asked")).to_contain_text("The model had asked for")
    await accessible(tab)

    await tab.get_by_label("Message").fill("Half a thought")
    await tab.get_by_role("link", name="Timing").click()
    await expect(tab.locator(".totals dt")).to_have_text(["Total", "Model", "Tools", "Waiting for people"])
    await accessible(tab)
    await tab.get_by_role("link", name="Log", exact=True).click()
    await expect(tab.locator(".raw").first).to_be_visible()
    await accessible(tab)
    await tab.get_by_role("link", name="Conversation").click()
    await expect(tab.get_by_label("Message")).to_have_value("Half a thought")

    await button(tab, "Send").click()
    await expect(tab.get_by_label("Message")).to_be_empty()
    await tab.reload()
    await expect(tab.get_by_label("Message")).to_be_empty()


@pytest.mark.screens("phone")
async def test_a_call_that_ran_twice_says_so_and_an_unknown_outcome_can_be_a_failure(
    shop, client, open_session
):
    gate = shop.new_gate()
    repeated, failed = names = [shop.script(Call("wire", {"gate": gate}), "Settled.") for _ in range(2)]
    for name in names:
        await client.start(name, session=name)
    await eventually(lambda: all(map(shop.journal, names)))
    fork = await client.fork(failed, (await logged(client, failed, "tool_call_start")).seq)
    await asyncio.to_thread(shop.daemon.restart)
    shop.open_gate(gate)

    await client.approve((await pending(client, repeated))[0].id)
    tab = await open_session(repeated)
    await expect(tab.locator(".call .pill")).to_have_text(["ran 2 times", "completed"])
    await expect(tab.locator(".call")).to_contain_text("Run again by admin")

    tab = await open_session(failed)
    await button(tab, "Record the result").click()
    await tab.get_by_label("What really happened").fill("The bank refused it.")
    await button(tab, "Record it as a failure").click()
    await expect(tab.locator(".call .pill")).to_have_text("failed")
    await expect(tab.locator(".call")).to_contain_text("Recorded as failed by admin: The bank refused it.")
    assert shop.journal(failed) == ["wire"]

    tab = await open_session(fork.session)
    await expect(tab.locator(".call .pill")).to_have_text("outcome unknown")


@pytest.mark.screens("desk")
async def test_totals_say_what_they_lack_and_the_meter_follows_a_rewind(shop, client, open_session):
    name = shop.script("Short.", "long " * 8000, "Third.", Reply("So far", Hold()))
    await client.send(name, session=name)
    short = (await client.session(name)).head
    for text in ("More.", "And more."):
        await client.send(text, session=name)
    tab = await open_session(name)
    await expect(fact(tab, "Context")).to_have_text(re.compile(r"^\d\dk"))
    await expect(fact(tab, "Tokens")).not_to_contain_text("at least")

    await client.start("Go on.", session=name)
    await expect(tab.locator("#draft")).to_contain_text("So far")
    await button(tab, "Cancel run").click()
    await expect(fact(tab, "Tokens")).to_contain_text("at least")
    await expect(tab.locator(".facts").first).to_contain_text("lack 1 model call")

    await client.rewind(name, short)
    for _ in range(2):
        await expect(fact(tab, "Context")).to_have_text(re.compile(r"^(\d,)?\d{3} tokens"))
        await tab.reload()


@pytest.mark.screens("desk")
async def test_earlier_pages_mark_what_was_rewound_and_lead_forward_again(
    shop, client, open_session, accessible
):
    turns = iter(
        [[Call("awkward", {"kind": "nan", "size": 20 * n + c}) for c in range(20)] for n in range(11)]
    )
    name = shop.script("Kept.", lambda request: next(turns, "The end."))
    await client.send(name, session=name)
    kept = (await client.session(name)).head
    await client.send("A mistake.", session=name)
    assert (await client.rewind(name, kept)).seq > 2 * WINDOW_EVENTS

    tab = await open_session(name)
    for _ in range(2):
        async with tab.expect_navigation():
            await tab.get_by_role("link", name=re.compile("earlier events")).click()
    await expect(tab.locator(".said:not(.unseen) > :is(.text, .markdown)")).to_have_text([name, "Kept."])
    await expect(tab.locator(".said.unseen")).to_contain_text("A mistake.")
    await expect(tab.locator(".past")).to_have_count(0)
    await accessible(tab)

    seen = set()
    while await (later := tab.get_by_role("link", name=re.compile("later events"))).count():
        seen.update(await tab.locator(".call.unseen .gist").all_text_contents())
        async with tab.expect_navigation():
            await later.click()
    assert len(seen | set(await tab.locator(".call.unseen .gist").all_text_contents())) == 220


async def test_every_task_is_shown_with_the_end_of_its_output_in_colour(shop, client, open_session):
    name = await client.create_session(shop.script("Noted."))
    await client.send(name, session=name)
    for _ in range(10):
        await client.start_task(name, "lookup")
    await client.start_task(name, "awkward", {"kind": "build_log"}, label="long")
    stuck = await client.start_task(name, "lookup", {"gate": "never"}, label="stuck")
    async for update in client.watch_task(name, stuck.task_id):
        if update.output:
            await client.cancel_task(name, stuck.task_id)
    await logged(client, name, "background_completed", 12)

    tab = await open_session(name)
    await expect(tab.locator(".task")).to_have_count(12)
    await expect(tab.locator(".task", has_text="stuck").locator(".output")).to_contain_text("looking")
    long = tab.locator(".task", has_text="long").locator(".output")
    await expect(long).to_contain_text("[exit code 1]")
    await expect(long.locator(".bad")).to_have_text("FAILED")
    assert "U+001B" not in await tab.content()


@pytest.mark.screens("phone")
async def test_a_long_option_wraps(shop, client, open_session):
    name = shop.script(Call("ask_user", {"question": "Which?", "options": ["x" * 200, "a few words " * 20]}))
    await client.start(name, session=name)
    tab = await open_session(name)
    await expect(tab.locator(".card")).to_contain_text("a few words")
    assert await tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
