"""Watching what waits for a person: the pending set, then its changes.

This watches state rather than following a cursor, because a counter across sessions skips late commits.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator
from dataclasses import dataclass

from perdure.kernel.events import ApprovalResolved, InputResolved
from perdure.server.changes import Changes
from perdure.storage import Database
from perdure.storage.listings import PendingRequest, pending_requests
from perdure.storage.reads import read_kinds
from perdure.v1 import approvals_pb2, events_pb2

MESSAGE_BYTES_MAX = 1_000_000
_POLL_SHARE = 0.05  # A watcher of a very large inbox polls less often, to spend at most this of its time.


@dataclass(frozen=True, slots=True)
class InboxChange:
    opened: list[PendingRequest]
    closed: list[approvals_pb2.ClosedRequest]


class Inbox:
    def __init__(self, database: Database, changes: Changes, poll_interval_s: float) -> None:
        self._database = database
        self._changes = changes
        self._poll_interval_s = poll_interval_s

    async def watch(
        self, tenant: str, agent: str = "", session: str = ""
    ) -> AsyncGenerator[InboxChange, None]:
        """Yield all that is pending, then a change, which may be empty, each time that it looks again."""
        loop = asyncio.get_running_loop()
        known: dict[str, tuple[str, int]] = {}  # Request id to its session and seq.
        stale: set[str] | None = None
        poll_at = 0.0
        with self._changes.collect(tenant, lambda notice: notice.requests_changed) as changed:
            while True:
                started = loop.time()
                if stale is None or session:
                    stale, found = None, await self._read(tenant, agent, session)
                    poll_at = loop.time() + max(self._poll_interval_s, (loop.time() - started) / _POLL_SHARE)
                else:
                    found = {}
                    for each in stale:
                        found |= await self._read(tenant, agent, each)
                gone = [
                    id for id, at in known.items() if id not in found and (stale is None or at[0] in stale)
                ]
                closed = [await self._closed(tenant, id, *known.pop(id)) for id in gone]
                opened = [request for id, request in found.items() if id not in known]
                known.update((request.id, (request.session, request.seq)) for request in opened)
                del found
                yield InboxChange(opened, closed)
                stale = await changed.take(poll_at)

    async def _read(self, tenant: str, agent: str, session: str) -> dict[str, PendingRequest]:
        found: dict[str, PendingRequest] = {}
        token = ""
        while True:
            page, token = await pending_requests(self._database, tenant, agent, session, page_token=token)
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
    return approvals_pb2.PendingRequest(
        id=request.id,
        session=request.session,
        agent=request.agent,
        ancestors=request.ancestors,
        event=events_pb2.Event.FromString(request.body),
    )


def in_batches(requests: Iterable[PendingRequest]) -> Iterator[list[approvals_pb2.PendingRequest]]:
    """Groups that each fit well inside a gRPC message. There is always at least one."""
    batch: list[approvals_pb2.PendingRequest] = []
    size = 0
    for request in requests:
        if size > MESSAGE_BYTES_MAX:
            yield batch
            batch, size = [], 0
        batch.append(request_to_proto(request))
        size += len(request.body) + 200
    yield batch
