"""Who is calling, and whether they may: tokens, roles, and each token's share of the daemon."""

import asyncio
import hashlib
import hmac
import secrets
import time
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from perdure.kernel import AgentError, RefusedError, User
from perdure.kernel.internal import checked_user
from perdure.server.callbacks import SECRET_PREFIX, Callbacks, CallbackTarget
from perdure.server.config import Config
from perdure.server.failures import reported
from perdure.storage import Database, DatabaseUnavailableError, StorageError
from perdure.storage.queries.sign_ins import add_sign_in, find_sign_ins, remove_sign_in
from perdure.storage.queries.tokens import Token, find_tokens

Role: TypeAlias = Literal["chat", "view", "run", "approve", "admin", "replica", "callback"]
ROLES: tuple[Role, ...] = ("chat", "view", "run", "approve", "admin")
DEFAULT_TENANT = "default"
OWNER = Token("admin", DEFAULT_TENANT, ("admin",))
"""The daemon's own token. It alone manages the tokens of other tenants."""

SIGN_IN_LIFE_S = 7 * 86_400
SIGN_INS_PER_TOKEN_MAX = 200

_REPLICA = Token("replica", "", ("replica",))
_SIGN_IN_PREFIX = "ps_"


class UnauthenticatedError(AgentError):
    """The call has no valid token."""


@dataclass(slots=True, eq=False)
class Caller:
    """A token, or a sign-in that stands for one, that has been used on this replica."""

    token: Token
    digest: bytes = b""  # As it is stored. The daemon's own token is not.
    parent: "Caller | None" = None  # A sign-in's token, whose limits it shares.
    streams: set[asyncio.Timeout] = field(default_factory=set)  # Rescheduling one ends its stream.
    revoked: bool = False
    allowance: float = float("inf")
    allowance_at: float = 0.0
    callback: CallbackTarget | None = None  # All that the secret of a callback URL is good for.
    user: User | None = None  # The person whose JWT this is. The token then has their name and groups.

    @property
    def life_s(self) -> float | None:
        """How long its token has left, if that expires."""
        return None if self.token.expires_at is None else self.token.expires_at - time.time()

    def check_expiry(self) -> None:
        if (life_s := self.life_s) is not None and life_s <= 0:
            raise UnauthenticatedError(f"the token {self.token.name!r} has expired; ask for a new one")

    def has(self, role: Role) -> bool:
        roles = self.token.roles
        if {role, *roles} & {"replica", "callback"}:  # Each goes with no other.
            return role in roles
        if self.only_chats:
            return role in ("chat", "view", "run")  # In the few RPCs that are open to a customer at all.
        return role in roles or "admin" in roles or role == "view"

    @property
    def only_chats(self) -> bool:
        """Whether this is a customer, who reaches only their own conversations."""
        return self.token.roles == ("chat",)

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
    def __init__(
        self, database: Database, owner_secret: str, relay_secret: str, callbacks: Callbacks, config: Config
    ) -> None:
        self.config = config
        self.callbacks = callbacks
        self._database = database
        self._fixed = {digest(owner_secret): Caller(OWNER), digest(relay_secret): Caller(_REPLICA)}
        self._owner_secret = owner_secret
        self._known: dict[bytes, Caller] = {}
        self._sign_ins: dict[bytes, Caller] = {}
        self._callback_rates: dict[str, Caller] = {}  # A tenant's callbacks count as one token.

    async def authenticate(self, authorization: str) -> Caller:
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer" or not secret.strip():
            raise UnauthenticatedError("no token: set PERDURE_TOKEN, or send `authorization: Bearer TOKEN`")
        secret = secret.strip()
        if caller := self._fixed.get(key := digest(secret)):
            return caller
        if secret.startswith(SECRET_PREFIX) and (target := self.callbacks.verify(secret)):
            token = Token("a callback", target.tenant, ("callback",))
            return Caller(
                token, parent=self._callback_rates.setdefault(target.tenant, Caller(token)), callback=target
            )
        is_sign_in = secret.startswith(_SIGN_IN_PREFIX)
        try:
            caller = await (self._find_sign_in(secret) if is_sign_in else self._find_token(key))
        except DatabaseUnavailableError:  # Its message names the database, which is not for strangers.
            raise DatabaseUnavailableError("the token cannot be checked now; try again") from None
        if caller:
            caller.check_expiry()
            return caller
        if is_sign_in:
            raise UnauthenticatedError("this sign-in has ended; sign in again")
        raise UnauthenticatedError(
            "the token is not known to this daemon, or was revoked; check PERDURE_TOKEN"
        )

    def customer_issuers(self, tenant: str) -> set[str]:
        return {auth.issuer for auth in self.config.auth.values() if auth.has_customers_in(tenant)}

    def user_named(self, id: str, issuer: str, tenant: str) -> User:
        """Whom a backend means. With no `issuer`, it is a customer of the one issuer that has any."""
        issuers = self.customer_issuers(tenant)
        if not issuer and len(issuers) > 1:
            raise RefusedError("invalid", f"name the user's issuer, one of {', '.join(sorted(issuers))}")
        if issuer and issuer not in {auth.issuer for auth in self.config.auth.values()}:
            raise RefusedError("invalid", f"no table of [auth] has the issuer {issuer!r:.200}")
        return checked_user(User(id, issuer or next(iter(issuers), "")))

    async def sign_in(self, caller: Caller) -> tuple[str, float]:
        """A new secret that stands for the caller's token, and when it expires."""
        if caller.parent:  # Or it could outlast its own end.
            raise RefusedError("forbidden", "a sign-in cannot make another; use the token itself")
        secret = _SIGN_IN_PREFIX + secrets.token_hex(24)
        key = digest(secret) if caller.digest else self._owner_sign_in_digest(secret)
        life_s = min(SIGN_IN_LIFE_S, caller.life_s or SIGN_IN_LIFE_S)
        expires_at = await add_sign_in(
            self._database, key, caller.digest or None, life_s, SIGN_INS_PER_TOKEN_MAX
        )
        if expires_at is None:
            raise UnauthenticatedError("the token was revoked")
        return secret, expires_at

    async def sign_out(self, caller: Caller) -> None:
        if not caller.parent:
            raise RefusedError("state", "this is a token and not a sign-in; to end it, revoke it")
        await remove_sign_in(self._database, caller.digest)
        _end(self._sign_ins, caller.digest)

    def charge(self, caller: Caller) -> None:
        """Count one request against the token's rate. A second's worth may come at once."""
        caller = caller.parent or caller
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
        token = caller.parent or caller
        signed_in = sum(len(each.streams) for each in self._sign_ins.values() if each.parent is token)
        if len(token.streams) + signed_in >= most and not caller.has("replica"):
            raise RefusedError("limit", f"this token has {most} streams open, the limit streams_per_token")

    async def forget_revoked(self) -> None:
        for callers, find in ((self._known, find_tokens), (self._sign_ins, find_sign_ins)):
            if keys := set(callers):
                for key in keys.difference(await find(self._database, keys)):
                    _end(callers, key)

    async def keep_checking(self) -> None:
        """Notice tokens that were revoked, and sign-ins that were ended, through another replica."""
        while True:
            await asyncio.sleep(self.config.server.poll_interval_s)
            with reported("checking tokens", StorageError):
                await self.forget_revoked()

    def end_all_streams(self) -> None:
        for caller in (*self._fixed.values(), *self._known.values(), *self._sign_ins.values()):
            caller.end_streams()

    async def _find_token(self, key: bytes) -> Caller | None:
        if key not in self._known and (token := (await find_tokens(self._database, [key])).get(key)):
            self._known.setdefault(key, Caller(token, key))
        return self._known.get(key)

    async def _find_sign_in(self, secret: str) -> Caller | None:
        """Read at every call, so that no replica takes one after the sign-out has been answered."""
        keys = digest(secret), self._owner_sign_in_digest(secret)
        for key, token_key in (await find_sign_ins(self._database, keys)).items():
            parent = (
                await self._find_token(token_key) if token_key else self._fixed[digest(self._owner_secret)]
            )
            if parent:
                return self._sign_ins.setdefault(key, Caller(parent.token, key, parent))
        return None

    def _owner_sign_in_digest(self, secret: str) -> bytes:
        """Changes with the daemon's token, yet lets no reader of the database test guesses at it."""
        return hmac.digest(secret.encode(errors="replace"), digest(self._owner_secret), "sha256")


def _end(callers: dict[bytes, Caller], key: bytes) -> None:
    if caller := callers.pop(key, None):
        caller.revoked = True
        caller.end_streams()


def new_secret() -> str:
    return f"pd_{secrets.token_hex(24)}"


def digest(secret: str) -> bytes:
    """Secrets are long and random, so a fast hash is enough."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()
