"""The official MCP client, with checks that hold for every result."""

import contextlib
import json

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client

MODES = {"2026-07-28": "auto", "2025-11-25": "legacy"}


class Caller:
    def __init__(self, client):
        self.client = client

    async def tool_names(self):
        return {tool.name for tool in (await self.client.list_tools()).tools}

    async def call(self, tool, *, is_error=False, **arguments):
        """The report on a run. The client checks it against the tool's output schema."""
        result = await self.client.call_tool(tool, arguments)
        [block] = result.content
        assert result.is_error == is_error, block.text
        assert json.loads(block.text) == result.structured_content
        return result.structured_content

    async def refusal(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error and result.structured_content is None, result
        return result.content[0].text


@contextlib.asynccontextmanager
async def connected(url, token, version="2026-07-28"):
    headers = {"Authorization": f"Bearer {token}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False, verify=False) as http,
        mcp.Client(streamable_http_client(f"{url}/mcp", http_client=http), mode=MODES[version]) as client,
    ):
        assert client.protocol_version == version
        yield Caller(client)


def session_of(report):
    return report["handle"].partition("~")[0]
