"""What holds for every request and response, whichever route takes it."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure.machine import is_loopback
from perdure.web import callbacks

CONTENT_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": CONTENT_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class Guard:
    """Adds the content policy, and refuses foreign hosts and forms from other origins.

    With `local_only`, the Host header must name this machine, so that no site can point its own name here.
    Paths under `bearer_prefixes` take no cookie, so another origin gains nothing by posting to them.
    """

    def __init__(self, app: ASGIApp, *, local_only: bool, bearer_prefixes: tuple[str, ...] = ()) -> None:
        self._app = app
        self._local_only = local_only
        self._bearer_prefixes = tuple(f"{prefix}/" for prefix in bearer_prefixes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers.setdefault("Cache-Control", "no-cache" if "etag" in headers else "no-store")
            await send(message)

        await (self._refusal(scope) or self._app)(scope, receive, send_guarded)

    def _refusal(self, scope: Scope) -> ASGIApp | None:
        # A callback's secret is in its path, so any host or origin will do.
        if scope["path"].startswith(f"{callbacks.PREFIX}/"):
            return None
        headers = Headers(scope=scope)
        if self._local_only and not is_loopback(re.sub(r":\d+$", "", headers.get("host", ""))):
            return PlainTextResponse(
                "This server answers only to localhost. Behind a proxy, start it with --insecure.", 421
            )
        takes_bearer = f"{scope['path']}/".startswith(self._bearer_prefixes)
        if scope["method"] in ("GET", "HEAD") or takes_bearer or is_same_origin(headers):
            return None
        return PlainTextResponse("This form did not come from one of the console's own pages.", 403)


def is_same_origin(headers: Headers) -> bool:
    if site := headers.get("sec-fetch-site"):  # Right even behind a proxy that rewrites Host.
        return site == "same-origin"
    host = headers.get("host")
    return bool(host) and headers.get("origin") in (f"http://{host}", f"https://{host}")
