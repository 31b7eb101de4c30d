"""The client's calls for what waits on a person."""

import dataclasses
from collections.abc import AsyncGenerator
from contextlib import aclosing
from types import MappingProxyType
from typing import Any

from perdure.client.commands import Answers
from perdure.client.connection import Connection, build
from perdure.client.link import Link
from perdure.client.reads import read_event
from perdure.client.records import PAGE_SIZE_MAX, ClosedRequest, InboxChange, Page, PendingRequest
from perdure.kernel import Request
from perdure.v1 import approvals_pb2
from perdure.wire import from_proto


class ApprovalCalls(Answers):
    _connection: Connection

    async def approvals(
        self,
        *,
        agent: str = "",
        session: str = "",
        tool: str = "",
        search: str = "",
        asked_after: float = 0.0,
        asked_before: float = 0.0,
        answerable_first: bool = False,
    ) -> list[PendingRequest]:
        """All that waits for a person, oldest first. `agent` and `session` take in the subagents below them.

        With `tool` or `search`, it is refused as `busy` while the daemon has logs still to read.
        """
        requests: dict[str, PendingRequest] = {}
        token = ""
        while True:
            page = await self.approvals_page(
                agent=agent,
                session=session,
                tool=tool,
                search=search,
                asked_after=asked_after,
                asked_before=asked_before,
                answerable_first=answerable_first,
                page_size=PAGE_SIZE_MAX,
                page_token=token,
            )
            requests |= {request.id: request for request in page.whole_items()}
            if not (token := page.next_page_token):
                return list(requests.values())

    async def approvals_page(
        self,
        *,
        agent: str = "",
        session: str = "",
        tool: str = "",
        search: str = "",
        asked_after: float = 0.0,
        asked_before: float = 0.0,
        answerable_first: bool = False,
        page_size: int = 0,
        page_token: str = "",
    ) -> Page[PendingRequest]:
        """One page of `approvals`."""
        request = build(
            approvals_pb2.ListApprovalsRequest,
            agent=agent,
            session=session,
            tool=tool,
            search=search,
            asked_after=asked_after,
            asked_before=asked_before,
            answerable_first=answerable_first,
            page_size=page_size,
            page_token=page_token,
        )
        page = await self._connection.call(lambda to: to.approvals.ListApprovals, request)
        items = tuple([from_proto(item, PendingRequest) for item in page.requests])
        return Page(items, page.next_page_token, page.incomplete)

    async def watch_approvals(
        self, *, agent: str = "", session: str = ""
    ) -> AsyncGenerator[InboxChange, None]:
        """Yield what is pending, even if that is nothing, and then each change, for ever.

        A request opens once and closes once, whatever happens to the connection.
        """
        request = build(approvals_pb2.WatchApprovalsRequest, agent=agent, session=session)
        pending: dict[str, PendingRequest] = {}
        arriving: dict[str, PendingRequest] | None = None  # A new stream's first set, until it is whole.
        first = True

        def start(link: Link) -> Any:
            nonlocal arriving
            arriving = {}
            return link.approvals.WatchApprovals(request, metadata=link.metadata())

        async with aclosing(self._connection.stream(start, endless=True)) as responses:
            async for response in responses:
                opened = {
                    it.id: from_proto(it, PendingRequest) for it in (*response.opened, *response.updated)
                }
                closed = {item.id: from_proto(item, ClosedRequest) for item in response.closed}
                if arriving is not None:
                    arriving = {id: item for id, item in (arriving | opened).items() if id not in closed}
                    if not response.current:
                        continue
                    gone = {
                        id: ClosedRequest(id, it.session) for id, it in pending.items() if id not in arriving
                    }
                    opened, closed, arriving = arriving, gone | closed, None
                new = tuple([item for id, item in opened.items() if id not in pending])
                updated = tuple([item for id, item in opened.items() if pending.get(id, item) != item])
                pending |= opened
                ended = tuple([item for id, item in closed.items() if pending.pop(id, None)])
                if first or new or ended or updated:
                    first = False
                    yield InboxChange(new, ended, MappingProxyType(pending), updated)

    async def whole_request(self, request: PendingRequest) -> PendingRequest:
        """The request with nothing cut short. Show this, not a preview, to whoever is to approve it."""
        if not request.event.full_bytes:
            return request
        event = await read_event(self._connection, request.session, request.event.seq)
        assert isinstance(event, Request)
        return dataclasses.replace(request, event=event)

    async def _answer(self, request: approvals_pb2.AnswerRequest) -> int:
        return (await self._connection.call(lambda to: to.approvals.Answer, request)).seq
