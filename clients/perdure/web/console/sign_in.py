"""Signing in. The cookie holds the person's own token, sealed, so the console keeps no state to lose."""

import base64
import hashlib
import re
import secrets
import time
from functools import cached_property

from cryptography.fernet import Fernet, InvalidToken
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from perdure.client import UnauthenticatedError
from perdure.web.console.clients import Clients, while_online
from perdure.web.forms import read_form
from perdure.web.rendering import page

CODE_LIFE_S = 15 * 60

_COOKIE_LIFE_S = 7 * 86_400
_OWN_PATH = re.compile(r"/(?!/)[\w/?&=%.:@+~-]*", re.ASCII)


class SignIn:
    """`own_token` is the process's, if it has one. The one-time code stands for it, and it keys the seal."""

    def __init__(self, clients: Clients, own_token: str, port: int) -> None:
        self._clients = clients
        self._own_token = own_token
        self._cookie = f"perdure-{port}"  # A browser shares cookies among the ports of a host.
        self._code = ""
        self._code_expires_at = 0.0

    def new_code(self) -> str:
        """A code that signs one browser in as this process's own token, for `CODE_LIFE_S`."""
        self._code, self._code_expires_at = secrets.token_urlsafe(24), time.monotonic() + CODE_LIFE_S
        return self._code

    def token_of(self, request: Request) -> str:
        try:
            return self._seal.decrypt(request.cookies[self._cookie].encode(), ttl=_COOKIE_LIFE_S).decode()
        except (KeyError, InvalidToken):
            raise UnauthenticatedError("Sign in first.") from None

    async def show(self, request: Request) -> Response:
        then = _own_path(request.query_params.get("next", ""))
        if not (code := request.query_params.get("code")) or request.method != "GET":
            return page("console/sign_in.html", next=then, problem="")
        if time.monotonic() < self._code_expires_at and secrets.compare_digest(
            code.encode(), self._code.encode()
        ):
            self._code_expires_at = 0.0
            return self._signed_in(request, self._own_token, then)
        try:
            self.token_of(request)
        except UnauthenticatedError:
            problem = "That link has been used or has expired. Sign in with a token."
            return page("console/sign_in.html", 403, next=then, problem=problem)
        return RedirectResponse(then, 303)

    async def submit(self, request: Request) -> Response:
        form = await read_form(request)
        token, then = form["token"].strip().removeprefix("\ufeff"), _own_path(form["next"])
        try:
            client = self._clients.for_token(token)
            async with while_online(client):
                await client.whoami()
        except UnauthenticatedError:
            return page(
                "console/sign_in.html", 401, next=then, problem="The daemon does not accept that token."
            )
        return self._signed_in(request, token, then)

    async def sign_out(self, request: Request) -> Response:
        response = RedirectResponse("/sign-in", 303)
        response.delete_cookie(self._cookie, httponly=True)
        return response

    def _signed_in(self, request: Request, token: str, then: str) -> Response:
        secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
        response = RedirectResponse(then, 303)
        sealed = self._seal.encrypt(token.encode()).decode()
        # Lax, so that a link from a chat message opens signed in. No GET changes a session.
        response.set_cookie(
            self._cookie, sealed, _COOKIE_LIFE_S, secure=secure, httponly=True, samesite="lax"
        )
        return response

    @cached_property
    def _seal(self) -> Fernet:
        # Slow on purpose: a person may have chosen the token, and a cookie would let its holder test guesses.
        secret = self._own_token.encode() or secrets.token_bytes()
        key = hashlib.scrypt(secret, salt=b"perdure console cookie", n=2**14, r=8, p=1, dklen=32)
        return Fernet(base64.urlsafe_b64encode(key))


def _own_path(path: str) -> str:
    return path if _OWN_PATH.fullmatch(path) else "/"
