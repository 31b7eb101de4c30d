"""Group commit: whatever queued while the last statement ran goes into the next. There is no timer."""

import asyncio
import contextlib
import contextvars
import json
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeAlias

from perdure.kernel.events import StoredEvent
from perdure.storage.append_statement import STEP_STATEMENT, append_statement
from perdure.storage.connections import Line, Target, back_off, storage_error, will_pass
from perdure.storage.errors import DatabaseUnavailableError, StorageError
from perdure.storage.writes import Commit, Outcome, Verdict, Write

CommitListener: TypeAlias = Callable[[Commit], object]
BatchListener: TypeAlias = Callable[[int, int, float], object]
"""Takes the number of sessions and of events in a statement, and the seconds that it took."""

BATCH_WRITES_MAX = 256
BATCH_BYTES_MAX = 4 * 1024 * 1024

_ROWS_AT = """
select body from perdure.events
where tenant = $1 and session_key = (select key from perdure.sessions where (tenant, id) = ($1, $2))
    and seq between $3 and $4
order by seq
"""

# Left to itself, Postgres would plan a statement anew each time, which costs more than running it. The one
# plan may be made while the tables are small, so it must look rows up one by one.
_PLAN_ONCE = "set plan_cache_mode = force_generic_plan; set enable_hashjoin = off; set enable_mergejoin = off"

_log = logging.getLogger(__name__)
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class Committer:
    """Carries every write of one process to the database, through any fault that passes."""

    def __init__(self, target: Target, patience_s: float | None) -> None:
        self.on_commit: list[CommitListener] = []
        self.on_batch: list[BatchListener] = []
        self.failures = 0  # In a row, while writes are waiting.
        self._target = target
        self._patience_s = math.inf if patience_s is None else patience_s
        self._line = Line(target, direct_setup=_PLAN_ONCE)
        self._queue: deque[Write] = deque()  # Each has a caller that waits, which bounds it.
        self._closed = False
        self._flusher: asyncio.Task[None] | None = _start(self._warm_up_and_flush())

    def submit(self, write: Write) -> asyncio.Future[Outcome]:
        """Queue a write. Cancelling the future withdraws it, unless it has been sent already."""
        write.outcome = asyncio.get_running_loop().create_future()
        write.deadline = time.monotonic() + self._patience_s
        self._enqueue(write)
        return write.outcome

    async def close(self) -> None:
        """Finish the writes that can be finished at once, and fail the rest."""
        self._closed = True
        if flusher := self._flusher:
            await asyncio.wait([flusher], timeout=0 if self.failures else 5)
            flusher.cancel()
            await asyncio.wait([flusher])
        while self._queue:
            self._enqueue(self._queue.popleft())
        self._line.close()

    def _enqueue(self, write: Write) -> None:
        if self._closed:
            _fail(write, StorageError("the connection to the database has been closed"))
            return
        self._queue.append(write)
        if self._flusher is None:
            self._flusher = _start(self._flush())

    async def _warm_up_and_flush(self) -> None:
        """Connect and plan a step's statement while the first session is still being read."""
        with contextlib.suppress(Exception):  # The first write will meet the same fault, and report it.
            await self._line.fetch(STEP_STATEMENT, "[]", [], [], [], [])
        await self._flush()

    async def _flush(self) -> None:
        try:
            while batch := self._take_batch():
                try:
                    await self._commit(batch)
                except asyncio.CancelledError:
                    self._queue.extend(batch)
                    raise
                except Exception as error:
                    await self._recover(batch, error)
        finally:
            self._flusher, self.failures = None, 0

    def _take_batch(self) -> list[Write]:
        batch: dict[tuple[str, str], Write] = {}
        later: list[Write] = []
        size_bytes = 0
        while self._queue and len(batch) < BATCH_WRITES_MAX and size_bytes < BATCH_BYTES_MAX:
            write = self._queue.popleft()
            if write.outcome.done():
                continue
            if (write.tenant, write.session) in batch or (write.alone and batch):
                later.append(write)
                continue
            batch[write.tenant, write.session] = write
            size_bytes += write.size_bytes
            if write.alone:
                break
        self._queue.extendleft(reversed(later))
        return list(batch.values())

    async def _commit(self, batch: list[Write]) -> None:
        events: list[StoredEvent] = []
        rows: list[bytes] = []
        wholes: list[bytes | None] = []
        parts: set[str] = set()
        for n, write in enumerate(batch):
            write.fields["n"], write.fields["shift"] = n, len(rows) - (write.head or 0)
            events += write.events
            rows += write.rows
            wholes += write.wholes
            parts |= write.parts
        only_steps, began = all(write.is_step for write in batch), time.perf_counter()
        verdicts = await self._line.fetch(
            STEP_STATEMENT if only_steps else append_statement(frozenset(parts)),
            _to_json([write.fields for write in batch]),
            [event.type for event in events],
            [event.time for event in events],
            rows,
            wholes if "bodies" in parts else [],
        )
        _tell(self.on_batch, len(batch), len(events), time.perf_counter() - began)
        if self.failures:
            _log.info("The database takes writes again.")
            self.failures = 0
        if len(verdicts) < len(batch):
            self._judge_again(batch, {n for n, *_ in verdicts})
        for n, verdict, head, claim in verdicts:
            write = batch[n]
            if verdict == "busy":
                self._retry_later(write)
                continue
            landed = verdict == "ok" or (write.unclear and await self._has_landed(write))
            if landed and write.rows:
                commit = Commit(write.tenant, write.session, write.events, write.rows, write.change)
                _tell(self.on_commit, commit)
            if not write.outcome.done():
                # An owner must learn that it is fenced even if its events are in: it would go on to act.
                settled: Verdict = "fenced" if verdict == "fenced" else "ok" if landed else "conflict"
                write.outcome.set_result(Outcome(settled, head, claim))

    def _judge_again(self, batch: list[Write], made: set[int]) -> None:
        for n, write in reversed(list(enumerate(batch))):
            if n not in made:
                write.is_step = False
                self._queue.appendleft(write)

    async def _has_landed(self, write: Write) -> bool:
        if not write.events:
            return False
        span = write.events[0].seq, write.events[-1].seq
        found = await self._line.fetch(_ROWS_AT, write.tenant, write.session, *span)
        return [row[0] for row in found] == write.rows

    def _retry_later(self, write: Write) -> None:
        if time.monotonic() > write.deadline:
            held = f"another transaction keeps session {write.session!r} locked"
            _fail(write, DatabaseUnavailableError(held))
            return
        write.times_busy += 1
        asyncio.get_running_loop().call_later(min(0.001 * write.times_busy, 0.1), self._enqueue, write)

    async def _recover(self, batch: list[Write], error: Exception) -> None:
        passing = will_pass(error)
        for write in batch:
            write.unclear |= passing
            write.alone |= not passing
        if not passing and len(batch) == 1:
            _fail(batch[0], storage_error(error, self._target))
        self._queue.extendleft(reversed(batch))
        if not passing:
            return
        if not self.failures:
            _log.warning("Writes wait for the database: %s", storage_error(error, self._target))
        self.failures += 1
        now = time.monotonic()
        for write in self._queue:
            if now > write.deadline:
                _fail(write, storage_error(error, self._target))
        await back_off(self.failures)


def _start(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    # The task serves every session, so it must not inherit the first one's span.
    return asyncio.create_task(work, context=contextvars.Context())


def _fail(write: Write, error: StorageError) -> None:
    if not write.outcome.done():
        write.outcome.set_exception(error)


def _tell(listeners: Sequence[Callable[..., object]], *news: Any) -> None:
    for listener in listeners:
        try:
            listener(*news)
        except Exception:
            _log.exception("A commit listener failed.")
