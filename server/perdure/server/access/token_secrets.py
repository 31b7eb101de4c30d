"""A token's secret, and the hash of it that is stored."""

import hashlib
import secrets

from perdure.server.access.callers import OWNER
from perdure.storage.queries.tokens import Token

_CONFINED_PREFIX = "pl_"


def new_secret(token: Token = OWNER) -> str:
    is_confined = token.agents or token.pool or "chat" in token.roles
    return (_CONFINED_PREFIX if is_confined else "pd_") + secrets.token_hex(24)


def digest(secret: str) -> bytes:
    """Secrets are long and random, so a fast hash is enough."""
    if secret.startswith(_CONFINED_PREFIX):  # Or a replica of release 0.1.0 would show it the whole tenant.
        return hashlib.blake2s(secret.encode(errors="replace")).digest()
    return hashlib.sha256(secret.encode(errors="replace")).digest()
