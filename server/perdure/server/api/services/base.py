"""What the services share."""

import hashlib
import secrets
from dataclasses import dataclass, replace
from typing import Any

from perdure.kernel import SessionCreated
from perdure.kernel.internal import Log, SessionCommand
from perdure.server.access import Access
from perdure.server.agents.registry import require_open
from perdure.server.api.rpc import Call
from perdure.server.data_folder import DataFolder
from perdure.server.schedules.scheduler import Scheduler
from perdure.server.sessions.eraser import Eraser
from perdure.server.sessions.hosted import Key
from perdure.server.sessions.indexer import Indexer
from perdure.server.sessions.runtime import Check, Runtime, no_such_session
from perdure.server.streaming.feeds import Feeds
from perdure.server.streaming.inbox import Inbox
from perdure.server.streaming.relay import Relay
from perdure.storage import PostgresCheckpointer
from perdure.storage.queries.listings import SessionInfo, get_session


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

    async def submit(self, request: Any, call: Call, command: SessionCommand, check: Check = None) -> int:
        """Commit a command to the request's `session`, under its `command_id` and the caller's name."""
        command = replace(command, id=call.command_id(request.command_id), by=call.by)
        return await self.runtime.submit(call.key(request.session), command, check)

    async def existing(self, key: Key) -> SessionInfo:
        if info := await get_session(self.database, *key):
            return info
        raise no_such_session(key[1])

    def require_agent(self, call: Call, name: str) -> None:
        require_open(self.agents, name, call.tenant)

    def new_session(self, agent: str, recording: str = "") -> SessionCreated:
        """The first event of a session, should it turn out to be new. Only then must the agent be known."""
        return SessionCreated(agent or self.agents.default, recording=recording)

    async def create(
        self, call: Call, session: str, agent: str, model: str, command_id: str, recording: str = ""
    ) -> str:
        key = key_or_new(call, session, command_id)
        if model:
            self.agents.model(model)
        created = SessionCreated(self.agents.resolve(agent), recording=recording, model=model)
        self.require_agent(call, created.agent)
        await self.runtime.submit(key, Log(created, id=call.command_id(command_id), by=call.by))
        return key[1]


def key_or_new(call: Call, session: str, command_id: str) -> Key:
    """A new session's id follows from the command's, so that a retry cannot make a second session."""
    if not session and command_id:
        session = hashlib.sha256(f"{call.by}\0{command_id}".encode()).hexdigest()[:12]
    return call.key(session or secrets.token_hex(6))
