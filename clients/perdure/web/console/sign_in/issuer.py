"""Signing in through an issuer. The daemon talks to it, and the console sends the browser there and back."""

import json
import re
import secrets
from urllib.parse import urlsplit

from cryptography.fernet import InvalidToken
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from perdure.client import RefusedError, TooManyAttemptsError, UnauthenticatedError
from perdure.web.console.clients import while_online
from perdure.web.console.sign_in.token import SignIn, own_path
from perdure.web.failures import status_of
from perdure.web.rendering import url

_ATTEMPT_LIFE_S = 600
_ERROR_CODE = re.compile(r"[a-z_]{1,40}")  # So that a link cannot put a sentence of its own on the page.
_PATH_CHARS_MAX = 1500  # It must fit in a cookie.


class IssuerSignIn:
    """An attempt is kept in a sealed cookie, so only the browser that began it can finish it."""

    def __init__(self, sign_in: SignIn) -> None:
        self._sign_in = sign_in
        self._cookie = f"{sign_in.cookie}-attempt"

    async def begin(self, request: Request) -> Response:
        name, then = request.path_params["issuer"], own_path(request.query_params.get("next", ""))
        # Each issuer has its own way back, so that one cannot pass for another.
        back = _origin(request) + url("sign-in", name, "done")
        try:
            async with while_online(client := self._sign_in.own_client()):
                attempt = await client.begin_sign_in(name, back)
        except (RefusedError, UnauthenticatedError) as error:
            return await self._refusal(error, then)
        kept = [name, attempt.state, attempt.verifier, back, then if len(then) <= _PATH_CHARS_MAX else "/"]
        response = RedirectResponse(attempt.url, 303)
        sealed = self._sign_in.attempt_seal.encrypt(json.dumps(kept).encode()).decode()
        response.set_cookie(
            self._cookie, sealed, _ATTEMPT_LIFE_S, secure=back.startswith("https:"), httponly=True
        )
        return response

    async def finish(self, request: Request) -> Response:
        query = request.query_params
        try:
            sealed = request.cookies[self._cookie].encode()
            name, state, verifier, back, then = json.loads(
                self._sign_in.attempt_seal.decrypt(sealed, _ATTEMPT_LIFE_S)
            )
        except (KeyError, InvalidToken):
            return await self._not_begun_here()
        if not (code := query.get("code")):  # Some issuers leave the state out of a refusal.
            why = f" ({said})" if _ERROR_CODE.fullmatch(said := query.get("error", "")) else ""
            return await self._sign_in.form(401, then, f"The issuer did not sign you in{why}.")
        given = query.get("state", "").encode(errors="replace")
        if name != request.path_params["issuer"] or not secrets.compare_digest(given, state.encode()):
            return await self._not_begun_here()
        try:
            async with while_online(client := self._sign_in.own_client()):
                made = await client.finish_sign_in(name, back, code, verifier)
            response = await self._sign_in.enter(request, made, then, secure=back.startswith("https:"))
        except (RefusedError, UnauthenticatedError) as error:
            response = await self._refusal(error, then)
        response.delete_cookie(self._cookie, httponly=True)
        return response

    async def _not_begun_here(self) -> Response:
        return await self._sign_in.form(400, "/", "That sign-in has expired, or began elsewhere. Try again.")

    async def _refusal(self, error: RefusedError | UnauthenticatedError, then: str) -> Response:
        if isinstance(error, RefusedError):
            return await self._sign_in.form(status_of(error), then, f"You were not signed in: {error}.")
        status = 429 if isinstance(error, TooManyAttemptsError) else 401
        return await self._sign_in.form(status, then, "That sign-in was not accepted. Try again.")


def _origin(request: Request) -> str:
    """The console's address as the browser knows it, which a proxy may have rewritten in the request."""
    is_from_own_page = request.headers.get("sec-fetch-site") == "same-origin"
    try:
        parts = urlsplit((is_from_own_page and request.headers.get("referer")) or str(request.url))
    except ValueError:
        raise RefusedError("invalid", "the request does not say where the console is") from None
    return f"{parts.scheme}://{parts.netloc}"
