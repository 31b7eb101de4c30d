"""How other hosts spell a file of MCP servers."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_WRAPPERS = ("mcpServers", "servers", "mcp_servers", "context_servers", "mcp")
_SPELLINGS = {
    **dict.fromkeys(("httpUrl", "serverUrl"), "url"),
    **dict.fromkeys(("transport", "transportType"), "type"),
    **dict.fromkeys(
        ("tools", "includeTools", "allowedTools", "enabledTools", "enabled_tools"), "include_tools"
    ),
    **dict.fromkeys(("excludeTools", "disabledTools", "disabled_tools"), "exclude_tools"),
    "environment": "env",
    "http_headers": "headers",
    "tool_timeout_sec": "timeout_s",
}
_TYPES = {"local": "stdio"} | dict.fromkeys(
    ("remote", "streamable-http", "streamable_http", "streamableHttp"), "http"
)
_UNSUPPORTED_TYPES = {"sse": "the old SSE", "ws": "the WebSocket", "websocket": "the WebSocket"}
# The last three approve nothing here: that is for the agent's policy.
_WITHOUT_EFFECT = (
    *("name", "title", "description", "note", "icon", "icons", "version", "gallery", "source"),
    *("autoApprove", "alwaysAllow", "trust"),
)
_SWITCHES = ("disabled", "enabled", "sandboxEnabled")
KEYS = (*_SPELLINGS, *_WITHOUT_EFFECT, *_SWITCHES)


class UnsupportedError(ValueError):
    """The entry is sound, but needs something that perdure lacks."""


def servers_in(config: object) -> dict[str, Any]:
    """The entries of a whole file by name, without its comments and the servers that it switches off."""
    if not isinstance(config, dict):
        raise ValueError('expected an object such as {"mcpServers": {...}}')
    settings = config["mcp"] if isinstance(config.get("mcp"), dict) else {}
    lists = (config.get("disabledMcpServers"), config.get("disabledMcpjsonServers"), settings.get("excluded"))
    off = [name for names in lists if isinstance(names, list) for name in names]
    allowed = settings.get("allowed")
    return {
        name: entry
        for name, entry in _unwrapped(config).items()
        if name not in off and (not isinstance(allowed, list) or name in allowed)
        if isinstance(entry, dict) or not name.startswith(("$", "_", "//", "#"))
    }


def _unwrapped(config: dict[str, Any]) -> dict[str, Any]:
    for key in _WRAPPERS:
        if key in config and not _is_server(inner := config[key]):
            if not isinstance(inner, dict):
                raise ValueError(f"{key} must map names to servers")
            is_wrapped = any(not _is_server(inner[again]) for again in _WRAPPERS if again in inner)
            return _unwrapped(inner) if is_wrapped else inner
    if any(map(_is_server, config.values())):  # As plugins write it.
        return config
    near = difflib.get_close_matches("mcpServers", config, n=1)
    raise ValueError("there is no `mcpServers`" + (f". Is `{near[0]}` meant to be it?" if near else ""))


def folder_variables(folder: Path) -> dict[str, str]:
    """What hosts let a file in `folder` refer to, beside the environment."""
    project = str(folder.parent if folder.name in (".vscode", ".cursor") else folder)
    return {
        "CLAUDE_PLUGIN_ROOT": str(folder),
        "CLAUDE_PROJECT_DIR": project,
        "workspaceFolder": project,
        "userHome": os.path.expanduser("~"),
    }


def is_disabled(entry: Mapping[str, Any]) -> bool:
    for key in _SWITCHES:
        if not isinstance(entry.get(key, False), bool):
            raise ValueError(f"`{key}` must be true or false")
    return bool(entry.get("disabled")) or not entry.get("enabled", True)


def in_our_words(entry: Mapping[str, Any]) -> dict[str, Any]:
    if entry.get("sandboxEnabled"):
        raise UnsupportedError("it asks for a sandbox, and perdure runs MCP servers outside its own")
    ours: dict[str, Any] = {}
    for key, value in entry.items():
        if value is None or key in _WITHOUT_EFFECT or key in _SWITCHES:
            continue
        if (own_key := _SPELLINGS.get(key, key)) == "type":
            value = _TYPES.get(str(value), value)
        if own_key in ours and ours[own_key] != value:
            raise ValueError(f"`{key}` gives `{own_key}` a second value: keep one")
        ours[own_key] = value
    if transport := _UNSUPPORTED_TYPES.get(str(ours.get("type"))):
        raise UnsupportedError(f'{transport} transport is not supported. Use the server\'s "http" endpoint')
    if isinstance(words := ours.get("command"), list) and words and "args" not in ours:
        ours |= {"command": words[0], "args": words[1:]}
    return ours


def _is_server(entry: object) -> bool:
    return isinstance(entry, dict) and any(
        isinstance(value, str | list) and _SPELLINGS.get(key, key) in ("command", "url")
        for key, value in entry.items()
    )
