"""The HTTP side: tokens, origins, and events as server-sent events."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from ag_ui.encoder import EventEncoder
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from perdure.client import Client, ClientError, RefusedError
from perdure.web.agui.inputs import BODY_BYTES_MAX, parse_input
from perdure.web.agui.runs import Run
from perdure.web.failures import refusal_of
from perdure.web.forms import bearer_token, read_body

# No cookie is read or allowed here, so a page of another origin can do only what its own token can.
_ANY_ORIGIN = Middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["POST"], allow_headers=["*"])


def routes(client_for_token: Callable[[str], Client]) -> list[Route]:
    """`POST /agui` and `POST /agui/AGENT`. Each request acts with its own bearer token."""

    async def endpoint(request: Request) -> Response:
        if request.method == "OPTIONS":
            return Response(status_code=204, headers={"Allow": "POST, OPTIONS"})
        try:
            client = client_for_token(bearer_token(request))
            await client.whoami()  # A stranger's body is never read.
            if (body := await read_body(request, BODY_BYTES_MAX)) is None:
                return _refusal(413, "limit", f"the request is over the limit of {BODY_BYTES_MAX} bytes")
            run = Run(client, parse_input(body))
            await run.submit(request.path_params.get("agent", ""))
        except (RefusedError, ClientError, ClientDisconnect) as error:
            return _refusal(*refusal_of(error))
        headers = {"X-Accel-Buffering": "no"}
        return StreamingResponse(_server_sent(run), media_type="text/event-stream", headers=headers)

    return [
        Route(path, endpoint, methods=["POST", "OPTIONS"], middleware=[_ANY_ORIGIN])
        for path in ("/agui", "/agui/{agent}")
    ]


def _refusal(status: int, code: str, message: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"code": code, "message": message}, status, headers)


async def _server_sent(run: Run) -> AsyncGenerator[str, None]:
    encoder = EventEncoder()
    async with aclosing(run.events()) as batches:
        async for batch in batches:
            yield "".join([f"id: {run.cursor}\n{encoder.encode(event)}" for event in batch]) or ": alive\n\n"
