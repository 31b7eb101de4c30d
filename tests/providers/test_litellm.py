"""perdure through a real LiteLLM proxy, which is installed in an environment of its own."""

import contextlib
import json
import os
import subprocess
import sys
import urllib.request

import pytest

from perdure.kernel import define_tool
from perdure.providers import make_provider
from perdure.providers.local.server import LocalServer
from tests.providers.helpers import warnings_of
from tests.support.daemon import eventually, free_port
from tests.support.kernel import CheckedAgent
from tests.support.model_server import Call, Thinking, by_turn
from tests.support.shop_fixtures import finished

pytestmark = [pytest.mark.live, pytest.mark.timeout(1800)]

LITELLM = "litellm[proxy]==1.108.22"
KEY = "sk-perdure-live-test"
# Without these it fetches its own data from the internet as it starts.
OFFLINE = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
SHOP = '''
from pathlib import Path

def refund(order: int) -> str:
    """Refund an order."""
    with Path(__file__).with_name("refunds.txt").open("a") as file:
        print(order, file=file)
    return f"Order {order} was refunded."
'''


@pytest.fixture(scope="module")
def litellm(tmp_path_factory):
    folder, uv = tmp_path_factory.mktemp("litellm"), [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, "venv"], cwd=folder, check=True)
    subprocess.run([*uv, "pip", "install", "--python", "venv", LITELLM], cwd=folder, check=True)
    return folder / "venv/bin/litellm"


@pytest.fixture
async def proxy_for(litellm, tmp_path):
    """Starts a proxy that serves one upstream model as `proxied`, and returns its base URL."""
    processes = []

    async def start(**upstream):
        config = {
            "model_list": [{"model_name": "proxied", "litellm_params": upstream}],
            "general_settings": {"master_key": KEY},
        }
        (tmp_path / "litellm.yaml").write_text(json.dumps(config))
        port = free_port()
        command = [litellm, "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", str(port)]
        env = os.environ | {f"LITELLM_LOCAL_{name}": "True" for name in OFFLINE}
        processes.append(
            process := subprocess.Popen(command, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL)
        )

        def is_up():
            assert process.poll() is None
            with (
                contextlib.suppress(OSError),
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health/liveliness", timeout=5),
            ):
                return True

        await eventually(is_up, 600)
        return f"http://127.0.0.1:{port}/v1"

    yield start
    for process in processes:
        process.kill()
        process.wait()


async def test_a_task_with_an_approval_ends_and_the_doctor_passes(proxy_for, start_daemon):
    llama = LocalServer()
    try:
        base_url = await proxy_for(
            model="openai/smollm2", api_base=await llama.start(), api_key=llama.api_key
        )
        config = f"""
[agents.default]
model = "openai:proxied"
base_url = "{base_url}"
api_key = "{KEY}"
headers = {{ x-litellm-tags = "perdure" }}
context_window = 8192
max_output_tokens = 100
temperature = 0
seed = 1
tools = ["shop:refund"]
ask = ["refund"]
"""
        daemon = start_daemon(config, files={"shop.py": SHOP})
        async with daemon.client() as client:
            await client.start("Refund order 1002.", session="s")
            [request] = await eventually(client.approvals, 600)
            assert request.input == {"order": 1002} and not (daemon.folder / "refunds.txt").exists()
            await client.approve(request.id)
            done = (await finished(client, "s"))[-1]
        assert done.reason == "stop" and "1002" in done.text and done.usage.input_tokens
        assert (daemon.folder / "refunds.txt").read_text() == "1002\n"

        command = [
            sys.executable,
            "-m",
            "perdure.cli",
            "doctor",
            "--live",
            "--json",
            "--database",
            daemon.arguments[-1],
        ]
        report = subprocess.run(command, cwd=daemon.folder, capture_output=True, text=True)
    finally:
        await llama.stop()
    print(report.stdout)
    found = {line["check"]: line["status"] for line in map(json.loads, report.stdout.splitlines())}
    assert report.returncode == 0
    assert [found[check] for check in ("models", "live text", "live tools")] == ["ok"] * 3


async def test_signed_thinking_goes_through_the_proxy_and_back(proxy_for, model_server):
    @define_tool
    def look() -> str:
        """Look."""
        return "seen"

    thinking = [Thinking("Let me look.", "signed"), Thinking("", "redacted")]
    model_server.script(by_turn([*thinking, Call("look")], "ok"))
    upstream = {"api_base": model_server.base_url.removesuffix("/v1"), "api_key": "scripted"}
    base_url = await proxy_for(model="anthropic/claude-haiku-4-5", **upstream)

    provider = make_provider("openai:proxied", base_url=base_url, api_key=KEY, reasoning_effort="low")
    async with contextlib.aclosing(provider):
        agent = CheckedAgent(provider, tools=[look])
        assert (await agent.send("Look.")).text == "ok"

    assert model_server.requests[1].messages[1].thinking == thinking
    assert not await warnings_of(agent, "history_repaired")
