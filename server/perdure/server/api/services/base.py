"""What the services share."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from perdure.kernel import Message, RefusedError, SessionCreated, User
from perdure.kernel.internal import Session, SessionCommand, checked_user, creation, session_created
from perdure.server.access import Access
from perdure.server.api.rpc import Call
from perdure.server.data_folder import DataFolder
from perdure.server.schedules.scheduler import Scheduler
from perdure.server.sessions.dispatch import Dispatcher
from perdure.server.sessions.eraser import Eraser
from perdure.server.sessions.hosted import Key
from perdure.server.sessions.indexer import Indexer
from perdure.server.sessions.runtime import Check, Runtime, no_such_session
from perdure.server.streaming.feeds import Feeds
from perdure.server.streaming.inbox import Inbox
from perdure.server.streaming.relay import Relay
from perdure.server.streaming.streams import chunks
from perdure.server.streaming.viewer_memory import Account
from perdure.storage import PostgresCheckpointer
from perdure.storage.queries.listings import SessionInfo, get_session
from perdure.wire import from_proto


@dataclass(frozen=True)
class Backend:
    runtime: Runtime
    feeds: Feeds
    inbox: Inbox
    relay: Relay
    access: Access
    eraser: Eraser
    indexer: Indexer
    folder: DataFolder
    scheduler: Scheduler
    meter: Indexer
    dispatcher: Dispatcher


class Service:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.runtime = backend.runtime
        self.agents = backend.runtime.agents
        self.database = backend.runtime.replica.database

    @property
    def heartbeat_s(self) -> float:
        return self.backend.access.config.server.heartbeat_s

    @property
    def poll_interval_s(self) -> float:
        return self.backend.access.config.server.poll_interval_s

    def log_of(self, call: Call) -> PostgresCheckpointer:
        return PostgresCheckpointer(self.database, call.tenant)

    def in_chunks(
        self, read: Callable[[], Awaitable[bytes]], call: Call
    ) -> aclosing[AsyncGenerator[bytes, None]]:
        return aclosing(chunks(read, Account(self.backend.feeds.memory, call.tenant), self.heartbeat_s))

    async def submit(self, request: Any, call: Call, command: SessionCommand, check: Check = None) -> int:
        """Commit a command to the request's `session`, under its `command_id` and the caller's name."""
        command = replace(command, id=call.command_id(request.command_id), by=call.by)
        return await self.runtime.submit(call.key(request.session), command, check)

    async def existing(self, key: Key) -> SessionInfo:
        if info := await get_session(self.database, *key):
            return info
        raise no_such_session(key[1])

    def require_agent(self, call: Call, name: str) -> None:
        if call.agents and name and name not in call.agents:
            raise RefusedError("forbidden", f"this caller may use only the agents {', '.join(call.agents)}")
        self.agents.require_open(name, call.tenant)

    def default_agent(self, call: Call) -> str:
        return call.agents[0] if len(call.agents) == 1 else self.agents.default

    def new_session(self, call: Call, request: Any) -> SessionCreated:
        """The first event of a session, should it turn out to be new. Only then must the agent be known."""
        context, labels = getattr(request, "context", ""), getattr(request, "labels", {})
        if call.caller.only_chats and (context or labels or getattr(request, "model", "")):
            raise RefusedError("forbidden", "the role 'chat' may not set a context, labels or a model")
        agent = request.agent or self.default_agent(call)
        return session_created(agent, call.user, context, labels, getattr(request, "title", ""))

    def check_creation(self, call: Call, created: SessionCreated, session: Session) -> None:
        """Refuse a command that would create a session, unless it fits the one that is there."""
        state, first = session.state, session.state.created
        if first and not call.reaches(first.user, [*first.ancestor_agents, state.agent]):
            raise no_such_session(session.id)  # It was made after the call was admitted.
        self.require_agent(call, state.agent or created.agent)
        for name in ("context", "labels", "title"):
            if first and getattr(created, name) and getattr(created, name) != getattr(first, name):
                raise RefusedError(
                    "state", f"session {session.id!r} exists, and its {name} cannot be changed"
                )

    async def create(self, call: Call, request: Any, recording: str = "") -> str:
        key, model = call.key_or_new(request.session, request.command_id), getattr(request, "model", "")
        created = self.new_session(call, request)
        self.require_agent(call, created.agent)
        if request.HasField("for_user"):
            call.require("admin")
            created = replace(created, user=checked_user(from_proto(request.for_user, User)))
        if model:
            self.agents.model(model)
        created = replace(created, agent=self.agents.resolve(created.agent), recording=recording, model=model)
        history = getattr(request, "history", ())
        if history and call.caller.only_chats:  # They could put words in the agent's and its tools' mouths.
            raise RefusedError("forbidden", "the role 'chat' may not import a history")
        command = creation(created, (from_proto(message, Message) for message in history))
        await self.runtime.submit(key, replace(command, id=call.command_id(request.command_id), by=call.by))
        return key[1]
