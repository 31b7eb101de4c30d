"""A console in the test's own process, and a real Chromium."""

import contextlib
import os
import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import httpx2
import pytest

from perdure.web.console import running_console
from tests.support.daemon import TOKEN

_BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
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


@pytest.fixture(scope="session")
def chromium():
    """The path of a Chromium, or `None` for Playwright's own."""
    if not _on_path() and os.geteuid() == 0 and shutil.which("apt-get"):
        install = ("install", "--yes", "--no-install-recommends", "chromium", "fonts-dejavu-core")
        if not _apt(*install) and _apt("update"):
            _apt(*install)
    if not _on_path():
        subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
    return _on_path()


def _on_path():
    return next(filter(None, map(shutil.which, _BROWSERS)), None)


def _apt(*arguments):
    command = ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300", *arguments]
    return subprocess.run(command, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}).returncode == 0


@pytest.fixture
async def open_tab(chromium):
    """Call it with a URL for a tab, signed in if the page asks. Each `person` has a browser of their own.

    Every test that uses it also fails on a script error, an alert, a breach of the content policy, or a
    request to another origin.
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
        browser = await playwright.chromium.launch(executable_path=chromium)
        contexts = {}

        async def new_context(options):
            context = await browser.new_context(**options)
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
            if options.get("java_script_enabled", True) and await tab.locator("#connection").count():
                await expect(tab.locator("#connection")).to_have_text("Live")
            return tab

        yield open_tab
        await browser.close()
    assert not faults
