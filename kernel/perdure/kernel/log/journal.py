"""A session's state and the way from it to the log: buffer, commit at a barrier, recover from a lost race.

Recorded events change the state at once, so that a model's message, the verdict on its call and the
call's start can share one commit. Nothing is shown, acknowledged or started before it is committed.

If a command from elsewhere gets into the log first, the state is folded again. What has happened (what a
model said, what a tool returned) is recorded on top of it. Everything else was a decision made on a
state that never was, and is dropped to be made again.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from perdure.kernel.core.fold import apply
from perdure.kernel.core.state import State
from perdure.kernel.events import CommandEvent, Compaction, Event, StoredEvent
from perdure.kernel.interfaces.strategies import Checkpointer, SnapshotCache
from perdure.kernel.log.checkpointer import read_page
from perdure.kernel.log.snapshots import load_state, save_snapshot
from perdure.kernel.types.errors import CheckpointConflictError

_LINGER_S = 0.05  # The longest that an event waits for a barrier.
_SNAPSHOT_EVENTS_MIN = 1_000
_SNAPSHOT_BYTES_PER_EVENT = 150  # Large snapshots are taken less often, so a step's share stays constant.

_set_seq, _set_time = (vars(Event)[name].__set__ for name in ("seq", "time"))


class JournalListener(Protocol):
    def on_committed(self, events: Sequence[StoredEvent], started: float) -> None: ...
    def on_overtaken(self, events: Sequence[StoredEvent], *, dropped: bool) -> None: ...
    def on_failure(self, error: BaseException) -> None: ...


class Journal:
    def __init__(
        self,
        log: Checkpointer,
        session_id: str,
        state: State,
        listener: JournalListener,
        now: Callable[[], float],
        unsnapshotted: int = 0,
    ) -> None:
        self.log = log
        self.next_log = log  # Set it to move the session to another log at its next commit.
        self.state = state
        self.head = state.seq
        self.exclusive = False  # Set while driving, when only commands may come from elsewhere.
        self.failure: BaseException | None = None
        self._session_id = session_id
        self._listener = listener
        self._now = now
        self._loop = asyncio.get_running_loop()
        self._pending: list[StoredEvent] = []
        self._kept: list[bool] = []  # For each of those, whether a conflict leaves it standing.
        self._barriers: list[tuple[int, asyncio.Future[bool]]] = []  # In the order of their seqs.
        self._catching_up: list[asyncio.Future[bool]] = []
        self._due = False
        self._writer: asyncio.Task[None] | None = None
        self._linger: asyncio.TimerHandle | None = None
        self._snapshot_due_at = state.seq - unsnapshotted + _SNAPSHOT_EVENTS_MIN

    @property
    def settled(self) -> bool:
        return not self._pending

    def is_holding(self, *types: str) -> bool:
        """Whether an event of one of these types is recorded and not yet committed."""
        return any(event.type in types for event in self._pending)

    def record(self, event: StoredEvent, *, keep_on_conflict: bool) -> None:
        if event.seq:
            event = replace(event)
        # The event is new and nobody else holds it yet; a copy would double the cost of a step.
        _set_seq(event, self.state.seq + 1)
        _set_time(event, event.time or self._now())
        try:
            apply(self.state, event)
        except Exception as error:
            self.fail(error)  # The state may be half changed.
            raise
        self._pending.append(event)
        self._kept.append(keep_on_conflict)
        if self._linger is None:
            self._linger = self._loop.call_later(_LINGER_S, self.flush)

    def flush(self) -> None:
        """Start committing what is recorded."""
        self._stop_lingering()
        self._due = True
        if self._writer is None and self.failure is None and (self._pending or self._catching_up):
            self._writer = self._loop.create_task(self._write())

    async def barrier(self) -> bool:
        """Wait for what is recorded to be committed. False means that its decisions were dropped."""
        if self.failure is None and not self._pending:
            return True
        passed = self._loop.create_future()
        self._barriers.append((self.state.seq, passed))
        return await self._wait(passed)

    async def commit(self) -> None:
        """Wait until every event that is kept on a conflict is in the log."""
        while not await self.barrier():
            pass

    async def catch_up(self) -> None:
        """Take in what others have appended. Look at the state afterwards: another read may bring it."""
        done = self._loop.create_future()
        self._catching_up.append(done)
        await self._wait(done)

    def catch_up_soon(self) -> None:
        """`catch_up`, for a caller that has heard of an append and does not wait."""
        if self.failure is None and not self._catching_up:
            self._catching_up.append(self._loop.create_future())
            self.flush()

    def fail(self, error: BaseException) -> None:
        """Stop for good. What is not committed is lost, as in a crash."""
        if self.failure:
            return
        self.failure = error
        self._stop_lingering()
        if self._writer and self._writer is not asyncio.current_task():
            self._writer.cancel()
        self._listener.on_failure(error)
        _resolve([future for _, future in self._barriers] + self._catching_up, False)

    async def _wait(self, future: asyncio.Future[bool]) -> bool:
        if self.failure is None:
            self.flush()
            await future
        if self.failure:
            raise self.failure
        return future.result()

    async def _write(self) -> None:
        asked: list[asyncio.Future[bool]] = []
        try:
            while self.failure is None and (self._catching_up or (self._due and self._pending)):
                if self._catching_up:  # Whoever asks from now on needs a later read than this one.
                    asked, self._catching_up = self._catching_up, []
                    await self._absorb()
                    _resolve(asked, True)
                if self.failure is None and self._due and self._pending:
                    await self._append()
        except BaseException as error:
            self.fail(error)
            _resolve(asked, False)
        finally:
            self._writer = None

    async def _append(self) -> None:
        if self.next_log is not self.log:
            await self._move_to(self.next_log)
        self._due = False
        self._stop_lingering()
        batch, started = self._pending.copy(), self._now()
        try:
            await self.log.append(self._session_id, batch, self.head)
        except CheckpointConflictError:
            if not await self._absorb():
                raise  # The log is shorter than it was: the session has been deleted.
            return
        self.head += len(batch)
        del self._pending[: len(batch)], self._kept[: len(batch)]
        self._listener.on_committed(batch, started)
        while self._barriers and self._barriers[0][0] <= self.head:
            _resolve([self._barriers.pop(0)[1]], True)
        if Compaction in map(type, batch):  # Slow to fold, and the state is now small.
            self._snapshot_due_at = _SNAPSHOT_EVENTS_MIN
        if self.head >= self._snapshot_due_at and self.exclusive and not self._pending:
            await self._snapshot()

    async def _absorb(self) -> bool:
        theirs = await self.log.read(self._session_id, self.head)
        if not theirs:
            return False
        if self.exclusive and not all(isinstance(e, CommandEvent) or e.type == "unknown" for e in theirs):
            raise CheckpointConflictError(self._session_id, self.head, theirs[-1].seq)
        if self._pending:
            self.state, _ = await load_state(self.log, self._session_id, self.head)
        for event in theirs:
            apply(self.state, event)
        self.head = self.state.seq
        ours = list(zip(self._pending, self._kept, strict=True))
        self._pending, self._kept = [], []
        for event, keep in ours:
            if keep:
                self.record(event, keep_on_conflict=True)
        lost, self._barriers = self._barriers, []
        self._listener.on_overtaken(theirs, dropped=bool(ours))
        _resolve([future for _, future in lost], False)
        self._due = True
        return True

    async def _move_to(self, log: Checkpointer) -> None:
        copied = await log.head(self._session_id)
        if copied and await self._first_event(log) != await self._first_event(self.log):
            raise CheckpointConflictError(self._session_id, 0, copied)  # Another session has this id there.
        if missing := await self.log.read(self._session_id, copied):
            await log.append(self._session_id, missing, copied)
        self.log = log

    async def _first_event(self, log: Checkpointer) -> Sequence[StoredEvent]:
        return await read_page(log, self._session_id, 0, 1)

    async def _snapshot(self) -> None:
        cached = isinstance(self.log, SnapshotCache) and await save_snapshot(
            self.log, self._session_id, self.state
        )
        self._snapshot_due_at = self.head + max(_SNAPSHOT_EVENTS_MIN, cached // _SNAPSHOT_BYTES_PER_EVENT)

    def _stop_lingering(self) -> None:
        if self._linger:
            self._linger.cancel()
            self._linger = None


def _resolve(futures: Sequence[asyncio.Future[bool]], value: bool) -> None:
    for future in futures:
        if not future.done():
            future.set_result(value)
