"""The daemon inside this very process."""

import asyncio
import gc
import logging
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
import structlog

from perdure.client import Client
from perdure.embed import serve
from perdure.kernel import Agent, ToolContext, fake_provider, policy, tool_call
from perdure.machine import SetupError
from perdure.server.sessions.eraser import Eraser
from tests.support.daemon import eventually

SHOP = """
import contextlib

closed = []
pool = contextlib.AsyncExitStack()
pool.callback(closed.append, "pool")

def ping() -> str:
    return "pong"
"""


@pytest.fixture
def options(tmp_path, database_url, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"database": database_url, "data_dir": tmp_path / "data"}


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    root = logging.getLogger()
    return handlers, root.level, root.handlers[:], structlog.is_configured(), gc.get_freeze_count() > 0


async def test_a_run_outlasts_the_block_and_the_process_stays_the_applications(
    options, caplog, capsys, monkeypatch
):
    story = []

    @asynccontextmanager
    async def lifespan():
        story.append("opened")
        yield story
        story.append("closed")

    async def pay(ctx: ToolContext[list[str]]) -> None:
        ctx.deps.append(f"paid for {ctx.user.id}")

    agent = Agent(
        fake_provider([tool_call("pay"), "Paid."]), tools=[pay], lifespan=lifespan, policy=policy(ask=["pay"])
    )
    caplog.set_level(logging.INFO, "perdure")
    monkeypatch.setenv("PERDURE_DATA_DIR", str(options["data_dir"]))
    before, tasks = process_state(), asyncio.all_tasks()

    async with serve(agents={"till": agent}, **options) as daemon, daemon.connect(user="ann") as ann:
        assert process_state() == before
        [request] = (await ann.send("Pay.", session="s", until="waiting")).requests
    async with serve(agents={"till": agent}, **options), Client() as found:
        await found.approve(request.id)
        assert (await found.result("s")).text == "Paid."

    assert story == ["opened", "closed", "opened", "paid for ann", "closed"]
    assert asyncio.all_tasks() <= tasks
    assert [it.message.split()[0] for it in caplog.records if it.name == "perdure"].count("ready") == 2
    assert capsys.readouterr() == ("", "")


async def test_the_configs_modules_stay_the_applications_own(options, tmp_path, monkeypatch, request):
    (tmp_path / "embedded_shop.py").write_text(SHOP)
    (tmp_path / "perdure.toml").write_text(
        '[agents.clerk]\ntools = ["embedded_shop:ping"]\n[agents.boss]\nsubagents = ["clerk"]\n'
    )
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("embedded_shop"))
    shop = __import__("embedded_shop")

    async with serve(agents={"boss": Agent(fake_provider([]))}, **options) as daemon:
        agents = await daemon.client.agents()

    assert {it.name: [tool.name for tool in it.tools] for it in agents} == {
        "clerk": ["ping"],
        "boss": ["subagent"],
    }
    assert (sys.modules["embedded_shop"], shop.closed) == (shop, [])


async def test_a_failed_start_says_why_and_leaves_nothing_held(options):
    @asynccontextmanager
    async def broken():
        raise OSError("no route to the orders database")
        yield

    with pytest.raises(SetupError, match=r"agents\.a\.lifespan.*no route to the orders database"):
        await serve(agents={"a": Agent(fake_provider([]), lifespan=broken)}, **options).__aenter__()
    with pytest.raises(TypeError, match="must be an Agent"):
        await serve(agents={"a": "shop:agent"}, **options).__aenter__()
    with pytest.raises(KeyError, match="the application's own"):
        async with serve(agents={"a": Agent(fake_provider([]))}, **options):
            raise KeyError("the application's own")


async def test_a_later_failure_is_logged_at_once_and_raised_at_the_end(options, monkeypatch, caplog):
    async def keep_sweeping(self):
        await inside.wait()
        raise RuntimeError("a chore broke")

    inside = asyncio.Event()
    monkeypatch.setattr(Eraser, "keep_sweeping", keep_sweeping)
    with pytest.raises(RuntimeError, match="a chore broke"):
        async with serve(agents={"a": Agent(fake_provider([]))}, **options):
            inside.set()
            await eventually(lambda: "a chore broke" in caplog.text)


def test_the_pytest_plugin_imports_nothing_else_of_perdure():
    code = (
        "import perdure.pytest_plugin, sys; print(*(it for it in sys.modules if it.startswith('perdure.')))"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert loaded.stdout.split() == ["perdure.pytest_plugin"]
