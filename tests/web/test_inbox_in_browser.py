"""Answering requests in real browsers."""

import asyncio
import json
import re
import subprocess

import pytest
from playwright.async_api import expect

from tests.support.daemon import PERDURE, WAIT_TIMEOUT_S, agent_table, eventually, free_port
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, of_type, pending
from tests.web import browsers

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]  # The first may install the browser.


@pytest.fixture
def shop(own_shop, start_daemon):
    """A daemon with its own console, and an inbox that no other test fills."""
    address = f"127.0.0.1:{free_port()}"
    tools = ["shop_tools:deploy", "edit_file", "write_file"]
    wary = agent_table(own_shop.model, "wary", tools=tools, ask=["deploy"])
    own_shop.daemon = start_daemon(own_shop.config() + wary, web=address, **own_shop.daemon_options())
    own_shop.console = f"http://{address}"
    yield own_shop
    assert "Traceback" not in own_shop.daemon.output


async def asking(shop, client, call, **options):
    name = shop.script(call, "Settled.")
    await client.start(name, session=name, **options)
    await pending(client, name)
    return name


def card_of(tab, name):
    return tab.locator(".card").filter(has=tab.locator(f'a[href="/sessions/{name}"]'))


def button(place, name):
    return place.locator("button, summary").get_by_text(name, exact=True)


@pytest.mark.screens("desk")
async def test_two_tabs_and_the_command_line_outlast_a_killed_daemon(shop, open_tab):
    daemon, name = shop.daemon, shop.script(Call("refund", {"amount": 300, "order": 7}), "Refund **sent**.")
    first, second = await open_tab(shop.console), await open_tab(shop.console)
    await expect(first.get_by_text("Nothing is waiting")).to_be_visible()
    command = [*PERDURE, "run", name, "--session", name]
    with subprocess.Popen(command, env=daemon.env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as cli:
        try:
            for tab in (first, second):
                await expect(card_of(tab, name)).to_contain_text("300")
                await expect(tab).to_have_title("(1) Inbox · perdure")
            third = await open_tab(f"{shop.console}/sessions/{name}")
            await button(first, "Edit").click()
            await browsers.edit(first.get_by_label("amount", exact=True), "120")

            daemon.kill()
            for tab in (first, second, third):
                await expect(tab.get_by_text("Reconnecting…")).to_be_visible()
            await button(first, "Approve with these arguments").click()
            await expect(first.get_by_role("alert")).to_contain_text("offline")
            await asyncio.to_thread(daemon.start)
            for tab in (first, second, third):
                await expect(tab.locator("#connection")).to_have_text("Live")
                await expect(tab.get_by_text("Reconnecting…")).to_be_hidden()

            await button(first, "Approve with these arguments").click()  # The edit is still there.
            for tab in (first, second):
                await expect(tab.get_by_text("Nothing is waiting")).to_be_visible()
            await expect(third.locator(".said.assistant strong")).to_have_text("sent")
            await expect(third.locator(".call")).to_contain_text("Edited and approved by admin")
            printed, _ = await asyncio.to_thread(cli.communicate, timeout=WAIT_TIMEOUT_S)
        finally:
            cli.kill()
    assert cli.returncode == 0 and b"Refund **sent**." in printed
    assert shop.journal(name) == ["refund 120 7"]


@pytest.mark.screens("desk", "firefox")
async def test_the_keyboard_alone_clears_the_inbox(shop, client, open_tab):
    names = [await asking(shop, client, Call("refund", {"amount": amount})) for amount in (1, 2, 3, 4)]
    tab = await open_tab(shop.console)
    await expect(tab.locator(".card .fields dd:first-of-type")).to_have_text(["1", "2", "3", "4"])

    async def selected(name):
        await expect(card_of(tab, name)).to_be_focused()
        await expect(tab.locator(".settling")).to_have_count(0)

    await tab.keyboard.type("a")  # With nothing selected, this approves nothing.
    await tab.keyboard.press("Control+Enter")
    await tab.keyboard.press("Escape")
    await tab.keyboard.type("jjk")
    await selected(names[0])
    await tab.keyboard.type("dtoo late, and jammed\n")  # Letters in a field are not shortcuts.
    await selected(names[1])
    await tab.keyboard.press("e")
    await tab.keyboard.press("Control+a")
    await tab.keyboard.type("2\n0x")  # Enter in an argument's field approves nothing.
    await tab.keyboard.press("Control+Enter")
    await expect(tab.get_by_role("alert")).to_contain_text("amount must be a whole number")
    await tab.keyboard.press("Backspace")
    await tab.keyboard.press("Control+Enter")
    await selected(names[2])

    await client.deny((await pending(client, names[2]))[0].id)
    await expect(tab.get_by_text("closed elsewhere")).to_be_visible()
    await expect(tab.locator(".card:focus-within")).to_have_count(0)  # So a late key lands on no other card.
    await tab.keyboard.press("j")
    await selected(names[3])
    await tab.keyboard.press("a")
    await tab.keyboard.press("Control+Enter")

    logs = [await finished(client, name) for name in names]
    assert of_type(logs[0], "approval_resolved")[0].reason == "too late, and jammed"
    assert [shop.journal(name) for name in names] == [[], ["refund 20 0"], [], ["refund 4 0"]]


@pytest.mark.screens("phone", "firefox")
async def test_each_kind_of_request_on_a_phone(shop, client, open_tab):
    gate = shop.new_gate()
    recorded, repeated = [shop.script(Call("wire", {"gate": gate}), "Settled.") for _ in range(2)]
    for name in (recorded, repeated):
        await client.start(name, session=name)
    await eventually(lambda: shop.journal(recorded) and shop.journal(repeated))
    await asyncio.to_thread(shop.daemon.restart)
    shop.open_gate(gate)
    question = Call("ask_user", {"question": "Which size?", "options": ["small", "large"]})
    chosen, typed = await asking(shop, client, question), await asking(shop, client, question)
    twice = shop.script(Call("refund", {"amount": 1}), Call("refund", {"amount": 2}), "Settled.")
    await client.start(twice, session=twice)
    hidden = await asking(
        shop, client, Call("deploy", {"gate": "\u202etxt.exe\u200b" + "x" * 300}), agent="wary"
    )

    tab = await open_tab(shop.console)
    await tab.set_viewport_size({"width": 360, "height": 740})
    await expect(tab.locator(".card")).to_have_count(6)
    await expect(card_of(tab, hidden).locator(".fields mark")).to_have_text(["⟨U+202E⟩", "⟨U+200B⟩"])
    await expect(card_of(tab, hidden)).to_contain_text("invisible or direction-changing")
    assert "\u202e" not in await tab.content()
    assert await tab.evaluate("document.documentElement.scrollWidth <= innerWidth")

    await button(card_of(tab, chosen), "large").click()
    await card_of(tab, typed).get_by_label("Your answer").fill("très grand")
    await button(card_of(tab, typed), "Answer").click()
    await button(card_of(tab, recorded), "Record the result").click()
    await card_of(tab, recorded).get_by_label("What really happened").fill("The bank has it.")
    await button(card_of(tab, recorded), "Record it").click()
    for name, steps in {
        repeated: ("Run it again", "Run wire again"),
        twice: ("Always allow", "Any call of refund"),
    }.items():
        for step in steps:
            await button(card_of(tab, name), step).click()

    async def results(name):
        return json.dumps([it.content for it in of_type(await finished(client, name), "tool_result")])

    assert "large" in await results(chosen) and "tr\\u00e8s grand" in await results(typed)
    assert "The bank has it." in await results(recorded) and shop.journal(recorded) == ["wire"]
    assert "wired" in await results(repeated) and shop.journal(repeated) == ["wire", "wire"]
    assert await results(twice) == '["refunded 1", "refunded 2"]'
    await expect(tab.locator(".card")).to_have_count(1)


@pytest.mark.screens("desk", "phone", "firefox")
async def test_a_file_change_is_a_diff_in_its_place_with_secrets_masked(shop, client, open_tab):
    secret = "sk-" + "a1B2" * 10
    edit = Call("edit_file", {"path": "app.ini", "old": "debug = 1", "new": "debug = 0"})
    rewrite = Call("write_file", {"path": "app.ini", "content": f"key = {secret}\nport = 80\n"})
    name = await client.create_session(shop.script(edit, rewrite, "Settled."), agent="wary")
    await client.put_files(name, {"app.ini": f"key = {secret}\nport = 80\ndebug = 1\n"})
    await client.start(name, session=name)

    tab = await open_tab(shop.console)
    await expect(tab.locator(".line.added")).to_have_text("3debug = 0")
    await expect(tab.locator(".line.same").last).to_contain_text("port = 80")
    assert secret not in await tab.content()
    await button(tab, "Approve").click()
    await expect(tab.locator(".card h2 code")).to_have_text("write_file")
    await expect(tab.locator(".card .diff :is(del, ins)")).to_have_text(["debug = 0"])
    await expect(tab.get_by_text("masked on both sides")).to_be_visible()


@pytest.mark.screens("desk")
async def test_a_console_by_itself_notices_the_daemon_and_spares_connections(shop, open_tab):
    command = [*PERDURE, "web", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, env=shop.daemon.env, stdout=subprocess.PIPE, text=True) as web:
        try:
            link = re.search(r"http://\S+", web.stdout.readline())[0]
            first = await open_tab(link, token="the link alone must do")
            await first.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
            second = await open_tab(first.url)
            await expect(first.locator("#connection")).to_have_text("Connecting")

            shop.daemon.kill()
            await expect(second.get_by_text("Reconnecting…")).to_be_visible()
            await first.reload()
            await expect(first.get_by_role("heading")).to_have_text("The daemon is offline")
            await asyncio.to_thread(shop.daemon.start)
            await expect(second.locator("#connection")).to_have_text("Live")
            await expect(first.get_by_text("Nothing is waiting")).to_be_visible()
        finally:
            web.terminate()
        assert web.wait(WAIT_TIMEOUT_S) == 0


@pytest.mark.screens("desk", "phone", "firefox")
async def test_an_edit_keeps_a_big_integer_and_an_emptied_box_approves_nothing(shop, client, open_tab):
    name = await asking(shop, client, Call("refund", {"amount": 300, "order": 2**53 + 1}))
    tab = await open_tab(shop.console)
    await button(tab, "Edit").click()
    await button(tab, "Edit as JSON instead").click()
    box, send = tab.get_by_label("Arguments, as JSON"), button(tab, "Approve with these arguments")
    shown = await box.input_value()
    for text, problem in ((" ", "must be a JSON object"), ("{}", "edit was refused")):
        await browsers.edit(box, text)
        await send.click()
        await expect(tab.get_by_role("alert")).to_contain_text(problem)
    await browsers.edit(box, shown.replace("300", "120"))
    await send.dblclick()
    await expect(tab.locator(".closed")).to_be_visible()
    await finished(client, name)
    assert shop.journal(name) == [f"refund 120 {2**53 + 1}"]
