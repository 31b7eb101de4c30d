"""A session's frames as events: each once and in order, however often the connection breaks."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, Self, TypeAlias

from perdure.client.connection import Connection
from perdure.client.link import Link
from perdure.client.reads import read_event
from perdure.client.records import PendingRequest, Waiting
from perdure.kernel import AgentEvent, Delta
from perdure.v1 import runs_pb2
from perdure.wire import delta_from_proto, event_from_proto, from_proto

OnNested: TypeAlias = Callable[[tuple[PendingRequest, ...]], object]


class FrameReader:
    """What a viewer knows of one session. `received` is the last event that has arrived."""

    def __init__(self, after_seq: int, on_nested: OnNested | None) -> None:
        self.session = ""  # As the daemon names it, which for a customer may be a longer id.
        self.received = after_seq
        self.received_time = 0.0  # By which a daemon tells whether the log still has that event.
        self.nested: tuple[PendingRequest, ...] = ()
        self.waiting: Waiting | None = None
        self._on_nested = on_nested
        self._nested_is_stale = False
        self._text_seen: dict[str, tuple[int, int]] = {}  # By kind of delta: its attempt, and its length.

    def reconnected(self) -> None:
        self._nested_is_stale, self.waiting = True, None

    def read(self, frame: runs_pb2.Frame) -> list[AgentEvent]:
        """The frame's events, then whatever of its delta is new."""
        items: list[AgentEvent] = []
        self.session = self.session or frame.session
        if events := frame.events[:]:
            items.extend(map(event_from_proto, events))
            self.received, self.received_time = events[-1].seq, events[-1].time
        if frame.HasField("delta") and (delta := self._unseen(delta_from_proto(frame.delta))):
            items.append(delta)
        if frame.HasField("waiting"):
            self.waiting = from_proto(frame.waiting, Waiting)
        if self._nested_is_stale or frame.HasField("nested"):
            self._nested_is_stale = False
            nested = tuple([from_proto(request, PendingRequest) for request in frame.nested.requests])
            if nested != self.nested:
                self.nested = nested
                if self._on_nested:
                    self._on_nested(nested)
        return items

    def _unseen(self, delta: Delta | None) -> Delta | None:
        if delta is None:
            return None
        call_seq, length = self._text_seen.get(delta.type, (0, 0))
        if delta.call_seq != call_seq:
            length = 0
        end = delta.offset + len(delta.text)
        if not delta.offset <= length < end:  # Old text, or text beyond a gap that will be sent again.
            return None
        self._text_seen[delta.type] = (delta.call_seq, end)
        if delta.offset == length:
            return delta
        return type(delta)(delta.text[length - delta.offset :], delta.call_seq, length)


class EventStream:
    """A session's stored events and deltas. Nothing is sent until it is iterated.

    Leaving early never cancels a run; `async with` or `aclose` frees the stream at once.
    """

    def __init__(
        self,
        connection: Connection,
        session: str,
        *,
        run: runs_pb2.RunRequest | None = None,
        after_seq: int = 0,
        until_idle: bool,
        until_waiting: bool = False,
        whole: bool,
        on_nested: OnNested | None,
    ) -> None:
        self._session = session
        self._reader = FrameReader(after_seq, on_nested)
        self._events = _follow(connection, session, self._reader, run, until_idle, until_waiting, whole)

    @property
    def session(self) -> str:
        """The session's id."""
        return self._reader.session or self._session

    @property
    def nested(self) -> tuple[PendingRequest, ...]:
        """What the session's subagents, at any depth, are waiting for."""
        return self._reader.nested

    @property
    def waiting(self) -> Waiting | None:
        """What the run waits for, if the stream has ended because it can only wait."""
        return self._reader.waiting

    def __aiter__(self) -> AsyncGenerator[AgentEvent, None]:
        return self._events

    async def __anext__(self) -> AgentEvent:
        return await anext(self._events)

    async def aclose(self) -> None:
        await self._events.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


async def _follow(
    connection: Connection,
    session: str,
    reader: FrameReader,
    run: runs_pb2.RunRequest | None,
    until_idle: bool,
    until_waiting: bool,
    whole: bool,
) -> AsyncGenerator[AgentEvent, None]:
    def start(link: Link) -> Any:
        reader.reconnected()
        if run is not None and not reader.received:  # Its command id makes the input apply once.
            return link.runs.Run(run, metadata=link.metadata())
        watch = runs_pb2.WatchRequest(
            session=session, after_seq=reader.received, after_time=reader.received_time, until_idle=until_idle
        )
        watch.until_waiting = until_waiting
        return link.runs.Watch(watch, metadata=link.metadata())

    async with aclosing(connection.stream(start, endless=not until_idle)) as responses:
        async for response in responses:
            for item in reader.read(response.frame):
                yield await whole_of(connection, session, item) if whole else item


async def whole_of(connection: Connection, session: str, item: AgentEvent) -> AgentEvent:
    if isinstance(item, Delta) or not item.full_bytes:
        return item
    return await read_event(connection, session, item.seq)
