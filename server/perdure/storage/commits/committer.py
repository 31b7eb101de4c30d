"""Group commit: whatever queued while the last statement ran goes into the next. There is no timer.

A write that is large, or that has timed out, goes apart from the rest on a connection from the pool, so
that one which can never succeed holds up no ordinary write.
"""

import asyncio
import contextvars
import math
import secrets
import time
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import asyncpg
from pydantic_core import to_json

from perdure.kernel import Custom
from perdure.storage import errors
from perdure.storage.commits.append_statement import append_statement, step_statement
from perdure.storage.commits.writes import Commit, Outcome, Write, prepare_write
from perdure.storage.connection import faults
from perdure.storage.connection.connecting import SILENCE_S, Connection
from perdure.storage.connection.health import tell
from perdure.storage.connection.pool import Line, Pool

CommitListener: TypeAlias = Callable[[Commit], object]
BatchListener: TypeAlias = Callable[[int, int, float], object]
"""Takes the number of sessions and of events in a statement, and the seconds that it took."""

BATCH_WRITES_MAX = 256
BATCH_BYTES_MAX = 4 * 1024 * 1024
_STRIKES_MAX = 3
_TIMES_BUSY_UNREMARKED = 100  # About five seconds.
_UPLOAD_BYTES_PER_S = 5_000_000  # A slower link is taken for silent at first, and then given longer.
_DOUBLINGS_MAX = 5

_ROWS_AT = """
select body from perdure.events
where tenant = $1 and session_key = (select key from perdure.sessions where (tenant, id) = ($1, $2))
    and seq between $3 and $4
order by seq
"""
_WAITING_FOR_STANDBY = "select from pg_stat_activity where wait_event = 'SyncRep'"
_NO_WRITES: tuple[object, ...] = ("[]", [], [])

# Left to itself, Postgres would plan a statement anew each time, which costs more than running it. The one
# plan may be made while the tables are small, so it must look rows up one by one.
_PLAN_ONCE = "set plan_cache_mode = force_generic_plan; set enable_hashjoin = off; set enable_mergejoin = off"


@dataclass(slots=True, eq=False)
class _Queue:
    job: str
    writes: deque[Write] = field(default_factory=deque)  # Each has a caller that waits, which bounds it.
    flusher: asyncio.Task[None] | None = None
    failures: int = 0  # In a row, while writes are waiting.


class Committer:
    """Carries every write of one process to the database, through any transient fault."""

    def __init__(self, pool: Pool, patience_s: float | None) -> None:
        self.on_commit: list[CommitListener] = []
        self.on_batch: list[BatchListener] = []
        self._pool = pool
        self._health = pool.health
        self._patience_s = math.inf if patience_s is None else patience_s
        self._shared, self._apart = _Queue("commits"), _Queue("large commits")
        self._line = Line(pool, self._shared.job, direct_setup=_PLAN_ONCE)
        self._closed = False
        self._loop = asyncio.get_running_loop()
        self._shared.flusher = _start(self._warm_up_and_flush())

    @property
    def failures(self) -> int:
        return self._shared.failures + self._apart.failures

    def submit(self, write: Write) -> asyncio.Future[Outcome]:
        """Queue a write. Cancelling the future withdraws it, unless it has been sent already."""
        write.outcome = self._loop.create_future()
        write.deadline = time.monotonic() + self._patience_s
        self._enqueue(write)
        return write.outcome

    async def close(self) -> None:
        """Finish the writes that can be finished at once, and fail the rest."""
        self._closed = True
        if flushers := [queue.flusher for queue in (self._shared, self._apart) if queue.flusher]:
            await asyncio.wait(flushers, timeout=0 if self._health.problem else 5)
            for flusher in flushers:
                flusher.cancel()
            await asyncio.wait(flushers)
        for queue in (self._shared, self._apart):
            while queue.writes:
                self._enqueue(queue.writes.popleft())
        self._line.close()

    def _enqueue(self, write: Write) -> None:
        if self._closed:
            _fail(write, errors.StorageError("the connection to the database has been closed"))
            return
        goes_apart = write.strikes or write.size_bytes > BATCH_BYTES_MAX
        queue = self._apart if goes_apart else self._shared
        write.alone |= bool(goes_apart)
        queue.writes.append(write)
        if queue.flusher is None:
            queue.flusher = _start(self._flush(queue))

    async def _warm_up_and_flush(self) -> None:
        """Connect and plan a step's statement while the first session is still being read."""
        try:
            await self._line.fetch(step_statement(), *_NO_WRITES)
        except Exception as error:  # The first write will try again.
            self._health.note(self._shared.job, error)
        await self._flush(self._shared)

    async def _flush(self, queue: _Queue) -> None:
        send = self._send_on_line if queue is self._shared else self._send_on_pool
        try:
            while batch := _take_batch(queue.writes):
                try:
                    try:
                        await send(queue, batch)
                    except Exception as error:
                        await self._recover(queue, batch, error)
                    else:
                        queue.failures = 0
                        self._health.worked(queue.job)
                except asyncio.CancelledError:
                    queue.writes.extend(batch)
                    raise
        finally:
            queue.flusher, queue.failures = None, 0
            self._health.worked(queue.job)

    async def _send_on_line(self, queue: _Queue, batch: list[Write]) -> None:
        try:
            await self._commit(await self._line.open(), queue, batch)
        except BaseException as error:
            self._line.close(error)
            raise

    async def _send_on_pool(self, queue: _Queue, batch: list[Write]) -> None:
        async with self._pool.connection() as connection:
            try:
                await self._commit(connection, queue, batch)
            except asyncio.CancelledError:
                connection.terminate()  # Before asyncpg can cancel a commit that waits for a standby.
                raise

    async def _commit(self, connection: Connection, queue: _Queue, batch: list[Write]) -> None:
        for write in [each for each in batch if each.server_changes not in (None, connection.server_changes)]:
            batch.remove(write)
            _settle(write, Outcome("new server", 0, None))
        rows: list[bytes] = []
        wholes: list[bytes | None] = []
        parts: set[str] = set()
        size_bytes = times_silent = 0
        for n, write in enumerate(batch):
            write.fields["n"], write.fields["shift"] = n, len(rows) - (write.head or 0)
            rows += write.rows
            wholes += write.wholes or [None] * len(write.rows)
            parts |= write.parts
            size_bytes += write.size_bytes
            times_silent = max(times_silent, write.times_silent)
        if not batch:
            return
        doublings = min(times_silent, _DOUBLINGS_MAX)
        connection.silence_s = (SILENCE_S + size_bytes / _UPLOAD_BYTES_PER_S) * 2**doublings
        only_steps, began = all(write.is_step for write in batch), time.perf_counter()
        verdicts = await connection.fetch(
            (step_statement if only_steps else append_statement)(frozenset(parts)),
            to_json([write.fields for write in batch]).decode(),
            rows,
            wholes if "bodies" in parts else [],
        )
        tell(self.on_batch, len(batch), len(rows), time.perf_counter() - began)
        if len(verdicts) < len(batch):
            _judge_again(queue.writes, batch, {n for n, *_ in verdicts})
        doubtful = []
        for n, verdict, head, claim in verdicts:
            write = batch[n]
            if verdict == "busy":
                self._retry_later(write)
            elif verdict != "ok" and write.unclear and write.events:
                doubtful.append((write, Outcome(verdict, head, claim)))
            else:
                self._conclude(write, Outcome(verdict, head, claim), landed=verdict == "ok")
        batch[:] = [write for write, _ in doubtful]  # All that is left to try again, should a look fail.
        for write, outcome in doubtful:
            span = write.events[0].seq, write.events[-1].seq
            found = await connection.fetch(_ROWS_AT, write.tenant, write.session, *span)
            self._conclude(write, outcome, landed=[row[0] for row in found] == write.rows)

    def _conclude(self, write: Write, outcome: Outcome, *, landed: bool) -> None:
        if landed and write.rows and self.on_commit:
            tell(self.on_commit, Commit(write.tenant, write.session, write.events, write.rows, write.change))
        # An owner must learn that it is fenced even if its events are in: it would go on to act.
        _settle(
            write, outcome._replace(verdict="ok") if landed and outcome.verdict == "conflict" else outcome
        )

    def _retry_later(self, write: Write) -> None:
        held = errors.DatabaseUnavailableError(f"another transaction keeps session {write.session!r} locked")
        if time.monotonic() > write.deadline:
            _fail(write, held)
            return
        write.times_busy += 1
        if write.times_busy == _TIMES_BUSY_UNREMARKED:
            self._health.note(self._shared.job, held)
        self._loop.call_later(min(0.001 * write.times_busy, 0.1), self._enqueue, write)

    async def _recover(self, queue: _Queue, batch: list[Write], error: Exception) -> None:
        transient, too_much = faults.is_transient(error), faults.asked_too_much(error)
        rolled_back = not transient or (too_much and isinstance(error, asyncpg.PostgresError))
        for write in batch:
            write.unclear |= not rolled_back
            write.times_silent += isinstance(error, errors.SilentConnectionError)
        # A pooler or a backend may answer a message that is too large for it by hanging up.
        hung_up = queue is self._apart and isinstance(
            error, asyncpg.PostgresConnectionError | ConnectionError
        )
        if not transient or ((too_much or hung_up) and await self._takes_other_writes(batch)):
            self._health.note(queue.job, error)
            self._health.worked(queue.job)
            return self._single_out(queue, batch, error)
        if queue is self._apart and await self._may_need_longer(batch[0], error):
            self._health.note(queue.job, error)
            self._health.worked(queue.job)
        else:
            self._health.failed(queue.job, error)
        queue.failures += 1
        queue.writes.extendleft(reversed(batch))
        now = time.monotonic()
        for write in queue.writes:
            if now > write.deadline:
                _fail(write, faults.storage_error(error, self._pool.target))
        await faults.back_off(queue.failures)

    async def _may_need_longer(self, write: Write, error: Exception) -> bool:
        """Whether a write that got no reply may only be too large for a slow link, which is no outage."""
        gets_longer = isinstance(error, errors.SilentConnectionError) and write.times_silent <= _DOUBLINGS_MAX
        return gets_longer and await self._takes_other_writes([write])

    async def _takes_other_writes(self, batch: list[Write]) -> bool:
        """Whether the same statement can store one small event. If not, the fault is no write's own.

        The trial is rolled back, so it cannot show by itself that commits wait for a standby.
        """
        parts = frozenset(part for write in batch for part in write.parts)
        trial = prepare_write(batch[0].tenant, secrets.token_hex(), 0, [Custom("trial")])
        fields = to_json([trial.fields | {"n": 0, "shift": 0}]).decode()
        try:
            async with self._pool.connection() as connection:
                await connection.execute("begin")  # After an error the pool closes it, which rolls back too.
                await connection.fetch(append_statement(parts), fields, trial.rows, trial.wholes)
                await connection.execute("rollback")
                return not await connection.fetch(_WAITING_FOR_STANDBY)
        except (*faults.DRIVER_ERRORS, errors.StorageError):
            return False  # The caller reports its own error, which says the same.

    def _single_out(self, queue: _Queue, batch: list[Write], error: Exception) -> None:
        """One of these writes is to blame. Find out which, and give up on it if it can never succeed."""
        write = batch[0]
        if len(batch) > 1:
            for write in sorted(batch, key=lambda write: -write.size_bytes):
                write.alone = True
                queue.writes.appendleft(write)
        elif not faults.is_transient(error):
            _fail(write, faults.storage_error(error, self._pool.target))
        elif (strikes := write.strikes + 1) < _STRIKES_MAX:
            write.strikes = strikes
            self._loop.call_later(0.2 * strikes, self._enqueue, write)
        else:
            problem = (
                f"the database takes other writes, but failed {strikes} times to store "
                f"{write.size_bytes:,} bytes for session {write.session!r}: {faults.cause_of(error)}"
            )
            _fail(
                write,
                (errors.DatabaseUnavailableError if write.unclear else errors.WriteTooLargeError)(problem),
            )


def _take_batch(writes: deque[Write]) -> list[Write]:
    batch: dict[tuple[str, str], Write] = {}
    later: list[Write] = []
    size_bytes = 0
    while writes and len(batch) < BATCH_WRITES_MAX and size_bytes < BATCH_BYTES_MAX:
        write = writes.popleft()
        if write.outcome.done():
            continue
        if (write.tenant, write.session) in batch or (write.alone and batch):
            later.append(write)
            continue
        batch[write.tenant, write.session] = write
        size_bytes += write.size_bytes
        if write.alone:
            break
    writes.extendleft(reversed(later))
    return list(batch.values())


def _judge_again(writes: deque[Write], batch: list[Write], made: set[int]) -> None:
    for n, write in reversed(list(enumerate(batch))):
        if n not in made:
            write.is_step = False
            writes.appendleft(write)


def _start(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    # The task serves every session, so it must not inherit the first one's span.
    return asyncio.create_task(work, context=contextvars.Context())


def _settle(write: Write, outcome: Outcome) -> None:
    if not write.outcome.done():
        write.outcome.set_result(outcome)


def _fail(write: Write, error: errors.StorageError) -> None:
    if not write.outcome.done():
        write.outcome.set_exception(error)
