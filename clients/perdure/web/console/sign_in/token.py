"""Signing in. The cookie holds a sign-in's secret, sealed, so the console keeps no state to lose."""

import base64
import contextlib
import hashlib
import hmac
import re
import secrets
import time
from functools import cached_property

from cryptography.fernet import Fernet, InvalidToken
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from perdure.client import (
    Client,
    ClientError,
    Issuer,
    RefusedError,
    SignIn as NewSignIn,
    TooManyAttemptsError,
    UnauthenticatedError,
)
from perdure.web.console.clients import Clients, while_online
from perdure.web.failures import status_of
from perdure.web.forms import read_form
from perdure.web.rendering import page

CODE_LIFE_S = 15 * 60

_OWN_PATH = re.compile(r"/(?!/)[\w/?&=%.:@+~-]*", re.ASCII)


class SignIn:
    """`own_token` is the process's, if it has one. The one-time code stands for it, and it keys the seal."""

    def __init__(self, clients: Clients, own_token: str, port: int) -> None:
        self._clients = clients
        self._own_token = own_token
        self.cookie = f"perdure-{port}"  # A browser shares cookies among the ports of a host.
        self._code = ""
        self._code_expires_at = 0.0

    def new_code(self) -> str:
        """A code that signs one browser in as this process's own token, for `CODE_LIFE_S`."""
        self._code, self._code_expires_at = secrets.token_urlsafe(24), time.monotonic() + CODE_LIFE_S
        return self._code

    def token_of(self, request: Request) -> str:
        try:
            return self._seal.decrypt(request.cookies[self.cookie].encode()).decode()
        except (KeyError, InvalidToken):
            raise UnauthenticatedError("Sign in first.") from None

    def own_client(self) -> Client:
        return self._clients.for_token(self._own_token)

    async def form(self, status: int, then: str, problem: str = "") -> Response:
        """The sign-in page. A token can be typed in even if the daemon does not say what issuers it has."""
        issuers: list[Issuer] | None = []
        try:
            if self._own_token:
                async with while_online(client := self.own_client()):
                    issuers = await client.issuers()
        except (ClientError, RefusedError):
            issuers = None
        return page("console/sign_in.html", status, next=then, problem=problem, issuers=issuers)

    async def show(self, request: Request) -> Response:
        then = own_path(request.query_params.get("next", ""))
        if not (code := request.query_params.get("code")) or request.method != "GET":
            return await self.form(200, then)
        if time.monotonic() < self._code_expires_at and secrets.compare_digest(
            code.encode(), self._code.encode()
        ):
            expires_at, self._code_expires_at = self._code_expires_at, 0.0
            try:
                return await self._sign_in(request, self._own_token, then)
            except ClientError:
                self._code_expires_at = expires_at  # It has signed nobody in.
                raise
        try:
            client = self._clients.for_token(self.token_of(request))
            async with while_online(client):
                await client.whoami()
        except UnauthenticatedError:
            problem = "That link has been used or has expired. Sign in with a token."
            return await self.form(403, then, problem)
        return RedirectResponse(then, 303)

    async def submit(self, request: Request) -> Response:
        form = await read_form(request)
        token, then = form["token"].strip().removeprefix("\ufeff"), own_path(form["next"])
        try:
            return await self._sign_in(request, token, then)
        except UnauthenticatedError as error:
            status = 429 if isinstance(error, TooManyAttemptsError) else 401
            return await self.form(status, then, "The daemon does not accept that token.")
        except RefusedError as error:
            return await self.form(status_of(error), then, f"You were not signed in: {error}.")

    async def sign_out(self, request: Request) -> Response:
        response: Response = RedirectResponse("/sign-in", 303)
        try:
            await self._end_sign_in(request)
        except ClientError:
            problem = (
                "This browser is signed out, but the daemon could not be told. "
                "A copy of its cookie would work until it expires or the token is revoked."
            )
            response = page("console/sign_in.html", 503, next="/", problem=problem, issuers=[])
        response.delete_cookie(self.cookie, httponly=True)
        return response

    async def _sign_in(self, request: Request, token: str, then: str) -> Response:
        client = self._clients.for_token(token)
        async with while_online(client):
            if (await client.whoami()).roles == ("chat",):
                raise RefusedError("forbidden", "this is a customer's token, and the console is for staff")
            made = await client.sign_in()
        secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
        return await self.enter(request, made, then, secure=secure)

    async def enter(self, request: Request, made: NewSignIn, then: str, *, secure: bool) -> Response:
        """Give the browser the cookie for a new sign-in, and send it on."""
        await self._end_sign_in(request)  # The browser's other tabs must not go on as someone else.
        response = RedirectResponse(then, 303)
        sealed, life_s = self._seal.encrypt(made.secret.encode()).decode(), int(made.expires_at - time.time())
        # Lax, so that a link from a chat message opens signed in. No GET changes a session.
        response.set_cookie(self.cookie, sealed, life_s, secure=secure, httponly=True, samesite="lax")
        return response

    async def _end_sign_in(self, request: Request) -> None:
        with contextlib.suppress(UnauthenticatedError):  # There is none, or it has ended already.
            client = self._clients.for_token(self.token_of(request))
            async with while_online(client):
                await client.sign_out()

    @cached_property
    def attempt_seal(self) -> Fernet:
        """For a cookie that anyone can get, and so must not pass for a sign-in's."""
        return Fernet(base64.urlsafe_b64encode(hmac.digest(self._key, b"attempt", "sha256")))

    @cached_property
    def _seal(self) -> Fernet:
        return Fernet(base64.urlsafe_b64encode(self._key))

    @cached_property
    def _key(self) -> bytes:
        # Slow on purpose: a person may have chosen the token, and a cookie would let its holder test guesses.
        # The salt differs from that of release 0.1.0, whose cookies hold a token that no sign-out could end.
        secret = self._own_token.encode() or secrets.token_bytes()
        return hashlib.scrypt(secret, salt=b"perdure console sign-in", n=2**14, r=8, p=1, dklen=32)


def own_path(path: str) -> str:
    return path if _OWN_PATH.fullmatch(path) else "/"
