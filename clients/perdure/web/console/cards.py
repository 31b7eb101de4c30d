"""A pending request, with all that a person needs in order to answer it."""

import asyncio
import codecs
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from perdure.client import Client, PendingRequest, RefusedError
from perdure.kernel import events as e
from perdure.kernel.redaction import MASK, default_redactor
from perdure.kernel.text import shorten
from perdure.web.console.live import LivePage, Part
from perdure.web.console.logs import read_between
from perdure.web.diffs import Diff, compare
from perdure.web.text import exact
from perdure.web.transcript import Said, transcript

_CONTEXT_EVENTS = 80
_CONTEXT_MESSAGES = 3
_CONTEXT_CHARS_MAX = 600
_SEARCH_STEP_EVENTS, _SEARCH_EVENTS_MAX = 500, 5000
_READS_AT_ONCE = 8


@dataclass(frozen=True, slots=True, eq=False)
class Card:
    """Between them, `command`, `diff` and `fields` show every argument, and none is cut short."""

    request: PendingRequest
    title: str
    before: tuple[Said, ...]
    fields: dict[str, Any]
    command: str | None = None
    diff: Diff | None = None

    @property
    def has_invisible(self) -> bool:
        return "<mark" in exact(_all_text([self.request.tool, self.request.input]))

    @property
    def has_masks(self) -> bool:
        return MASK in self.request.event.arguments


class Cards:
    """The cards that one page shows."""

    def __init__(self, page: LivePage) -> None:
        self._page = page
        self._cards: dict[str, Card] = {}

    def __len__(self) -> int:
        return len(self._cards)

    async def show(self, requests: Sequence[PendingRequest]) -> None:
        room = asyncio.Semaphore(_READS_AT_ONCE)

        async def find(request: PendingRequest) -> Card | None:
            try:
                async with room:
                    return self._cards.get(request.id) or await read_card(self._page.client, request)
            except RefusedError as error:
                if error.code != "not_found":  # Otherwise its session was deleted just now.
                    raise
                return None

        self._cards = {card.request.id: card for card in await asyncio.gather(*map(find, requests)) if card}

    def parts(self, *, with_context: bool) -> list[Part]:
        page = self._page
        return [
            page.part(_element_id(id), "console/card.html", "card", card, page.person, with_context)
            for id, card in self._cards.items()
        ]


async def read_card(client: Client, request: PendingRequest) -> Card:
    request = await client.whole_request(request)
    session = await client.session(request.session)
    seq = request.event.seq
    recent = transcript(await read_between(client, request.session, max(seq - _CONTEXT_EVENTS, 0), seq))
    said = [item for item in recent if isinstance(item, Said) and not item.unseen][-_CONTEXT_MESSAGES:]
    before = tuple(
        Said(it.role, shorten(default_redactor(it.text), _CONTEXT_CHARS_MAX), it.by) for it in said
    )
    fields, command, diff = request.input, None, None
    match request.tool, fields:
        case _, {"command": str()}:
            command = fields.pop("command")
        case "edit_file", {"path": str(), "old": str(), "new": str()}:
            path, old, new = fields.pop("path"), fields.pop("old"), fields.pop("new")
            recorded = await _last_recorded(client, request.session, path, seq)
            diff = await asyncio.to_thread(_edit_diff, path, recorded, old, new)
        case ("write_file", {"path": str(), "content": str()}) | ("delete_file", {"path": str()}):
            path, new = fields.pop("path"), fields.pop("content") if request.tool == "write_file" else ""
            recorded = await _last_recorded(client, request.session, path, seq)
            diff = await asyncio.to_thread(_write_diff, path, recorded, new)
    return Card(request, default_redactor(session.title), before, fields, command, diff)


def _edit_diff(path: str, recorded: str | None, old: str, new: str) -> Diff:
    """In its place in the file, if the log shows where that is."""
    if recorded and old and recorded.count(old) == 1:
        return compare(path, recorded, recorded.replace(old, new))
    return compare(path, old, new, numbered=False)


def _write_diff(path: str, recorded: str | None, new: str) -> Diff:
    if recorded is None:
        return compare(path, "", new, "The log has no earlier version. If the file exists, its text is lost.")
    if "\r" not in new:  # The tool keeps a file's own line ends.
        recorded = recorded.replace("\r\n", "\n")
    return compare(path, recorded, new, "Compared with the last version in the log.")


async def _last_recorded(client: Client, session: str, path: str, seq: int) -> str | None:
    for end in range(seq, max(seq - _SEARCH_EVENTS_MAX, 0), -_SEARCH_STEP_EVENTS):
        for event in reversed(await read_between(client, session, max(end - _SEARCH_STEP_EVENTS, 0), end)):
            if isinstance(event, e.Forked):  # A fork starts with none of its source's files.
                return None
            if isinstance(event, e.WorkspaceChanged) and event.full_bytes:
                event = await client.event(session, event.seq)
            for change in event.changes if isinstance(event, e.WorkspaceChanged) else ():
                if change.path == path:
                    return await asyncio.to_thread(_text_of, change)
    return None


def _text_of(change: e.FileChange) -> str | None:
    if change.deleted or change.link_target or not change.recorded:
        return None
    is_wide = change.content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = change.content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        return None
    return str(default_redactor(text))  # As the arguments that it is compared with are.


def _all_text(value: object) -> str:
    if isinstance(value, dict):
        return _all_text([*value, *value.values()])
    return " ".join(map(_all_text, value)) if isinstance(value, list) else str(value)


def _element_id(request_id: str) -> str:
    return "request-" + hashlib.blake2b(request_id.encode(), digest_size=8).hexdigest()
