"""From commits to viewers. A watched session has one feed on this replica, however many watch it.

Events reach a feed from this replica's own commits, or from the database when another has written.
Deltas reach it from the session if it runs here, and otherwise by relay from its owner.
"""

import asyncio
import contextlib
from collections.abc import Collection, Iterator, Sequence

from google.protobuf.message import DecodeError

from perdure.kernel import Delta, RefusedError
from perdure.kernel.internal import PartialReply
from perdure.server.failures import reported
from perdure.server.sessions.changes import pause
from perdure.server.sessions.hosted import Key
from perdure.server.sessions.runtime import Runtime
from perdure.server.streaming import frames
from perdure.server.streaming.relay import Relay
from perdure.server.streaming.viewer_memory import ViewerMemory
from perdure.server.streaming.viewers import QUEUE_BYTES_MAX, Item, Viewer
from perdure.storage import Database, DatabaseUnavailableError, StorageError
from perdure.storage.commits.projection import WITHIN_A_STEP
from perdure.storage.commits.writes import Commit
from perdure.storage.reads import read_rows
from perdure.storage.replicas.notifier import Notice
from perdure.storage.replicas.positions import Position, positions
from perdure.v1 import events_pb2

_RUN_IS_OPEN_AFTER = {"run_start": True, "steer": True, "done": False, "forked": False}
_ROUTINE = WITHIN_A_STEP | {"message"}


class Feed:
    def __init__(self, key: Key, database: Database) -> None:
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

    def text_so_far(self) -> list[Delta]:
        return self.partial.so_far() if self._last_call_end < self.partial.call_seq <= self.head else []

    def add_events(self, after_seq: int, rows: Sequence[bytes], kinds: Sequence[str]) -> None:
        shown_text = self.partial.call_seq <= self.head
        for seq, kind in enumerate(kinds, after_seq + 1):
            self.run_open = _RUN_IS_OPEN_AFTER.get(kind, self.run_open)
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
        known = self.partial.lengths[type(delta)]
        if delta.call_seq != self.partial.call_seq or not 0 <= known - delta.offset < len(delta.text):
            return
        new = self.partial.add(type(delta), delta.text[known - delta.offset :])
        if self._last_call_end < delta.call_seq <= self.head:
            self._show(Item.of_delta(self.head, new))

    def check_open(self) -> None:
        if self.interrupted:
            raise DatabaseUnavailableError(
                "the database restarted or failed over; reconnect from your cursor"
            )
        if self.deleted:
            raise RefusedError("not_found", f"session {self.key[1]!r} was deleted")

    def close(self, *, interrupted: bool = False) -> None:
        self.deleted, self.interrupted = not interrupted, interrupted
        for viewer in self.viewers:
            viewer.wake()

    def _show(self, item: Item) -> None:
        for viewer in self.viewers:
            viewer.put(item)


class Feeds:
    def __init__(self, runtime: Runtime, relay: Relay, poll_interval_s: float, memory: ViewerMemory) -> None:
        self.memory = memory
        self._runtime = runtime
        self._database = runtime.replica.database
        self._relay = relay
        self._poll_interval_s = poll_interval_s
        self._feeds: dict[Key, Feed] = {}
        self._stale: set[Key] = set()
        self._any_stale = asyncio.Event()
        self._database.on_commit.append(self._on_commit)
        self._database.health.on_new_server.append(self._on_new_server)
        runtime.changes.listen_to_others(self._on_notice)
        runtime.show_delta = self._on_delta

    @property
    def viewers(self) -> list[Viewer]:
        return [viewer for feed in self._feeds.values() for viewer in feed.viewers]

    @contextlib.contextmanager
    def attach(self, key: Key) -> Iterator[Viewer]:
        """Begin to queue what happens in a session, which need not exist yet."""
        feed = self._feeds.get(key)
        if feed is None:
            feed = self._feeds[key] = Feed(key, self._database)
            if session := self._runtime.driven(key):
                for delta in session.partial.so_far():
                    feed.add_delta(delta)
        viewer = Viewer(feed, self.memory)
        feed.viewers.add(viewer)
        try:
            yield viewer
        finally:
            feed.viewers.remove(viewer)
            viewer.close()
            if not feed.viewers and self._feeds.get(key) is feed:
                self.close(key)

    def close(self, key: Key, *, interrupted: bool = False) -> None:
        if feed := self._feeds.pop(key, None):
            feed.close(interrupted=interrupted)
            self._relay.stop_following(key)

    async def refresh(self, keys: Collection[Key]) -> None:
        """Bring feeds up to the database."""
        feeds = [(feed, feed.head) for key in keys if (feed := self._feeds.get(key))]
        found = await positions(self._database, [feed.key for feed, _ in feeds])
        for feed, head_before in feeds:
            position = found.get(feed.key)
            if self._feeds.get(feed.key) is not feed:
                continue
            if position is None or feed.incarnation not in (None, position.incarnation):
                if head_before:
                    self.close(feed.key)
                continue
            if position.head < head_before:
                self.close(feed.key, interrupted=True)
                continue
            feed.incarnation = position.incarnation
            if position.head > feed.head:
                await self._read_up_to(feed, position)
            if feed.run_open and feed.viewers and position.owner_address:
                self._relay.follow(feed.key, position.owner_address, self._on_delta)
            else:
                self._relay.stop_following(feed.key)

    async def keep_fresh(self) -> None:
        loop, poll_at = asyncio.get_running_loop(), 0.0
        while True:
            await pause(self._any_stale, poll_at - loop.time())
            keys, self._stale = self._stale, set()
            if loop.time() >= poll_at:
                keys, poll_at = set(self._feeds), loop.time() + self._poll_interval_s
            with reported("refreshing feeds", StorageError):
                await self.refresh(keys)

    async def _read_up_to(self, feed: Feed, position: Position) -> None:
        after_seq, missing = feed.head, position.head - feed.head
        rows = (
            await read_rows(self._database, *feed.key, after_seq, missing, QUEUE_BYTES_MAX)
            if after_seq
            else []
        )
        if feed.head == after_seq and len(rows) == missing:
            feed.add_events(after_seq, rows, [_kind_of(row) for row in rows])
            feed.run_open = position.run_open
        elif position.head > feed.head:
            feed.skip_to(position)

    def _on_commit(self, commit: Commit) -> None:
        feed = self._feeds.get((commit.tenant, commit.session))
        if feed is None or commit.events[-1].seq <= feed.head:
            return
        after_seq, kinds = commit.events[0].seq - 1, [event.type for event in commit.events]
        if after_seq == feed.head or any(kind in _RUN_IS_OPEN_AFTER for kind in kinds):
            feed.add_events(after_seq, commit.rows, kinds)
        else:
            self._mark_stale(feed.key)

    def _on_new_server(self) -> None:
        for key in list(self._feeds):
            self.close(key, interrupted=True)

    def _on_delta(self, key: Key, delta: Delta) -> None:
        if feed := self._feeds.get(key):
            feed.add_delta(delta)
            if delta.call_seq > feed.head:
                self._mark_stale(key)

    def _on_notice(self, notice: Notice | None) -> None:
        for key in self._feeds if notice is None else [(notice.tenant, notice.session)]:
            if key in self._feeds:
                self._mark_stale(key)

    def _mark_stale(self, key: Key) -> None:
        self._stale.add(key)
        self._any_stale.set()


def _kind_of(row: bytes) -> str:
    try:
        return events_pb2.Event.FromString(row).WhichOneof("kind") or "unknown"
    except DecodeError:  # That is for its viewers to report. This task serves every session's.
        return "unknown"
