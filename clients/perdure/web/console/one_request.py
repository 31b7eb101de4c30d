"""The page of one request, to which webhooks and notifications link."""

import asyncio
from collections.abc import Iterable, Mapping

from perdure.web.console.cards import Cards
from perdure.web.console.live import LivePage, Part


class RequestPage(LivePage):
    template = "console/request.html"

    async def load(self) -> None:
        self._id = self.request.path_params["id"]
        self._session = (await self.client.session(self._id.rpartition(".")[0] or self._id)).id
        self._cards = Cards(self)

    async def on_pending(self) -> None:
        is_whole = not self.has_more_pending
        waiting = self.pending if is_whole else await self.client.approvals(session=self._session)
        self._others = sum(it.session == self._session and it.id != self._id for it in waiting)
        await self._cards.show([it for it in waiting if it.id == self._id])

    async def follow(self, tasks: asyncio.TaskGroup) -> None:
        await self._cards.follow()

    def regions(self) -> Mapping[str, Iterable[Part]]:
        arguments = len(self._cards), self._id, self._session, self._others
        end = self.part("request-end", "console/card_parts.html", "request_end", *arguments)
        return {"requests": self._cards.parts(), "after-requests": [end]}
