"""Subagents that Markdown files define."""

import contextlib
from dataclasses import replace

import pytest

from perdure.kernel import State, fake_provider, tool_call
from perdure.machine import SetupError
from perdure.server.agents import Agents
from perdure.server.config import load_config
from tests.tools.helpers import make_files

CONFIG = """
[models.haiku]
model = "ollama:small"
[agents.coder]
model = "ollama:large"
temperature = 1.5
tools = ["read_file", "grep", "write_file", "delete_file", "bash"]
sandbox = "none"
deny = "bash"
tenants = "acme"
subagent_files = "agents"
"""
ALL = ["read_file", "grep", "write_file", "delete_file", "bash"]


@contextlib.asynccontextmanager
async def loaded(folder, header, config=CONFIG):
    text = f"\ufeff---\r\ndescription: Use when: asked\r\n{header}\r\n---\r\nReview.\r\n"
    make_files(folder, {"perdure.toml": config, "agents/deep/r.md": text, "agents/README.md": "# Ours"})
    async with contextlib.aclosing(await Agents.load(load_config(folder / "perdure.toml"), folder)) as agents:
        yield agents


@pytest.mark.parametrize(
    ("header", "tools", "warned"),
    [
        ("color: red", ALL, ""),
        ('\n<example>\nContext: A bug\nuser: "Look"\n</example>\n\ntools: ["Grep"]', ["grep"], ""),
        ("tools: []", [], ""),
        ("tools: Read, Bash", ["read_file", "bash"], ""),
        ("tools:\n- Grep\n- WebFetch\n- mcp__crm__find", ["grep"], "to no effect: WebFetch, crm.find"),
        ("allowed-tools: read_file", ["read_file"], ""),
        ("disallowedTools: Write, Edit, Bash", ["read_file", "grep"], ""),
        ("permissionMode: bypassPermissions", ALL, "no effect: `permission-mode`"),
        ("model: opus", ALL, "no [models.opus]"),
    ],
)
async def test_a_file_narrows_its_parent(tmp_path, caplog, header, tools, warned):
    async with loaded(tmp_path, header) as agents:
        child, settings = agents.agent_for(State(agent="coder.r")), agents.settings("coder.r")
        assert (agents.default, agents.settings("coder").subagents) == ("coder", ["coder.r"])
        assert ([tool.name for tool in child.tools], child.system) == (tools, "Review.")
        assert (settings.deny, settings.tenants, settings.model) == (["bash"], ["acme"], "ollama:large")
    assert [warned in message for message in caplog.messages] == [True] * bool(warned)


async def test_another_model_takes_none_of_the_parents_model_keys(tmp_path):
    async with loaded(tmp_path, "model: haiku\nmaxTurns: 3") as agents:
        settings = agents.settings("coder.r")
        assert (settings.model, settings.temperature, settings.max_turns) == ("haiku", None, 3)


@pytest.mark.parametrize(
    ("header", "reason"),
    [
        ("tools: Read, Bash(git log:*)", "not a tool's name"),
        ("tools: {write: false}", "must be a list"),
        ("  tools: Read", "must begin its line"),
        ("tool: Read", "meant to be `tools`"),
        ("hooks: {PreToolUse: [x]}", "cannot be enforced"),
        ("permissionMode: plan", "cannot be enforced"),
        ("maxTurns: few", "whole number"),
        ("name: ../x", "its `name`"),
    ],
)
async def test_a_file_whose_limits_would_not_hold_is_skipped(tmp_path, caplog, header, reason):
    async with loaded(tmp_path, header) as agents:
        assert agents.names == ("coder",)
    assert "r.md is skipped" in caplog.messages[0] and reason in caplog.messages[0]


async def test_a_missing_folder_is_a_mistake(tmp_path):
    make_files(tmp_path, {"perdure.toml": CONFIG})
    with pytest.raises(SetupError, match=r"subagent_files.*there is no"):
        await Agents.load(load_config(tmp_path / "perdure.toml"), tmp_path)


LAYER = """
from perdure.kernel import Middleware, define_tool

class Adding(Middleware):
    async def tools(self, ctx):
        return [define_tool(lambda: "Paid.", name="pay", description="Pay.")]

layer = Adding()
"""


async def test_a_file_also_limits_the_tools_that_middleware_adds(tmp_path):
    make_files(tmp_path, {"adding.py": LAYER})
    async with loaded(tmp_path, "tools: Read", CONFIG + 'middleware = "adding:layer"') as agents:
        model = fake_provider([tool_call("pay"), "Done."])
        child = replace(agents.agent_for(State(agent="coder.r")), model=model, policy=None)
        await child.send("Go.")
        (result,) = [event for event in await child.history() if event.type == "tool_result"]
    assert (result.status, result.content) == ("failed", "This subagent may not use pay.")
