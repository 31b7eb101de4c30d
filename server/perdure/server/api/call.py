"""A call's caller, and the one place that decides which sessions they reach.

Most callers reach all of their tenant's. One that is *confined* reaches only a user's own sessions, or only
those of some agents. `key` is the only way to a session, and it refuses any that `admit` has not let through.
"""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from perdure.kernel import RefusedError, User
from perdure.server.access import Caller, Role
from perdure.server.api.checks import ID_CHARS_MAX, check_id
from perdure.server.sessions.hosted import Key
from perdure.server.sessions.runtime import no_such_session
from perdure.storage import Database
from perdure.storage.queries.listings import SessionInfo, get_session

CUSTOMER_COMMAND = "user:"
"""Begins a customer's command ids, so that none can use up the id of a command that a backend will send."""


@dataclass(frozen=True, slots=True)
class Call:
    """`user` is whom new sessions are for: the caller, or the user that their token `acts_for`."""

    caller: Caller
    database: Database
    traceparent: str = ""
    user: User | None = None
    acts_for_user: bool = False
    _admitted: set[str] = field(default_factory=set)

    @property
    def tenant(self) -> str:
        return self.caller.token.tenant

    @property
    def by(self) -> str:
        name = self.caller.token.name
        return self.user.name_via(name) if self.user and self.acts_for_user else name

    @property
    def agents(self) -> tuple[str, ...]:
        """The only agents that it reaches, if there are any."""
        return self.caller.token.agents

    @property
    def owner(self) -> User | None:
        """The user whose sessions are the only ones that it reaches, if that is so."""
        return self.user if self.acts_for_user or self.caller.only_chats else None

    @property
    def is_confined(self) -> bool:
        return bool(self.owner or self.agents)

    def require(self, role: Role) -> None:
        self.caller.require(role)
        if self.acts_for_user and role not in ("view", "run"):  # Or one token could make up a quorum.
            raise RefusedError("forbidden", f"a token that acts for a user does not have the role {role!r}")

    def require_pool(self, pool: str) -> None:
        self.require("work")
        if (own := self.caller.token.pool) not in ("", pool):
            raise RefusedError("forbidden", f"token {self.caller.token.name!r} serves only the pool {own!r}")

    def reaches(self, user: User | None, agents: Sequence[str]) -> bool:
        """Whether it may use a session of this user's, which has one of these agents in it or above it."""
        is_theirs = self.owner is None or self.owner.is_same_as(user)
        return is_theirs and (not self.agents or any(agent in self.agents for agent in agents))

    async def admit(self, session: str, *, subagents_too: bool = False) -> str:
        """Return the id that the caller means by `session`, which may be new, or refuse it.

        A customer's own ids have a prefix that is theirs alone. Someone else's session is to them just like
        one that does not exist, and they cannot take an id that anyone else will want.
        """
        if not self.is_confined:
            return session
        found = await get_session(self.database, self.tenant, check_id("session", session))
        if self.caller.only_chats and not (found and self._reaches(found, subagents_too)):
            session = self._prefixed(session)
            found = await get_session(self.database, self.tenant, session)
        if found and not self._reaches(found, subagents_too):
            raise no_such_session(session)
        self._admitted.add(session)
        return session

    def key(self, session: str) -> Key:
        """The only way from a request to a session, so it is always the caller's tenant's."""
        check_id("session", session)
        if self.is_confined and session not in self._admitted:
            raise no_such_session(session)
        return self.tenant, session

    def key_or_new(self, session: str, command_id: str) -> Key:
        """A new session's id follows from the command's, so that a retry cannot make a second session."""
        if not session:
            derived = hashlib.sha256(f"{self.by}\0{command_id}".encode()).hexdigest()[:12]
            session = derived if command_id else secrets.token_hex(6)
            session = self._prefixed(session) if self.caller.only_chats else session
            self._admitted.add(session)
        return self.key(session)

    def agent_filter(self, request: Any) -> str:
        """The agent by which to filter a listing of requests, to keep it to what the caller reaches."""
        if request.session or not self.is_confined:
            return str(request.agent)
        if self.owner:
            raise RefusedError("forbidden", "this caller reaches only one user's sessions, so name a session")
        if request.agent in self.agents or (len(self.agents) == 1 and not request.agent):
            return request.agent or self.agents[0]
        raise RefusedError("forbidden", f"this caller must name one of the agents {', '.join(self.agents)}")

    def command_id(self, given: str) -> str:
        """Every command has an id, so that the daemon's own retries are safe too."""
        return CUSTOMER_COMMAND * self.caller.only_chats + (given or secrets.token_hex(6))

    def _reaches(self, session: SessionInfo, subagents_too: bool) -> bool:
        is_internal = self.caller.only_chats and session.internal and not subagents_too
        return not is_internal and self.reaches(session.user, session.agents)

    def _prefixed(self, session: str) -> str:
        assert self.user, "a customer is a user"
        prefix = f"u{hashlib.sha256(ascii((self.user.issuer, self.user.id)).encode()).hexdigest()[:24]}:"
        if len(own := session.removeprefix(prefix)) > (most := ID_CHARS_MAX - len(prefix)):
            raise RefusedError("limit", f"the session id is over the limit of {most} characters")
        return prefix + own
