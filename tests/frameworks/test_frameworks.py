"""Other frameworks' tools, with the real packages. They are installed apart, for these processes only."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import PERDURE, agent_table
from tests.support.model_server import Call

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]
PACKAGES = ["langchain-core==1.9.7", "langgraph==1.3.6", "openai-agents==0.30.0", "pydantic-ai-slim==2.85.0"]
SHOP = '''
from agents import function_tool
from langchain_core.tools import tool
from pydantic_ai import Tool

@tool
def find(order: int) -> str:
    """Find an order."""
    return f"Found {order!r}."

@function_tool(needs_approval=True, strict_mode=False)
def refund(order: int, amount: int = 10) -> str:
    """Refund an order."""
    return f"Refunded {amount}."

def count(item: str = "hats") -> str:
    return f"Three {item}."

stock = Tool(count, name="stock")
'''
TOOLS = ["shop:find", "shop:refund", "shop:stock"]


@pytest.fixture(scope="module")
def with_frameworks():
    """The variables that let a Python process import them."""
    folder, wanted = ROOT / ".tools/frameworks", "\n".join(PACKAGES)
    stamp = folder / "requirements.txt"
    if not stamp.exists() or stamp.read_text() != wanted:
        install = [sys.executable, "-m", "uv", "--quiet", "pip", "install", "--python", sys.executable]
        subprocess.run(
            [
                *install,
                "--compile-bytecode",
                "--target",
                folder,
                *PACKAGES,
                "-c",
                ROOT / "requirements-dev.txt",
            ],
            check=True,
        )
        stamp.write_text(wanted)
    quiet = {
        "LANGSMITH_TRACING": "false",
        "LANGCHAIN_TRACING_V2": "false",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
    }
    return {"PYTHONPATH": str(folder), **quiet}


def test_in_the_library(with_frameworks):
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", Path(__file__).with_name("cases.py")]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | with_frameworks, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr


async def test_in_a_daemon_whose_config_has_no_rule(with_frameworks, start_daemon, model_server):
    config = agent_table(model_server, tools=TOOLS, tool_timeout_s=30)  # Which wraps each tool.
    daemon = start_daemon(config, files={"shop.py": SHOP}, env=with_frameworks)

    await use_the_shop(daemon, model_server)


async def test_on_a_worker(with_frameworks, start_daemon, model_server):
    daemon = start_daemon(agent_table(model_server, tools=["shop/*"]), files={"shop.py": SHOP})
    options = {
        "cwd": daemon.folder,
        "env": daemon.env | with_frameworks,
        "stderr": subprocess.PIPE,
        "text": True,
    }
    with subprocess.Popen([*PERDURE, "worker", "shop", "--pool", "shop"], **options) as worker:
        try:
            assert worker.stderr.readline() == "Serving find, refund, stock to the pool shop.\n"
            await use_the_shop(daemon, model_server)
        finally:
            worker.kill()


async def use_the_shop(daemon, model_server):
    model_server.script(Call("find", {"order": 7}), Call("stock", {}), Call("refund", {"order": 7}), "Done.")
    seen = []
    async with daemon.client() as client:
        async for event in client.run("Go."):
            seen.append(event)
            if event.type == "approval_request":
                await client.approve(event.id)

    assert [it.input for it in seen if it.type == "approval_request"] == [{"order": 7, "amount": 10}]
    assert [it.content for it in seen if it.type == "tool_result"] == [
        "Found 7.",
        "Three hats.",
        "Refunded 10.",
    ]
