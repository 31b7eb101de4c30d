"""SessionService: listing and reading sessions. `history` has the half that changes them."""

import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from perdure.kernel import Entry, RefusedError, StoredEvent, Usage
from perdure.kernel.internal import checked_labels, state_at
from perdure.server.api.checks import checked_time, one_of
from perdure.server.api.customer_view import show_event
from perdure.server.api.rpc import Call, rpc
from perdure.server.api.services.history import HistoryMethods
from perdure.server.streaming import frames
from perdure.server.streaming.streams import Heartbeat
from perdure.storage.queries.listings import SessionInfo, StatusFilter, get_session, list_sessions
from perdure.storage.queries.paging import PAGE_SIZE_MAX
from perdure.storage.reads import read_body, read_rows, read_rows_of_kinds
from perdure.v1 import sessions_pb2 as pb
from perdure.v1.events_pb2 import Event
from perdure.wire import to_proto

_PAGE_EVENTS, _PAGE_EVENTS_MAX = 500, 5_000
_LATE_COMMIT_S = 10.0  # A poll looks this far back, as a session's time is set before its commit.
_EVENT_TYPES = {field.name for field in Event.DESCRIPTOR.oneofs_by_name["kind"].fields}


@dataclass(frozen=True)
class SessionState:
    seq: int
    agent: str
    run_open: bool
    entries: list[Entry]
    tokens: int
    context_window: int
    usage: Usage
    queued: list[Entry]
    requests: list[StoredEvent]
    tasks: list[StoredEvent]
    unmetered_calls: int


class SessionService(HistoryMethods):
    @rpc("run", confines=True)
    async def create_session(self, request: pb.CreateSessionRequest, call: Call) -> pb.CreateSessionResponse:
        return pb.CreateSessionResponse(session=await self.create(call, request))

    @rpc("view", confines=True)
    async def list_sessions(self, request: pb.ListSessionsRequest, call: Call) -> pb.ListSessionsResponse:
        if call.caller.only_chats and (request.search or request.labels):  # Each tells of what is hidden.
            raise RefusedError("forbidden", "the role 'chat' may not search sessions or filter by label")
        if call.owner and request.user not in ("", call.owner.id):
            return pb.ListSessionsResponse()
        is_complete = not request.search or await self.backend.indexer.catch_up()
        page = await list_sessions(
            self.database,
            call.tenant,
            request.agent,
            one_of("status", request.status, StatusFilter, ""),
            request.parent if request.HasField("parent") else None,
            request.search,
            checked_time("active_after", request.active_after),
            request.page_size,
            request.page_token,
            user_id=call.owner.id if call.owner else request.user,
            issuer=call.owner.issuer if call.owner else None,
            labels=checked_labels(request.labels),
            agents=call.agents,
            with_internal=not call.caller.only_chats,
        )
        sessions = [to_proto(info, pb.Session) for info in page.items]
        return pb.ListSessionsResponse(
            sessions=sessions, next_page_token=page.next_page_token, incomplete=not is_complete
        )

    @rpc("view")
    async def get_session(self, request: pb.GetSessionRequest, call: Call) -> pb.GetSessionResponse:
        return pb.GetSessionResponse(
            session=to_proto(await self.existing(call.key(request.session)), pb.Session)
        )

    @rpc("view", confines=True)
    async def watch_sessions(
        self, request: pb.WatchSessionsRequest, call: Call
    ) -> AsyncGenerator[pb.WatchSessionsResponse, None]:
        heartbeat = Heartbeat(self.heartbeat_s)
        since = first = (
            checked_time("active_after", request.active_after)
            if request.HasField("active_after")
            else time.time()
        )
        sent: dict[str, tuple[float, str, str]] = {}

        def news(sessions: list[SessionInfo]) -> list[pb.Session]:
            sessions = [s for s in sessions if call.reaches(s.user, s.agents)]
            fresh = [s for s in sessions if sent.get(s.id) != (s.active_at, s.status, s.problem)]
            sent.update((s.id, (s.active_at, s.status, s.problem)) for s in fresh)
            return [to_proto(session, pb.Session) for session in fresh]

        changes, poll_s = self.runtime.changes, self.poll_interval_s
        with changes.collect(call.tenant, lambda notice: notice.listing_changed, poll_s) as changed:
            heartbeat.should_send(True)
            yield pb.WatchSessionsResponse()
            while True:
                if (stale := await changed.take()) is not None:
                    found = {id: await get_session(self.database, call.tenant, id) for id in stale}
                    gone = [id for id, info in found.items() if info is None]
                    deleted = [id for id in gone if id in sent or not call.is_confined]
                    if (fresh := news([info for info in found.values() if info])) or deleted:
                        heartbeat.should_send(True)
                        yield pb.WatchSessionsResponse(changed=fresh, deleted=deleted)
                    continue
                began, token = time.time(), None
                while token != "":
                    page, token = await list_sessions(
                        self.database,
                        call.tenant,
                        active_after=since,
                        page_size=PAGE_SIZE_MAX,
                        page_token=token or "",
                    )
                    if heartbeat.should_send(fresh := news(page)):
                        yield pb.WatchSessionsResponse(changed=fresh)
                since = max(first, began - _LATE_COMMIT_S)
                for id in [id for id, (active_at, _, _) in sent.items() if active_at < since]:
                    del sent[id]

    @rpc("view")
    async def read_log(self, request: pb.ReadLogRequest, call: Call) -> bytes:
        key = call.key(request.session)
        head = (await self.existing(key)).head
        if request.after_seq > head:
            raise RefusedError("invalid", f"the cursor {request.after_seq} is past the log's end, {head}")
        limit = min(request.limit or _PAGE_EVENTS, _PAGE_EVENTS_MAX, head - request.after_seq)
        if unknown := set(request.types) - _EVENT_TYPES:
            raise RefusedError("invalid", f"there is no type of event {min(unknown)!r:.100}")
        if request.types and call.caller.only_chats:
            raise RefusedError("forbidden", "the role 'chat' may not pick events by their type")
        if request.types:
            rows = await read_rows_of_kinds(self.database, *key, set(request.types), request.after_seq, limit)
        else:
            rows = await read_rows(self.database, *key, request.after_seq, limit)
        events = b"".join([frames.field(pb.ReadLogResponse.EVENTS_FIELD_NUMBER, row) for row in rows])
        return events + pb.ReadLogResponse(head=head).SerializeToString()

    @rpc("view")
    async def read_event(
        self, request: pb.ReadEventRequest, call: Call
    ) -> AsyncGenerator[pb.ReadEventResponse, None]:
        async def read() -> bytes:
            body = await read_body(self.database, *call.key(request.session), request.seq)
            if body is None:
                raise RefusedError("not_found", f"session {request.session!r} has no event {request.seq}")
            if call.caller.only_chats:
                show_event(event := Event.FromString(body), call.by)
                return event.SerializeToString()
            return body

        async with self.in_chunks(read, call) as pieces:
            async for chunk in pieces:
                yield pb.ReadEventResponse(chunk=chunk)

    @rpc("view")
    async def read_state(
        self, request: pb.ReadStateRequest, call: Call
    ) -> AsyncGenerator[pb.ReadStateResponse, None]:
        await self.existing(call.key(request.session))
        async with self.in_chunks(lambda: self._state_bytes(request, call), call) as pieces:
            async for chunk in pieces:
                yield pb.ReadStateResponse(chunk=chunk)

    async def _state_bytes(self, request: pb.ReadStateRequest, call: Call) -> bytes:
        state = await state_at(self.log_of(call), request.session, request.at_seq or None)
        try:
            window = self.agents.agent_for(state).plan(durable=True).context_window
        except RefusedError:
            window = 0
        summary = SessionState(
            state.seq,
            state.agent,
            state.run is not None,
            state.view.entries,
            state.view.tokens,
            window,
            state.usage,
            [queued.entry for queued in state.queue],
            list(state.requests.values()),
            [task.start for task in state.tasks.values()],
            state.unmetered_calls,
        )
        return to_proto(summary, pb.SessionState).SerializeToString()
