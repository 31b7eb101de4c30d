"""Files of MCP servers as other hosts write them."""

import json
from dataclasses import replace

import pytest

from perdure.tools import McpServer, load_mcp_config, parse_mcp_servers

URL = "https://example.test/mcp"
WEB = McpServer(url=URL)


@pytest.fixture
def load(tmp_path):
    def load(config, name=".mcp.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(config))
        return load_mcp_config(tmp_path / name, environ={})

    return load


@pytest.mark.parametrize(
    "config",
    [
        {"a": {"type": "http", "url": URL}},
        {"$schema": "https://example.test/schema", "a": {"url": URL}},
        {"mcpServers": {"a": {"url": URL, "title": "A", "description": "An a.", "icons": []}}},
        {"servers": {"a": {"url": URL, "gallery": True, "version": "1"}}, "inputs": []},
        {"editor.fontSize": 12, "mcp": {"servers": {"a": {"url": URL}}}},
        {"mcp": {"a": {"type": "remote", "url": URL, "enabled": True}, "b": {"url": URL, "enabled": False}}},
        {"_comment": "Ours.", "a": {"url": URL}},
        {"mcpServers": {"a": {"url": URL}, "b": {"url": URL}}, "disabledMcpServers": ["b"]},
        {"mcpServers": {"a": {"url": URL}, "b": {"url": URL}}, "mcp": {"allowed": ["a"]}},
        {"context_servers": {"a": {"source": "custom", "url": URL}}},
        {"mcpServers": {"a": {"httpUrl": URL, "trust": True}}},
        {"mcpServers": {"a": {"serverUrl": URL, "transportType": "streamableHttp", "autoApprove": ["x"]}}},
    ],
)
def test_each_hosts_spelling_gives_the_same_server(load, caplog, config):
    assert load(config) == {"a": WEB}
    assert not caplog.messages


def test_a_server_may_have_the_name_of_a_wrapper(load):
    assert load({"mcp": {"url": URL}, "servers": {"url": URL}}) == {"mcp": WEB, "servers": WEB}
    assert load({"mcpServers": {"mcp": {"url": URL}}}) == {"mcp": WEB}


def test_a_hosts_own_variables_and_a_command_as_a_list_are_read(load, tmp_path):
    entry = {"type": "local", "command": ["bun", "${CLAUDE_PLUGIN_ROOT}/a"], "environment": {"A": "1"}}
    assert load({"a": entry}) == {"a": McpServer("bun", (f"{tmp_path}/a",), {"A": "1"}, tmp_path)}
    editor = load({"servers": {"a": {"command": "${workspaceFolder}/run"}}}, ".vscode/mcp.json")
    assert editor["a"].command == f"{tmp_path}/run"
    assert load({"a": {"url": URL, "headers": {"Key": "Bearer ${KEY:-}"}}})["a"].headers == {"Key": "Bearer"}


@pytest.mark.parametrize(
    ("keys", "offered"),
    [
        ({"disabledTools": ["drop"]}, ["get", "put"]),
        ({"excludeTools": ["put"], "includeTools": ["get", "put"]}, ["get"]),
        ({"enabled_tools": ["g*"]}, ["get"]),
        ({"tools": ["*"]}, ["get", "put", "drop"]),
        ({"tools": []}, []),
    ],
)
def test_a_restriction_on_tools_is_heeded(load, keys, offered):
    server = load({"a": {"url": URL, **keys}})["a"]
    assert list(filter(server.offers, ["get", "put", "drop"])) == offered


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"type": "sse", "url": URL}, "SSE transport is not supported"),
        ({"type": "ws", "url": "wss://example.test"}, "WebSocket transport is not supported"),
        ({"command": "x", "sandboxEnabled": True}, "asks for a sandbox"),
        ({"command": "x", "env": {"KEY": "${input:key}"}}, "from the environment"),
    ],
)
def test_a_server_that_perdure_cannot_run_is_left_out_and_the_others_stay(load, caplog, entry, words):
    assert load({"b": entry, "a": {"url": URL}}) == {"a": WEB}
    (warning,) = caplog.messages
    assert "MCP server 'b'" in warning and words in warning
    with pytest.raises(ValueError, match=words):
        load({"b": entry})


def test_another_hosts_key_is_warned_of_but_a_slip_is_refused(load, caplog):
    entry = {"url": URL, "timeout": 5000, "oauth": {}, "timeout_s": 5}
    assert load({"a": entry}) == {"a": replace(WEB, timeout_s=5)}
    assert "`timeout`, `oauth` has no effect" in caplog.text
    with pytest.raises(ValueError, match="Did you mean `disabled_tools`"):
        load({"a": {"url": URL, "disableTools": ["drop"]}})
    with pytest.raises(ValueError, match="unknown key `timeout`"):
        parse_mcp_servers({"a": entry})  # As for perdure's own config.
