"""The config's word on timeouts and on what follows a crash, laid over a tool's own."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from perdure.kernel import Tool, ToolContext
from perdure.kernel.internal import declared
from perdure.server.config import AgentConfig
from perdure.tools import BUILTIN_TOOLS


def with_settings(tool: Tool, settings: AgentConfig) -> Tool:
    """The tool as this agent has it. Other agents may share `tool`, so it is left as it is."""
    if settings.retry_safe or settings.ask_if_unknown or settings.tool_timeout_s:
        return _Adjusted(tool, settings)
    return tool


def adjusted(tool: Tool, settings: AgentConfig) -> tuple[float | None, bool, bool]:
    """The tool's `timeout_s`, `retry_safe` and `ask_if_unknown`, as this agent has them."""
    # A tool without a timeout waits for a person, or keeps time itself.
    timeout_s = tool.timeout_s and (settings.tool_timeout_s or tool.timeout_s)
    must_ask = _names(settings.ask_if_unknown, tool.name)
    retry_safe = tool.retry_safe or (_names(settings.retry_safe, tool.name) and not must_ask)
    return timeout_s, retry_safe, tool.ask_if_unknown or must_ask


def builtin_names(tools: Iterable[object]) -> set[str]:
    """Which of `tools` are ours. One of the user's own may have the same name."""
    originals = [tool.original if isinstance(tool, _Adjusted) else tool for tool in tools]
    return {name for name, ours in BUILTIN_TOOLS.items() if any(tool is ours for tool in originals)}


def _names(globs: Iterable[str], tool: str) -> bool:
    return any(fnmatchcase(tool, glob) for glob in globs)


class _Adjusted(Tool):
    def __init__(self, tool: Tool, settings: AgentConfig) -> None:
        self.original = tool
        self.version, self.paths = declared(tool, "version"), declared(tool, "paths")
        self.commands = declared(tool, "commands")
        self.name, self.description, self.parameters = tool.name, tool.description, tool.parameters
        self.resumable = getattr(tool, "resumable", False)
        self.timeout_s, self.retry_safe, self.ask_if_unknown = adjusted(tool, settings)

    def validate(self, input: dict[str, Any]) -> dict[str, Any]:
        return self.original.validate(input)

    async def execute(self, input: dict[str, Any], ctx: ToolContext) -> object:
        return await self.original.execute(input, ctx)
