"""Who is calling, and whether they may: tokens, roles, and each token's share of the daemon."""

import asyncio
import hashlib
import secrets
import time
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from perdure.kernel.errors import AgentError, RefusedError
from perdure.server.config import Config
from perdure.server.failures import reported
from perdure.storage import Database, DatabaseUnavailableError, StorageError
from perdure.storage.tokens import Token, find_tokens

Role: TypeAlias = Literal["view", "run", "approve", "admin", "replica"]
ROLES: tuple[Role, ...] = ("view", "run", "approve", "admin")
DEFAULT_TENANT = "default"
OWNER = Token("admin", DEFAULT_TENANT, ("admin",))
"""The daemon's own token. It alone manages the tokens of other tenants."""

_REPLICA = Token("replica", "", ("replica",))


class UnauthenticatedError(AgentError):
    """The call has no valid token."""


@dataclass(slots=True, eq=False)
class Caller:
    """A token that has been used on this replica."""

    token: Token
    streams: set[asyncio.Timeout] = field(default_factory=set)  # Rescheduling one ends its stream.
    revoked: bool = False
    allowance: float = float("inf")
    allowance_at: float = 0.0

    def has(self, role: Role) -> bool:
        roles = self.token.roles
        if "replica" in roles or role == "replica":
            return role in roles
        return role in roles or "admin" in roles or role == "view"

    def require(self, role: Role) -> None:
        if not self.has(role):
            raise RefusedError(
                "forbidden", f"this needs the role {role!r}, which token {self.token.name!r} lacks"
            )

    def end_streams(self) -> None:
        for stream in self.streams:
            if not stream.expired():
                stream.reschedule(0)


class Access:
    def __init__(self, database: Database, owner_secret: str, relay_secret: str, config: Config) -> None:
        self.config = config
        self._database = database
        self._fixed = {digest(owner_secret): Caller(OWNER), digest(relay_secret): Caller(_REPLICA)}
        self._known: dict[bytes, Caller] = {}

    async def authenticate(self, authorization: str) -> Caller:
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer" or not secret.strip():
            raise UnauthenticatedError("no token: set PERDURE_TOKEN, or send `authorization: Bearer TOKEN`")
        key = digest(secret.strip())
        if caller := self._fixed.get(key) or self._known.get(key):
            return caller
        try:
            token = (await find_tokens(self._database, [key])).get(key)
        except DatabaseUnavailableError:  # Its message names the database, which is not for strangers.
            raise DatabaseUnavailableError("the token cannot be checked now; try again") from None
        if token:
            return self._known.setdefault(key, Caller(token))
        raise UnauthenticatedError(
            "the token is not known to this daemon, or was revoked; check PERDURE_TOKEN"
        )

    def charge(self, caller: Caller) -> None:
        """Count one request against the token's rate. A second's worth may come at once."""
        rate, now = self.config.limits.requests_per_s, time.monotonic()
        caller.allowance = min(rate, caller.allowance + (now - caller.allowance_at) * rate)
        caller.allowance_at = now
        if caller.allowance < 1 and not caller.has("replica"):
            raise RefusedError(
                "limit", f"over {rate:g} requests a second, the limit requests_per_s; slow down"
            )
        caller.allowance -= 1

    def check_room_for_stream(self, caller: Caller) -> None:
        most = self.config.limits.streams_per_token
        if len(caller.streams) >= most and not caller.has("replica"):
            raise RefusedError("limit", f"this token has {most} streams open, the limit streams_per_token")

    async def forget_revoked(self) -> None:
        if keys := list(self._known):
            found = await find_tokens(self._database, keys)
            for key in keys:
                if key not in found and (caller := self._known.pop(key, None)):
                    caller.revoked = True
                    caller.end_streams()

    async def keep_checking(self) -> None:
        """Notice tokens that were revoked through another replica."""
        while True:
            await asyncio.sleep(self.config.server.poll_interval_s)
            with reported("checking tokens", StorageError):
                await self.forget_revoked()

    def end_all_streams(self) -> None:
        for caller in (*self._fixed.values(), *self._known.values()):
            caller.end_streams()


def new_secret() -> str:
    return f"pd_{secrets.token_hex(24)}"


def digest(secret: str) -> bytes:
    """Secrets are long and random, so a fast hash is enough."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()
