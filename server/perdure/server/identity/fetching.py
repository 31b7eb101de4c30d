"""One request to an issuer, bounded in time and size."""

import asyncio
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from perdure.server.config.values import is_on_loopback
from perdure.server.identity.errors import IssuerError

if TYPE_CHECKING:
    import httpx2

BODY_BYTES_MAX = 256_000
TIMEOUT_S = 10.0

_HEADERS = {"Accept": "application/json", "Accept-Encoding": "identity"}  # So that the bound is on the JSON.


async def fetch_json(
    url: str, form: Mapping[str, str] | None = None, basic: tuple[str, str] | None = None
) -> dict[str, Any]:
    """GET a JSON object, or POST `form` for one. A redirect is not followed, since it could leave TLS."""
    http = await asyncio.to_thread(_client, url, basic)
    import httpx2

    body, place = bytearray(), url.partition("?")[0]
    try:
        async with (
            http,
            asyncio.timeout(TIMEOUT_S),
            http.stream("POST" if form else "GET", url, data=form) as response,
        ):
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > BODY_BYTES_MAX:
                    raise IssuerError(f"{place} sent over {BODY_BYTES_MAX} bytes")
    except TimeoutError:
        raise IssuerError(f"{place} did not answer within {TIMEOUT_S:g} s") from None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise IssuerError(f"{place} cannot be reached ({str(error) or type(error).__name__})") from None
    document, status = _object(body), response.status_code
    if status != 200:
        code = f" and {document['error']!r:.60}" if document and "error" in document else ""
        raise IssuerError(f"{place} answered with the status {status}{code}", status)
    if document is None:
        raise IssuerError(f"{place} did not send a JSON object")
    return document


def _client(url: str, basic: tuple[str, str] | None) -> "httpx2.AsyncClient":
    """The import and the reading of certificates both block."""
    import httpx2

    return httpx2.AsyncClient(auth=basic, headers=_HEADERS, timeout=None, trust_env=not is_on_loopback(url))


def _object(body: bytearray) -> dict[str, Any] | None:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None
