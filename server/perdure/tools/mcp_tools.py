"""Tools from MCP servers."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from perdure.kernel import Context, ImageBlock, Middleware, Tool, ToolContext, ToolError, ToolOutput
from perdure.kernel.messages import IMAGE_TYPES
from perdure.kernel.notices import outcome_unknown
from perdure.kernel.text import clean_text, dump_json, shorten
from perdure.tools.mcp_config import McpServer
from perdure.tools.mcp_connection import McpConnection, cause_of

if TYPE_CHECKING:
    from jsonschema.protocols import Validator
    from mcp.types import CallToolResult
    from mcp.types import Tool as Listed

_UNAVAILABLE = "mcp_unavailable"


class McpTools(Middleware):
    """Offers the tools of `servers`, named `<server>.<tool>`. All sessions share one connection to each.

    A dead server fails only its own calls, keeps its tools listed and is reconnected by the next call.
    """

    def __init__(self, servers: Mapping[str, McpServer]) -> None:
        self._connections = [McpConnection(name, server) for name, server in servers.items()]
        self._tools: dict[str, tuple[list[Listed], list[Tool]]] = {}

    async def tools(self, ctx: Context) -> Iterable[Tool]:
        if unlisted := [connection for connection in self._connections if connection.listed is None]:
            await asyncio.gather(*(connection.discover() for connection in unlisted))
        self._warn_once(ctx, [connection for connection in unlisted if connection.listed is None])
        return self._listed_tools()

    async def known_tools(self, wait_s: float) -> list[Tool]:
        """The tools of the servers that have listed theirs within `wait_s`. The others go on starting."""
        unlisted = [connection for connection in self._connections if connection.listed is None]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                await asyncio.gather(*(connection.discover() for connection in unlisted))
        return self._listed_tools()

    async def aclose(self) -> None:
        """Disconnect, and end the servers that were started here."""
        await asyncio.gather(*(connection.aclose() for connection in self._connections))

    def _listed_tools(self) -> list[Tool]:
        return [tool for connection in self._connections for tool in self._tools_of(connection)]

    def _tools_of(self, connection: McpConnection) -> list[Tool]:
        if not (listed := connection.listed):
            return []
        if connection.name not in self._tools or self._tools[connection.name][0] is not listed:
            in_order = sorted(listed, key=lambda tool: tool.name)  # A new order would spoil prompt caches.
            self._tools[connection.name] = listed, [_McpTool(connection, tool) for tool in in_order]
        return self._tools[connection.name][1]

    def _warn_once(self, ctx: Context, missing: list[McpConnection]) -> None:
        names = [connection.name for connection in missing]
        if ctx.state.custom.get(_UNAVAILABLE, "[]") != dump_json(names):
            ctx.emit(_UNAVAILABLE, names)
            for connection in missing:
                ctx.warn(f"MCP server {connection.name} offers no tools: {connection.failure}", _UNAVAILABLE)


class _McpTool:
    retry_safe = False  # A server's own hints are not trusted with this.
    ask_if_unknown = False

    def __init__(self, connection: McpConnection, listed: Listed) -> None:
        self._connection, self._remote_name = connection, listed.name
        self.name = clean_text(f"{connection.name}.{listed.name}")
        self.description = clean_text(listed.description or "")
        self.parameters: Mapping[str, Any] = {"type": "object", "properties": {}} | listed.input_schema
        self.timeout_s: float | None = None  # Set in `execute`, where connecting does not count.

    def validate(self, input: dict[str, Any]) -> dict[str, Any]:
        from jsonschema.exceptions import best_match

        try:
            problem = best_match(self._validator.iter_errors(input))
        except Exception as error:
            raise ToolError(f"The schema of {self.name} cannot be used: {cause_of(error)}") from None
        if problem:
            place = ".".join(map(str, problem.absolute_path)) or "the value"
            raise ToolError(f"Invalid arguments for {self.name}: {place}: {shorten(problem.message, 500)}")
        return input

    async def execute(self, input: dict[str, Any], ctx: ToolContext) -> ToolOutput:
        from mcp.shared.exceptions import ConnectionClosedError, MCPError
        from mcp.types import INVALID_PARAMS, METHOD_NOT_FOUND

        connection = self._connection
        async with connection.client() as client:
            try:
                async with asyncio.timeout(connection.server.timeout_s):
                    return _output(await client.call_tool(self._remote_name, input))
            except TimeoutError:
                cause = f"the limit of {connection.server.timeout_s:g} s passed"
            except Exception as error:
                if isinstance(error, ConnectionClosedError):
                    connection.drop(client)
                elif isinstance(error, MCPError) and error.code in (INVALID_PARAMS, METHOD_NOT_FOUND):
                    raise ToolError(error.message) from None
                # Any other error may be a gateway's, after the server did the work.
                cause = f"MCP server {connection.name} failed ({cause_of(error)})"
        return ToolOutput(outcome_unknown(cause), "unknown")

    @functools.cached_property
    def _validator(self) -> Validator:
        from jsonschema import Draft202012Validator, validators
        from referencing import Registry

        kind = validators.validator_for(self.parameters, default=Draft202012Validator)
        return kind(self.parameters, registry=Registry())  # Empty, so that no `$ref` is ever fetched.


def _output(result: CallToolResult) -> ToolOutput:
    texts, images = [], []
    for block in result.content:
        if block.type == "text":
            texts.append(block.text)
        elif block.type == "image" and block.mime_type in IMAGE_TYPES:
            images.append(ImageBlock(block.mime_type, base64.b64decode(block.data)))
        elif block.type == "resource":
            texts.append(getattr(block.resource, "text", f"[binary resource {block.resource.uri}]"))
        elif block.type == "resource_link":
            texts.append(f"[resource {block.uri}]")
        else:
            texts.append(f"[{block.mime_type} content, which cannot be shown]")
    if not texts and result.structured_content is not None:
        texts.append(dump_json(result.structured_content))
    return ToolOutput("\n".join(texts), "failed" if result.is_error else "completed", tuple(images))
