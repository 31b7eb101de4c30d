"""Watching what waits for a person: the pending set, then its changes.

This watches state rather than following a cursor, because a counter across sessions skips late commits.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from perdure.kernel import ApprovalResolved, InputResolved
from perdure.server.sessions.changes import Changes
from perdure.server.streaming.viewer_memory import FRAME_BYTES_MAX
from perdure.storage import Database
from perdure.storage.queries.requests import PendingRequest, RequestFilter, pending_requests
from perdure.storage.reads import read_kinds
from perdure.v1 import approvals_pb2, events_pb2
from perdure.wire import to_proto

_POLL_SHARE = 0.05  # A very large inbox is polled less often, so that polling takes at most this of the time.


@dataclass(frozen=True, slots=True)
class InboxChange:
    opened: list[PendingRequest]
    closed: list[approvals_pb2.ClosedRequest]
    updated: list[PendingRequest] = field(default_factory=list)


class _Filter(NamedTuple):
    tenant: str
    agent: str
    session: str


class _Watcher:
    """The changes that one stream has yet to take. A request that opens and closes meanwhile is left out."""

    def __init__(self) -> None:
        self.has_news = asyncio.Event()
        self._opened: dict[str, PendingRequest] = {}
        self._closed: dict[str, approvals_pb2.ClosedRequest] = {}
        self._updated: dict[str, PendingRequest] = {}

    def add(self, change: InboxChange) -> None:
        for request in change.opened:
            self._opened[request.id] = request
            self._closed.pop(request.id, None)
        for request in change.updated:
            (self._opened if request.id in self._opened else self._updated)[request.id] = request
        for each in change.closed:
            self._updated.pop(each.id, None)
            if self._opened.pop(each.id, None) is None:
                self._closed[each.id] = each
        self.has_news.set()

    def take(self) -> InboxChange:
        change = InboxChange([*self._opened.values()], [*self._closed.values()], [*self._updated.values()])
        self._opened, self._closed, self._updated = {}, {}, {}
        self.has_news.clear()
        return change


class _Reading:
    """The pending requests of one filter, which one task keeps fresh for all who watch them.

    A newcomer waits for a whole reading that began after it came, so it misses nothing that it knows of.
    """

    def __init__(self, read: Callable[[Self, _Filter], Coroutine[Any, Any, None]], wanted: _Filter) -> None:
        self.newcomers: set[_Watcher] = set()
        self.read_everything: Callable[[], object] = lambda: None
        self._watchers: set[_Watcher] = set()
        self._pending: dict[str, PendingRequest] = {}
        self._ids_by_session: dict[str, set[str]] = {}
        self.task = asyncio.create_task(read(self, wanted), context=contextvars.Context())
        self.task.add_done_callback(self._wake_all)

    @property
    def deserted(self) -> bool:
        return not (self._watchers or self.newcomers)

    def join(self, watcher: _Watcher) -> None:
        self.newcomers.add(watcher)
        self.read_everything()

    def leave(self, watcher: _Watcher) -> None:
        self.newcomers.discard(watcher)
        self._watchers.discard(watcher)
        if self.deserted:
            self.task.cancel()

    def update(
        self, found: dict[str, PendingRequest], sessions: set[str] | None
    ) -> tuple[list[PendingRequest], list[PendingRequest], list[PendingRequest]]:
        """Take in what is pending in these sessions, or in all. Return the new, the changed and the gone."""
        known = [id for each in sessions or () for id in self._ids_by_session.get(each, ())]
        gone = [self._pending[id] for id in (self._pending if sessions is None else known) if id not in found]
        opened = [request for id, request in found.items() if id not in self._pending]
        updated = [request for id, request in found.items() if self._pending.get(id, request) != request]
        for request in opened:
            self._ids_by_session.setdefault(request.session, set()).add(request.id)
        for request in gone:
            del self._pending[request.id]
            self._ids_by_session[request.session].remove(request.id)
            if not self._ids_by_session[request.session]:
                del self._ids_by_session[request.session]
        self._pending.update(found)
        return opened, updated, gone

    def tell(self, change: InboxChange, newcomers: set[_Watcher]) -> None:
        for watcher in self._watchers:
            watcher.add(change)
        for watcher in newcomers & self.newcomers:
            watcher.add(InboxChange([*self._pending.values()], []))
            self.newcomers.remove(watcher)
            self._watchers.add(watcher)

    def _wake_all(self, task: asyncio.Task[None]) -> None:
        for watcher in self._watchers | self.newcomers:
            watcher.has_news.set()


class Inbox:
    def __init__(self, database: Database, changes: Changes, poll_interval_s: float) -> None:
        self._database = database
        self._changes = changes
        self._poll_s = poll_interval_s
        self._readings: dict[_Filter, _Reading] = {}

    async def watch(
        self, tenant: str, agent: str = "", session: str = ""
    ) -> AsyncGenerator[InboxChange, None]:
        """Yield all that is pending, then a change, which may be empty, each time that it looks again."""
        wanted, watcher = _Filter(tenant, agent, session), _Watcher()
        reading = self._readings.get(wanted)
        if reading is None or reading.task.done():
            reading = self._readings[wanted] = _Reading(self._keep_reading, wanted)
        reading.join(watcher)
        try:
            while True:
                await watcher.has_news.wait()
                if reading.task.done():
                    reading.task.result()  # It ends only with an error.
                yield watcher.take()
        finally:
            reading.leave(watcher)
            if reading.deserted and self._readings.get(wanted) is reading:
                del self._readings[wanted]

    async def _keep_reading(self, reading: _Reading, wanted: _Filter) -> None:
        (tenant, agent, session), loop = wanted, asyncio.get_running_loop()
        with self._changes.collect(tenant, lambda notice: notice.requests_changed, self._poll_s) as changed:
            reading.read_everything = changed.add
            while True:
                stale = await changed.take()
                started, newcomers = loop.time(), set(reading.newcomers)
                if stale is None or session or newcomers:
                    stale, found = None, await self._read(tenant, agent, session)
                    changed.poll_interval_s = max(self._poll_s, (loop.time() - started) / _POLL_SHARE)
                else:
                    found = {}
                    for each in stale:
                        found |= await self._read(tenant, agent, each)
                opened, updated, gone = reading.update(found, stale)
                del found
                closed = [await self._closed(tenant, each.id, each.session, each.seq) for each in gone]
                reading.tell(InboxChange(opened, closed, updated), newcomers)

    async def _read(self, tenant: str, agent: str, session: str) -> dict[str, PendingRequest]:
        found: dict[str, PendingRequest] = {}
        token = ""
        while True:
            page, token = await pending_requests(
                self._database, tenant, RequestFilter(agent, session), page_token=token
            )
            found.update((request.id, request) for request in page)
            if not token:
                return found

    async def _closed(self, tenant: str, id: str, session: str, seq: int) -> approvals_pb2.ClosedRequest:
        kinds = (ApprovalResolved.type, InputResolved.type)
        for event in await read_kinds(self._database, tenant, session, kinds, seq):
            if isinstance(event, ApprovalResolved | InputResolved) and event.id == id:
                return approvals_pb2.ClosedRequest(
                    id=id, session=session, decision=event.decision, by=event.by
                )
        return approvals_pb2.ClosedRequest(id=id, session=session, decision="withdrawn")


def request_to_proto(request: PendingRequest) -> approvals_pb2.PendingRequest:
    event = events_pb2.Event.FromString(request.body)
    at_first = (
        event.input_request if event.HasField("input_request") else event.approval_request
    ).requirements
    now = [to_proto(each, events_pb2.Requirement) for each in request.requirements or ()]
    return approvals_pb2.PendingRequest(
        id=request.id,
        session=request.session,
        agent=request.agent,
        ancestors=request.ancestors,
        event=event,
        requirements=now or at_first,
    )


def size_of(request: PendingRequest) -> int:
    return len(request.body) + 200


def take_batch(
    requests: deque[PendingRequest], bytes_max: int = FRAME_BYTES_MAX
) -> list[approvals_pb2.PendingRequest]:
    """Take the first of the requests, and those after it that fit."""
    batch: list[approvals_pb2.PendingRequest] = []
    while requests and ((bytes_max := bytes_max - size_of(requests[0])) >= 0 or not batch):
        batch.append(request_to_proto(requests.popleft()))
    return batch
