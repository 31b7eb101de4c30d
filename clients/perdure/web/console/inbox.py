"""The inbox: finding requests, a page at a time."""

import asyncio
import time
from collections.abc import Iterable, Mapping

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from perdure.client import Client, Page, PendingRequest
from perdure.web.console.cards import Cards
from perdure.web.console.live import LivePage, Part
from perdure.web.forms import number

PER_PAGE, PER_PAGE_MAX = 20, 200
AGES = {
    "under-1h": ("In the last hour", "asked_after", 3_600),
    "under-1d": ("In the last day", "asked_after", 86_400),
    "over-1h": ("Over an hour ago", "asked_before", 3_600),
    "over-1d": ("Over a day ago", "asked_before", 86_400),
    "over-7d": ("Over a week ago", "asked_before", 7 * 86_400),
}

_LIST_INTERVAL_S = 0.25


class RequestSearch:
    """What a page's address asks of the inbox."""

    ages = AGES

    def __init__(self, query: QueryParams) -> None:
        self.filters = {name: query.get(name, "").strip() for name in ("search", "agent", "tool", "age")}
        self.after = query.get("after", "")
        if self.filters["age"] not in ("", *AGES):
            raise HTTPException(400, f"age is one of {', '.join(AGES)}.")

    async def page(self, client: Client, size: int) -> Page[PendingRequest]:
        times = {}
        if self.filters["age"]:
            _, bound, age_s = AGES[self.filters["age"]]
            times[bound] = time.time() - age_s
        return await client.approvals_page(
            search=self.filters["search"],
            agent=self.filters["agent"],
            tool=self.filters["tool"],
            asked_after=times.get("asked_after", 0.0),
            asked_before=times.get("asked_before", 0.0),
            answerable_first=True,
            page_size=size,
            page_token=self.after,
        )


class InboxPage(LivePage):
    template = "console/inbox.html"

    async def load(self) -> None:
        query = self.request.query_params
        self.search = RequestSearch(query)
        self._size = min(number(query.get("show", ""), "show"), PER_PAGE_MAX)
        self._cards = Cards(self)
        self._shown: dict[str, PendingRequest] = {}
        self._stale = asyncio.Event()
        self._showing = asyncio.Lock()
        self.catalog = await self.client.catalog()
        self._listed = await self.search.page(self.client, self._size or PER_PAGE)

    async def on_pending(self) -> None:
        self._stale.set()
        await self._show()

    async def follow(self, tasks: asyncio.TaskGroup) -> None:
        tasks.create_task(self._cards.follow())
        while await self._stale.wait():
            self._stale.clear()
            self._listed = await self.search.page(self.client, self._size or PER_PAGE)
            await self._show()
            self.changed.set()
            await asyncio.sleep(_LIST_INTERVAL_S)

    def regions(self) -> Mapping[str, Iterable[Part]]:
        listed, address = self._listed, self.search.filters | {"show": self._size}
        arguments = (
            len(self._cards),
            address,
            bool(self.search.after),
            listed.next_page_token,
            listed.incomplete,
        )
        end = self.part("inbox-end", "console/lists.html", "inbox_end", *arguments)
        return {"requests": self._cards.parts(), "after-requests": [end]}

    async def _show(self) -> None:
        """A card stays for as long as its request waits, though others may have come to rank above it."""
        async with self._showing:
            wanted = self._shown | {request.id: request for request in self._listed.items}
            if not self.has_more_pending:
                now = {request.id: request for request in self.pending}
                wanted = {id: now[id] for id in wanted if id in now}
            self._shown = dict(list(wanted.items())[:PER_PAGE_MAX])
            await self._cards.show(list(self._shown.values()))
