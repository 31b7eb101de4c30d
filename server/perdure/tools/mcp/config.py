"""MCP servers, as the usual `mcpServers` object describes them."""

import difflib
import json
import logging
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from perdure.tools.mcp import dialects
from perdure.tools.mcp.dialects import UnsupportedError
from perdure.tools.text_files import read_config_text

_STDIO_KEYS = ("command", "args", "env", "cwd")
_HTTP_KEYS = ("url", "headers")
_KEYS = (
    *_STDIO_KEYS,
    *_HTTP_KEYS,
    "type",
    "timeout_s",
    "disabled",
    "include_tools",
    "exclude_tools",
    "send_identity",
)
_TYPES = {"stdio": "command", "http": "url"}
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_STRING_OR_EXTRA = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_STRING_OR_LAST_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*")|,(?=\s*[}\]])')
_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class McpServer:
    """A program to speak to over stdio (`command`), or a streamable HTTP endpoint (`url`).

    If `include_tools` is given, only those are offered, and `exclude_tools` never are. Both take globs.
    A server may be a third party, so only with `send_identity` is it told the tenant, user and session.
    """

    command: str = ""
    args: tuple[str, ...] = field(default=(), repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: Path | None = None
    url: str = field(default="", repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    timeout_s: float = 600.0
    include_tools: tuple[str, ...] | None = None
    exclude_tools: tuple[str, ...] = ()
    send_identity: bool = False

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either `command` or `url`")
        if self.url and not self.url.lower().startswith(("http://", "https://")):
            raise ValueError("`url` must begin with http:// or https://")

    def offers(self, tool: str) -> bool:
        included = self.include_tools is None or any(fnmatchcase(tool, it) for it in self.include_tools)
        return included and not any(fnmatchcase(tool, it) for it in self.exclude_tools)


def load_mcp_config(path: Path | str, *, environ: Mapping[str, str] | None = None) -> dict[str, McpServer]:
    """Read any host's JSON file of servers. Raises `ValueError`, naming the file and the mistake.

    What perdure cannot do is left out, with a warning to Python's `logging`, unless no server would remain.
    """
    path = Path(path)
    try:
        text, doubt = read_config_text(path.read_bytes())
        if doubt:
            _log.warning("%s: %s Save it as UTF-8.", path, doubt)
        for extra in (_STRING_OR_EXTRA, _STRING_OR_LAST_COMMA):  # Editors allow both in such files.
            text = extra.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)
        entries = dialects.servers_in(json.loads(text, object_pairs_hook=_without_repeats))
        return _imported(entries, path, os.environ if environ is None else environ)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}: it is not valid JSON: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def _imported(entries: Mapping[str, Any], path: Path, environ: Mapping[str, str]) -> dict[str, McpServer]:
    base = path.absolute().parent
    environ = {**dialects.folder_variables(base), **environ}
    servers: dict[str, McpServer] = {}
    unsupported = []
    for name, entry in entries.items():
        foreign = _foreign_keys(entry) if isinstance(entry, Mapping) else []
        known = {key: entry[key] for key in entry if key not in foreign} if foreign else entry
        try:
            servers |= _parsed(name, known, base, environ)
        except UnsupportedError as error:
            unsupported.append(error)
        if foreign and name in servers:
            _log.warning("%s: MCP server %r: `%s` has no effect here.", path, name, "`, `".join(foreign))
    if unsupported and not servers:
        raise unsupported[0]
    for reason in unsupported:
        _log.warning("%s: %s. It is left out.", path, reason)
    return servers


def _foreign_keys(entry: Mapping[str, Any]) -> list[str]:
    """The keys that are for another host. One that looks like a slip for ours is not among them."""
    known = (*_KEYS, *dialects.KEYS)
    return [
        key
        for key in entry
        if key == "timeout"  # Which is in seconds for some hosts, and in milliseconds for others.
        or not (key in known or difflib.get_close_matches(key.lower(), known, cutoff=0.75))
    ]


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
    parsed: dict[str, McpServer] = {}
    for name, entry in servers.items():
        parsed |= _parsed(name, entry, base, os.environ if environ is None else environ)
    return parsed


def _parsed(name: str, entry: object, base: Path | None, environ: Mapping[str, str]) -> dict[str, McpServer]:
    """The server by its name, or nothing if it is disabled."""
    try:
        if not name or not isinstance(entry, Mapping):
            raise ValueError("a server needs a name, and an object with `command` or `url`")
        if dialects.is_disabled(entry):
            return {}
        return {name: _server(dialects.in_our_words(entry), base, environ)}
    except ValueError as error:
        kind = UnsupportedError if isinstance(error, UnsupportedError) else ValueError
        raise kind(f"MCP server {name!r}: {error}") from None


def _server(entry: Mapping[str, Any], base: Path | None, environ: Mapping[str, str]) -> McpServer:
    _check_keys(entry)

    def text(key: str, value: object) -> str:
        if not isinstance(value, str | int | float):
            raise ValueError(f"`{key}` must be text")
        written = value if isinstance(value, str) else json.dumps(value)
        if "${input:" in written:
            raise UnsupportedError(f"`{key}` asks for ${{input:...}}. Use ${{NAME}} from the environment")
        return _VARIABLE.sub(lambda found: _variable(key, found, environ), written)

    def table(key: str) -> dict[str, str]:
        if not isinstance(values := entry.get(key, {}), Mapping):
            raise ValueError(f"`{key}` must map names to text")
        return {name: text(f"{key}.{name}", value) for name, value in values.items()}

    def names(key: str) -> tuple[str, ...]:
        if not isinstance(values := entry.get(key, ()), list | tuple):
            raise ValueError(f"`{key}` must be a list of tools' names")
        return tuple(text(key, value) for value in values)

    if not isinstance(args := entry.get("args", ()), list | tuple):
        raise ValueError("`args` must be a list")
    timeout_s = entry.get("timeout_s", 600.0)
    if isinstance(timeout_s, bool) or not isinstance(timeout_s, int | float) or not 0 < timeout_s < math.inf:
        raise ValueError("`timeout_s` must be a number above 0, without quotes")
    if not isinstance(send_identity := entry.get("send_identity", False), bool):
        raise ValueError("`send_identity` must be true or false, without quotes")
    cwd = Path(base or "", os.path.expanduser(text("cwd", entry["cwd"]))) if "cwd" in entry else base
    return McpServer(
        command=os.path.expanduser(text("command", entry.get("command", "")).strip()),
        args=tuple(text("args", arg) for arg in args),
        env=table("env"),
        cwd=cwd if "command" in entry else None,
        url=text("url", entry.get("url", "")).strip(),
        headers={name: value.strip() for name, value in table("headers").items()},  # As HTTP demands.
        timeout_s=timeout_s,
        send_identity=send_identity,
        include_tools=names("include_tools") if "include_tools" in entry else None,
        exclude_tools=names("exclude_tools"),
    )


def _check_keys(entry: Mapping[str, Any]) -> None:
    for key in entry:
        if key not in _KEYS:
            raise ValueError(f"unknown key `{key}`. {_hint(key, _KEYS, dialects.KEYS)}")
    if "type" in entry:
        if (kind := str(entry["type"])) not in _TYPES:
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


def _hint(word: str, known: Iterable[str], others: Iterable[str] = ()) -> str:
    near = difflib.get_close_matches(word.lower(), [*known, *others], n=1)
    return f"Did you mean `{near[0]}`?" if near else f"Known: {', '.join(known)}."


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"`{key}` is given twice")
        result[key] = value
    return result
