"""The page of usage, a shared budget's card and feedback, in a browser."""

import time

import pytest
from playwright.async_api import expect

from perdure.kernel import Usage, User, events as e
from perdure.storage import PostgresCheckpointer
from tests.support.model_server import Reply

pytestmark = pytest.mark.system


async def test_staff_see_usage_and_feedback_and_raise_a_budget(budgeted, tenant, open_tab, accessible):
    staff, ann = await tenant.client(), await tenant.client("app", "run", user="ann")
    async with await PostgresCheckpointer.connect(budgeted.database_url, tenant.name) as log:
        for days in range(1, 25):
            usage = Usage(9000 * (days % 7 + 1), 800, cost_usd=0.004 * (days % 7 + 1))
            ended = e.ModelCallEnd(Usage() if days == 5 else usage, "stop", time=time.time() - days * 86_400)
            await log.append(f"old{days}", [e.SessionCreated("default", user=User(f"<b>{days % 3}")), ended])
    session = budgeted.script(Reply("Done.", input_tokens=2000), "Again.")
    await ann.send(session, session=session)

    tab = await open_tab(f"{budgeted.console}/sessions/{session}", tenant.secrets["staff"])
    await ann.feedback(session, 1, comment="Wrong.")
    await ann.feedback(session, 2, comment="<i>Slow</i>.")
    await expect(tab.locator(".said.assistant .feedback")).to_have_text(
        ["score 2 ann (user) via app <i>Slow</i>."]
    )
    await ann.start("More.", session=session)
    await expect(tab.get_by_role("button", name="Raise the budget")).to_be_visible()
    await accessible(tab)
    await tab.get_by_role("button", name="Raise the budget").click()
    await expect(tab.get_by_text("Again.")).to_be_visible()

    await tab.get_by_role("link", name="Usage").click()
    await tab.get_by_label("Add up by").select_option("user")
    await tab.get_by_role("button", name="Show").click()
    await expect(tab.get_by_role("row").filter(has_text="<b>2")).to_contain_text("1 unmetered")
    await expect(tab.locator("svg .known")).to_have_count(25)
    await expect(tab.locator("svg .unknown")).to_have_count(1)
    await expect(tab.locator(".usage dd").first).to_have_text((await staff.usage()).total.cost_text)
