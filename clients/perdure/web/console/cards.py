"""A pending request, with all that a person needs in order to answer it."""

import asyncio
import hashlib
from collections.abc import Collection, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from perdure.client import AgentInfo, Client, Inputs, PendingRequest, RefusedError, SentInput, Transcript
from perdure.kernel import default_redactor, events as e
from perdure.kernel.internal import MASK, parse_object, shorten
from perdure.web.console.argument_fields import ArgumentField, Schema, argument_fields, layout_of
from perdure.web.console.live import LivePage, Part
from perdure.web.console.logs import read_between
from perdure.web.diffs import Diff, compare
from perdure.web.text import as_json, exact
from perdure.web.transcript import Said, items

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
    later: tuple[SentInput, ...] = ()  # What people wrote that the agent had not read when it asked.
    has_more_later: bool = False
    editable: tuple[ArgumentField, ...] = ()

    @property
    def form_id(self) -> str:
        return f"{_element_id(self.request.id)}-allow"

    @property
    def layout(self) -> str:
        return layout_of(self.editable)

    @property
    def arguments_digest(self) -> str:
        return text_digest(as_json(self.request.input))

    @property
    def later_ids(self) -> str:
        return " ".join(input_ids(self.later))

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
        self._agents: dict[str, AgentInfo] = {}
        self._reading = asyncio.Lock()
        self._has_had_cards = asyncio.Event()

    def __len__(self) -> int:
        return len(self._cards)

    async def show(self, requests: Sequence[PendingRequest]) -> None:
        async with self._reading:
            await self._read(requests, stale=())
        if self._cards:
            self._has_had_cards.set()

    async def follow(self) -> None:
        """Keep up with what people write to the cards' sessions, and to the sessions above those."""
        await self._has_had_cards.wait()  # The stream is of every session, which most pages can do without.
        has_begun = False
        async with aclosing(self._page.client.watch_sessions()) as changes:
            async for change in changes:
                changed = {session.id for session in change.changed}
                async with self._reading:
                    requests = [card.request for card in self._cards.values()]
                    stale = {
                        it.id for it in requests if not has_begun or changed & {it.session, *it.ancestors}
                    }
                    if stale:
                        await self._read(requests, stale)
                        self._page.changed.set()
                has_begun = True

    def parts(self, *, beside: str = "") -> list[Part]:
        """`beside` is a session whose conversation the page shows, so its own cards need not."""
        page = self._page
        return [
            page.part(
                _element_id(id),
                "console/card.html",
                "card",
                card,
                page.person,
                card.request.session != beside,
            )
            for id, card in self._cards.items()
        ]

    def _schema_of(self, request: PendingRequest) -> Schema:
        """Empty if this daemon lacks the agent, or middleware adds the tool."""
        tools = agent.tools if (agent := self._agents.get(request.agent)) else ()
        return next((parse_object(it.parameters) for it in tools if it.name == request.tool), {})

    async def _read(self, requests: Sequence[PendingRequest], stale: Collection[str]) -> None:
        client, room = self._page.client, asyncio.Semaphore(_READS_AT_ONCE)
        if not self._agents and any(request.kind == "approval" for request in requests):
            self._agents = {agent.name: agent for agent in await client.agents()}

        async def find(request: PendingRequest) -> Card | None:
            card = self._cards.get(request.id)
            if card and card.request.requirements != request.requirements:
                card = replace(card, request=replace(card.request, requirements=request.requirements))
            if card and request.id not in stale:
                return card
            try:
                async with room:
                    inputs = await client.inputs(request.session, request.event.seq)
                    card = card or await _read_card(client, request, inputs, self._schema_of(request))
            except RefusedError as error:
                if error.code != "not_found":  # Otherwise its session was deleted just now.
                    raise
                return None
            later = tuple(replace(sent, text=default_redactor(sent.text)) for sent in inputs.later)
            return replace(card, later=later, has_more_later=inputs.has_more)

        self._cards = {card.request.id: card for card in await asyncio.gather(*map(find, requests)) if card}


def input_ids(inputs: Iterable[SentInput]) -> list[str]:
    return [f"{sent.session}#{sent.seq}" for sent in inputs]


def text_digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=16).hexdigest()


async def _read_card(client: Client, request: PendingRequest, inputs: Inputs, schema: Schema) -> Card:
    request = await client.whole_request(request)
    session = await client.session(request.session)
    seq = request.event.seq
    events = await read_between(client, request.session, max(seq - _CONTEXT_EVENTS, 0), seq)
    recent = Transcript(events, created=e.SessionCreated(request.agent, request.ancestors))
    read = items(entry for entry in recent if entry.standing == "current")  # What is queued is shown apart.
    said = [item for item in read if isinstance(item, Said)]
    above = [Said("user", sent.text, sent.by) for sent in inputs.earlier if sent.session != request.session]
    before = tuple(
        Said(it.role, shorten(default_redactor(it.text), _CONTEXT_CHARS_MAX), it.by)
        for it in (*above, *said[-_CONTEXT_MESSAGES:])
    )
    fields, command, diff = request.input, None, None
    match request.tool, fields:
        case "bash", {"command": str()}:
            command = fields.pop("command")
        case "edit_file", {"path": str(), "old": str(), "new": str()}:
            path, old, new = fields.pop("path"), fields.pop("old"), fields.pop("new")
            recorded = await _last_recorded(client, request.session, path, seq)
            diff = await asyncio.to_thread(_edit_diff, path, recorded, old, new)
        case ("write_file", {"path": str(), "content": str()}) | ("delete_file", {"path": str()}):
            path, new = fields.pop("path"), fields.pop("content") if request.tool == "write_file" else ""
            recorded = await _last_recorded(client, request.session, path, seq)
            diff = await asyncio.to_thread(_write_diff, path, recorded, new)
    editable = argument_fields(request.input, schema) if request.kind in ("approval", "budget") else ()
    return Card(request, default_redactor(session.title), before, fields, command, diff, editable=editable)


def _edit_diff(path: str, recorded: str | None, old: str, new: str) -> Diff:
    """In its place in the file, if the log shows where that is."""
    if recorded and old and recorded.count(old) == 1:
        return compare(path, recorded, recorded.replace(old, new))
    return compare(path, old, new, numbered=False)


def _write_diff(path: str, recorded: str | None, new: str) -> Diff:
    if recorded is None:
        return compare(
            path, "", new, "The log has no earlier version in UTF-8. If the file exists, its text is lost."
        )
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
    try:
        text = change.content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None
    return str(default_redactor(text))  # As the arguments that it is compared with are.


def _all_text(value: object) -> str:
    if isinstance(value, dict):
        return _all_text([*value, *value.values()])
    return " ".join(map(_all_text, value)) if isinstance(value, list) else str(value)


def _element_id(request_id: str) -> str:
    return "request-" + hashlib.blake2b(request_id.encode(), digest_size=8).hexdigest()
