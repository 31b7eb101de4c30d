"""MCP servers, as the usual `mcpServers` object describes them."""

import difflib
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perdure.tools.text_files import read_config_text

_STDIO_KEYS = ("command", "args", "env", "cwd")
_HTTP_KEYS = ("url", "headers")
# Other programs write the last three. They approve nothing here: that is for the agent's policy.
_KEYS = (
    *_STDIO_KEYS,
    *_HTTP_KEYS,
    "type",
    "timeout_s",
    "disabled",
    "description",
    "autoApprove",
    "alwaysAllow",
)
_TYPES = {"stdio": "command", "http": "url", "streamable-http": "url", "streamableHttp": "url"}
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_STRING_OR_EXTRA = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_STRING_OR_LAST_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*")|,(?=\s*[}\]])')


@dataclass(frozen=True, slots=True)
class McpServer:
    """A program to speak to over stdio (`command`), or a streamable HTTP endpoint (`url`)."""

    command: str = ""
    args: tuple[str, ...] = field(default=(), repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: Path | None = None
    url: str = field(default="", repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    timeout_s: float = 600.0

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either `command` or `url`")
        if self.url and not self.url.lower().startswith(("http://", "https://")):
            raise ValueError("`url` must begin with http:// or https://")


def load_mcp_config(path: Path | str, *, environ: Mapping[str, str] | None = None) -> dict[str, McpServer]:
    """Read a JSON file that holds `mcpServers`. Raises `ValueError`, naming the file and the mistake."""
    path = Path(path)
    try:
        text = read_config_text(path.read_bytes())
        for extra in (_STRING_OR_EXTRA, _STRING_OR_LAST_COMMA):  # Editors allow both in such files.
            text = extra.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)
        config = json.loads(text, object_pairs_hook=_without_repeats)
        if not isinstance(config, dict):
            raise ValueError('expected an object such as {"mcpServers": {...}}')
        if (key := next((key for key in ("mcpServers", "servers") if key in config), None)) is None:
            near = difflib.get_close_matches("mcpServers", config, n=1)
            raise ValueError(
                "there is no `mcpServers`" + (f". Is `{near[0]}` meant to be it?" if near else "")
            )
        return parse_mcp_servers(config[key], base=path.absolute().parent, environ=environ)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}: it is not valid JSON: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def parse_mcp_servers(
    servers: Mapping[str, Any], *, base: Path | None = None, environ: Mapping[str, str] | None = None
) -> dict[str, McpServer]:
    """Read `{name: {"command": ...}}`, with or without `mcpServers` around it. Raises `ValueError`.

    `${NAME}` and `${NAME:-default}` are read from `environ`, or the environment. Programs start in `base`.
    """
    if isinstance(servers, Mapping) and "mcpServers" in servers:
        servers = servers["mcpServers"]
    if not isinstance(servers, Mapping):
        raise ValueError("mcpServers must map names to servers")
    parsed = {}
    for name, entry in servers.items():
        try:
            if not name or not isinstance(entry, Mapping):
                raise ValueError("a server needs a name, and an object with `command` or `url`")
            if not isinstance(entry.get("disabled", False), bool):
                raise ValueError("`disabled` must be true or false")
            if not entry.get("disabled"):
                parsed[name] = _server(entry, base, os.environ if environ is None else environ)
        except ValueError as error:
            raise ValueError(f"MCP server {name!r}: {error}") from None
    return parsed


def _server(entry: Mapping[str, Any], base: Path | None, environ: Mapping[str, str]) -> McpServer:
    entry = {key: value for key, value in entry.items() if value is not None}
    _check_keys(entry)

    def text(key: str, value: object) -> str:
        if not isinstance(value, str | int | float):
            raise ValueError(f"`{key}` must be text")
        written = value if isinstance(value, str) else json.dumps(value)
        return _VARIABLE.sub(lambda found: _variable(key, found, environ), written)

    def table(key: str) -> dict[str, str]:
        if not isinstance(values := entry.get(key, {}), Mapping):
            raise ValueError(f"`{key}` must map names to text")
        return {name: text(f"{key}.{name}", value) for name, value in values.items()}

    if not isinstance(args := entry.get("args", ()), list | tuple):
        raise ValueError("`args` must be a list")
    timeout_s = entry.get("timeout_s", 600.0)
    if isinstance(timeout_s, bool) or not isinstance(timeout_s, int | float) or not 0 < timeout_s < math.inf:
        raise ValueError("`timeout_s` must be a number above 0, without quotes")
    cwd = Path(base or "", os.path.expanduser(text("cwd", entry["cwd"]))) if "cwd" in entry else base
    return McpServer(
        command=os.path.expanduser(text("command", entry.get("command", "")).strip()),
        args=tuple(text("args", arg) for arg in args),
        env=table("env"),
        cwd=cwd if "command" in entry else None,
        url=text("url", entry.get("url", "")).strip(),
        headers=table("headers"),
        timeout_s=timeout_s,
    )


def _check_keys(entry: Mapping[str, Any]) -> None:
    for key in entry:
        if key not in _KEYS:
            raise ValueError(f"unknown key `{key}`. {_hint(key, _KEYS)}")
    if "type" in entry:
        if (kind := str(entry["type"])) == "sse":
            raise ValueError('the old SSE transport is not supported. Use the server\'s "http" endpoint')
        if kind not in _TYPES:
            raise ValueError(f"unknown type `{kind}`. {_hint(kind, _TYPES)}")
        if _TYPES[kind] not in entry:
            raise ValueError(f"type `{kind}` needs `{_TYPES[kind]}`")
    if any(entry.get(key) for key in _STDIO_KEYS) and any(entry.get(key) for key in _HTTP_KEYS):
        raise ValueError("give either `command` (with args, env, cwd) or `url` (with headers)")


def _variable(key: str, found: re.Match[str], environ: Mapping[str, str]) -> str:
    name, default = found.groups()
    if default is None and name not in environ:
        raise ValueError(f"`{key}` uses ${{{name}}}, which is not set")
    return environ.get(name) or default or ""


def _hint(word: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean `{near[0]}`?" if near else f"Known: {', '.join(known)}."


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"`{key}` is given twice")
        result[key] = value
    return result
