"""Checking a JWT. What it says of itself only chooses among the issuers and algorithms of the config."""

import re
import time
from collections.abc import Iterable
from typing import Any

import jwt

from perdure.server.identity.errors import BadCredentialError, IssuerError, UnauthenticatedError
from perdure.server.identity.issuer import REFETCH_GAP_S, Issuer
from perdure.server.identity.people import Person, person_in

JWT_CHARS_MAX = 16_000

_SHAPE = re.compile(r"[\w-]+\.[\w-]+\.[\w-]*", re.ASCII)
_CLOCK_SKEW_S = 60  # For when a JWT begins. Its end is exact.
_TIME_MAX = 1e11


def looks_like_jwt(secret: str) -> bool:
    return bool(_SHAPE.fullmatch(secret))


async def bearer_of(token: str, issuers: Iterable[Issuer]) -> Person:
    """The person whose JWT this is, by the first table that has its issuer and one of its audiences."""
    claims = _unverified(token)["payload"]
    audiences = named if isinstance(named := claims.get("aud"), list) else [named]
    for issuer in issuers:
        if issuer.table.issuer == claims.get("iss") and issuer.table.audience in audiences:
            claims = await verified(token, issuer, issuer.table.audience)
            return person_in(claims, issuer, float(min(claims["exp"], _TIME_MAX)))
    raise BadCredentialError(
        "the JWT is not for an issuer and audience that this daemon accepts: "
        f"its iss is {claims.get('iss')!a:.200} and its aud is {named!a:.200}"
    )


async def verified(token: str, issuer: Issuer, audience: str, gap_s: float = REFETCH_GAP_S) -> dict[str, Any]:
    """Its claims. If no key fits, the issuer may have a new one, and is asked at most once in `gap_s`."""
    header = _unverified(token)["header"]
    if header.get("alg") not in issuer.table.algorithms:
        raise BadCredentialError(f"the JWT is not signed with {' or '.join(issuer.table.algorithms)}")
    try:
        keys = await issuer.keys.get(gap_s=gap_s)
        claims = _decoded(token, header, keys, issuer, audience)
        if claims is None and (newer := await issuer.keys.get(0, gap_s)) is not keys:
            claims = _decoded(token, header, newer, issuer, audience)
    except IssuerError:  # The log has the cause, which is not for strangers.
        raise UnauthenticatedError("the JWT cannot be checked, as its issuer's keys cannot be had") from None
    if claims is None:
        raise BadCredentialError("the JWT is not signed by any of its issuer's keys")
    if type(claims["exp"]) not in (int, float) or not claims["exp"] > time.time():
        raise UnauthenticatedError("the JWT has expired; ask its issuer for a new one")
    return claims


def _unverified(token: str) -> dict[str, Any]:
    if len(token) > JWT_CHARS_MAX:
        raise BadCredentialError(f"the JWT has over {JWT_CHARS_MAX} characters")
    try:
        return jwt.decode_complete(token, options={"verify_signature": False})
    except (jwt.PyJWTError, ValueError, RecursionError):
        raise BadCredentialError("the JWT cannot be read") from None


def _decoded(
    token: str, header: dict[str, Any], keys: list[jwt.PyJWK], issuer: Issuer, audience: str
) -> dict[str, Any] | None:
    """`None` if none of the keys signed it."""
    for key in keys:
        if key.algorithm_name != header["alg"] or header.get("kid", key.key_id) != key.key_id:
            continue
        try:
            return jwt.decode(
                token,
                key,
                [key.algorithm_name],
                {"require": ["iss", "aud", "exp"], "verify_exp": False},
                audience=audience,
                issuer=issuer.table.issuer,
                leeway=_CLOCK_SKEW_S,
            )
        except jwt.InvalidSignatureError:
            continue
        except jwt.PyJWTError as error:
            raise BadCredentialError(f"the JWT is not valid: {error}") from None
    return None
