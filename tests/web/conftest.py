"""A console in the test's own process, and real browsers."""

import contextlib
import itertools
from urllib.parse import urlsplit

import httpx2
import pytest

from perdure.web.console import running_console
from tests.support.daemon import TOKEN
from tests.web import browsers

_PATIENCE_MS = 60_000


@pytest.fixture
async def console(shop):
    """The address of a console for the shared shop."""
    async with running_console("127.0.0.1:0", shop.daemon.client, own_token=TOKEN) as address:
        yield address


@pytest.fixture
async def visit(console):
    """Call it for an HTTP client that has signed in with a token, or with `None` for one that has not."""
    async with contextlib.AsyncExitStack() as stack:

        async def visit(token=TOKEN):
            http = httpx2.AsyncClient(
                base_url=console, headers={"Origin": console}, timeout=60, trust_env=False, verify=False
            )
            await stack.enter_async_context(http)
            assert not token or (await http.post("/sign-in", data={"token": token})).status_code == 303
            return http

        yield visit


def pytest_generate_tests(metafunc):
    if "screen" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("screens")
        metafunc.parametrize("screen", marker.args if marker else ("desk", "phone"))


@pytest.fixture(scope="session")
def axe():
    return browsers.axe_source()


@pytest.fixture
def browser_path(screen):
    return browsers.firefox_path() if screen == "firefox" else browsers.chromium_path()


@pytest.fixture
def accessible(axe, screen, request):
    """Await it with a tab: axe-core must find no serious fault, and the page must not scroll sideways."""
    numbers = itertools.count(1)

    async def accessible(tab):
        if screen == "firefox":  # There, taking a picture adds a style that the content policy reports.
            return
        faults = await browsers.audit(tab, axe, f"{request.node.name}-{next(numbers)}")
        assert not faults, "\n".join(faults)

    return accessible


@pytest.fixture
async def open_tab(screen, browser_path, accessible):
    """Call it with a URL for a tab, signed in if the page asks. Each `person` has a browser of their own.

    A test that uses it runs at desk and at phone width, or on the `screens` that its marker names. It also
    fails on a script error, an alert, a breach of the content policy or a request to another origin, and
    if a page that it leaves open in Chromium is not `accessible`.
    """
    from playwright.async_api import async_playwright, expect

    expect.set_options(timeout=_PATIENCE_MS)
    origins, faults = set(), []

    def on_request(request):
        if urlsplit(request.url).netloc not in origins:
            faults.append(f"a request to {request.url}")

    async def on_dialog(dialog):
        if dialog.type != "confirm":
            faults.append(f"a dialog that says {dialog.message}")
        await dialog.accept()

    async with async_playwright() as playwright:
        if screen == "firefox":  # A stock build, driven by WebDriver BiDi.
            browser = await playwright.firefox.launch(executable_path=browser_path, channel="moz-firefox")
        else:
            browser = await playwright.chromium.launch(executable_path=browser_path)
        contexts, scripted = {}, []

        async def new_context(options):
            context = await browser.new_context(**browsers.SCREENS[screen] | options)
            context.set_default_timeout(_PATIENCE_MS)
            context.on("request", on_request)
            context.on("dialog", on_dialog)
            context.on("weberror", lambda error: faults.append(error.error))
            context.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
            return context

        async def open_tab(url, token=TOKEN, person="", **options):
            origins.add(urlsplit(url).netloc)
            contexts[person] = contexts.get(person) or await new_context(options)
            tab = await contexts[person].new_page()
            await tab.goto(url)
            if "/sign-in" in tab.url:
                await tab.get_by_label("Token").fill(token)
                async with tab.expect_navigation():
                    await tab.get_by_role("button", name="Sign in").click()
            if options.get("java_script_enabled", True):
                scripted.append(tab)
                if await tab.locator("#connection").count():
                    await expect(tab.locator("#connection")).to_have_text("Live")
            return tab

        yield open_tab
        try:
            for tab in {tab.url: tab for tab in scripted}.values():
                if not tab.is_closed():
                    await accessible(tab)
        finally:
            await browser.close()
    assert not faults
