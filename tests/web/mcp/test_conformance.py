"""The protocol's own conformance kit, on all that each version requires of a server."""

import asyncio
import os
import subprocess
from pathlib import Path

import httpx2
import pytest
import yaml
from starlette.requests import Request
from starlette.responses import Response

from perdure.machine import cache_dir
from perdure.web.hosting import Port, hosting
from tests.support.daemon import TOKEN
from tests.typescript.conftest import path_with_node
from tests.web.mcp.caller import MODES

pytestmark = pytest.mark.system

KIT = "@modelcontextprotocol/conformance"
KIT_VERSION = "0.2.0-alpha.12"


@pytest.fixture(scope="module")
def kit():
    """The command that runs it, and the environment for that."""
    folder, env = cache_dir() / "programs" / f"mcp-conformance@{KIT_VERSION}", {"PATH": path_with_node()}
    if not (program := folder / "node_modules/.bin/conformance").exists():
        install = ["npm", "install", "--no-save", "--no-audit", "--ignore-scripts", "--prefix", folder]
        subprocess.run([*install, f"{KIT}@{KIT_VERSION}"], env=os.environ | env, check=True)
    return program, env


@pytest.fixture
async def url(console):
    """The kit cannot send a token, so a proxy adds one. It passes on every other header, `Host` too."""

    async def proxy(scope, receive, send):
        request = Request(scope, receive)
        headers = [*request.headers.raw, (b"authorization", f"Bearer {TOKEN}".encode())]
        passed_on = httpx2.Request(
            request.method, f"{console}/mcp", headers=headers, content=await request.body()
        )
        reply = await http.send(passed_on)
        kept = {name: value for name, value in reply.headers.items() if name != "date"}
        await Response(reply.content, reply.status_code, kept)(scope, receive, send)

    port = Port("127.0.0.1:0", "")
    async with httpx2.AsyncClient(timeout=60, trust_env=False, verify=False) as http, hosting(proxy, port):
        yield f"{port.url}/mcp"


@pytest.mark.parametrize("version", MODES)
async def test_the_kit(kit, url, version, tmp_path):
    program, env = kit
    listed = yaml.safe_load(Path(__file__).with_name("expected_failures.yaml").read_text())
    baseline = tmp_path / "baseline.yaml"
    baseline.write_text(yaml.safe_dump({"server": listed["both"] + listed[version]}))
    command = [program, "server", "--url", url, "--requirements", version, "--expected-failures", baseline]
    ran = await asyncio.to_thread(
        subprocess.run, command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=100
    )
    print(ran.stdout, ran.stderr)
    assert ran.returncode == 0  # It is 1 also if something that is listed passes.
    assert "✓ tools-list" in ran.stdout and "✓ dns-rebinding-protection" in ran.stdout
