"""The client's calls for sessions, their logs and time travel."""

import time
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from typing import Any

from perdure.client.commands import describe
from perdure.client.connection import Connection, build, command_id_or_new, session_or_new
from perdure.client.link import Link
from perdure.client.reads import read_chunks, read_event
from perdure.client.records import (
    PAGE_SIZE_MAX,
    Fork,
    LogPage,
    Page,
    Rewind,
    Session,
    SessionChanges,
    SessionState,
)
from perdure.kernel import StoredEvent, User
from perdure.kernel.internal import History, to_messages
from perdure.v1 import events_pb2, sessions_pb2 as pb
from perdure.wire import from_proto, to_proto

_LOG_PAGE_EVENTS = 5000
_CLOCK_SLACK_S = 60.0


class SessionCalls:
    _connection: Connection

    async def create_session(
        self,
        session: str | None = None,
        *,
        agent: str = "",
        model: str = "",
        context: Mapping[str, Any] | None = None,
        labels: Mapping[str, str] | None = None,
        title: str = "",
        history: History = (),
        for_user: User | None = None,
        command_id: str | None = None,
    ) -> str:
        """Make an idle session and return its id. `model` takes the place of the agent's.

        `history` is the conversation so far, as `Message`s or in OpenAI's chat format. Its calls never run.
        An admin, such as an eval, may make it `for_user`. A backend gives its `Client` a `user` instead.
        """
        command_id = command_id_or_new(command_id)
        session = session_or_new(session, command_id)
        request = build(
            pb.CreateSessionRequest, session=session, agent=agent, model=model, command_id=command_id
        )
        describe(request, context, labels, title)
        request.history.extend([to_proto(message, events_pb2.Message) for message in to_messages(history)])
        if for_user:
            request.for_user.CopyFrom(to_proto(for_user, events_pb2.User))
        return (await self._connection.call(lambda to: to.sessions.CreateSession, request)).session

    async def session(self, session: str) -> Session:
        """One session at a glance."""
        request = build(pb.GetSessionRequest, session=session)
        response = await self._connection.call(lambda to: to.sessions.GetSession, request)
        return from_proto(response.session, Session)

    async def sessions(
        self,
        *,
        agent: str = "",
        status: str = "",
        parent: str | None = None,
        search: str = "",
        active_after: float = 0.0,
        user: str = "",
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
    ) -> list[Session]:
        """Sessions, the most recently active first. A `parent` of "" leaves out subagents.

        `search` is words from their messages, or text in a title or an id. `status` can also be "failed" or
        "cancelled", for idle sessions whose last run ended so.
        """
        found: dict[str, Session] = {}
        token = ""
        while limit is None or len(found) < limit:
            page = await self.sessions_page(
                agent=agent,
                status=status,
                parent=parent,
                search=search,
                active_after=active_after,
                user=user,
                labels=labels,
                page_size=PAGE_SIZE_MAX if limit is None else min(PAGE_SIZE_MAX, limit - len(found)),
                page_token=token,
            )
            found |= {session.id: session for session in page.items}
            if not (token := page.next_page_token):
                break
        return list(found.values())

    async def sessions_page(
        self,
        *,
        agent: str = "",
        status: str = "",
        parent: str | None = None,
        search: str = "",
        active_after: float = 0.0,
        user: str = "",
        labels: Mapping[str, str] | None = None,
        page_size: int = 0,
        page_token: str = "",
    ) -> Page[Session]:
        """One page of `sessions`."""
        request = build(
            pb.ListSessionsRequest,
            agent=agent,
            status=status,
            parent=parent,
            search=search,
            active_after=active_after,
            user=user,
            labels=labels,
            page_size=page_size,
            page_token=page_token,
        )
        page = await self._connection.call(lambda to: to.sessions.ListSessions, request)
        items = tuple([from_proto(item, Session) for item in page.sessions])
        return Page(items, page.next_page_token, page.incomplete)

    async def watch_sessions(self, active_after: float | None = None) -> AsyncGenerator[SessionChanges, None]:
        """Yield once when the stream has begun, then as sessions change, for ever.

        It begins with those active after `active_after`. After a reconnection a session may come again
        unchanged, and deletions in between are missed.
        """
        request = build(pb.WatchSessionsRequest, active_after=active_after)
        begun = False

        def start(link: Link) -> Any:
            return link.sessions.WatchSessions(request, metadata=link.metadata())

        async with aclosing(self._connection.stream(start, endless=True)) as responses:
            async for response in responses:
                if not response.changed:  # Caught up, so a new stream need go back no further than this.
                    if begun or active_after is None:
                        request.active_after = time.time() - _CLOCK_SLACK_S
                    if begun and not response.deleted:
                        continue
                begun = True
                yield from_proto(response, SessionChanges)

    async def log(self, session: str, after_seq: int = 0, *, whole: bool = True) -> list[StoredEvent]:
        """The stored events after `after_seq`. Without `whole`, large ones are previews."""
        return [event async for event in self.read_log(session, after_seq, whole=whole)]

    async def read_log(
        self, session: str, after_seq: int = 0, *, whole: bool = True
    ) -> AsyncGenerator[StoredEvent, None]:
        """`log`, holding one page at a time. It ends even if the session keeps on writing."""
        page = await self.log_page(session, after_seq, _LOG_PAGE_EVENTS)
        head = page.head
        while page.events:
            for event in page.events:
                yield await self.event(session, event.seq) if whole and event.full_bytes else event
            if page.events[-1].seq >= head:
                return
            page = await self.log_page(session, page.events[-1].seq, _LOG_PAGE_EVENTS)

    async def log_page(
        self, session: str, after_seq: int = 0, limit: int = 0, *, types: Iterable[str] = ()
    ) -> LogPage:
        """At most `limit` events (500 by default) or about 1 MB, large ones as previews. `types` filters."""
        request = build(pb.ReadLogRequest, session=session, after_seq=after_seq, limit=limit, types=types)
        return from_proto(await self._connection.call(lambda to: to.sessions.ReadLog, request), LogPage)

    async def event(self, session: str, seq: int) -> StoredEvent:
        """One whole event, whatever its size."""
        return await read_event(self._connection, session, seq)

    async def state(self, session: str, at_seq: int = 0) -> SessionState:
        """What the log amounts to up to and including `at_seq`, or now."""
        request = build(pb.ReadStateRequest, session=session, at_seq=at_seq)
        data = await read_chunks(
            self._connection, lambda to: to.sessions.ReadState(request, metadata=to.metadata())
        )
        return from_proto(pb.SessionState.FromString(data), SessionState)

    async def fork(
        self,
        session: str,
        at_seq: int,
        *,
        into: str | None = None,
        restore_files: bool = False,
        command_id: str | None = None,
    ) -> Fork:
        """Copy a session up to and including `at_seq` into a new, idle one. Nothing runs again."""
        command_id = command_id_or_new(command_id)
        request = build(
            pb.ForkRequest,
            session=session,
            at_seq=at_seq,
            # A command id is unique within one session only, so the source goes into the new id too.
            into=session_or_new(into, f"{session} {command_id}"),
            restore_files=restore_files,
            command_id=command_id,
        )
        return from_proto(await self._connection.call(lambda to: to.sessions.Fork, request), Fork)

    async def rewind(
        self,
        session: str,
        to_seq: int,
        *,
        restore_files: bool = False,
        expected_head: int | None = None,
        own_only: bool = False,
        command_id: str | None = None,
    ) -> Rewind:
        """Take an idle session's conversation back to `to_seq`. The log keeps everything.

        With `expected_head`, the last event that you have seen, it is refused if the log has grown since.
        With `own_only`, it is refused if more would go than your own messages and replies that call no tool.
        """
        request = build(
            pb.RewindRequest,
            session=session,
            to_seq=to_seq,
            expected_head=expected_head,
            own_only=own_only,
            restore_files=restore_files,
            command_id=command_id_or_new(command_id),
        )
        return from_proto(await self._connection.call(lambda to: to.sessions.Rewind, request), Rewind)

    async def hide(self, session: str, seq: int, *, command_id: str | None = None) -> int:
        """Stop showing the model one message or tool result. Returns the `hidden` event's `seq`."""
        request = build(pb.HideRequest, session=session, seq=seq, command_id=command_id_or_new(command_id))
        return (await self._connection.call(lambda to: to.sessions.Hide, request)).seq

    async def compact(self, session: str, instructions: str = "", *, command_id: str | None = None) -> int:
        """Ask for a compaction before the next turn, and return the request's `seq`."""
        command_id = command_id_or_new(command_id)
        request = build(pb.CompactRequest, session=session, instructions=instructions, command_id=command_id)
        return (await self._connection.call(lambda to: to.sessions.Compact, request)).seq

    async def reconfigure(
        self,
        session: str,
        *,
        agent: str = "",
        model: str = "",
        max_tokens: int | None = None,
        max_cost_usd: float | None = None,
        command_id: str | None = None,
    ) -> int:
        """Change what is given, from the session's next turn. Returns the `reconfigured` event's `seq`."""
        request = build(
            pb.ReconfigureRequest,
            session=session,
            agent=agent,
            model=model,
            max_tokens=max_tokens,
            max_cost_usd=max_cost_usd,
            command_id=command_id_or_new(command_id),
        )
        return (await self._connection.call(lambda to: to.sessions.Reconfigure, request)).seq

    async def delete(self, session: str) -> list[str]:
        """Erase a session and its subagents, and return their ids. Its forks stay whole."""
        request = build(pb.DeleteSessionRequest, session=session)
        response = await self._connection.call(
            lambda to: to.sessions.DeleteSession, request, repeatable=False
        )
        return list(response.deleted)
