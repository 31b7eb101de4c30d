"""The console's routes, and what becomes of a request that fails."""

import contextlib
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeAlias

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from perdure.client import Client, ClientError, RefusedError, UnauthenticatedError, UnreachableError
from perdure.machine import SetupError, is_loopback
from perdure.web import agui, callbacks, mcp
from perdure.web.console import batches, decided, downloads
from perdure.web.console.actions import ACTIONS, Action, perform
from perdure.web.console.clients import Clients, while_online
from perdure.web.console.files import FilesPage
from perdure.web.console.inbox import InboxPage
from perdure.web.console.lists import NewSessionPage, SessionsPage
from perdure.web.console.live import LivePage
from perdure.web.console.one_request import RequestPage
from perdure.web.console.outcomes import outcome
from perdure.web.console.pools import PoolsPage
from perdure.web.console.schedules import NewSchedulePage, SchedulePage, SchedulesPage
from perdure.web.console.session import SessionPage
from perdure.web.console.sign_in.issuer import IssuerSignIn
from perdure.web.console.sign_in.token import CODE_LIFE_S, SignIn
from perdure.web.console.usage import UsagePage
from perdure.web.failures import status_of
from perdure.web.forms import read_form
from perdure.web.guard import Guard
from perdure.web.hosting import Port, Tls, hosting, split_address
from perdure.web.rendering import page, static_files, url

_Handler: TypeAlias = Callable[[Request, Client], Awaitable[Response]]
# A refusal may also begin with the name of a token, a tool or an argument, whose case must not change.
_OPENING_WORD = re.compile(r"^(an?|the|there|this|that|no|only|give|request|session|event|input)(?= )")
_TITLES = {403: "Not allowed", 404: "Not found", 500: "The console failed", 503: "The daemon is offline"}


@contextlib.asynccontextmanager
async def running_console(
    address: str,
    connect: Callable[[str], Client],
    *,
    own_token: str = "",
    tls: Tls | None = None,
    insecure: bool = False,
    or_any_port: bool = False,
    flag: str = "--web",
) -> AsyncIterator[str]:
    """Serve the console and the AG-UI and MCP endpoints, print where, and yield the URL.

    `connect` makes a client for a token. With `own_token`, the printed link signs in as that token once,
    and cookies outlive this process. `flag` is the option that chose `address`, for messages.
    """
    is_local = is_loopback(split_address(address, flag)[0])
    if not (is_local or tls or insecure):
        raise SetupError(
            f"The console at {address} could be reached from other machines, and tokens would cross the "
            "network in clear. Give it a TLS certificate and key, or pass --insecure if a proxy provides TLS."
        )
    port = Port(address, flag, tls, or_any=or_any_port)
    async with contextlib.aclosing(Clients(connect)) as clients:
        sign_in = SignIn(clients, own_token, port.number)
        local_only = is_local and not insecure
        app = Guard(_app(clients, sign_in), local_only=local_only, bearer_prefixes=("/agui", mcp.PATH))
        async with hosting(app, port):
            # The code must not reach collected logs if their readers can reach the port too.
            if own_token and (local_only or sys.stdout.isatty()):
                link = port.url + url("sign-in", code=sign_in.new_code())
                print(f"Console: {link} (signs in once, within {CODE_LIFE_S // 60} minutes)", flush=True)
            else:
                print(f"Console: {port.url}/", flush=True)
            yield port.url


def _app(clients: Clients, sign_in: SignIn) -> Starlette:
    def signed_in(path: str, handler: _Handler, method: str = "GET") -> Route:
        async def endpoint(request: Request) -> Response:
            client = clients.for_token(sign_in.token_of(request))
            async with while_online(client):
                return await handler(request, client)

        return Route(path, endpoint, methods=[method])

    through_issuer = IssuerSignIn(sign_in)
    routes = [
        signed_in("/", _showing(InboxPage)),
        signed_in("/several", _showing(batches.ChoosePage)),
        signed_in("/several/confirm", _showing(batches.ConfirmPage)),
        signed_in("/several/done", _showing(batches.ResultPage)),
        signed_in("/several/done", _showing(batches.ResultPage), "POST"),
        signed_in("/decided", _showing(decided.DecidedPage)),
        signed_in("/decided.{form}", decided.download),
        signed_in("/requests/{id}", _showing(RequestPage)),
        signed_in("/sessions", _showing(SessionsPage)),
        signed_in("/schedules", _showing(SchedulesPage)),
        signed_in("/schedules/{name}", _showing(SchedulePage)),
        signed_in("/new-schedule", _showing(NewSchedulePage)),
        signed_in("/workers", _showing(PoolsPage)),
        signed_in("/usage", _showing(UsagePage)),
        signed_in("/new", _showing(NewSessionPage)),
        signed_in("/sessions/{session}", _showing(SessionPage)),
        signed_in("/sessions/{session}/eval", downloads.as_eval),
        signed_in("/sessions/{session}/files", _showing(FilesPage)),
        signed_in("/sessions/{session}/file", downloads.file),
        signed_in("/sessions/{session}/patch", downloads.patch),
        signed_in("/sessions/{session}/events/{seq}", downloads.whole_event),
        signed_in("/sessions/{session}/events/{seq}/outcome", outcome),
        signed_in("/sessions/{session}/events/{seq}/images/{index}", downloads.image),
        signed_in("/sessions/{session}/events/{seq}/documents/{index}", downloads.document),
        *(signed_in(f"/do/{name}", _doing(action), "POST") for name, action in ACTIONS.items()),
        Route("/sign-in", sign_in.show),
        Route("/sign-in", sign_in.submit, methods=["POST"]),
        Route("/sign-in/{issuer}", through_issuer.begin),
        Route("/sign-in/{issuer}/done", through_issuer.finish),
        Route("/sign-out", sign_in.sign_out, methods=["POST"]),
        static_files(),
        *agui.routes(clients.for_token),
        mcp.route(clients.for_token, while_online),
        callbacks.route(clients.for_token, while_online),
    ]
    failures = (HTTPException, ClientError, RefusedError, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(failures, _failed))


def _showing(page_class: type[LivePage]) -> _Handler:
    return lambda request, client: page_class(request, client).respond()


def _doing(action: Action) -> _Handler:
    async def handle(request: Request, client: Client) -> Response:
        form = await read_form(request)
        location = await perform(action, client, form)
        if _accepts(request, "application/json"):
            return JSONResponse({"location": location})
        return RedirectResponse(
            location or (url("sessions", form["session"]) if form["session"] else "/"), 303
        )

    return handle


async def _failed(request: Request, error: Exception) -> Response:
    match error:
        case UnauthenticatedError() if _accepts(request, "text/event-stream"):
            return Response('data: {"reload":true}\n\n', media_type="text/event-stream")
        case UnauthenticatedError() if request.method == "GET":
            here = request.url.path + (request.url.query and f"?{request.url.query}")
            return RedirectResponse(url("sign-in", next=here if here != "/" else ""), 303)
        case UnauthenticatedError():
            status, message = 401, "You are signed out. Sign in again in another tab, then retry."
        case HTTPException():
            status, message = error.status_code, error.detail.replace("Not Found", "There is no such page")
        case RefusedError():
            status, message = status_of(error), str(error)
        case UnreachableError():
            status, message = 503, "The daemon does not answer. Runs carry on when it is back."
        case ClientError() | ClientDisconnect():
            status, message = 502, str(error)
        case _:
            status, message = 500, "This is a fault in perdure. The console's log says more."
    message = _OPENING_WORD.sub(lambda word: word[0].capitalize(), message).rstrip(".") + "."
    if _accepts(request, "application/json"):
        return JSONResponse({"error": message}, status)
    title = _TITLES.get(status, "That did not work")
    retry = status == 503 and request.method == "GET"
    return page(
        "error.html", status, title=title, message=message, retry=retry, home=("/", "Go to the inbox")
    )


def _accepts(request: Request, media_type: str) -> bool:
    return media_type in request.headers.get("accept", "")
