"""A session's page, and the eval viewer, in a real Chromium."""

import re
import subprocess

import pytest
from playwright.async_api import expect

from perdure.client import Client
from perdure.web.console import running_console
from perdure.web.console.logs import WINDOW_EVENTS
from tests.support.daemon import PERDURE, WAIT_TIMEOUT_S, eventually
from tests.support.model_server import Call, Hold, Reply, Silence, Thinking
from tests.support.shop_fixtures import finished, of_type, pending
from tests.web.samples import MARKDOWN, MARKUP, result, write_run

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]  # The first may install the browser.


async def shows_markup_as_text(tab):
    assert MARKUP[:40] in await tab.locator("main").text_content(), tab.url
    assert await tab.locator('#injected, main img, main script, a[href^="javascript"]').count() == 0


async def test_a_conversation_streams_and_can_be_steered_and_cancelled(shop, client, console, open_tab):
    hold, gate = Hold(), shop.new_gate()
    first = Reply(Thinking("Let me think."), "I will **build** ", hold, "it.", Call("build", {"gate": gate}))
    name = shop.script(first, "It is building.", Reply("Never", Silence()))
    listing, tab = await open_tab(f"{console}/sessions?search={name}"), await open_tab(f"{console}/new")
    await tab.get_by_label("Message").fill(name)
    await tab.get_by_role("button", name="Start").click()

    await expect(tab.locator("#draft strong")).to_have_text("build")
    await expect(listing.locator("tbody tr")).to_contain_text("running")
    await tab.get_by_label("Message").fill("Use the cache.")
    await tab.keyboard.press("Enter")
    await expect(tab.locator(".said.user").last).to_contain_text("Use the cache.")
    await expect(tab.get_by_label("Message")).to_be_empty()
    hold.release()
    await expect(tab.locator(".said.assistant .markdown")).to_have_text(
        ["I will build it.", "It is building."]
    )
    await expect(tab.locator(".aside").first).to_contain_text("Let me think.")
    await expect(tab.locator(".task")).to_contain_text("compiling")
    await expect(tab.locator(".facts").first).to_contain_text("Context")
    assert shop.requests(name)[1].last_user_text == "Use the cache."

    await client.start("From elsewhere.", session=tab.url.rpartition("/")[2])
    await expect(tab.locator(".said.user").last).to_contain_text("From elsewhere.")
    await tab.get_by_role("button", name="Cancel run").click()
    await expect(tab.get_by_text("The run was cancelled.")).to_be_visible()
    await expect(tab.locator(".task .pill")).to_have_text("cancelled")
    await expect(listing.locator("tbody tr")).to_contain_text("cancelled")
    await tab.get_by_role("link", name="Timing").click()
    await expect(tab.locator(".waterfall:not(.totals)").first.locator(".label")).to_have_text(
        ["model", "build"]
    )
    async with tab.expect_download() as download:
        await tab.get_by_role("link", name="Download as an eval").click()
    assert "I will **build** it." in (await (await download.value).path()).read_text()


async def test_stepping_back_to_fork_and_rewind(shop, client, console, open_tab):
    name = shop.script("First answer.", "Second answer.")
    await client.send(name, session=name)
    await client.send("Again.", session=name)
    point = of_type(await client.log(name), "done")[0].seq

    tab = await open_tab(f"{console}/sessions/{name}")
    await tab.get_by_role("link", name=f"Step back to event {point + 2}").click()
    for seq in (point + 2, point + 1):
        await expect(tab.locator(".past b")).to_have_text(str(seq))
        await tab.wait_for_load_state()
        await tab.keyboard.press("[")
    await expect(tab.locator(".past b")).to_have_text(str(point))
    await expect(tab.locator(".markdown")).to_have_text(["First answer."])
    past = tab.url
    await tab.get_by_role("button", name="Fork here").click()
    await expect(tab.locator(".note")).to_contain_text(f"Forked by admin at event {point} of {name}")
    assert (await client.session(tab.url.rpartition("/")[2])).status == "idle"

    await tab.goto(past)
    await tab.get_by_role("button", name="Rewind here").click()
    await expect(tab.locator(".said.unseen")).to_contain_text(["Again.", "Second answer."])
    await tab.get_by_label("Message").fill("Otherwise.")
    await tab.get_by_role("button", name="Send").click()
    await eventually(lambda: len(shop.requests(name)) == 3)
    assert shop.requests(name)[-1].user_texts == [name, "Otherwise."]

    await finished(client, name)
    await client.delete(name)
    await expect(tab.get_by_role("heading", name="Not found")).to_be_visible()


async def test_a_subagent_s_request_is_answered_on_its_parent_s_page(shop, client, console, open_tab):
    errand = shop.script(Call("refund", {"amount": 9}), "The helper is done.")
    name = shop.script(Call("subagent", {"agent": "helper", "prompt": errand}), "All done.")
    await client.start(name, session=name)
    tab = await open_tab(f"{console}/sessions/{name}")
    await expect(tab.locator(".card")).to_contain_text("helper (subagent)")
    await tab.get_by_role("button", name="Approve", exact=True).click()
    await expect(tab.get_by_text("All done.")).to_be_visible()
    await tab.get_by_role("link", name="Open the subagent’s session").click()
    await expect(tab.locator(".markdown")).to_have_text("The helper is done.")


async def test_markup_stays_text_in_the_console(shop, client, console, open_tab):
    file = {"path": "page.html", "content": MARKUP}
    name = shop.script(
        Reply(Thinking(MARKUP), f"{MARKUP}\n\n{MARKDOWN}", Call("write_file", file)),
        Call("read_file", {"path": "page.html"}),
        Reply(MARKUP, Call("ask_user", {"question": MARKUP, "options": [MARKUP]})),
    )
    await client.start(f"{MARKUP} {name} ", session=name)
    await pending(client, name)
    for path in ("/?show=200", "/sessions", f"/sessions/{name}?view=log", f"/sessions/{name}"):
        await shows_markup_as_text(tab := await open_tab(console + path))
    await expect(tab.locator(".call .output").last).to_contain_text(MARKUP)
    await expect(tab.get_by_text("image not loaded: chart")).to_be_visible()
    await client.start(f"And live: {MARKUP}", session=name, if_busy="follow_up")
    await expect(tab.locator(".said.user").last).to_contain_text(f"And live: {MARKUP}")
    await shows_markup_as_text(tab)
    await client.cancel(name)


@pytest.mark.screens("desk")
async def test_a_session_of_ten_thousand_events_opens_by_reading_a_few(shop, client, open_tab):
    def turn(number):
        return [Call("awkward", {"kind": "nan", "size": 100 * number + call}) for call in range(25)]

    turns = map(turn, range(110))
    name = shop.script(lambda request: next(turns, "The end."))
    await client.send(name, session=name)
    head = (await client.session(name)).head
    assert head > 10_000
    read = []

    class Counting(Client):
        async def log_page(self, *arguments, **options):
            page = await super().log_page(*arguments, **options)
            read.extend(page.events)
            return page

        def watch(self, session, after_seq=0):
            read.extend(range(after_seq, head))
            return super().watch(session, after_seq)

    async with running_console("127.0.0.1:0", lambda token: Counting(shop.daemon.address, token)) as console:
        tab = await open_tab(f"{console}/new")
        await tab.goto(f"{console}/sessions/{name}")
        await expect(tab.locator("#connection")).to_have_text("Live")
        await expect(tab.get_by_text("The end.")).to_be_in_viewport()
        assert 0 < len(read) <= 2 * WINDOW_EVENTS  # Once for the page, and once for its stream.
        await tab.get_by_role("link", name=re.compile("earlier events")).click()
        await expect(tab.get_by_role("link", name=re.compile("later events"))).to_be_visible()
        await expect(tab.locator("#connection")).to_have_text("Live")
        assert len(read) <= 4 * WINDOW_EVENTS


@pytest.mark.screens("phone")
async def test_the_eval_viewer_shows_every_view_and_markup_stays_text(tmp_path, open_tab):
    events = [
        {"type": "message", "role": "assistant", "text": f"{MARKUP}\n\n{MARKDOWN}"},
        {"type": "action.called", "callId": "c", "name": MARKUP, "input": {MARKUP: MARKUP}},
        {"type": "action.result", "callId": "c", "output": MARKUP, "status": "failed"},
    ]
    files = {
        "e/events.json": events,
        "e/transcript.jsonl": events,
        "e/diff.json": {"generatedFiles": {MARKUP: f"\n{MARKUP}"}, "originalFiles": {MARKUP: "was"}},
        "e/test-output.txt": f"\x1b[31m{MARKUP}\x1b[0m",
        "e/trace.json": [{"spanId": "s", "name": MARKUP, "kind": MARKUP, "startMs": 0, "endMs": 9}],
    }
    check = {"name": MARKUP, "passed": False, "detail": MARKUP}
    attempt = result(MARKUP, "failed", model=MARKUP, assertions=[check], artifactsDir="e")
    write_run(tmp_path, "2026-01-01T00-00-00", [result(MARKUP, model=MARKUP)])
    write_run(tmp_path, "2026-01-02T00-00-00", [attempt, attempt | {"outcome": "passed"}], files)

    command = [*PERDURE, "eval", "view", tmp_path, "--listen", "127.0.0.1:0", "--no-open"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            tab = await open_tab(re.search(r"http://\S+", viewer.stdout.readline())[0])
            await tab.set_viewport_size({"width": 360, "height": 740})
            await expect(tab.get_by_role("heading", level=1)).to_have_text("1 of 2 attempts passed")
            await expect(tab.locator("#changes")).to_contain_text("Within noise")
            await expect(tab.locator(".plot circle")).to_be_visible()
            await shows_markup_as_text(tab)
            await tab.get_by_role("link", name="Attempt 1: failed").click()
            for view in ("Events", "Diff", "Test output", "Timing", "Raw log", "Transcript"):
                async with tab.expect_navigation():
                    await tab.get_by_role("link", name=view, exact=True).click()
                await expect(tab.locator("#views")).to_contain_text(MARKUP)
                await shows_markup_as_text(tab)
                assert await tab.evaluate("document.documentElement.scrollWidth <= innerWidth"), view
            await tab.get_by_role("link", name="Diff", exact=True).click()
            await expect(tab.locator(".line.added").first).to_be_visible()  # A blank line keeps its height.
        finally:
            viewer.terminate()
        assert viewer.wait(WAIT_TIMEOUT_S) == 0
