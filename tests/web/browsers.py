"""The browsers and axe-core, installed on first use, and the check that every screen must pass."""

import asyncio
import os
import shutil
import subprocess
import sys
import warnings
from ctypes.util import find_library
from pathlib import Path

from perdure.machine.conda import conda_prefix
from perdure.machine.folders import cache_dir
from tests.support import debian

SCREENS = {
    "desk": {"viewport": {"width": 1280, "height": 720}},
    "phone": {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"},
    "firefox": {"viewport": {"width": 1280, "height": 720}},
}

_AXE = "axe-core@4.14.1"
_HEADLESS = "chromium-headless-shell"  # The same engine with no window around it, which costs far less CPU.
_CHROMIUMS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
_FONTS = "fonts-dejavu-core"
# conda-forge's Firefox takes these from the machine. Each has its Debian package, which brings the rest.
_FIREFOX_LIBRARIES = {
    "gtk-3": "libgtk-3-0",
    "asound": "libasound2",
    "dbus-1": "libdbus-1-3",
    "X11-xcb": "libx11-xcb1",
}
# A control that has just moved is dimmed for a moment, so it is not judged.
_AUDIT = """async () => {
    const options = { preload: false, resultTypes: ["violations"] };
    const { violations } = await axe.run({ exclude: [".settling", ".slid", ".answered"] }, options);
    const serious = violations.filter(({ impact }) => impact === "serious" || impact === "critical");
    const faults = serious.flatMap(({ nodes }) => nodes.map((it) => `${it.html} ${it.failureSummary}`));
    return document.documentElement.scrollWidth > innerWidth ? [...faults, "it scrolls sideways"] : faults;
}"""


def chromium_path():
    """`None` stands for Playwright's own build."""
    if not shutil.which(_HEADLESS) and os.geteuid() == 0 and debian.has_apt():
        try:
            debian.install(_HEADLESS, _FONTS)
        except subprocess.CalledProcessError as error:  # Not every system with apt has the package.
            warnings.warn(f"Using another Chromium: {error}", stacklevel=1)
    path = next(filter(None, map(shutil.which, (_HEADLESS, *_CHROMIUMS))), None)
    if not path:
        subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
    return path


def firefox_path():
    """Debian's is too old for the WebDriver BiDi commands that Playwright sends."""
    if missing := [package for name, package in _FIREFOX_LIBRARIES.items() if not find_library(name)]:
        debian.install(*missing, _FONTS)
    return asyncio.run(conda_prefix("firefox 157.*")) / "bin/firefox"


def axe_source():
    return (node_modules(_AXE) / "axe-core/axe.min.js").read_text()


def node_modules(*packages):
    """The folder of these npm packages, each given with its version. Their install scripts do not run."""
    folder = cache_dir() / "programs" / "+".join(packages).replace("/", "-")
    if not (folder / "node_modules/.package-lock.json").exists():  # npm writes it last.
        path = os.environ["PATH"]
        if not shutil.which("npm"):
            path = f"{asyncio.run(conda_prefix('nodejs 24.*')) / 'bin'}{os.pathsep}{path}"
        command = ["npm", "install", "--no-save", "--no-audit", "--ignore-scripts", "--prefix", folder]
        subprocess.run([*command, *packages], env=os.environ | {"PATH": path}, check=True)
    return folder / "node_modules"


async def audit(tab, axe, name):
    """The page's serious faults. With SCREENSHOTS=DIR, a picture of it is saved there as `name`."""
    from playwright.async_api import Error

    try:
        return await _audit(tab, axe, name)
    except Error as error:  # A test may end just as its last click leads to another page.
        if not any(sign in error.message for sign in ("context was destroyed", "axe is not defined")):
            raise
        await tab.wait_for_load_state()
        return await _audit(tab, axe, name)


async def _audit(tab, axe, name):
    if folder := os.environ.get("SCREENSHOTS"):
        await tab.evaluate("scrollTo(0, 0)")
        await tab.screenshot(path=Path(folder, f"{name}.png"), full_page=True)
    await tab.evaluate(f"() => {{ {axe} }}")
    return [f"{tab.url}: {fault}" for fault in await tab.evaluate(_AUDIT)]


async def edit(field, text):
    """Fill an argument. That moves buttons, and one that lands under the pointer refuses a click."""
    await field.page.mouse.move(0, 0)
    await field.fill(text)
