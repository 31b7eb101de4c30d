"""A quorum in the console, with two people at once, and arguments edited in fields."""

import pytest
from playwright.async_api import expect

from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, pending
from tests.web import browsers

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]  # The first may install the browser.

ACCOUNT = 9007199254740993  # A browser's numbers cannot hold it.
PAYMENT = {"amount": 900, "payee": {"name": "Åse <b>", "account": ACCOUNT}, "api_key": "hunter2hunter2"}
_RECORD_NOTIFICATIONS = """() => {
  document.hasFocus = () => false;
  window.raised = [];
  window.Notification = class extends Notification {
    static permission = "granted";
    static requestPermission = async () => "granted";
    constructor(title, options) { super(title, options); raised.push([title, options.body, options.tag]); }
  };
}"""


def button(place, name):
    return place.locator("button, summary").get_by_text(name, exact=True)


@pytest.fixture
def open_as(team, open_tab):
    async def open_as(name, *groups, path="/", **options):
        await team.person(name, *groups)
        return await open_tab(team.shop.console + path, team.secrets[name], name, **options)

    return open_as


async def offered(tab):
    controls = tab.locator(".card footer :is(button, summary)").filter(visible=True)
    return await controls.all_inner_texts()


@pytest.mark.screens("desk", "phone", "firefox")
async def test_two_people_meet_a_quorum_though_one_edits_while_the_other_votes(team, open_as, accessible):
    name, request = await team.request(Call("pay", PAYMENT))
    ann, bo = await open_as("ann", "finance", path=f"/requests/{request.id}"), await open_as("bo", "finance")
    await expect(bo).to_have_title("(1) Inbox · perdure")
    await expect(bo.locator(".votes")).to_contain_text("Needs 2 from finance")
    assert await offered(bo) == ["Approve", "Edit", "Deny"]

    await button(bo, "Edit").click()
    await bo.get_by_label("currency", exact=True).select_option("NOK")
    await browsers.edit(bo.get_by_label("amount", exact=True), "750,50")
    await button(ann, "Approve").click()
    await expect(bo.locator(".votes")).to_contain_text("Approved by ann. Needs 1 more from finance")
    await expect(ann.locator(".why-not")).to_contain_text("ann has approved this request already")
    assert await offered(ann) == ["Edit", "Deny"]
    await accessible(ann)

    await expect(bo.get_by_label("amount", exact=True)).to_be_focused()
    await button(bo, "Approve with these arguments").click()
    await expect(bo.get_by_role("alert")).to_contain_text("amount must be a number such as 1250.50")
    await accessible(bo)
    await browsers.edit(bo.get_by_label("amount", exact=True), "750.50")
    await button(bo, "Approve with these arguments").click()
    await expect(ann.locator(".outcome")).to_have_text("Edited by bo, so it needs 1 more from finance")
    await accessible(ann)
    assert not team.shop.journal(name)

    await ann.get_by_role("link", name="Open the session").click()
    await expect(ann.locator(".card")).to_contain_text("bo edited this call (amount, currency)")
    await button(ann, "Approve").click()
    await finished(team.admin, name)
    assert team.shop.journal(name) == [
        repr((750.5, "Åse <b>", ACCOUNT, "NOK", False, None, "hunter2hunter2"))
    ]
    await expect(ann.locator(".call")).to_contain_text("Approved by bo and ann")


@pytest.mark.screens("desk")
async def test_a_card_offers_only_what_its_reader_may_do(team, open_as):
    name, _ = await team.request(agent="guarded", by=await team.person("Ann", "finance"))
    ann, flo = await open_as("ann", "finance"), await open_as("flo", "sales")
    assert (await offered(ann), await offered(flo)) == (["Deny"], [])
    await expect(ann.locator(".why-not")).to_contain_text("ann started this run")
    await expect(flo.locator(".why-not")).to_contain_text("only someone in finance may answer")
    await flo.keyboard.type("ja")
    await flo.keyboard.press("Control+Enter")
    assert not (await pending(team.admin, name))[0].requirements[0].voters


@pytest.mark.screens("desk")
async def test_an_escalation_notifies_the_people_whom_it_adds(team, open_as):
    ed = await open_as("ed", "managers")
    await ed.evaluate(_RECORD_NOTIFICATIONS)
    await ed.locator(".account > summary").click()
    await button(ed, "Turn notifications on").click()
    await expect(button(ed, "Turn notifications off")).to_be_visible()

    await team.request()
    _, request = await team.request(agent="impatient")
    await expect(ed.get_by_text("Escalated to managers")).to_be_visible()
    assert await ed.evaluate("raised") == [
        ["impatient wants to run refund", "It needs 2 from finance or managers.", f"/requests/{request.id}"]
    ]
    assert await offered(ed) == ["Approve", "Edit", "Deny"]


@pytest.mark.screens("desk")
async def test_fields_work_without_scripts_and_an_edit_can_be_discarded(team, open_as):
    name, _ = await team.request(Call("pay", PAYMENT | {"amount": 40, "note": "\nlate\n"}))
    ann, plain = await open_as("ann"), await open_as("bo", java_script_enabled=False)
    await button(ann, "Edit").click()
    await ann.get_by_label("urgent", exact=True).select_option("true")
    await expect(ann.get_by_label("Arguments, as JSON")).to_be_disabled()
    await button(ann, "Discard the edit").click()
    await expect(button(ann, "Approve")).to_be_visible()

    await button(plain, "Edit").click()
    await plain.get_by_label("payee.name", exact=True).fill("Ola")
    await button(plain, "Approve with these arguments").click()
    await finished(team.admin, name)
    assert team.shop.journal(name) == [
        repr((40.0, "Ola", ACCOUNT, "EUR", False, "\nlate\n", "hunter2hunter2"))
    ]
    await plain.close()


@pytest.mark.screens("desk")
async def test_a_page_goes_back_to_signing_in_when_its_token_expires(team, open_tab):
    await open_tab(
        team.shop.console + "/sign-in", person="ann"
    )  # So that the browser starts in nobody's time.
    await team.person("ann", expires_in_s=8)
    tab = await open_tab(team.shop.console + "/sign-in", team.secrets["ann"], "ann")
    await expect(tab.get_by_role("heading", name="Inbox")).to_be_visible()
    await expect(tab.get_by_label("Token")).to_be_visible()


async def test_a_batch_shows_the_votes_and_says_which_calls_still_wait(team, open_as, accessible):
    name, large = await team.request()
    await team.request(Call("refund", {"amount": 5}))
    ann = await open_as("ann", "finance", path="/several")
    await expect(ann.locator(".pick", has_text=large.id)).to_contain_text("needs 2 from finance")
    await ann.get_by_label("All 2 on this page").check()
    await button(ann, "Approve…").click()
    await expect(ann.locator(".named .votes")).to_contain_text("Needs 2 from finance")
    await accessible(ann)
    await button(ann, "Approve these 2 requests").click()
    await expect(ann.locator(".results .pill")).to_have_text(["vote counted", "approved"])
    await expect(ann.get_by_text("1 call will not run until others have approved too")).to_be_visible()
    assert not team.shop.journal(name)
