"""Staff sign in to the console through a real OpenID Connect provider."""

import httpx2
import pytest
from playwright.async_api import expect

from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, of_type, pending

pytestmark = pytest.mark.system


async def sign_in(tab, person):
    await tab.get_by_role("link", name="Continue with Example ID").click()
    await tab.get_by_role("button", name=person, exact=True).click()


@pytest.mark.timeout(400)
async def test_staff_sign_in_approve_and_sign_out_and_customers_are_turned_away(
    mall, provider, open_tab, accessible
):
    name = mall.script(Call("refund", {"amount": 5}), "Done.")
    await (await open_tab(f"{provider.url}/jwks")).close()  # Requests may now go to its origin too.
    tab = await open_tab(f"{mall.console}/static/icon.svg")
    async with mall.daemon.client() as admin:
        await admin.start(name, session=name, agent="other")
        [request] = await pending(admin, name)
        await tab.goto(page := f"{mall.console}/requests/{request.id}")
        await accessible(tab)
        for person, why in (("Deny", "access_denied"), ("ann", "has no role"), ("cal", "is for staff")):
            await sign_in(tab, person)
            await expect(tab.get_by_role("alert")).to_contain_text(why)
        await accessible(tab)

        await sign_in(tab, "sam")
        await expect(tab).to_have_url(page)
        await expect(tab.locator("#connection")).to_have_text("Live")
        await tab.get_by_role("button", name="Approve", exact=True).click()
        [answer] = of_type(await finished(admin, name), "approval_resolved")
        assert answer.by == f"sam ({provider.url})"

    provider.rotate()
    await tab.goto(mall.console)  # A sign-in outlasts the key that began it.
    copied = {cookie["name"]: cookie["value"] for cookie in await tab.context.cookies()}
    async with httpx2.AsyncClient(cookies=copied, trust_env=False, timeout=60) as thief:
        assert (await thief.get(mall.console)).status_code == 200
        await tab.locator(".account > summary").click()
        await accessible(tab)
        await tab.get_by_role("button", name="Sign out").click()
        await expect(tab.get_by_role("heading", name="Sign in")).to_be_visible()
        assert (await thief.get(mall.console)).headers["location"] == "/sign-in"

    await sign_in(tab, "sam")  # With the new key.
    await expect(tab.locator(".account > summary")).to_contain_text("sam")


async def test_only_the_browser_that_began_a_sign_in_can_finish_it(mall, provider):
    options = {"base_url": mall.console, "trust_env": False, "timeout": 60}
    async with httpx2.AsyncClient(**options) as own, httpx2.AsyncClient(**options) as other:
        begun = await own.get("/sign-in/staff", params={"next": "//elsewhere.example.com"})
        back = (await own.post(begun.headers["location"], data={"sub": "sam"})).headers["location"]
        assert (await other.get(back)).status_code == 400
        await other.get("/sign-in/staff")
        assert (await other.get(back)).status_code == 400
        assert (await own.get(back.replace("/staff/", "/people/"))).status_code == 400

        assert (await own.get(back)).headers["location"] == "/"
        assert (await own.get("/")).status_code == 200 and (await other.get("/")).status_code == 303
        assert (await other.get("/sign-in/people")).status_code == 404

        form = {"data": {"token": provider.mint("ann")}, "headers": {"Origin": mall.console}}
        refused = await other.post("/sign-in", **form)
        assert refused.status_code == 403 and "the console is for staff" in refused.text
