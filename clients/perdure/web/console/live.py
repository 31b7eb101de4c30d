"""Pages that stay current.

A page is made of regions, each a list of parts. The same code draws them for the first response and for
the page's event stream, which sends the parts that differ. A new stream starts by sending them all, so a
browser that reconnects needs no cursor, and keeps any part whose version it already has.
"""

import asyncio
import contextlib
import hashlib
import json
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from perdure.client import (
    Client,
    ClientError,
    LostEventsError,
    PendingRequest,
    RefusedError,
    Token,
    UnauthenticatedError,
)
from perdure.web.console.clients import while_online
from perdure.web.console.notices import Notices
from perdure.web.rendering import fragment, page

_FIRST_REQUESTS = 100
_PING_INTERVAL_S = 15.0
_PAUSE_S_MIN = 0.05
_PAUSE_PER_DRAWING_TIME = 8  # The daemon may share this process, and its agents come first.


@dataclass(frozen=True, slots=True)
class Part:
    id: str
    version: str
    html: Markup


@dataclass(frozen=True, slots=True)
class Person:
    """Who is looking. The daemon enforces roles; these only leave out controls that would be refused."""

    token: Token

    @property
    def id(self) -> str:
        return f"{self.token.tenant}/{self.token.name}"

    def may(self, *roles: str) -> bool:
        return any(role in self.token.roles for role in ("admin", *roles))


class LivePage:
    """Subclasses read what they show in `load`, keep it current in `follow`, and draw it in `regions`."""

    template: ClassVar[str]

    def __init__(self, request: Request, client: Client) -> None:
        self.request = request
        self.client = client
        self.page_id = secrets.token_hex(16)
        self.changed = asyncio.Event()
        self.pending: list[PendingRequest] = []
        self.has_more_pending = False
        self._drawn: dict[str, tuple[tuple[Any, ...], Part]] = {}

    async def load(self) -> None:
        """Read what the page shows."""

    async def follow(self, tasks: asyncio.TaskGroup) -> None:
        """Set `changed` whenever what was loaded changes."""

    async def on_pending(self) -> None:
        """`pending` has changed."""

    def regions(self) -> Mapping[str, Iterable[Part]]:
        return {}

    def part(self, id: str, template: str, macro: str, *arguments: Any) -> Part:
        """Draw a macro, unless it was last drawn from equal arguments."""
        if id not in self._drawn or self._drawn[id][0] != (macro, *arguments):
            html = fragment(template, macro, *arguments)
            version = hashlib.blake2b(html.encode(errors="replace"), digest_size=8).hexdigest()
            self._drawn[id] = (macro, *arguments), Part(id, version, html)
        return self._drawn[id][1]

    async def respond(self) -> Response:
        """The page, or its stream if that is what the browser asks for."""
        if _wants_stream(self.request):
            return _EventStream(self._stream)
        self.person = Person(await self.client.whoami())
        first = await self.client.approvals_page(page_size=_FIRST_REQUESTS)
        self.pending, self.has_more_pending = list(first.items), bool(first.next_page_token)
        await self.load()
        await self.on_pending()
        return page(self.template, page=self, regions=self._draw())

    def _draw(self) -> dict[str, list[Part]]:
        badge = self.part("badge", "console/parts.html", "badge", len(self.pending), self.has_more_pending)
        regions = {name: list(parts) for name, parts in self.regions().items()} | {"waiting": [badge]}
        self._drawn = {part.id: self._drawn[part.id] for parts in regions.values() for part in parts}
        return regions

    async def _stream(self, emit: Callable[[object], Awaitable[None]]) -> None:
        try:
            async with (
                while_online(self.client),
                contextlib.aclosing(self.client.watch_approvals()) as inbox,
                asyncio.TaskGroup() as tasks,
            ):
                self.person = Person(await self.client.whoami())
                self.pending = list((await anext(inbox)).pending.values())
                await self.load()
                await self.on_pending()
                tasks.create_task(self.follow(tasks))
                notices = Notices(self.person.token, self.pending)
                tasks.create_task(self._send_changes(emit, notices))
                async for change in inbox:
                    notices.add(change)
                    self.pending = list(change.pending.values())
                    await self.on_pending()
                    self.changed.set()
        except* (ClientError, RefusedError) as errors:
            error = errors.exceptions[0]
            is_gone = isinstance(error, RefusedError) and error.code in ("not_found", "invalid")
            is_outdated = is_gone or isinstance(error, UnauthenticatedError | LostEventsError)
            await emit({"reload": True} if is_outdated else {"offline": True})

    async def _send_changes(self, emit: Callable[[object], Awaitable[None]], notices: Notices) -> None:
        sent: dict[str, list[tuple[str, str]]] = {}
        while True:
            self.changed.clear()
            began, changes = time.perf_counter(), {}
            for name, parts in self._draw().items():
                if (order := [(part.id, part.version) for part in parts]) != sent.get(name):
                    known = set(sent.get(name, ()))
                    html = {part.id: part.html for part in parts if (part.id, part.version) not in known}
                    changes[name], sent[name] = {"order": order, "html": html}, order
            drawing_s = time.perf_counter() - began
            # With no changes, this is the ping. A page that was drawn for someone else reloads itself.
            await emit({"regions": changes, "person": self.person.id, "notices": notices.take()})
            await asyncio.sleep(min(_PAUSE_S_MIN + drawing_s * _PAUSE_PER_DRAWING_TIME, 1.0))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PING_INTERVAL_S):
                    await self.changed.wait()


class StillPage(LivePage):
    """A page that is read once, in `read`. Only the count of waiting requests stays current."""

    async def read(self) -> None:
        raise NotImplementedError

    async def respond(self) -> Response:
        if not _wants_stream(self.request):
            await self.read()
        return await super().respond()


class PolledPage(LivePage):
    """A page of something for which the daemon has no stream, so it is loaded again and again."""

    poll_interval_s = 1.0

    async def follow(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            await asyncio.sleep(self.poll_interval_s)
            shown = self._draw()
            await self.load()
            if self._draw() != shown:
                self.changed.set()


def _wants_stream(request: Request) -> bool:
    return "text/event-stream" in request.headers.get("accept", "")


class _EventStream(Response):
    """Runs `produce` until it returns or the browser leaves. A slow browser slows it, and queues nothing."""

    def __init__(self, produce: Callable[[Callable[[object], Awaitable[None]]], Awaitable[None]]) -> None:
        self._produce = produce

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def emit(data: object) -> None:
            body = f"data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        async def produce() -> None:
            await self._produce(emit)
            await send({"type": "http.response.body"})  # Which `receive` reports as a disconnection.

        headers = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async with asyncio.TaskGroup() as tasks:
            producing = tasks.create_task(produce())
            while (await receive())["type"] != "http.disconnect":
                pass
            producing.cancel()
