import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from perdure.kernel import ImageBlock, create_agent, policy, tool_call
from perdure.providers import make_provider
from perdure.tools import McpServer, McpTools, load_mcp_config, parse_mcp_servers
from perdure.tools.mcp import connection as mcp_connection
from tests.machine.processes import is_running, python_process, until
from tests.support.model_script import Call
from tests.tools.helpers import Sleepers, Worker

SCRIPT = str(Path(__file__).with_name("server.py"))
STDIO = McpServer(sys.executable, (SCRIPT,), {"GIVEN": "1"})


@asynccontextmanager
async def working(tmp_path, **servers):
    async with aclosing(McpTools(servers)) as mcp:
        yield Worker(tmp_path, middleware=[mcp])


async def test_a_servers_tools_are_validated_judged_and_called(tmp_path, monkeypatch):
    monkeypatch.setenv("MADE_UP_SECRET", "hunter2")
    async with working(tmp_path, t=STDIO) as worker:
        assert await worker.text("t.add", a=1, b=2) == "3"
        assert "b: '2' is not of type 'integer'" in await worker.error("t.add", a=1, b="2")
        assert "fail" in await worker.error("t.fail")
        assert (await worker.call("t.picture")).images == (ImageBlock("image/png", b"\x89PNG"),)
        environment = await worker.text("t.environment")
        assert "GIVEN" in environment and "MADE_UP_SECRET" not in environment
        pid = await worker.text("t.pid")
        worker.agent.policy = policy(deny="t.*")
        assert (await worker.call("t.die")).status == "denied"
        assert not any(event.retry_safe for event in await worker.events("tool_call_start"))
    assert not is_running(pid)


@pytest.mark.system
async def test_only_a_server_that_asks_is_told_whose_call_it_is(tmp_path):
    servers = parse_mcp_servers({"own": {"command": sys.executable, "args": [SCRIPT], "send_identity": True}})
    async with working(tmp_path, other=STDIO, **servers) as worker:
        session = await worker.agent.create_session(worker.agent.session_id, user="ann")
        other, own = [json.loads(await worker.text(f"{name}.meta")) for name in ("other", "own")]
    assert list(other) == ["perdure/idempotency_key"]
    assert own.pop("perdure/idempotency_key") != other["perdure/idempotency_key"]
    user = {"id": "ann", "issuer": "", "groups": []}
    assert own == {"perdure/tenant": "default", "perdure/session": session, "perdure/user": user}


async def test_a_server_that_dies_fails_only_its_own_call_and_comes_back(tmp_path):
    async with working(tmp_path, t=STDIO) as worker:
        died, other = await worker.run(tool_call("t.die"), tool_call("task_list"))
        assert (died.status, other.status) == ("unknown", "completed")
        pid = int(await worker.text("t.pid"))
        os.kill(pid, signal.SIGKILL)
        await until(lambda: not is_running(pid))
        assert await worker.text("t.add", a=1, b=2) == "3"
        assert len(await worker.events("configured")) == 1


async def test_an_http_server_gets_its_headers_and_is_reconnected(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()

    def listens():
        with socket.socket() as client:
            return client.connect_ex(address) == 0

    @asynccontextmanager
    async def serving():
        with subprocess.Popen([sys.executable, SCRIPT, str(address[1])]) as process:
            try:
                await until(listens)
                yield
            finally:
                process.kill()

    server = McpServer(url=f"http://127.0.0.1:{address[1]}/mcp", headers={"X-Key": "k"})
    async with working(tmp_path, t=server, hasty=replace(server, timeout_s=0.1)) as worker:
        async with serving():
            assert await worker.text("t.header", name="x-key") == "k"
            hung = await worker.call("hasty.hang")
            assert hung.status == "unknown" and "0.1 s" in hung.content
            assert (await worker.call("t.die")).status == "unknown"
        assert "not sent" in await worker.error("t.add", a=1, b=2)
        async with serving():
            assert await worker.text("t.add", a=1, b=2) == "3"


async def test_a_server_that_cannot_start_is_warned_of_once_and_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(mcp_connection, "_RETRY_AFTER_S", 0.5)
    late = tmp_path / "late"
    async with working(tmp_path, t=McpServer(str(late))) as worker:
        await worker.run(tool_call("task_list"), tool_call("task_list"))
        (warning,) = await worker.events("diagnostic")
        assert "MCP server t" in warning.message and "late" in warning.message
        late.write_text(f"#!/bin/sh\nexec {sys.executable} {SCRIPT}\n")
        late.chmod(0o755)
        while (await worker.call("t.add", a=1, b=2)).status != "completed":
            await worker.text("bash", command="sleep 0.1")


async def test_names_that_a_provider_would_reject_still_reach_their_tools(model_server):
    model_server.script(
        lambda request: [Call(n) for n in request.tool_names if "a_b" in n or "xxx" in n], "ok"
    )
    provider = make_provider("openai:gpt-5", base_url=model_server.base_url)
    async with aclosing(McpTools({"t": STDIO})) as mcp, aclosing(provider):
        agent = create_agent(provider, middleware=[mcp])
        await agent.send("Go.", raises=True)
    results = {event.name: event.content for event in await agent.history() if event.type == "tool_result"}
    assert results == {f"t.{name}": name for name in ("a.b", "a_b", "x" * 70)}


async def test_a_stdio_server_that_ignores_its_input_dies_with_a_killed_host():
    code = """
        import asyncio
        from perdure.tools.mcp.connection import McpConnection, McpServer
        import sys
        asyncio.run(McpConnection("t", McpServer("sh", ("-c", sys.argv[1]))).discover())
    """
    sleepers = Sleepers()
    with python_process(code, sleepers.command):
        await until(lambda: sleepers.count == 3)
    await until(lambda: sleepers.count == 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = """{"mcpServers": {  // Ours.
        "café": {"command": "run", "args": ["${A}", "${B:-b}", 80, "a//b,]"], "env": {"K": "${env:A}"},},
        "web": {"type": "http", "url": "https://example.test/mcp", "headers": {"Key": "${A}"}},
        "off": {"command": "${UNSET}", "disabled": true}}}"""
    (tmp_path / "mcp.json").write_text(text, encoding, newline="\r\n")
    assert load_mcp_config(tmp_path / "mcp.json", environ={"A": "é"}) == {
        "café": McpServer("run", ("é", "b", "80", "a//b,]"), {"K": "é"}, tmp_path),
        "web": McpServer(url="https://example.test/mcp", headers={"Key": "é"}),
    }


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"comand": "x"}, "Did you mean `command`"),
        ({"command": "x", "args": "a b"}, "`args` must be a list"),
        ({"command": "${UNSET}"}, "UNSET}, which is not set"),
        ({"command": "x", "url": "http://a.test"}, "either"),
        ({"url": "a.test"}, "must begin with"),
        ({"type": "sse", "url": "http://a.test"}, "not supported"),
        ({"type": "stdoi", "command": "x"}, "Did you mean `stdio`"),
        ({"command": "x", "timeout_s": 0}, "above 0"),
        ({"command": "x", "timeout_s": float("nan")}, "above 0"),
        ("x", "needs a name, and an object"),
    ],
)
def test_a_mistake_names_the_file_the_server_and_the_cause(tmp_path, entry, message):
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"git": entry}}))
    with pytest.raises(ValueError, match=f"mcp.json: MCP server 'git': .*{message}"):
        load_mcp_config(tmp_path / "mcp.json", environ={})


@pytest.mark.live
async def test_the_reference_servers_work(tmp_path):
    venv, repo, version = tmp_path / "venv", tmp_path / "repo", "2026.10.19"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    packages = [f"mcp-server-{name}=={version}" for name in ("git", "time")]
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin" / "python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", *packages], check=True)
    subprocess.run(["git", "init", "--quiet", repo], check=True)
    (repo / "notes.txt").touch()
    config = {name: {"command": str(venv / "bin" / f"mcp-server-{name}")} for name in ("git", "time")}
    async with working(tmp_path, **parse_mcp_servers({"mcpServers": config})) as worker:
        assert "notes.txt" in await worker.text("git.git_status", repo_path=str(repo))
        zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
        assert "T21:00" in await worker.text("time.convert_time", time="12:00", **zones)
