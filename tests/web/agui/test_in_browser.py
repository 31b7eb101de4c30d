"""The real @ag-ui/client and CopilotKit's core, in Chromium, on a page of another origin."""

import asyncio
import functools
import json
import os
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

import pytest

from tests.support.daemon import eventually
from tests.support.model_server import Call, Hold, Reply
from tests.support.shop_fixtures import logged, of_type
from tests.web import browsers

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

PACKAGES = ("@ag-ui/client@1.0.5", "@copilotkit/core@1.85.0", "esbuild@0.28.2")
either_kit = pytest.mark.parametrize("kit", ["official", "copilotkit"])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, modules = tmp_path_factory.mktemp("site"), browsers.node_modules(*PACKAGES)
    [esbuild] = modules.glob("@esbuild/*/bin/esbuild")
    command = [esbuild, Path(__file__).with_name("page.js"), "--bundle", f"--outdir={folder}"]
    subprocess.run(command, env=os.environ | {"NODE_PATH": str(modules)}, check=True)
    (folder / "index.html").write_text('<meta charset="utf-8"><script src="page.js"></script>')
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", chromium=browsers.chromium_path())
        server.shutdown()


@pytest.fixture
async def browser(site):
    """`painted` has a future for each run of the page's tool, which returns once that is set."""
    from playwright.async_api import async_playwright

    painted, faults = [], []

    async def paint():
        painted.append(asyncio.get_running_loop().create_future())
        return await painted[-1]

    async def open(kit, url, token, thread, **options):
        query = {"kit": kit, "url": f"{url}/agui", "token": token, "threadId": thread}
        tab = await context.new_page()
        await tab.goto(f"{site.url}/?{urlencode(query | {'options': json.dumps(options)})}")
        return tab

    async with async_playwright() as playwright:
        chromium = await playwright.chromium.launch(executable_path=site.chromium)
        context = await chromium.new_context()
        context.on("weberror", lambda it: faults.append(str(it.error)))
        await context.route(lambda url: urlsplit(url).hostname != "127.0.0.1", lambda route: route.abort())
        await context.expose_function("paint", paint)
        yield SimpleNamespace(open=open, painted=painted)
        for future in painted:
            future.cancel()
        await chromium.close()
    assert set(faults) <= {"network error", "Failed to fetch"}  # A page that is left reports its stream.


@pytest.fixture
def open_tab(browser, yard, yard_url):
    return lambda kit, thread, **options: browser.open(kit, yard_url, yard.admin_token, thread, **options)


async def begin(tab, script):
    await tab.evaluate(f"void (window.running = {script})")


async def end(tab):
    return await tab.evaluate("running.then(shown)")


async def painting(browser, count):
    await eventually(lambda: len(browser.painted) >= count)
    return browser.painted[count - 1]


@either_kit
async def test_a_tool_runs_once_across_reloads_before_it_is_handed_out_and_after_its_result(
    yard, browser, open_tab, kit
):
    before, after = Hold(), Hold()
    name = yard.script(Reply(before, Call("paint")), Reply(after, "Done."))
    tab = await open_tab(kit, name)
    await begin(tab, f"say('{name}')")
    await eventually(lambda: yard.requests(name))

    await tab.reload()
    await begin(tab, "run()")
    await tab.wait_for_function("agent.messages.length")
    before.release()
    (await painting(browser, 1)).set_result("red")
    await logged(yard.client, name, "tool_result")

    await tab.reload()
    await begin(tab, "run()")
    await tab.wait_for_function("agent.messages.length === 3")
    after.release()
    assert await end(tab) == [name, "paint", "red", "Done."]
    await tab.reload()
    assert await tab.evaluate("run().then(shown)") == [name, "paint", "red", "Done."]
    assert len(browser.painted) == 1


@either_kit
async def test_a_reload_while_the_tool_runs_leaves_its_outcome_unknown(yard, browser, open_tab, kit):
    name = yard.script(Call("paint"), "Done.")
    tab = await open_tab(kit, name, graceS=0)  # CopilotKit cannot set this, and so tests the default.
    await begin(tab, f"say('{name}')")
    await painting(browser, 1)

    await tab.reload()
    *_, result, reply = await tab.evaluate("run().then(shown)")

    assert ("Outcome unknown" in result, reply, len(browser.painted)) == (True, "Done.", 1)


async def test_a_retry_safe_tool_runs_again_after_a_reload(yard, browser, open_tab):
    name = yard.script(Call("paint"), "Done.")
    tab = await open_tab("official", name, graceS=0, retrySafe=True)
    await begin(tab, f"say('{name}')")
    await painting(browser, 1)

    await tab.reload()
    await begin(tab, "run()")
    (await painting(browser, 2)).set_result("red")

    assert await end(tab) == [name, "paint", "red", "Done."]


@either_kit
async def test_of_two_tabs_one_runs_each_call_and_both_see_the_end(yard, browser, open_tab, kit):
    name = yard.script(Reply(hold := Hold(), Call("paint")), Call("paint"), "Done.")
    tabs = [await open_tab(kit, name, graceS=600) for _ in range(2)]
    await begin(tabs[0], f"say('{name}')")
    await eventually(lambda: yard.requests(name))
    await begin(tabs[1], "run()")
    await tabs[1].wait_for_function("agent.messages.length")

    hold.release()
    for count, colour in enumerate(("red", "blue"), 1):
        (await painting(browser, count)).set_result(colour)

    assert [await end(tab) for tab in tabs] == [[name, "paint", "red", "paint", "blue", "Done."]] * 2
    assert len(browser.painted) == len(of_type(await yard.client.log(name), "call_claimed")) == 2


async def test_copilotkit_approves_sends_context_and_regenerates(shop, http, browser):
    answers = iter(["First.", "Second."])
    name = shop.script(Call("refund", {"amount": 4}), "Refunded.", lambda request: Reply(next(answers)))
    tab = await browser.open("copilotkit", str(http.base_url).rstrip("/"), shop.daemon.token, name)

    assert await tab.evaluate(f"say('{name}').then(shown)") == [name, "refund"]
    assert (await tab.evaluate("agent.pendingInterrupts[0].message")).startswith("Allow refund with")
    refunded = [name, "refund", "refunded 4", "Refunded."]
    assert await tab.evaluate("resolve({ approved: true }).then(shown)") == refunded
    assert await tab.evaluate("regenerate().then(shown)") == refunded

    await tab.evaluate("addContext({ description: 'The page', value: 'the basket' })")
    await tab.evaluate("say('And now?')")
    assert await tab.evaluate("regenerate().then(shown)") == [*refunded, "And now?", "Second."]
    assert [it.count("the basket") for it in shop.requests(name)[-1].user_texts] == [0, 1]
    assert shop.journal(name) == ["refund 4 0"]
