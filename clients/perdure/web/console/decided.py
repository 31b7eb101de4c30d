"""The record of decisions: its page, and its downloads."""

import codecs
from collections.abc import AsyncIterator
from datetime import UTC, date, datetime, time
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from perdure.client import Client
from perdure.client.desk import wording
from perdure.client.desk.exports import Format, export_decisions
from perdure.web.console.live import StillPage

_PER_PAGE = 50
_FILTERS = ("search", "by", "agent", "session", "tool", "decision", "since", "until")
_DAY_S = 86_400
# Without the mark, Excel reads a CSV file in the machine's own code page.
_FILES: dict[Format, tuple[str, bytes]] = {
    "csv": ("text/csv", codecs.BOM_UTF8),
    "jsonl": ("application/jsonl", b""),
}


class DecidedPage(StillPage):
    template = "console/decided.html"
    wording = wording

    async def read(self) -> None:
        self.filters = _filters(self.request)
        self.after = self.request.query_params.get("after", "")
        self.catalog = await self.client.catalog()
        self.listed = await self.client.decisions_page(
            **_with_times(self.filters), page_size=_PER_PAGE, page_token=self.after
        )


async def download(request: Request, client: Client) -> Response:
    if (form := request.path_params["form"]) not in _FILES:
        raise HTTPException(404, "The record comes as decided.csv or as decided.jsonl.")
    pages, (media_type, mark) = export_decisions(client, form, **_with_times(_filters(request))), _FILES[form]
    first = await anext(pages)  # A refusal can still be a page. After this, a fault breaks the download off.

    async def body() -> AsyncIterator[bytes]:
        yield mark + first.encode()
        async for text in pages:
            yield text.encode()

    headers = {"Content-Disposition": f'attachment; filename="decided.{form}"'}
    return StreamingResponse(body(), media_type=media_type, headers=headers)


def _filters(request: Request) -> dict[str, str]:
    return {name: request.query_params.get(name, "").strip() for name in _FILTERS}


def _with_times(filters: dict[str, str]) -> dict[str, Any]:
    """Both days are included."""
    since, until = filters["since"], filters["until"]
    return filters | {
        "since": _midnight(since) if since else 0,
        "until": _midnight(until) + _DAY_S if until else 0,
    }


def _midnight(day: str) -> float:
    try:
        return max(datetime.combine(date.fromisoformat(day), time(), UTC).timestamp(), 0)
    except ValueError:
        raise HTTPException(400, "A date is written as 2026-01-31.") from None
