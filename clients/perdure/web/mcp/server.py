"""The protocol, which is the SDK's work. Each request gets a server of its own, so none can outlive it."""

import asyncio
from importlib.metadata import version
from typing import NoReturn

from mcp import MCPError, types
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Receive, Scope, Send

from perdure.client import Client, ClientError, RefusedError, Token
from perdure.web.mcp.tools import Tools

_VERSION = version("perdure")
_LISTING_TIMEOUT_S = 30
_INSTRUCTIONS = (
    "Each ask_ tool gives a task to an agent. A run goes on by itself, for days if need be. Only the status "
    "`completed` has an answer; otherwise do as `next` says. Only a person can approve a call, in the inbox."
)


async def serve(client: Client, caller: Token, scope: Scope, receive: Receive, send: Send) -> None:
    """Answer one HTTP request."""
    tools = Tools(client, caller)

    async def list_tools(_context: object, _params: object) -> types.ListToolsResult:
        try:
            async with asyncio.timeout(_LISTING_TIMEOUT_S):
                return types.ListToolsResult(tools=await tools.list())
        except (RefusedError, ClientError, TimeoutError) as error:
            raise MCPError(types.INTERNAL_ERROR, str(error) or "The daemon did not answer in time.") from None

    async def call_tool(_context: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        return await tools.call(params.name, params.arguments or {})

    server = Server(
        "perdure",
        version=_VERSION,
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        get_tool_input_schema=lambda _: None,  # No argument goes in a header, so a call needs no listing.
    )
    _offer_nothing_else(server)
    manager = StreamableHTTPSessionManager(server, stateless=True, json_response=True)
    async with manager.run():
        await manager.handle_request(scope, receive, send)


def _offer_nothing_else(server: Server) -> None:
    """The protocol's conformance kit requires these methods even of a server that has only tools."""

    def reply(method: str, params: type[types.RequestParams], result: types.Result) -> None:
        async def handle(_context: object, _params: object) -> types.Result:
            return result

        server.add_request_handler(method, params, handle)

    async def get_prompt(_context: object, _params: object) -> NoReturn:
        raise MCPError(types.INVALID_PARAMS, "This server has no prompts.")

    async def read_resource(_context: object, params: types.ReadResourceRequestParams) -> NoReturn:
        raise MCPError(types.INVALID_PARAMS, "This server has no resources.", {"uri": params.uri})

    page = types.PaginatedRequestParams
    reply("prompts/list", page, types.ListPromptsResult(prompts=[]))
    reply("resources/list", page, types.ListResourcesResult(resources=[]))
    reply("resources/templates/list", page, types.ListResourceTemplatesResult(resource_templates=[]))
    reply("logging/setLevel", types.SetLevelRequestParams, types.EmptyResult())  # It sends no log messages.
    server.add_request_handler("prompts/get", types.GetPromptRequestParams, get_prompt)
    server.add_request_handler("resources/read", types.ReadResourceRequestParams, read_resource)
