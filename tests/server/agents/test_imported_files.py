"""A daemon starts on skills and an .mcp.json written for another host, and says what it leaves out."""

import json
import sys

import pytest

from perdure.providers.conversation import wire_name
from tests.support.daemon import agent_table
from tests.support.model_server import Call
from tests.tools.mcp.test_tools import SCRIPT

SERVERS = {
    "t": {"title": "Test", "command": sys.executable, "args": [SCRIPT], "includeTools": ["add"]},
    "old": {"type": "sse", "url": "http://127.0.0.1:1/sse"},
}
FILES = {
    ".mcp.json": json.dumps(SERVERS),
    "skills/tea/SKILL.md": f"---\nname: tea\ndescription: {'Brew. ' * 200}\n---\nWarm the pot.",
    "skills/ship/SKILL.md": "---\nname: ship\ndescription: Deploy.\ndisable-model-invocation: true\n---\nGo.",
    "skills/torn/SKILL.md": "---\nname: torn",
}
WARNINGS = ("SSE transport is not supported", "keeps it from models", "torn/SKILL.md is skipped")


@pytest.mark.system
async def test_what_is_sound_is_offered_and_the_log_and_doctor_name_the_rest(start_daemon, model_server):
    daemon = start_daemon(agent_table(model_server, skills=["skills"], mcp_config=".mcp.json"), files=FILES)
    model_server.script(
        [Call(wire_name("t.add"), {"a": 1, "b": 2}), Call("load_skill", {"name": "tea"})], "ok"
    )
    async with daemon.client() as client:
        await client.send("Go.", session="s")
        results = {it.name: it.content for it in await client.log("s") if it.type == "tool_result"}
    assert results == {"t.add": "3", "load_skill": "Warm the pot."}
    request = model_server.requests[0]
    assert set(request.tool_names) == {"load_skill", wire_name("t.add")} and "ship" not in request.system

    printed = daemon.cli("doctor", "--data-dir", daemon.data_dir, "--json", check=False).stdout
    warned = str([it for it in map(json.loads, printed.splitlines()) if it["status"] == "warning"])
    for words in WARNINGS:
        assert words in daemon.output and words in warned, printed
