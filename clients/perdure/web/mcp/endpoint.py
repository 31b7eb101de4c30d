"""The HTTP side: the origin, the token and the body's size are checked before the SDK sees a request."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TypeAlias

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from perdure.client import Client, ClientError, RefusedError, Token
from perdure.client.racing import first_of
from perdure.web.failures import refusal_of
from perdure.web.forms import bearer_token, read_body
from perdure.web.guard import is_same_origin

PATH = "/mcp"
BODY_BYTES_MAX = 4_000_000

_INVALID_REQUEST, _INTERNAL_ERROR = -32600, -32603

_WhileOnline: TypeAlias = Callable[[Client], AbstractAsyncContextManager[None]]
_Serve: TypeAlias = Callable[[Client, Token, Scope, Receive, Send], Coroutine[None, None, None]]


def route(client_for_token: Callable[[str], Client], while_online: _WhileOnline) -> Route:
    """`POST /mcp`. Each request acts with its own bearer token."""
    return Route(PATH, _Endpoint(client_for_token, while_online))


@dataclass
class _Endpoint:
    client_for_token: Callable[[str], Client]
    while_online: _WhileOnline
    _serve: _Serve | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        admitted = await self._admit(Request(scope, receive))
        if isinstance(admitted, Response):
            return await admitted(scope, receive, send)
        client, caller, body = admitted
        # The SDK takes a second to import, which neither a daemon's start nor its runs should wait for.
        self._serve = self._serve or await asyncio.to_thread(_import_server)
        unread: asyncio.Queue[Message] = asyncio.Queue(1)
        unread.put_nowait({"type": "http.request", "body": body})

        async def hang_up() -> None:  # With the body read, nothing else can be received.
            await receive()

        # The SDK would go on waiting for a run with nobody listening, on the older protocol versions.
        await first_of(self._serve(client, caller, scope, unread.get, send), hang_up())

    async def _admit(self, request: Request) -> tuple[Client, Token, bytes] | Response:
        if "origin" in request.headers and not is_same_origin(request.headers):
            return _refusal(403, "a page of another origin may not call this server")
        if request.method != "POST":
            return _refusal(405, "this server has no sessions or standing stream: POST", {"Allow": "POST"})
        try:
            async with self.while_online(client := self.client_for_token(bearer_token(request))):
                caller = await client.whoami()  # A stranger's body is never read.
            if (body := await read_body(request, BODY_BYTES_MAX)) is None:
                return _refusal(413, f"the request is over the limit of {BODY_BYTES_MAX} bytes")
        except (RefusedError, ClientError, ClientDisconnect) as error:
            status, _, message, headers = refusal_of(error)
            return _refusal(status, message, headers)
        return client, caller, bytes(body)


def _import_server() -> _Serve:
    from perdure.web.mcp.server import serve

    return serve


def _refusal(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    error = {"code": _INTERNAL_ERROR if status >= 500 else _INVALID_REQUEST, "message": message}
    return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, status, headers)
