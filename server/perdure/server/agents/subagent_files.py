"""Adds the agents that `subagent_files` define to a config."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from perdure.kernel import Middleware, NextToolCall, Tool, ToolContext, ToolError, ToolOutput
from perdure.server.config.agent_tables import AgentConfig, ModelConfig, SubagentConfig
from perdure.server.config.tables import Config
from perdure.tools import BUILTIN_TOOLS
from perdure.tools.definitions.subagent_file import Subagent, read_subagent

FILES_MAX = 200
_WORKS_ON_A_COPY = "It works on a copy of your files, so what it changes does not reach yours."
_log = logging.getLogger("perdure.tools.subagents")


def with_subagent_files(config: Config) -> Config:
    """Each is named `PARENT.NAME`. A file that cannot be used is skipped with a warning."""
    agents = dict(config.agents)
    for parent, settings in config.agents.items():
        children: dict[str, AgentConfig] = {}
        for file in _files(config, parent):
            try:
                if not (found := read_subagent(file)):
                    continue
                if (name := f"{parent}.{found.name}") in agents or name in children:
                    raise ValueError(f"there is already an agent named {name!r}")
            except (OSError, ValueError) as error:
                _log.warning("%s is skipped: %s.", file, str(getattr(error, "strerror", error)).rstrip("."))
                continue
            for warning in found.warnings:
                _log.warning("%s: %s", file, warning)
            children[name] = _derive(config, settings, found, file)
        if children:
            agents[parent] = settings.model_copy(update={"subagents": [*settings.subagents, *children]})
            agents |= children
        elif settings.subagent_files:
            _log.warning("The subagent_files of the agent %s define no subagent that can be used.", parent)
    return config.model_copy(update={"agents": agents})


def subagents_tools(settings: SubagentConfig, parents: Sequence[Tool], servers: Iterable[str]) -> list[Tool]:
    """Those of its parent's tools that a subagent's file leaves it. It never gains one."""
    prefixes = tuple(f"{server}." for server in servers)
    named = [*(settings.only_tools or ()), *(it for it in settings.without_tools if it not in BUILTIN_TOOLS)]
    absent = [it for it in named if not any(fnmatchcase(tool.name, it) for tool in parents)]
    # A pool's tools are not known yet.
    if not settings.pool_tools and (names := ", ".join(it for it in absent if not it.startswith(prefixes))):
        _log.warning("%s: It names tools that its parent lacks, to no effect: %s.", settings.file, names)
    return [tool for tool in parents if settings.offers(tool.name)]


class OfferedToolsOnly(Middleware):
    """Holds a subagent's file for the tools that the user's own middleware adds, too."""

    def __init__(self, settings: SubagentConfig) -> None:
        self._settings = settings

    async def wrap_tool_call(self, ctx: ToolContext, next: NextToolCall) -> ToolOutput:
        if ctx.call.name != "read_spilled" and not self._settings.offers(ctx.call.name):
            raise ToolError(f"This subagent may not use {ctx.call.name}.")
        return await next()


def _files(config: Config, parent: str) -> list[Path]:
    files: list[Path] = []
    for path in config.agents[parent].subagent_files:
        if not path.exists():
            raise config.mistake("agents", parent, "subagent_files", problem=f"there is no {path}")
        found = path.rglob("*.[mM][dD]") if path.is_dir() else [path]
        files += sorted(itertools.islice(found, FILES_MAX + 1))
    if len(files) > FILES_MAX:
        problem = f"these are over {FILES_MAX} Markdown files. Name a smaller folder"
        raise config.mistake("agents", parent, "subagent_files", problem=problem)
    return list(dict.fromkeys(files))


def _derive(config: Config, parent: AgentConfig, found: Subagent, file: Path) -> SubagentConfig:
    keys = {key: getattr(parent, key) for key in parent.model_fields_set}
    left_out = {"subagents", "subagent_files", "output_schema", "client_tools", "system_file"}
    if found.model in config.models:  # The parent's key and address may be another provider's.
        left_out |= ModelConfig.model_fields.keys()
    elif found.model not in ("", "inherit", parent.model):
        _log.warning("%s: There is no [models.%s], so it uses its parent's model.", file, found.model)
    keys = {key: value for key, value in keys.items() if key not in left_out}
    keys |= {"model": found.model} if found.model in config.models else {}
    keys |= {
        "system": found.prompt,
        "description": found.description + f" {_WORKS_ON_A_COPY}" * (not parent.workspace),
        "max_turns": min(found.max_turns or parent.max_turns, parent.max_turns),
    }
    return SubagentConfig.model_construct(
        file=file, only_tools=found.tools, without_tools=found.disallowed_tools, **keys
    )
