"""What one issuer publishes: its endpoints and its keys, fetched when needed and kept."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicKey

from perdure.server.config.auth_table import URL_CHARS_MAX, AuthConfig
from perdure.server.config.values import is_on_loopback
from perdure.server.failures import reported
from perdure.server.identity.errors import IssuerError
from perdure.server.identity.fetching import fetch_json

FRESH_S = 300.0
REFETCH_GAP_S = 5.0
KEYS_MAX = 50

_RSA_BITS_MIN = 2048
_CURVES = {"ES256": ("P-256",), "ES384": ("P-384",), "ES512": ("P-521",), "EdDSA": ("Ed25519", "Ed448")}

_T = TypeVar("_T")


class Kept(Generic[_T]):
    """The last good answer of `fetch`, which runs once at a time. `problem` is why the latest one failed."""

    def __init__(self, fetch: Callable[[], Awaitable[_T]]) -> None:
        self.problem = ""
        self._fetch = fetch
        self._value: _T | None = None
        self._fetching: asyncio.Task[None] | None = None
        self._tried_at = self._fetched_at = -math.inf

    async def get(self, max_age_s: float = FRESH_S, gap_s: float = REFETCH_GAP_S) -> _T:
        """Fetch it again if it is older than `max_age_s`, unless that was tried within `gap_s`."""
        if (now := time.monotonic()) - self._fetched_at >= max_age_s:
            if self._fetching is None and now - self._tried_at >= gap_s:
                self._fetching = asyncio.create_task(self._refresh())
            # While the issuer is down, callers for whom the old answer will do are not held up.
            if self._fetching and not (self.problem and self._value is not None and max_age_s):
                await asyncio.shield(self._fetching)
        if self._value is None:
            raise IssuerError(self.problem)
        return self._value

    async def _refresh(self) -> None:
        with reported("asking an issuer", IssuerError):
            try:
                self._value = await self._fetch()
                self.problem, self._fetched_at = "", time.monotonic()
            except IssuerError as error:
                self.problem = str(error)
                raise
            finally:
                self._fetching, self._tried_at = None, time.monotonic()


class Issuer:
    """One table of `[auth]`."""

    def __init__(self, name: str, table: AuthConfig) -> None:
        self.name = name
        self.table = table
        self.metadata = Kept(self._discover)
        self.keys = Kept(self.fetch_keys)

    async def endpoint(self, name: str) -> str:
        """A URL from the discovery document. Only an issuer on loopback may name one without TLS."""
        url = (await self.metadata.get()).get(name)
        if not isinstance(url, str) or not _is_secure(url, is_on_loopback(self.table.issuer)):
            raise IssuerError(f"the discovery document of {self.table.issuer} has no https {name}")
        return url

    async def _discover(self) -> dict[str, Any]:
        document = await fetch_json(f"{self.table.issuer.rstrip('/')}/.well-known/openid-configuration")
        if (named := document.get("issuer")) != self.table.issuer:
            raise IssuerError(f"{self.table.issuer} calls itself {named!r:.200}")
        return document

    async def fetch_keys(self) -> list[jwt.PyJWK]:
        url = self.table.jwks_url or await self.endpoint("jwks_uri")
        entries = (await fetch_json(url)).get("keys")
        if not isinstance(entries, list) or len(entries) > KEYS_MAX:
            raise IssuerError(f"{url.partition('?')[0]} did not send a list of at most {KEYS_MAX} keys")
        # An empty set is a good answer too: the issuer has withdrawn the keys that we had.
        return [key for entry in entries if isinstance(entry, dict) for key in self._usable(entry)]

    def _usable(self, entry: dict[str, Any]) -> Iterator[jwt.PyJWK]:
        """The key, once for each of our algorithms that it is for. A set may also hold keys for others."""
        if entry.get("use", "sig") != "sig" or "d" in entry:  # With `d`, anyone could sign.
            return
        for algorithm in self.table.algorithms:
            fits = (
                entry.get("crv") in _CURVES[algorithm] if algorithm in _CURVES else entry.get("kty") == "RSA"
            )
            if not fits or entry.get("alg", algorithm) != algorithm:
                continue
            try:
                key = jwt.PyJWK(entry, algorithm)
            except jwt.PyJWTError:
                continue  # RFC 7517 says to ignore a key that cannot be read.
            if not isinstance(key.key, RSAPublicKey) or key.key.key_size >= _RSA_BITS_MIN:
                yield key


def _is_secure(url: str, may_be_local: bool) -> bool:
    try:
        parts = urlsplit(url)
        is_local = may_be_local and parts.scheme == "http" and is_on_loopback(url)
        is_whole = (
            bool(parts.hostname) and parts.port != 0 and url.isprintable() and len(url) <= URL_CHARS_MAX
        )
    except ValueError:
        return False
    return is_whole and (parts.scheme == "https" or is_local)
