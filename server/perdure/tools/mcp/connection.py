"""A connection to one MCP server, made again whenever it is found dead."""

from __future__ import annotations

import asyncio
import contextvars
import os
import shutil
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from perdure.kernel import ToolError
from perdure.kernel.internal import describe, shorten
from perdure.tools.mcp.config import McpServer
from perdure.tools.mcp.http_status import HttpReplies, note_reply
from perdure.tools.mcp.repair import left_out_of, repair_results
from perdure.tools.supervisor import supervised

if TYPE_CHECKING:
    from mcp import Client
    from mcp.client.session import MessageHandlerFnT
    from mcp.types import Tool as Listed

CONNECT_TIMEOUT_S = 60.0
_PROBE_TIMEOUT_S = 10.0
_RETRY_AFTER_S = 5.0
_LISTEN_PAUSE_S_MAX = 300.0
_PAGES_MAX = 100
_EVENT_BYTES_MAX = 64_000_000  # The library's own limit is less than a screenshot.


class McpConnection:
    """`listed` is the server's last list of tools, which outlives the connection. None until it gives one.

    `left_out` says what that list lacks, and why.
    """

    def __init__(self, name: str, server: McpServer) -> None:
        self.name, self.server = name, server
        self.listed: list[Listed] | None = None
        self.left_out: list[str] = []
        self.failure = ""
        self._is_stale = False
        self._relist_at = 0.0
        self._client: Client | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._attempted = asyncio.Event()
        self._leave = asyncio.Event()
        self._retry_at = 0.0
        self._calls = 0
        self._locks: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()
        self._closed = False

    async def discover(self) -> None:
        """Wait for the first attempt to list the tools. Later attempts hold nobody up."""
        if time.monotonic() >= self._retry_at:
            self._start()
        if self._keeper and not self.failure:
            await self._attempted.wait()

    @property
    def is_behind(self) -> bool:
        """Whether the server has said that its tools changed, and can be asked for them now."""
        return self._is_stale and self._client is not None and time.monotonic() >= self._relist_at

    async def refresh(self) -> None:
        """If this fails, the old list stays and a later step tries again."""
        async with self._checking:
            if self._client and self.is_behind:
                await self._relist(self._client)

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Client]:
        """A client whose server is alive, so that a call is not lost on one that died while idle."""
        async with self._checking:
            if self._client and not self._calls:
                probed = self._client
                with HttpReplies() as replies:
                    # A server that asks for patience is alive, and a new session would lose its state.
                    if not await self._relist(probed) and replies.last != 429:
                        self.drop(probed)
            if self._keeper and self._client is None and self._attempted.is_set():
                await _ended(self._keeper)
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
            await _ended(self._keeper)

    @property
    def _checking(self) -> asyncio.Lock:
        """One for each event loop, since a program may call `asyncio.run` many times with the same tools."""
        return self._locks.setdefault(asyncio.get_running_loop(), asyncio.Lock())

    def _start(self) -> None:
        if not self._closed and (self._keeper is None or self._keeper.done()):
            self._attempted, self._leave = asyncio.Event(), asyncio.Event()
            # It serves every session, so it must not keep the trace context of the one that started it.
            self._keeper = asyncio.create_task(self._keep(), context=contextvars.Context())

    async def _keep(self) -> None:
        """The client's task groups must be entered and left by one task, and they cancel it on failure."""
        replies = HttpReplies()
        try:
            with replies:
                async with (
                    asyncio.timeout(CONNECT_TIMEOUT_S) as connecting,
                    _connect(self.server, self._on_message) as client,
                ):
                    await self._list_tools(client)
                    connecting.reschedule(None)
                    self._client, self.failure = client, ""
                    self._attempted.set()
                    listener = asyncio.create_task(self._listen(client))
                    try:
                        await self._leave.wait()
                    finally:
                        listener.cancel()
                        await asyncio.wait([listener])
        except Exception as error:
            self.failure = ": ".join(filter(None, [cause_of(error), replies.refusal]))
        finally:
            self._client, self._retry_at = None, time.monotonic() + _RETRY_AFTER_S
            self._attempted.set()

    async def _on_message(self, message: object) -> None:
        if getattr(message, "method", None) == "notifications/tools/list_changed":
            self._is_stale = True

    async def _listen(self, client: Client) -> None:
        """From protocol version 2026-07-28, a server tells of changes only those who subscribe."""
        from mcp.client.subscriptions import ListenNotSupportedError

        pause_s = _RETRY_AFTER_S
        while (tools := client.server_capabilities.tools) and tools.list_changed:
            # A subscription that is refused or lost costs nothing else: a call lists the tools anyway.
            with suppress(Exception):
                try:
                    async with client.listen(tools_list_changed=True) as changes:
                        self._is_stale = True  # What changed before now is not told.
                        pause_s = _RETRY_AFTER_S
                        async for _ in changes:
                            self._is_stale = True
                except ListenNotSupportedError:
                    return
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LISTEN_PAUSE_S_MAX)

    async def _relist(self, client: Client) -> bool:
        was_stale, self._is_stale = self._is_stale, False  # First, so that a change meanwhile is not missed.
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                await self._list_tools(client)
            was_stale = False
            return True
        except Exception:
            self._relist_at = time.monotonic() + _RETRY_AFTER_S
            return False
        finally:
            self._is_stale |= was_stale

    async def _list_tools(self, client: Client) -> None:
        by_name: dict[str, Listed] = {}
        left_out: list[str] = []
        cursor = None
        for _ in range(_PAGES_MAX if client.server_capabilities.tools else 0):
            page = await client.list_tools(cursor=cursor)
            left_out += [f"{name} ({why})" for name, why in left_out_of(page) if self.server.offers(name)]
            for tool in page.tools:
                if self.server.offers(tool.name) and by_name.setdefault(tool.name, tool) != tool:
                    left_out.append(f"a second tool named {tool.name}")
            if not (cursor := page.next_cursor):
                break
        self.left_out = left_out + [f"all after the first {_PAGES_MAX} pages of its list"] * bool(cursor)
        if (listed := list(by_name.values())) != self.listed:
            self.listed = listed


async def _ended(task: asyncio.Task[None]) -> None:
    if not task.done():  # Otherwise its event loop may be closed.
        await asyncio.wait([task])


@asynccontextmanager
async def _connect(server: McpServer, on_message: MessageHandlerFnT) -> AsyncIterator[Client]:
    import httpx2
    from mcp import Client, StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

    async with AsyncExitStack() as stack:
        if server.url:
            timeout = httpx2.Timeout(CONNECT_TIMEOUT_S, read=None)  # Each request has a deadline of its own.
            http = await stack.enter_async_context(
                httpx2.AsyncClient(
                    headers=server.headers, timeout=timeout, event_hooks={"response": [note_reply]}
                )
            )
            transport = streamable_http_client(
                server.url,
                http_client=http,
                max_sse_event_size=_EVENT_BYTES_MAX,
                keep_open_on_network_error=True,
            )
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
        yield await stack.enter_async_context(
            Client(
                transport,
                cache=None,
                validate_tool_results=False,
                message_handler=on_message,
                middleware=[repair_results],
            )
        )


def cause_of(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return "it did not answer in time" if isinstance(error, TimeoutError) else shorten(describe(error), 300)
