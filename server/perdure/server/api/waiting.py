"""When a stream ends: once its run can only wait, and not while a signal is about to start one."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncGenerator

from perdure.kernel import State, SubagentStarted, WaitStarted
from perdure.kernel.internal import holding_up, state_at
from perdure.server.failures import reported
from perdure.server.hints import Hints
from perdure.server.sessions.changes import Changes
from perdure.server.sessions.hosted import Key
from perdure.server.streaming import frames
from perdure.server.streaming.feeds import Feeds
from perdure.server.streaming.inbox import take_batch
from perdure.server.streaming.viewers import Viewer
from perdure.storage import Database, PostgresCheckpointer, StorageError
from perdure.storage.queries.requests import RequestFilter, is_anything_pending, pending_requests
from perdure.storage.reads import read_latest
from perdure.storage.replicas.notifier import Notice
from perdure.v1 import events_pb2, runs_pb2, sessions_pb2
from perdure.wire import to_proto

_GAP_S = 0.05  # Between two looks, each of which may fold a log.


async def is_woken_by_signal(database: Database, key: Key, seq: int) -> bool:
    """Whether a signal is about to start a run at `seq`. Only a signal since the last run costs a fold."""
    latest = await read_latest(database, *key, ("signal_received", "done"), seq, 1)
    if not latest or latest[0].type == "done":
        return False
    state = await state_at(PostgresCheckpointer(database, key[0]), key[1], seq)
    return any(signal.wakes for signal in state.signals.values())


class UntilWaiting:
    """The last frame says what the run waits for. It goes by the log, so every replica says the same."""

    def __init__(self, viewer: Viewer, feeds: Feeds, changes: Changes, poll_s: float) -> None:
        self._viewer, self._feeds, self._changes, self._poll_s = viewer, feeds, changes, poll_s
        self._database, (self._tenant, self._session) = viewer.feed.database, viewer.feed.key
        self._is_pending = False
        self._last_part: bytes | None = None
        self._seq = 0  # Of the state that `_last_part` describes.

    async def cut(self, parts: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
        """The viewer's `parts`, up to where the run can only wait."""
        with self._changes.collect(self._tenant, self._matters, self._poll_s) as hints:
            looking = asyncio.create_task(self._keep_looking(hints))
            looking.add_done_callback(lambda _: self._viewer.put_latest("waiting", b""))
            try:
                async with contextlib.aclosing(parts):
                    async for part in parts:
                        if looking.done():
                            looking.result()
                        if part is not self._last_part:
                            yield part
                        elif self._viewer.cursor == self._seq:
                            yield part
                            return
                        if self._is_pending:  # The end of a call beside a wait sends no notice.
                            hints.wake()
            finally:
                looking.cancel()

    def _matters(self, notice: Notice) -> bool:
        is_subagents = notice.requests_changed and notice.session.startswith("sub-")
        return notice.session == self._session or is_subagents

    async def _keep_looking(self, hints: Hints[str]) -> None:
        while True:
            await hints.take()
            with reported("looking for a run's waits", StorageError):
                self._is_pending = await is_anything_pending(self._database, self._tenant, self._session)
                if self._is_pending:
                    await self._look()
            await asyncio.sleep(_GAP_S)

    async def _look(self) -> None:
        log = PostgresCheckpointer(self._database, self._tenant)
        states: list[State] = []
        unread = [self._session]
        while unread:
            states.append(state := await state_at(log, unread.pop()))
            if not (held := holding_up(state, time.time())):
                return
            unread += [it.payload.session for it in held if isinstance(it.payload, SubagentStarted)]
        page = await pending_requests(self._database, self._tenant, RequestFilter(session=self._session))
        asked, listed = {id for state in states for id in state.requests}, {it.id for it in page.items}
        if asked - listed and not page.next_page_token:  # One has been answered meanwhile.
            return
        requests, run = take_batch(deque(page.items)), states[0].run
        waiting = runs_pb2.Waiting(
            requests=requests,
            has_more=bool(page.next_page_token) or len(requests) < len(page.items),
            waits=[wait for state in states for wait in _timed_waits(state)],
            usage=to_proto(run.usage, events_pb2.Usage) if run else None,
        )
        await self._feeds.refresh([self._viewer.feed.key])
        self._seq = states[0].seq
        self._last_part = frames.field(runs_pb2.Frame.WAITING_FIELD_NUMBER, waiting.SerializeToString())
        self._viewer.put_latest("waiting", self._last_part)


def _timed_waits(state: State) -> list[sessions_pb2.SessionWait]:
    return [
        sessions_pb2.SessionWait(
            kind=it.kind, name=it.name, topic=it.topic, since=it.time, deadline=wait.deadline
        )
        for wait in state.waits.values()
        if isinstance(it := wait.payload, WaitStarted)
    ]
