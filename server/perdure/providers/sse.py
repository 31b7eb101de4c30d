"""Server-sent events, from the bytes of a reply. This runs for each delta, so it has few layers."""

import asyncio
import contextlib
import functools
import json
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

import pydantic_core

from perdure.kernel.internal import IdleTimeout
from perdure.providers.replies import END_OF_STREAM, Json, ReportedError

if TYPE_CHECKING:
    import httpx2

_EVENTS_PER_REPLY_MAX = 1_000_000
_EVENT_BYTES_MAX = 64 * 2**20
_DRAIN_TIMEOUT_S = 1.0
_END = END_OF_STREAM.encode()
_BOM = "\ufeff".encode()


class EventParser:
    """Splits a stream into the type and data of each event. Keep-alives are left out."""

    def __init__(self) -> None:
        self._unfinished_line = bytearray()
        self._is_after_cr = False
        self._type = b""
        self._data: list[bytes] = []
        self._size = 0

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        """The events that end in this chunk, which must not be empty."""
        events = []
        for line in self._lines(chunk):
            if line:
                name, _, value = line.partition(b":")
                if name == b"data" or (name := name.removeprefix(_BOM)) == b"data":
                    self._data.append(value.removeprefix(b" "))
                    self._size += len(line)
                elif name == b"event":
                    self._type = value.removeprefix(b" ")
                continue
            if (data := b"\n".join(self._data)) and self._type != b"ping":
                events.append((self._type, data))
            self._type, self._data, self._size = b"", [], 0
        if self._size + len(self._unfinished_line) > _EVENT_BYTES_MAX:
            raise ValueError(f"an event has more than {_EVENT_BYTES_MAX} bytes")
        return events

    def _lines(self, chunk: bytes) -> list[bytes]:
        lines, last = chunk.splitlines(), chunk[-1:]
        if self._is_after_cr and chunk.startswith(b"\n"):  # The rest of a line's end.
            del lines[0]
        self._is_after_cr = last == b"\r"
        rest = b"" if last in b"\r\n" else lines.pop()
        if self._unfinished_line and lines:
            lines[0] = bytes(self._unfinished_line) + lines[0]
            self._unfinished_line.clear()
        self._unfinished_line += rest
        return lines


class EventStream:
    """A reply's events, and last one whose type is `END_OF_STREAM` if the server marked the end.

    The SDKs swallow that mark, which is all that tells a clean end from a lost connection.
    """

    def __init__(self, response: "httpx2.Response") -> None:
        self._response = response
        self._decoded: Any = response.aiter_bytes()
        self._read_chunk = _direct_read(response) or functools.partial(anext, self._decoded, b"")
        self._parser = EventParser()
        self._timeout = IdleTimeout(0)  # One on the socket would not do: keep-alives would put it off.
        self._count = 0
        self._has_ended = False

    async def read(self, timeout_s: float) -> Iterator[Json] | None:
        """Wait for more events, or return `None` at the end. Each is parsed only when its turn comes."""
        if self._has_ended:
            await self._drain()
            return None
        self._timeout.seconds = timeout_s
        with self._timeout:
            while chunk := await self._read_chunk():
                if events := self._parser.feed(chunk):
                    return self._parsed(events)
        return None

    async def aclose(self) -> None:
        self._timeout.close()
        await self._decoded.aclose()
        await self._response.aclose()

    def _parsed(self, events: list[tuple[bytes, bytes]]) -> Iterator[Json]:
        for kind, data in events:
            if data.startswith(_END):
                self._has_ended = True
                yield {"type": END_OF_STREAM}
                return
            self._count += 1
            if self._count >= _EVENTS_PER_REPLY_MAX:
                raise ValueError("the reply does not end")
            if kind == b"error" and not data.startswith(b"{"):
                raise ReportedError(data.decode(errors="replace"))
            try:
                event: Json = pydantic_core.from_json(data, cache_strings="keys")
            except ValueError:  # The slower parser also takes half of a surrogate pair.
                event = json.loads(data.decode(errors="replace"))
            if kind == b"error" or event.get("error"):
                raise ReportedError(event)
            yield event

    async def _drain(self) -> None:
        """Only a connection that was read to its end is used again. The reply is whole either way."""
        with contextlib.suppress(TimeoutError, *transport_errors()):
            async with asyncio.timeout(_DRAIN_TIMEOUT_S):
                while (chunk := await self._read_chunk()) and not self._parser.feed(chunk):
                    pass


def transport_errors() -> tuple[type[Exception], ...]:
    """What a read raises when the connection fails."""
    import aiohttp
    import httpx2

    return httpx2.RequestError, aiohttp.ClientError


def _direct_read(response: "httpx2.Response") -> Callable[[], Awaitable[bytes]] | None:
    """aiohttp's own read, if the iterators above it would only pass its bytes on.

    These names are private to the SDKs. Should they change, the reply is read through the iterators.
    """
    stream = getattr(response.stream, "_body", response.stream)  # Anthropic's has one more wrapper.
    inner = getattr(getattr(stream, "_stream", None), "_aiohttp_response", None)
    return inner.content.readany if inner and "content-encoding" not in response.headers else None
