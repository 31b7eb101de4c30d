"""A caller, and the roles that say what they may do."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from perdure.kernel import RefusedError, User
from perdure.server.callbacks import CallbackTarget
from perdure.server.identity.errors import UnauthenticatedError
from perdure.server.identity.people import Person
from perdure.storage.queries.tokens import Token

Role: TypeAlias = Literal["chat", "view", "run", "approve", "admin", "work", "replica", "callback"]
ROLES: tuple[Role, ...] = ("chat", "view", "run", "approve", "admin", "work")
DEFAULT_TENANT = "default"
OWNER = Token("admin", DEFAULT_TENANT, ("admin",))
"""The daemon's own token. It alone manages the tokens of other tenants."""


@dataclass(slots=True, eq=False, weakref_slot=True)
class Caller:
    """A token, a JWT, or a sign-in that stands for either, that has been used on this replica."""

    token: Token
    digest: bytes = b""  # As it is stored. The daemon's own token is not.
    parent: "Caller | None" = None  # Whose limits it shares: a sign-in's token, or all of one person's calls.
    streams: set[asyncio.Timeout] = field(default_factory=set)  # Rescheduling one ends its stream.
    streams_shared: int = 0  # Its own, and those of all whose parent it is.
    revoked: bool = False
    allowance: float = float("inf")
    allowance_at: float = 0.0
    callback: CallbackTarget | None = None  # All that the secret of a callback URL is good for.
    person: Person | None = None  # If an issuer vouches for it. The token then has their name and groups.

    @property
    def user(self) -> User | None:
        return self.person.user if self.person else None

    @property
    def life_s(self) -> float | None:
        """How long its token has left, if that expires."""
        return None if self.token.expires_at is None else self.token.expires_at - time.time()

    def check_expiry(self) -> None:
        if (life_s := self.life_s) is not None and life_s <= 0:
            raise UnauthenticatedError(f"the token {self.token.name!r} has expired; ask for a new one")

    def has(self, role: Role) -> bool:
        roles = self.token.roles
        # These roles give no other, and not even an admin has the first two.
        if role in ("replica", "callback") or {"replica", "callback", "work"}.intersection(roles):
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
