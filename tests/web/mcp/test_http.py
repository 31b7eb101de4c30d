"""What `/mcp` does before, and apart from, the protocol."""

import asyncio
import contextlib
import subprocess
import sys

import httpx2
import pytest

from perdure.client import Client
from perdure.web.console import running_console
from perdure.web.mcp import tools
from perdure.web.mcp.endpoint import BODY_BYTES_MAX
from tests.support.daemon import TOKEN, eventually, free_port
from tests.support.model_server import Hold, Reply
from tests.web.mcp.caller import MODES, connected

LIST = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
BEARER = {"Authorization": f"Bearer {TOKEN}"}


async def test_the_origin_the_token_and_the_size_are_checked(console, visit):
    http = await visit()  # It has the console's cookie, which counts for nothing here.

    async def status(headers, **body):
        return (await http.post("/mcp", headers=headers, **(body or {"json": LIST}))).status_code

    assert await status(BEARER) == 200
    assert await status({}) == await status({"Authorization": "Bearer wrong"}) == 401
    for origin in ("http://other.example", "http://127.0.0.1:1", "null", ""):
        assert await status(BEARER | {"Origin": origin}) == 403
    assert await status(BEARER | {"Host": "other.example", "Origin": "http://other.example"}) == 421
    as_json = BEARER | {"Content-Type": "application/json"}
    assert await status(as_json, content=b" " * (BODY_BYTES_MAX + 1)) == 413
    for body in (b"", b"{", b"\xff", b"[" * 100_000, b"[]"):
        for version in MODES:
            assert await status(as_json | {"MCP-Protocol-Version": version}, content=body) == 400
    assert (await http.get("/mcp", headers=BEARER)).status_code == 405


async def test_with_no_daemon_it_says_so():
    address = f"127.0.0.1:{free_port()}"
    async with (
        running_console("127.0.0.1:0", lambda token: Client(address, token)) as url,
        httpx2.AsyncClient(trust_env=False, verify=False) as http,
    ):
        response = await http.post(f"{url}/mcp", json=LIST, headers=BEARER)
    assert response.status_code == 503 and "daemon" in response.json()["error"]["message"]


@pytest.mark.parametrize("version", MODES)
async def test_hanging_up_ends_the_wait_and_not_the_run(shop, console, monkeypatch, waiting, version):
    monkeypatch.setattr(tools, "WAIT_S", 1000)
    arguments = {"prompt": shop.script(Reply(hold := Hold(), "Done.")), "idempotency_key": "k"}

    async def ask(**more):
        async with connected(console, TOKEN, version) as caller:
            return await caller.call("ask_default", **arguments, **more)

    asking = asyncio.create_task(ask(wait_s=1000))
    await hold.reached()
    await eventually(lambda: waiting)
    asking.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await asking
    await eventually(lambda: not waiting)
    hold.release()
    assert (await ask())["answer"] == "Done." and hold.arrivals == 1


async def test_a_call_that_gives_up_still_tells_the_handle(shop, console, monkeypatch):
    async with connected(console, TOKEN) as caller:
        report = await caller.call(
            "ask_default", prompt=shop.script(Reply(hold := Hold(), "Done.")), wait_s=0
        )
        monkeypatch.setattr(tools, "_GIVE_UP_S", 0.05)
        refusal = await caller.refusal("read_run", handle=report["handle"])
    hold.release()
    assert "did not answer in time" in refusal and report["handle"] in refusal


@pytest.mark.system
def test_the_sdk_is_not_imported_until_it_is_needed():
    program = "import sys, perdure.web.console, perdure.server.daemon; sys.exit('mcp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
