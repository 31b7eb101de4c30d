"""Which changes in the inbox are worth a browser notification."""

from collections.abc import Iterable

from perdure.client import InboxChange, PendingRequest, Token, choices_for, reveal
from perdure.kernel import still_needed
from perdure.kernel.internal import shorten
from perdure.web.rendering import url

_NOTICES_MAX = 5
_TITLE_CHARS_MAX = 100
_WANTS = {"approval": "wants to run", "unknown_outcome": "may have run", "budget": "has reached its budget"}


class Notices:
    """A request is announced once: when it opens, or when an escalation first lets this person approve it."""

    def __init__(self, token: Token, pending: Iterable[PendingRequest]) -> None:
        self._token = token
        self._not_yet_mine = {it.id for it in pending if it.requirements and not self._is_mine(it)}
        self._unsent: dict[str, dict[str, str]] = {}

    def add(self, change: InboxChange) -> None:
        for request in (*change.opened, *(it for it in change.updated if it.id in self._not_yet_mine)):
            if self._is_mine(request):
                self._not_yet_mine.discard(request.id)
                if len(self._unsent) < _NOTICES_MAX:
                    self._unsent[request.id] = _notice(request)
            elif request.requirements:
                self._not_yet_mine.add(request.id)
        for closed in change.closed:
            self._not_yet_mine.discard(closed.id)
            self._unsent.pop(closed.id, None)

    def take(self) -> list[dict[str, str]]:
        notices, self._unsent = list(self._unsent.values()), {}
        return notices

    def _is_mine(self, request: PendingRequest) -> bool:
        return choices_for(request, self._token).approve


def _notice(request: PendingRequest) -> dict[str, str]:
    """It holds no arguments, since a notification may show on a locked screen."""
    tool = request.tool if request.kind in ("approval", "unknown_outcome") else ""
    title = f"{request.agent} {_WANTS.get(request.kind, 'has a question')} {tool}".rstrip()
    return {
        "title": reveal(shorten(title, _TITLE_CHARS_MAX)),
        "body": f"It needs {still_needed(request.requirements) or 'an answer'}.",
        "link": url("requests", request.id),
    }
