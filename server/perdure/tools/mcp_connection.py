"""A connection to one MCP server, made again whenever it is found dead."""

from __future__ import annotations

import asyncio
import contextvars
import os
import shutil
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from perdure.kernel import ToolError
from perdure.kernel.errors import describe
from perdure.kernel.text import shorten
from perdure.tools.mcp_config import McpServer
from perdure.tools.supervisor import supervised

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import Tool as Listed

CONNECT_TIMEOUT_S = 60.0
_PROBE_TIMEOUT_S = 10.0
_RETRY_AFTER_S = 5.0
_PAGES_MAX = 100


class McpConnection:
    """`listed` is the server's last list of tools, which outlives the connection. None until it gives one."""

    def __init__(self, name: str, server: McpServer) -> None:
        self.name, self.server = name, server
        self.listed: list[Listed] | None = None
        self.failure = ""
        self._client: Client | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._attempted = asyncio.Event()
        self._leave = asyncio.Event()
        self._retry_at = 0.0
        self._calls = 0
        self._checking = asyncio.Lock()
        self._closed = False

    async def discover(self) -> None:
        """Wait for the first attempt to list the tools. Later attempts hold nobody up."""
        if time.monotonic() >= self._retry_at:
            self._start()
        if self._keeper and not self.failure:
            await self._attempted.wait()

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Client]:
        """A client whose server is alive, so that a call is not lost on one that died while idle."""
        async with self._checking:
            if self._client and not self._calls:
                try:
                    async with asyncio.timeout(_PROBE_TIMEOUT_S):
                        await self._list_tools(self._client)
                except Exception:
                    self.drop(self._client)
            if self._keeper and self._client is None and self._attempted.is_set():
                await asyncio.wait([self._keeper])
            self._start()
        if self._keeper:
            await self._attempted.wait()
        if self._client is None:
            raise ToolError(f"The call was not sent: MCP server {self.name} is unavailable ({self.failure}).")
        self._calls += 1
        try:
            yield self._client
        finally:
            self._calls -= 1

    def drop(self, client: Client | None) -> None:
        if client is self._client:
            self._client = None
            self._leave.set()

    async def aclose(self) -> None:
        self._closed, self.failure = True, "it was closed"
        self.drop(self._client)
        if self._keeper:
            if not self._attempted.is_set():
                self._keeper.cancel()
                self._attempted.set()
            await asyncio.wait([self._keeper])

    def _start(self) -> None:
        if not self._closed and (self._keeper is None or self._keeper.done()):
            self._attempted, self._leave = asyncio.Event(), asyncio.Event()
            # It serves every session, so it must not keep the trace context of the one that started it.
            self._keeper = asyncio.create_task(self._keep(), context=contextvars.Context())

    async def _keep(self) -> None:
        """The client's task groups must be entered and left by one task, and they cancel it on failure."""
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S) as connecting, _connect(self.server) as client:
                await self._list_tools(client)
                connecting.reschedule(None)
                self._client, self.failure = client, ""
                self._attempted.set()
                await self._leave.wait()
        except Exception as error:
            self.failure = cause_of(error)
        finally:
            self._client, self._retry_at = None, time.monotonic() + _RETRY_AFTER_S
            self._attempted.set()

    async def _list_tools(self, client: Client) -> None:
        listed: list[Listed] = []
        cursor = None
        for _ in range(_PAGES_MAX if client.server_capabilities.tools else 0):
            page = await client.list_tools(cursor=cursor)
            listed += page.tools
            if not (cursor := page.next_cursor):
                break
        if listed != self.listed:
            self.listed = listed


@asynccontextmanager
async def _connect(server: McpServer) -> AsyncIterator[Client]:
    import httpx2
    from mcp import Client, StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

    async with AsyncExitStack() as stack:
        if server.url:
            timeout = httpx2.Timeout(CONNECT_TIMEOUT_S, read=None)  # Each request has a deadline of its own.
            http = await stack.enter_async_context(
                httpx2.AsyncClient(headers=server.headers, timeout=timeout)
            )
            transport = streamable_http_client(server.url, http_client=http, keep_open_on_network_error=True)
        else:
            named = (
                os.path.join(server.cwd or "", server.command) if "/" in server.command else server.command
            )
            if not shutil.which(named, path=server.env.get("PATH")):
                raise ToolError(f"the program {server.command} was not found, or is not executable")
            program, *args = supervised((server.command, *server.args))
            # The library adds only HOME, LOGNAME, PATH, SHELL, TERM and USER.
            start = StdioServerParameters(command=program, args=args, env=dict(server.env), cwd=server.cwd)
            transport = stdio_client(start, errlog=sys.__stderr__ or sys.stderr)
        yield await stack.enter_async_context(Client(transport, cache=None, validate_tool_results=False))


def cause_of(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return "it did not answer in time" if isinstance(error, TimeoutError) else shorten(describe(error), 300)
