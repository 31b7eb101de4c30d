"""An agent's MCP servers, over connections that agents share and a reload keeps."""

import functools
from collections.abc import Iterable

from perdure.kernel import Context, Tool
from perdure.server.agents.resources import Resources
from perdure.server.agents.tool_settings import with_settings
from perdure.server.config import AgentConfig, Config
from perdure.tools import McpServer, McpTools, load_mcp_config, parse_mcp_servers
from perdure.tools.mcp.connection import McpConnection


def mcp_servers(config: Config, agent: str) -> dict[str, McpServer]:
    """The servers of an agent's table and of the file that it names."""
    settings = config.agents[agent]
    try:
        from_file = load_mcp_config(settings.mcp_config) if settings.mcp_config else {}
    except ValueError as error:
        raise config.mistake("agents", agent, "mcp_config", problem=str(error)) from None
    try:
        entries = {name: server.revealed() for name, server in settings.mcp_servers.items()}
        inline = parse_mcp_servers(entries, base=config.folder)
        if twice := sorted(inline.keys() & from_file.keys()):
            raise ValueError(f"{twice[0]!r} is in {settings.mcp_config} too: keep one")
    except ValueError as error:
        raise config.mistake("agents", agent, "mcp_servers", problem=str(error)) from None
    return from_file | inline


class HostedMcpTools(McpTools):
    def __init__(self, servers: dict[str, McpServer], settings: AgentConfig, resources: Resources) -> None:
        super().__init__({})
        self._settings = settings
        for name, server in servers.items():
            identity = (name, server.command, server.args, server.cwd, server.url, server.timeout_s)
            filters = (server.include_tools, server.exclude_tools, server.send_identity)
            key = (*identity, *filters, frozenset(server.env.items()), frozenset(server.headers.items()))
            self._connections.append(resources.get(key, functools.partial(McpConnection, name, server)))

    async def tools(self, ctx: Context) -> Iterable[Tool]:
        offered = (tool for tool in await super().tools(ctx) if self._settings.offers(tool.name))
        return [with_settings(tool, self._settings) for tool in offered]
