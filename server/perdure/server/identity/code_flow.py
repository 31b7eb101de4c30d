"""Signing in through an issuer: OpenID Connect's authorization code flow, with PKCE and a nonce.

The frontend keeps the state and the verifier with the browser, so any replica can finish what another began.
"""

import asyncio
import base64
import hashlib
import secrets
import time
from dataclasses import dataclass, field
from urllib.parse import quote, urlencode

from perdure.server.failures import warn_now_and_then
from perdure.server.identity.errors import BadCredentialError, IssuerError
from perdure.server.identity.fetching import TIMEOUT_S, fetch_json
from perdure.server.identity.issuer import Issuer
from perdure.server.identity.jwts import verified
from perdure.server.identity.people import Person, person_in

_EXCHANGES_MAX = 8  # At once. Anyone can bring a made-up code, and the issuer should not be flooded.


@dataclass(frozen=True, slots=True)
class Attempt:
    url: str
    state: str
    verifier: str = field(repr=False)


class CodeFlow:
    """For an issuer whose table has a `client_id`."""

    def __init__(self, issuer: Issuer, client_id: str) -> None:
        self.issuer = issuer
        self._client_id = client_id
        self._exchanges = asyncio.Semaphore(_EXCHANGES_MAX)

    async def begin(self, redirect_uri: str) -> Attempt:
        endpoint = await self.issuer.endpoint("authorization_endpoint")
        state, verifier = secrets.token_urlsafe(24), secrets.token_urlsafe(48)
        query = {
            "response_type": "code",
            "client_id": self._client_id,
            "redirect_uri": redirect_uri,
            "scope": " ".join(dict.fromkeys(["openid", *self.issuer.table.scopes])),
            "state": state,
            "nonce": _nonce(verifier),
            "code_challenge": _hashed(verifier),
            "code_challenge_method": "S256",
        }
        return Attempt(f"{endpoint}{'&' if '?' in endpoint else '?'}{urlencode(query)}", state, verifier)

    async def finish(self, redirect_uri: str, code: str, verifier: str) -> Person:
        """The person to whom the issuer gave `code`, for as long as a sign-in lasts."""
        form = {"grant_type": "authorization_code", "code": code, "redirect_uri": redirect_uri}
        try:
            async with asyncio.timeout(2 * TIMEOUT_S), self._exchanges:
                id_token = await self._exchange(form | {"code_verifier": verifier})
        except TimeoutError:
            raise IssuerError("too many sign-ins are waiting for the issuer") from None
        # This came from the issuer itself, so an unknown key is worth a fetch at any time.
        claims = await verified(id_token, self.issuer, self._client_id, gap_s=0)
        if claims.get("nonce") != _nonce(verifier) or claims.get("azp", self._client_id) != self._client_id:
            raise BadCredentialError("the JWT that the issuer gave is for another sign-in")
        return person_in(claims, self.issuer, time.time() + self.issuer.table.sign_in_s)

    async def _exchange(self, form: dict[str, str]) -> str:
        endpoint, secret = await self.issuer.endpoint("token_endpoint"), self.issuer.table.client_secret
        methods = (await self.issuer.metadata.get()).get("token_endpoint_auth_methods_supported")
        basic = None
        if secret and not (isinstance(methods, list) and "client_secret_basic" not in methods):
            basic = quote(self._client_id, safe=""), quote(secret.get_secret_value(), safe="")
        else:
            form["client_id"] = self._client_id
            form |= {"client_secret": secret.get_secret_value()} if secret else {}
        try:
            id_token = (await fetch_json(endpoint, form, basic)).get("id_token")
        except IssuerError as error:
            if error.status not in (400, 401):
                raise
            warn_now_and_then("an issuer refused a sign-in's code", problem=str(error))
            raise BadCredentialError("the issuer did not accept this sign-in's code") from None
        if not isinstance(id_token, str):
            raise IssuerError(f"{self.issuer.table.issuer} sent no ID token")
        return id_token


def _nonce(verifier: str) -> str:
    """Only the browser that began a sign-in has its verifier, and the challenge does not give this away."""
    return _hashed(f"nonce {verifier}")


def _hashed(text: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
