"""Nobody acts without meaning to: two people in their own browsers, both in a hurry."""

import asyncio

import httpx2
import pytest
from playwright.async_api import expect

from perdure.kernel import Message, events as e
from perdure.storage import Database, PostgresCheckpointer
from tests.support.daemon import eventually
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, of_type, pending
from tests.web import browsers
from tests.web.test_inbox_in_browser import asking, button, card_of, shop  # noqa: F401

# ruff: noqa: F811

pytestmark = [pytest.mark.system, pytest.mark.timeout(900), pytest.mark.screens("desk")]


@pytest.fixture
async def tokens(client):
    return {name: (await client.create_token(name, ["run", "approve"])).secret for name in ("ada", "bob")}


@pytest.fixture
def open_as(shop, tokens, open_tab):
    """Call it for a tab in that person's own browser."""
    return lambda name, path="/", **options: open_tab(shop.console + path, tokens[name], name, **options)


async def refunds(shop, client, *amounts):
    return [await asking(shop, client, Call("refund", {"amount": it, "order": 4711})) for it in amounts]


async def settled(tab):
    await expect(tab.locator(".settling")).to_have_count(0)


async def centre(locator):
    box = await locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def deny(tab, name, reason=""):
    await button(card_of(tab, name), "Deny").click()
    await tab.keyboard.type(f"{reason}\n")


def answers_sent(tab):
    """A list that grows as the tab sends answers."""
    sent = []
    tab.on("request", lambda request: request.url.endswith("/do/answer") and sent.append(request.post_data))
    return sent


@pytest.mark.screens("desk", "firefox")
async def test_typing_that_misses_its_field_answers_nothing(shop, client, open_as):
    names = await refunds(shop, client, 1, 2, 3)
    ada, bob = await open_as("ada"), await open_as("bob")
    sent, first = answers_sent(ada), card_of(ada, names[0])

    await button(first, "Deny").click()
    await ada.keyboard.type("order ")
    await first.get_by_text("4711", exact=True).dblclick()
    await ada.keyboard.type(" was a dud, ja\n")
    await ada.keyboard.press("Control+Enter")

    await first.get_by_label("Reason").fill("")
    await ada.keyboard.type("it is ")
    await deny(bob, names[0])
    await expect(ada.locator(".outcome")).to_have_text("Denied by bob")
    await ada.keyboard.type("just a duplicate\n", delay=30)
    await ada.keyboard.press("Control+Enter")
    await expect(ada.locator(".closed input")).to_have_value("it is ")

    await ada.bring_to_front()  # In Firefox, a key presses a button only in the window that has the focus.
    for words in ("just a duplicate\n", "ja\n", "kayak a \n", "a\n"):
        await ada.reload()  # Each is the first thing typed in a page.
        await settled(ada)
        await ada.keyboard.type(words)
    for words in (" ", "x\n"):  # With the focus on Approve itself, as after a Tab too many.
        await ada.keyboard.press("Escape")
        await button(card_of(ada, names[1]), "Approve").focus()
        await ada.keyboard.type(words)

    await ada.keyboard.press("Escape")
    await button(card_of(ada, names[2]), "Approve").focus()
    await ada.keyboard.press("Enter")  # This one is meant.
    await expect(ada.locator(".outcome")).to_have_text("Approved by ada")
    await finished(client, names[2])
    assert len(sent) == 1 and [shop.journal(name) for name in names] == [[], [], ["refund 3 4711"]]


@pytest.mark.screens("desk", "phone")
async def test_a_closed_card_holds_its_place_and_says_who_answered(shop, client, open_as):
    names = await refunds(shop, client, 1, 2, 3)
    ada, bob = await open_as("ada"), await open_as("bob")
    sent, second = answers_sent(ada), button(card_of(ada, names[1]), "Approve")
    await button(card_of(ada, names[0]), "Approve").hover()
    aim, place = await centre(button(card_of(ada, names[0]), "Approve")), await centre(second)

    await deny(bob, names[0], "Too much")
    await expect(ada.locator(".outcome")).to_have_text("Denied by bob: Too much")
    await settled(ada)
    await ada.mouse.click(*aim)
    assert await centre(second) == place

    await ada.context.set_offline(True)  # Nor does it matter that the page was not listening.
    await ada.evaluate("dispatchEvent(new Event('pagehide'))")
    await button(card_of(bob, names[1]), "Approve").dblclick()
    await finished(client, names[1])
    await ada.context.set_offline(False)
    await ada.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    await expect(ada.locator(".outcome").last).to_have_text("Approved by bob")

    await ada.get_by_role("button", name="Clear closed").click()
    await expect(ada.locator(".request")).to_have_count(1)
    assert not sent and [shop.journal(name) for name in names] == [[], ["refund 2 4711"], []]


async def test_a_button_that_arrives_under_a_resting_pointer_refuses_the_first_click(shop, client, open_as):
    [first] = await refunds(shop, client, 1)
    ada, bob = await open_as("ada"), await open_as("bob")
    await ada.clock.install()
    sent, aim = answers_sent(ada), await centre(button(ada, "Approve"))
    await ada.mouse.move(*aim)
    await deny(bob, first)
    await expect(ada.locator(".outcome")).to_have_text("Denied by bob")
    await ada.clock.fast_forward(11_000)
    await expect(ada.locator(".request")).to_have_count(0)

    [second] = await refunds(shop, client, 2)
    await expect(card_of(ada, second)).to_be_visible()
    await settled(ada)
    await ada.mouse.click(*aim)
    await expect(ada.get_by_text("moved under your pointer")).to_be_visible()
    assert not sent

    await ada.mouse.click(*aim)
    await finished(client, second)
    assert shop.journal(second) == ["refund 2 4711"]


@pytest.mark.parametrize("scripts", [True, False], ids=["scripts", "no scripts"])
async def test_every_way_of_approving_sends_the_edit(shop, client, open_as, scripts):
    ways = [("Always allow", "This exact call"), ("Always allow", "Any call of refund")]
    ways += [("Edit", "Approve as edited"), ()] if scripts else [("Edit", "Approve")]
    *names, unedited = await refunds(shop, client, *[300] * (len(ways) + 1))
    ada = await open_as("ada", java_script_enabled=scripts)

    for name, steps in zip(names, ways, strict=True):
        card = card_of(ada, name)
        await button(card, "Edit").click()
        await browsers.edit(card.get_by_label("amount", exact=True), "3")
        if scripts:  # A colleague's message redraws the card.
            await client.withdraw(name, await steered(client, card, name))
            await expect(card.locator(".later")).to_have_count(0)
        for step in steps:
            await button(card, step).click()
        if not steps:
            await ada.keyboard.press("Escape")
            await expect(card.locator(".edit-note pre")).to_have_text("amount: 3")
            await ada.keyboard.type("ka")
            await ada.keyboard.press("Control+Enter")
        await finished(client, name)
        assert shop.journal(name) == ["refund 3 4711"], steps

    if scripts:
        await button(card_of(ada, unedited), "Edit").click()
        await ada.keyboard.type("oops")
        await button(card_of(ada, unedited), "Discard the edit").click()
    await button(card_of(ada, unedited), "Approve").click()
    assert not of_type(await finished(client, unedited), "approval_resolved")[0].arguments
    assert shop.journal(unedited) == ["refund 300 4711"]


async def steered(client, card, name):
    seq = await client.steer(name, "One moment.")
    await expect(card.locator(".later")).to_contain_text("One moment.")
    return seq


async def test_a_subagents_prompt_bears_its_parents_name_beside_what_the_person_wrote(shop, client, open_as):
    errand = shop.script(Call("refund", {"amount": 9}), "Done.")
    prompt = f"{errand} I checked with finance"
    name = shop.script(Call("subagent", {"agent": "helper", "prompt": prompt}), "All done.")
    ada, bob = await open_as("ada", "/new"), await open_as("bob")
    await ada.get_by_label("Message").fill(f"{name} Look into it")
    await ada.get_by_role("button", name="Start").click()

    for tab in (ada, bob):
        await expect(tab.locator(".card .before dt")).to_have_text(["ada", "default (agent)"])
        await expect(tab.locator(".card .before dd")).to_have_text([f"{name} Look into it", prompt])
    await bob.get_by_role("link", name="Open session").click()
    await expect(bob.locator(".said header b")).to_have_text("default")
    await expect(bob.locator(".asked-by")).to_have_text(f"ada wrote {name} Look into it", use_inner_text=True)


async def test_so_does_a_prompt_that_the_first_release_stored(shop, client, open_as):
    stamp = {"command_id": "delegate", "by": "ada", "time": 1.7e9}
    log = [
        e.SessionCreated("helper", ("gone",), ("default",), "call00001", **stamp),
        e.RunStart(1, **stamp),
        e.MessageEvent(Message.user("I checked with finance"), "user", **stamp),
        e.Done("aborted", run=1, time=1.7e9),
    ]
    database = await Database.connect(shop.daemon.arguments[-1])
    await PostgresCheckpointer(database, "default").append("stored", log)
    await database.close()

    bob = await open_as("bob", "/sessions/stored")
    await expect(bob.locator(".said header b")).to_have_text("default")
    assert "ada" not in await bob.locator("main").inner_text()
    assert "default (parent agent) › I checked" in shop.daemon.cli("watch", "stored").stdout
    assert "default (parent agent): I checked" in shop.daemon.cli("log", "stored").stdout


@pytest.mark.screens("desk", "phone")
async def test_a_card_shows_a_retraction_and_no_approval_gets_past_one_unseen(shop, client, open_as):
    errand = shop.script(Call("refund", {"amount": 9}), "Done.")
    parent = await asking(shop, client, Call("subagent", {"agent": "helper", "prompt": errand}))
    [request] = await pending(client, parent)
    ada, bob = await open_as("ada"), await open_as("bob", f"/sessions/{parent}")

    async def steer(text):
        await bob.get_by_label("Message").fill(text)
        await bob.keyboard.press("Enter")
        await expect(bob.locator(".card .later")).to_contain_text(text)

    await button(ada, "Deny").click()
    await ada.keyboard.type("half a rea")
    await steer("STOP, wrong order")
    await expect(ada.locator(".later")).to_contain_text("bob")
    await expect(ada.locator(".later .text")).to_have_text("STOP, wrong order")
    await ada.keyboard.type("son")
    await expect(ada.get_by_label("Reason")).to_have_value("half a reason")

    await ada.evaluate("dispatchEvent(new Event('pagehide'))")  # Her page now lags.
    await steer("Really, stop")
    await button(ada, "Approve anyway").click()
    await expect(ada.get_by_role("alert")).to_contain_text("bob has just written")
    assert await client.approvals() == [request]

    await ada.reload()
    await button(ada, "Approve anyway").click()
    await finished(client, parent)
    assert shop.journal(request.session) == ["refund 9 0"]


@pytest.mark.screens("desk", "phone")
async def test_queued_input_is_shown_as_waiting_and_cancel_withdraws_it(shop, client, open_as):
    [name] = await refunds(shop, client, 1)
    ada, bob = [await open_as(person, f"/sessions/{name}") for person in ("ada", "bob")]
    for text, how in (("delete everything", "Queue"), ("and the backups", "Steer"), ("now", "Queue")):
        await ada.get_by_label("Message").fill(text)
        await button(ada, how).click()
        await expect(bob.locator(".waiting .text").last).to_have_text(text)
        await expect(ada.get_by_label("Message")).to_be_empty()

    await button(bob.locator(".waiting").first, "Withdraw").dblclick()
    await expect(ada.locator(".waiting .text")).to_have_text(["and the backups", "now"])
    await button(ada, "Cancel run").click()
    await expect(bob.locator(".said.unseen .pill").get_by_text("withdrawn")).to_have_count(3)
    await expect(bob.locator(".waiting")).to_have_count(0)
    await bob.get_by_label("Message").fill("hello")
    await button(bob, "Send").click()
    await expect(ada.get_by_text("Settled.")).to_be_visible()
    assert shop.requests(name)[-1].user_texts == [name, "hello"]

    [other] = await refunds(shop, client, 2)  # A cancel from elsewhere leaves it, and the page says so.
    await client.steer(other, "delete everything")
    await client.cancel(other)
    await ada.goto(f"{shop.console}/sessions/{other}")
    await expect(ada.locator(".waiting")).to_contain_text("will read this with the next message")


@pytest.mark.parametrize("gap_ms", [30, 200])
async def test_a_double_click_on_start_or_fork_makes_one_session(shop, client, open_as, gap_ms):
    name = shop.script(Call("deploy", {}), "Deployed.")
    ada, bob = await open_as("ada", "/new"), await open_as("bob", "/new")

    async def click_twice(tab, label):
        """The next page is slow to come, so the second click finds the same button."""
        posts, release = [], asyncio.Event()

        async def hold(route):
            await release.wait()
            await route.continue_()

        await tab.route("**/sessions/*", hold)
        tab.on("response", lambda response: "/do/" in response.url and posts.append(response))
        click = """async (button, ms) => {
            const pause = () => new Promise((resolve) => setTimeout(resolve, ms));
            button.click();
            await pause();
            while (button.form.ariaBusy === "true") button.click(), await pause();
            button.click();
        }"""
        async with tab.expect_navigation():
            await button(tab, label).evaluate(f"(button, ms) => void ({click})(button, ms)", gap_ms)
            await eventually(lambda: len(posts) >= 2)
            release.set()
        await expect(tab.locator(".composer")).to_be_visible()

    for tab in (ada, bob):  # The same words from two people are two sessions.
        await tab.get_by_label("Message").fill(name)
        await click_twice(tab, "Start")
        await expect(tab.get_by_text("Deployed.")).to_be_visible()
    assert [shop.journal(session.id) for session in await client.sessions()] == [["deploy"]] * 2

    await ada.get_by_role("link", name="Step back", exact=True).click()
    await expect(ada.locator("#connection")).to_have_text("Live")
    await click_twice(ada, "Fork here")
    assert len(await client.sessions()) == 3

    await bob.go_back()  # To start the same again is meant.
    await bob.get_by_label("Message").fill(name)
    await button(bob, "Start").click()
    await expect(bob.get_by_text("Deployed.")).to_be_visible()
    assert len(await client.sessions()) == 4


async def test_a_form_sent_twice_without_scripts_applies_once(shop, client, open_as):
    ada = await open_as("ada", "/new", java_script_enabled=False)
    form = {it: await ada.locator(f"[name={it}]").input_value() for it in ("page_id", "person", "agent")}
    for text in (name := shop.script("Hello."), name, shop.script("Other.")):
        headers = {"Origin": shop.console}
        await ada.request.post(f"{shop.console}/do/start", form=form | {"text": text}, headers=headers)
    assert len(await client.sessions()) == 2


async def test_a_stale_page_cannot_rewind_a_turn_that_it_never_showed(shop, client, open_as):
    name = shop.script("First answer.", "Second answer.")
    await client.send(name, session=name)
    ada, bob = await open_as("ada", f"/sessions/{name}?at=last"), await open_as("bob", f"/sessions/{name}")
    await bob.get_by_label("Message").fill("Bob’s turn")
    await button(bob, "Send").click()
    await expect(bob.get_by_text("Second answer.")).to_be_visible()
    await finished(client, name)

    await button(ada, "Rewind here").click()
    await expect(ada.get_by_role("alert")).to_contain_text("the session has gone on")
    assert not of_type(await client.log(name), "rewound")

    await ada.get_by_role("link", name="Previous event").click()  # The next page knows, and says so.
    await expect(ada.locator(".after")).to_contain_text("from bob: “Bob’s turn”")
    await button(ada, "Rewind here").click()
    await expect(bob.locator(".said.unseen")).to_contain_text(["Bob’s turn", "Second answer."])


async def test_signing_out_ends_the_cookie_and_other_tabs_and_nobody_acts_under_another_name(
    shop, client, tokens, open_as
):
    [name] = await refunds(shop, client, 1)
    first, live, asleep = [await open_as("ada") for _ in range(3)]
    elsewhere = await open_as("bob")
    cookies = {cookie["name"]: cookie["value"] for cookie in await first.context.cookies()}
    await asleep.evaluate("dispatchEvent(new Event('pagehide'))")

    await first.locator(".account summary").click()
    await button(first, "Sign out").click()
    await expect(live.get_by_role("heading", name="Sign in")).to_be_visible()
    async with httpx2.AsyncClient(cookies=cookies, trust_env=False) as copy:
        assert (await copy.get(shop.console)).headers["location"] == "/sign-in"

    await first.get_by_label("Token").fill(tokens["bob"])
    await button(first, "Sign in").click()
    await expect(first.locator(".account summary")).to_have_text("bob")
    await expect(asleep.locator(".account summary")).to_have_text("ada")
    await button(asleep, "Approve").click()
    await expect(asleep.get_by_role("alert")).to_contain_text("now signed in as bob, so nothing was done")
    await asleep.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    await expect(asleep.locator(".account summary")).to_have_text("bob")

    await live.get_by_label("Token").fill(tokens["ada"])  # Signing in over a sign-in ends it too.
    await button(live, "Sign in").click()
    await expect(first.locator("#connection, h1").first).to_be_visible()
    await expect(first.locator(".account summary").filter(has_text="bob")).to_have_count(0)
    await expect(elsewhere.locator("#connection")).to_have_text("Live")
    await button(elsewhere, "Approve").click()
    assert of_type(await finished(client, name), "approval_resolved")[0].by == "bob"
