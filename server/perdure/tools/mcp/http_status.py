"""The HTTP statuses behind a request to an MCP server, which the MCP library does not pass on."""

from __future__ import annotations

from contextvars import ContextVar
from http import HTTPStatus
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from httpx2 import Response

# With these a server or gateway turns a request away. A 408, 409 or 5xx may come after the work was done.
_REFUSALS = (400, 401, 402, 403, 404, 405, 406, 407, 410, 413, 414, 415, 421, 429, 431)
_CREDENTIALS = ". Check the credentials in its `headers`"
_current: ContextVar[HttpReplies | None] = ContextVar("mcp_http_replies", default=None)


class HttpReplies:
    """Sums up the replies to what is posted inside its `with` block.

    The library posts from tasks of its own, but in the context of whoever made the request.
    """

    def __init__(self) -> None:
        self.last = 0
        self.refusal = ""  # In words, if the last reply was one.
        self.may_have_run = False

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


async def note_reply(response: Response) -> None:
    """A hook for the HTTP client."""
    if not (replies := _current.get()) or response.request.method != "POST" or response.has_redirect_location:
        return
    status = replies.last = response.status_code
    if status not in _REFUSALS:
        replies.refusal, replies.may_have_run = "", True
        return
    replies.refusal = f"it answered HTTP {status} {HTTPStatus(status).phrase}"
    if status in (401, 403):
        replies.refusal += _CREDENTIALS
    elif (wait_s := response.headers.get("retry-after", "")).isdecimal():
        replies.refusal += f". Try again in {wait_s[:10]} s"
