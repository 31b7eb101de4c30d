"""Answering several requests at once: choosing them, confirming each by name, and what came of it.

These pages hold still. Nothing arrives in them or leaves, so what is confirmed is what was read.
"""

from starlette.exceptions import HTTPException

from perdure.client import Client
from perdure.client.desk.batches import answer_each, review
from perdure.web.console.actions import Form, perform
from perdure.web.console.inbox import RequestSearch
from perdure.web.console.live import StillPage
from perdure.web.forms import read_form

_PER_PAGE = 50


class ChoosePage(StillPage):
    template = "console/batch_choose.html"

    async def read(self) -> None:
        self.search = RequestSearch(self.request.query_params)
        self.catalog = await self.client.catalog()
        self.listed = await self.search.page(self.client, _PER_PAGE)


class ConfirmPage(StillPage):
    template = "console/batch_confirm.html"

    async def read(self) -> None:
        query = self.request.query_params
        self.allow = _allows(query.get("choice", ""))
        self.back = RequestSearch(query).filters
        batch = await review(self.client, query.getlist("id"), allow=self.allow)
        self.ready = [it for it in batch if not it.obstacle]
        self.left_out = [it for it in batch if it.obstacle]


class ResultPage(StillPage):
    template = "console/batch_result.html"

    async def read(self) -> None:
        if self.request.method != "POST":
            raise HTTPException(404, "That page is shown only once. The record of decisions has the answers.")
        self.back = RequestSearch(self.request.query_params).filters
        await perform(self._answer, self.client, await read_form(self.request))

    async def _answer(self, client: Client, form: Form) -> None:
        self.allow, ids, reason = _allows(form["choice"]), form["ids"].split(), form["text"].strip()
        answers = answer_each(client, ids, allow=self.allow, reason=reason, batch_id=form["command_id"])
        self.answers = [answer async for answer in answers]


def _allows(choice: str) -> bool:
    if choice not in ("approve", "deny"):
        raise HTTPException(400, "The form does not say whether to approve or deny.")
    return choice == "approve"
