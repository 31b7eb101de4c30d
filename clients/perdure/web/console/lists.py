"""The list of sessions, and the page that starts one."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import aclosing

from perdure.kernel.internal import labels_by_key
from perdure.web.console.live import LivePage, Part

SESSIONS_PER_PAGE = 50

_LIST_INTERVAL_S = 0.5


class SessionsPage(LivePage):
    template = "console/sessions.html"

    async def load(self) -> None:
        query = self.request.query_params
        self.filters = {
            name: query.get(name, "").strip()
            for name in ("search", "agent", "status", "parent", "user", "label")
        }
        self._after = query.get("after", "")
        self.catalog = await self.client.catalog()
        await self._list()

    async def follow(self, tasks: asyncio.TaskGroup) -> None:
        stale = asyncio.Event()
        tasks.create_task(self._keep_listing(stale))
        async with aclosing(self.client.watch_sessions()) as changes:
            async for _ in changes:
                stale.set()

    def regions(self) -> Mapping[str, Iterable[Part]]:
        arguments = self._sessions, self.filters, bool(self._after), self.person
        return {"sessions": [self.part("session-table", "console/parts.html", "session_table", *arguments)]}

    async def _keep_listing(self, stale: asyncio.Event) -> None:
        while await stale.wait():
            stale.clear()
            await self._list()
            self.changed.set()
            await asyncio.sleep(_LIST_INTERVAL_S)

    async def _list(self) -> None:
        filters = self.filters
        default_parent = None if any(filters.values()) else ""  # Only a filter finds subagents too.
        self._sessions = await self.client.sessions_page(
            search=filters["search"],
            agent=filters["agent"],
            status=filters["status"],
            parent=filters["parent"] or default_parent,
            user=filters["user"],
            labels=labels_by_key([filters["label"]] if filters["label"] else []),
            page_size=SESSIONS_PER_PAGE,
            page_token=self._after,
        )


class NewSessionPage(LivePage):
    template = "console/new_session.html"

    async def load(self) -> None:
        self.catalog = await self.client.catalog()
