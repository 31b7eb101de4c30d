"""`POST /callbacks/SECRET`, with which a third party ends a tool's wait. The secret is all that it needs."""

import json
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from urllib.parse import parse_qs

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from perdure.client import Client, ClientError, RefusedError, UnauthenticatedError
from perdure.kernel.internal import SIGNAL_BYTES_MAX, parse_json
from perdure.web.failures import code_of, status_of
from perdure.web.forms import read_body

PREFIX = "/callbacks"
_UNKNOWN = "nothing waits at this URL: it is wrong, or the call that made it has ended"


def route(
    client_for_token: Callable[[str], Client],
    while_online: Callable[[Client], AbstractAsyncContextManager[None]],
) -> Route:
    """Only POST counts, since a link preview sends GET."""

    async def endpoint(request: Request) -> Response:
        try:
            body = await read_body(request, SIGNAL_BYTES_MAX)
            data = _data(body, request.headers.get("content-type", "").lower()) if body else None
            if (
                body is None
                or len(json.dumps(data, ensure_ascii=False, separators=(",", ":")).encode())
                > SIGNAL_BYTES_MAX
            ):
                return _refusal(413, "limit", f"the body is over the limit of {SIGNAL_BYTES_MAX} bytes")
            async with while_online(client := client_for_token(request.path_params["secret"])):
                await client.call_back(data)
        except (RefusedError, ClientError) as error:
            if isinstance(error, UnauthenticatedError) or code_of(error) in ("not_found", "forbidden"):
                return _refusal(404, "not_found", _UNKNOWN)
            # Any other message may name the session or the daemon, which are not a third party's business.
            message = str(error) if code_of(error) == "invalid" else "it was not accepted; try again later"
            return _refusal(status_of(error), code_of(error), message)
        except ValueError as error:
            return _refusal(400, "invalid", f"the body cannot be read: {error}")
        except ClientDisconnect:
            return _refusal(400, "invalid", "the request was cut short")
        return JSONResponse({"status": "accepted"})

    return Route(PREFIX + "/{secret}", endpoint, methods=["POST"])


def _data(body: bytearray, media_type: str) -> object:
    """JSON comes first whatever the label, as `curl -d` calls everything a form."""
    text = body.decode("utf-8-sig")
    try:
        return parse_json(text)
    except ValueError:
        if "json" in media_type:
            raise
    if not media_type.startswith("application/x-www-form-urlencoded") or "=" not in text:
        return text
    fields = parse_qs(text, keep_blank_values=True, errors="strict")
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


def _refusal(status: int, code: str, message: str) -> Response:
    return JSONResponse({"code": code, "message": message}, status)
