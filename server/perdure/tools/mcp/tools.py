"""Tools from MCP servers."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from perdure.kernel import Context, Middleware, Tool, ToolContext, ToolError, ToolOutput
from perdure.kernel.internal import as_parameters, clean_text, dump_json, outcome_unknown, shorten
from perdure.tools.mcp.config import McpServer
from perdure.tools.mcp.connection import McpConnection, cause_of
from perdure.tools.mcp.http_status import HttpReplies
from perdure.tools.mcp.results import output_of
from perdure.tools.mcp.schemas import first_problem

if TYPE_CHECKING:
    from mcp.types import Tool as Listed

_UNAVAILABLE = "mcp_unavailable"
_LEFT_OUT = "mcp_tools_left_out"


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
        if behind := [connection for connection in self._connections if connection.is_behind]:
            await asyncio.gather(*(connection.refresh() for connection in behind))
        missing = {it.name: f"offers no tools: {it.failure}" for it in unlisted if it.listed is None}
        _warn_once(ctx, _UNAVAILABLE, missing)
        partial = {it.name: "; ".join(it.left_out) for it in self._connections if it.left_out}
        _warn_once(
            ctx, _LEFT_OUT, {name: f"has tools that are left out: {it}" for name, it in partial.items()}
        )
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


def _warn_once(ctx: Context, code: str, faults: Mapping[str, str]) -> None:
    """Warn of each server's fault, unless the session was last warned of the same servers."""
    if ctx.state.custom.get(code, "[]") != dump_json(list(faults)):
        ctx.emit(code, list(faults))
        for name, fault in faults.items():
            ctx.warn(f"MCP server {name} {shorten(fault, 2_000)}", code)


def _meta(ctx: ToolContext, server: McpServer) -> Any:
    meta: dict[str, object] = {"perdure/idempotency_key": ctx.idempotency_key}
    if server.send_identity:
        meta |= {"perdure/tenant": ctx.tenant, "perdure/session": ctx.session_id}
        if user := ctx.user:
            meta["perdure/user"] = {"id": user.id, "issuer": user.issuer, "groups": list(user.groups)}
    return meta


class _McpTool:
    retry_safe = False  # A server's own hints are not trusted with this.
    ask_if_unknown = False

    def __init__(self, connection: McpConnection, listed: Listed) -> None:
        self._connection, self._remote_name = connection, listed.name
        self.name = clean_text(f"{connection.name}.{listed.name}")
        self.description = clean_text(listed.description or "")
        self.parameters: Mapping[str, Any] = as_parameters(listed.input_schema)
        self.timeout_s: float | None = None  # Set in `execute`, where connecting does not count.

    def validate(self, input: dict[str, Any]) -> dict[str, Any]:
        try:
            problem = first_problem(self.parameters, input)
        except Exception as error:
            raise ToolError(f"The schema of {self.name} cannot be used: {cause_of(error)}") from None
        if problem:
            raise ToolError(f"Invalid arguments for {self.name}: {problem}")
        return input

    async def execute(self, input: dict[str, Any], ctx: ToolContext) -> ToolOutput:
        from httpx2 import ConnectError, ConnectTimeout
        from mcp.shared.exceptions import ConnectionClosedError, MCPError
        from mcp.types import INVALID_PARAMS, METHOD_NOT_FOUND

        connection, replies = self._connection, HttpReplies()
        async with connection.client() as client:
            try:
                async with asyncio.timeout(connection.server.timeout_s):
                    with replies:
                        meta = _meta(ctx, connection.server)
                        return output_of(await client.call_tool(self._remote_name, input, meta=meta))
            except TimeoutError:
                cause = f"the limit of {connection.server.timeout_s:g} s passed"
            except Exception as error:
                if isinstance(error, ConnectionClosedError):
                    connection.drop(client)
                if isinstance(error, MCPError) and error.code in (INVALID_PARAMS, METHOD_NOT_FOUND):
                    raise ToolError(error.message) from None
                if replies.refusal and not replies.may_have_run:
                    raise ToolError(
                        f"The call did not run: MCP server {connection.name} refused it "
                        f"({cause_of(error)}): {replies.refusal}."
                    ) from None
                if isinstance(error.__cause__, ConnectError | ConnectTimeout) and not replies.may_have_run:
                    raise ToolError(
                        f"The call was not sent: MCP server {connection.name} cannot be reached."
                    ) from None
                # Any other error may be a gateway's, after the server did the work.
                cause = f"MCP server {connection.name} failed ({cause_of(error)})"
        return ToolOutput(outcome_unknown(cause), "unknown")
