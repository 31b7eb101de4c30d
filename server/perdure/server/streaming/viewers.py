"""A session's feed, and each viewer's place in it. A slow viewer rereads the log, and holds up no run."""

from __future__ import annotations

import asyncio
import sys
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass

from perdure.kernel import AgentError, Delta, RefusedError
from perdure.kernel.internal import IdleTimeout, PartialReply
from perdure.server.sessions.hosted import Key
from perdure.server.streaming import frames
from perdure.server.streaming.pacer import Pacer
from perdure.server.streaming.viewer_memory import FRAME_BYTES_MAX, SMALL_FRAME_BYTES, Account, ViewerMemory
from perdure.storage import Database, DatabaseUnavailableError
from perdure.storage.commits.projection import WITHIN_A_STEP
from perdure.storage.reads import read_rows
from perdure.storage.replicas.positions import Position

RUN_IS_OPEN_AFTER = {"run_start": True, "steer": True, "done": False, "forked": False}
_ROUTINE = WITHIN_A_STEP | {"message"}
QUEUE_BYTES_MAX = FRAME_BYTES_MAX
_ITEM_OVERHEAD_BYTES = 100
_PAGE_BYTES_PER_EVENT = 500  # Postgres measures each event that is asked for, so a small page asks for few.
_LAGGING_ITEMS = 8
_ROUTINE_GAP_S = 0.1  # A frame costs about as much as a commit, so a fast session's commits share frames.


class LostEventsError(AgentError):
    """A viewer has been shown events that the log no longer has."""


@dataclass(slots=True)
class Item:
    """Part of a frame, for a viewer whose cursor is `after_seq`. A `delta` does not move the cursor.

    `routine` events come from the middle of a step, and nobody is waiting to act on them.
    """

    after_seq: int
    last_seq: int
    part: bytes
    routine: bool = False
    delta: Delta | None = None

    @staticmethod
    def of_delta(head: int, delta: Delta) -> Item:
        return Item(head, head, frames.delta_part(delta), False, delta)


class Feed:
    def __init__(self, key: Key, database: Database, pacer: Pacer | None = None) -> None:
        self.key = key
        self.database = database
        self.viewers: set[Viewer] = set()
        self.head = 0  # Always the end of a commit, and `run_open` is as of it.
        self.run_open = False
        self.deleted = False
        self.interrupted = False  # What it has shown may not be in the log, which its viewers must check.
        self.incarnation: int | None = None
        self.subagents_seen = asyncio.Event()
        self.partial = PartialReply()
        self._last_call_end = 0
        self.pacer = pacer or Pacer()

    def text_so_far(self) -> list[Delta]:
        return self.partial.so_far() if self._last_call_end < self.partial.call_seq <= self.head else []

    def add_events(self, after_seq: int, rows: Sequence[bytes], kinds: Sequence[str]) -> None:
        shown_text = self.partial.call_seq <= self.head
        for seq, kind in enumerate(kinds, after_seq + 1):
            self.run_open = RUN_IS_OPEN_AFTER.get(kind, self.run_open)
            if kind == "model_call_end":
                self._last_call_end = seq
            elif kind == "subagent_started":
                self.subagents_seen.set()
        self.head = after_seq + len(rows)
        self._show(Item(after_seq, self.head, frames.events_part(rows), _ROUTINE.issuperset(kinds)))
        for delta in () if shown_text else self.text_so_far():
            self._show(Item.of_delta(self.head, delta))

    def skip_to(self, position: Position) -> None:
        """Move on without the events between, which viewers then read for themselves."""
        self.head, self.run_open = position.head, position.run_open
        if self.partial.call_seq < self.head and not self.run_open:
            self.partial = PartialReply()
        for viewer in self.viewers:
            viewer.fall_behind()

    def add_delta(self, delta: Delta) -> None:
        """Show what is new in a delta, but never before its call's start or after its end."""
        if delta.call_seq > self.partial.call_seq:
            self.partial = PartialReply(delta.call_seq)
        seen = self.partial.lengths[type(delta)] - delta.offset
        if delta.call_seq != self.partial.call_seq or not 0 <= seen < len(delta.text):
            return
        if seen:
            delta = type(delta)(delta.text[seen:], delta.call_seq, delta.offset + seen)
        self.partial.keep(type(delta), delta.text)
        if self._last_call_end < delta.call_seq <= self.head:
            item = Item.of_delta(self.head, delta)
            for viewer in self.viewers:
                viewer.put(item)
            self.pacer.call(self._wake_viewers)

    def check_open(self) -> None:
        if self.interrupted:
            raise DatabaseUnavailableError(
                "the database restarted or failed over; reconnect from your cursor"
            )
        if self.deleted:
            raise RefusedError("not_found", f"session {self.key[1]!r} was deleted")

    def close(self, *, interrupted: bool = False) -> None:
        self.deleted, self.interrupted = not interrupted, interrupted
        self._wake_viewers()

    def _wake_viewers(self) -> None:
        for viewer in self.viewers:
            viewer.wake()

    def _show(self, item: Item) -> None:
        for viewer in self.viewers:
            viewer.put(item)
            if not (item.routine and viewer.is_gathering):
                viewer.wake()


class Viewer:
    def __init__(self, feed: Feed, memory: ViewerMemory | None = None) -> None:
        self.feed = feed
        self.until_idle = False
        self.is_run_due: Callable[[int], Awaitable[bool]] | None = None  # If so at a seq, it is not idle.
        self.cursor: int | None = None  # The last event that its client has taken.
        self._queue: deque[Item] = deque()
        self._queued_bytes = 0
        self._frame_bytes = 0  # Of the frame that is being read from the log, or sent.
        self._account = Account(memory or ViewerMemory(sys.maxsize), feed.key[0])
        self._next_bytes = 0  # Of a page that was dropped for lack of room.
        self._behind = False
        self._latest: dict[str, bytes] = {}
        self.is_gathering = False  # It sent events a moment ago, so routine ones need not wake it.
        self._woken = False
        self._loop = asyncio.get_running_loop()
        self._alarm: asyncio.Future[None] | None = None
        self._timeout = IdleTimeout(0)

    def put(self, item: Item) -> None:
        if not self._behind:
            self._queue.append(item)
            self._queued_bytes += len(item.part) + _ITEM_OVERHEAD_BYTES
            if self._queued_bytes > SMALL_FRAME_BYTES:
                if self._queued_bytes > self._account.frame_bytes_max:
                    self.fall_behind()
                self._hold(self._frame_bytes)

    def put_latest(self, name: str, part: bytes) -> None:
        """Queue something that stands apart from the log, in place of the last of its name."""
        self._latest[name] = part
        self.wake()

    def fall_behind(self) -> None:
        self._queue.clear()
        self._queued_bytes, self._behind = 0, True
        self._hold(self._frame_bytes)
        self.wake()

    def close(self) -> None:
        self._queue.clear()
        self._queued_bytes = 0
        self._hold(0)
        self._timeout.close()

    def wake(self) -> None:
        self._woken = True
        if self._alarm and not self._alarm.done():
            self._alarm.set_result(None)

    async def parts(self, cursor: int, heartbeat_s: float) -> AsyncGenerator[bytes, None]:
        """Each event after `cursor` once and in order, deltas between them, and b"" as a heartbeat."""
        feed, run_due_at = self.feed, -1
        if not self._queue or self._queue[0].after_seq != cursor:
            self.fall_behind()
        while True:
            self.cursor, all_sent = cursor, not (self._queue or self._latest)
            part = b""  # The last one has been sent.
            if self._frame_bytes or self._account.held:
                self._hold(0)
            feed.check_open()
            if self._behind and cursor < feed.head:
                cursor, part = await self._read_page(cursor)
                if part:
                    yield part
                while not await self._account.wait_for_room(self._next_bytes, heartbeat_s):
                    yield b""
            elif self._behind:
                self._behind = False
                self._queue.extend([Item.of_delta(cursor, delta) for delta in feed.text_so_far()])
            elif all_sent and self.until_idle and not feed.run_open and feed.head > run_due_at:
                run_due_at = feed.head
                if not (self.is_run_due and await self.is_run_due(run_due_at)):
                    return
            elif self.is_gathering:
                await self._sleep(_ROUTINE_GAP_S)
                self.is_gathering = False
            elif self._queue:
                cursor, part = self._take(cursor)
                self.is_gathering = cursor != self.cursor and not (self._queue or self._latest)
                self._woken = False
                if len(part) > SMALL_FRAME_BYTES or self._account.held:
                    self._hold(len(part))
                if part:
                    yield part
            elif self._latest:
                yield self._latest.popitem()[1]
            elif not await self._sleep(heartbeat_s):
                yield b""

    async def _read_page(self, cursor: int) -> tuple[int, bytes]:
        """The next frame from the log and the cursor after it, or nothing if there is no room for it."""
        feed, bytes_max = self.feed, self._account.frame_bytes_max
        self._hold(bytes_max)
        count = min(feed.head - cursor, bytes_max // _PAGE_BYTES_PER_EVENT)
        rows = await read_rows(feed.database, *feed.key, cursor, count, bytes_max)
        feed.check_open()  # The rows may be another server's.
        feed.deleted |= not rows
        part = frames.events_part(rows)
        self._next_bytes = 0 if self._account.has_room_for(len(part)) else len(part)
        self._hold(len(part) - self._next_bytes)
        return (cursor, b"") if self._next_bytes else (cursor + len(rows), part)

    def _hold(self, frame_bytes: int) -> None:
        self._frame_bytes = frame_bytes
        self._account.hold(frame_bytes + self._queued_bytes)

    async def _sleep(self, timeout_s: float) -> bool:
        """Return whether it was woken."""
        if not self._woken:
            self._alarm, self._timeout.seconds = self._loop.create_future(), timeout_s
            try:
                with self._timeout:
                    await self._alarm
            except TimeoutError:
                pass
        woken, self._woken = self._woken, False
        return woken

    def _take(self, cursor: int) -> tuple[int, bytes]:
        """All the events that are next in line, and the text after them: one frame's worth."""
        parts = []
        while self._queue:
            item = self._pop()
            if item.after_seq != cursor:
                self.fall_behind()
                break
            if item.delta:
                joins = len(self._queue) >= (1 if self.feed.pacer.is_busy else _LAGGING_ITEMS)
                parts.append(self._with_the_rest(item.delta, cursor) if joins else item.part)
                break
            parts.append(item.part)
            cursor = item.last_seq
        return cursor, b"".join(parts)

    def _with_the_rest(self, first: Delta, cursor: int) -> bytes:
        """Join the deltas that have queued up behind one, so that they share its frame."""
        texts, end = [first.text], first.offset + len(first.text)
        while self._queue and (delta := self._queue[0].delta) and self._queue[0].after_seq == cursor:
            if (delta.type, delta.call_seq, delta.offset) != (first.type, first.call_seq, end):
                break
            self._pop()
            texts.append(delta.text)
            end += len(delta.text)
        return frames.delta_part(type(first)("".join(texts), first.call_seq, first.offset))

    def _pop(self) -> Item:
        item = self._queue.popleft()
        self._queued_bytes = max(self._queued_bytes - len(item.part) - _ITEM_OVERHEAD_BYTES, 0)
        return item
