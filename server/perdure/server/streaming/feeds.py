"""From commits to viewers. A watched session has one feed on this replica, however many watch it.

Events reach a feed from this replica's own commits, or from the database when another has written.
Deltas reach it from the session if it runs here, and otherwise by relay from its owner.
"""

import contextlib
from collections.abc import Collection, Iterator

from google.protobuf.message import DecodeError

from perdure.kernel import Delta
from perdure.server.failures import reported
from perdure.server.hints import Hints
from perdure.server.sessions.hosted import Key
from perdure.server.sessions.runtime import Runtime
from perdure.server.streaming.pacer import Pacer
from perdure.server.streaming.relay import Relay
from perdure.server.streaming.viewer_memory import ViewerMemory
from perdure.server.streaming.viewers import QUEUE_BYTES_MAX, RUN_IS_OPEN_AFTER, Feed, Viewer
from perdure.storage import StorageError
from perdure.storage.commits.writes import Commit
from perdure.storage.reads import read_rows
from perdure.storage.replicas.notifier import Notice
from perdure.storage.replicas.positions import Position, positions
from perdure.v1 import events_pb2


class Feeds:
    def __init__(self, runtime: Runtime, relay: Relay, poll_interval_s: float, memory: ViewerMemory) -> None:
        self.memory = memory
        self._runtime = runtime
        self._database = runtime.replica.database
        self._relay = relay
        self._feeds: dict[Key, Feed] = {}
        self._pacer = Pacer()
        self._stale: Hints[Key] = Hints(poll_interval_s)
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
            feed = self._feeds[key] = Feed(key, self._database, self._pacer)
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
            if position.may_have_subagents:  # The feed may have skipped the event that started them.
                feed.subagents_seen.set()
            if position.head > feed.head:
                await self._read_up_to(feed, position)
            if feed.run_open and feed.viewers and position.owner_address:
                self._relay.follow(feed.key, position.owner_address, self._on_delta)
            else:
                self._relay.stop_following(feed.key)

    def refresh_soon(self, key: Key) -> None:
        self._stale.add(key)

    async def keep_fresh(self) -> None:
        while True:
            stale = await self._stale.take()
            with reported("refreshing feeds", StorageError):
                await self.refresh(self._feeds if stale is None else stale)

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
        if after_seq == feed.head or any(kind in RUN_IS_OPEN_AFTER for kind in kinds):
            feed.add_events(after_seq, commit.rows, kinds)
        else:
            self._stale.add(feed.key)

    def _on_new_server(self) -> None:
        for key in list(self._feeds):
            self.close(key, interrupted=True)

    def _on_delta(self, key: Key, delta: Delta) -> None:
        if feed := self._feeds.get(key):
            feed.add_delta(delta)
            if delta.call_seq > feed.head:
                self._stale.add(key)

    def _on_notice(self, notice: Notice | None) -> None:
        for key in self._feeds if notice is None else [(notice.tenant, notice.session)]:
            if key in self._feeds:
                self._stale.add(key)


def _kind_of(row: bytes) -> str:
    try:
        return events_pb2.Event.FromString(row).WhichOneof("kind") or "unknown"
    except DecodeError:  # That is for its viewers to report. This task serves every session's.
        return "unknown"
