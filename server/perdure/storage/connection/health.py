"""What this process knows of its database's health. Every job reports here, and everything follows it.

- While any job's last try has failed or is stalled, readiness fails. The cause is logged and counted.
- Once that has lasted `OUTAGE_S`, commands are turned away with the cause.
- If the cause is that the primary is out of reach, so is every other call, and streams end.
- When Postgres has restarted or failed over, what is held in memory is checked against it.
"""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from perdure.storage.connection.faults import is_out_of_reach, storage_error
from perdure.storage.errors import DatabaseUnavailableError

OUTAGE_S = 3.0
_REPEAT_WARNING_AFTER_S = 30.0
_CUT_OFF = "this daemon cannot reach its database; try again, on any replica"

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Problem:
    cause: str
    out_of_reach: bool
    first_seen: float
    last_seen: float
    forgotten_at: float


class Health:
    """Jobs may report from any thread. Listeners are called on the event loop that made it."""

    def __init__(self, place: str, server: datetime) -> None:
        self.on_error: list[Callable[[str], object]] = []  # Takes the job's name.
        self.on_new_server: list[Callable[[], object]] = []
        self.generation = 0  # A connection from an earlier one is not used again.
        self.server_changes = 0
        self.server_changed_at = 0.0  # Unix time.
        self._place = place
        self._server = server
        self._problems: dict[str, _Problem] = {}
        self._warned_at: dict[tuple[str, str], float] = {}
        self._owes_good_news = False
        self._guarded: dict[asyncio.Timeout, bool] = {}
        self._lock = threading.RLock()
        self._loop = asyncio.get_running_loop()

    @property
    def problem(self) -> str:
        """Why the database cannot be relied on just now, or empty if it can."""
        return next((problem.cause for problem in self._current()), "")

    @property
    def out_of_reach(self) -> bool:
        return any(problem.out_of_reach for problem in self._current())

    def out_of_reach_for_s(self, since: float) -> float:
        """For how long, after the monotonic time `since`, some job has kept failing to reach the primary."""
        spans = (p.last_seen - max(p.first_seen, since) for p in self._current() if p.out_of_reach)
        return max(spans, default=0.0)

    def failed(self, job: str, error: Exception, *, stands_for_s: float = math.inf) -> None:
        """The database is unhealthy until `job` works again, or for as long as this failure stands."""
        cause, now = str(storage_error(error, self._place)), time.monotonic()
        with self._lock:
            earlier = self._problems.get(job)
            first_seen = earlier.first_seen if earlier and now < earlier.forgotten_at else now
            self._problems[job] = _Problem(cause, is_out_of_reach(error), first_seen, now, now + stands_for_s)
            self._owes_good_news |= self._report(job, error, "The database is unhealthy")
        self._on_loop(self._end_guarded)
        if first_seen == now:
            self._on_loop(self._loop.call_later, OUTAGE_S + 0.01, self._end_guarded)

    def worked(self, job: str) -> None:
        if job in self._problems:
            with self._lock:
                if (passed := self._problems.pop(job, None)) and passed.out_of_reach:
                    # A new connection works, so a failure that nobody is trying again stands no longer.
                    self._problems = {j: p for j, p in self._problems.items() if p.forgotten_at == math.inf}
                if self._owes_good_news and not self._current():
                    self._owes_good_news = False
                    _log.info("The database works again.")

    def note(self, job: str, error: Exception) -> None:
        """Count and log an error that does not make the database unhealthy."""
        self._report(job, error, "A database error")

    def distrust_connections(self) -> None:
        """One connection has gone silent or leads to a standby, so the others are likely to as well."""
        with self._lock:
            self.generation += 1

    def reached(self, server: datetime) -> tuple[int, int]:
        """Take note of which server has answered. Return `generation` and `server_changes` as of that."""
        with self._lock:
            if server != self._server:
                self._server, self.server_changed_at = server, time.time()
                self.generation += 1
                self.server_changes += 1
                _log.warning("The database has restarted or failed over. Checking for lost commits.")
                self._on_loop(tell, self.on_new_server)
            return self.generation, self.server_changes

    @contextlib.asynccontextmanager
    async def guard(self, *, writes: bool = False) -> AsyncIterator[None]:
        """Refuse or interrupt the block with `DatabaseUnavailableError`, rather than wait out an outage."""
        if self._problems and (reason := self._reason_to_end(writes)):
            raise DatabaseUnavailableError(reason)
        try:
            async with asyncio.timeout(None) as scope:
                self._guarded[scope] = writes
                try:
                    yield
                finally:
                    del self._guarded[scope]
        except TimeoutError:
            if not scope.expired():
                raise
            raise DatabaseUnavailableError(self._reason_to_end(writes) or _CUT_OFF) from None

    def _report(self, job: str, error: Exception, heading: str) -> bool:
        """Return whether it was logged, which it is not if it just has been."""
        self._on_loop(tell, self.on_error, job)
        cause, now = str(storage_error(error, self._place)), time.monotonic()
        with self._lock:
            self._warned_at = {
                c: at for c, at in self._warned_at.items() if now < at + _REPEAT_WARNING_AFTER_S
            }
            if (heading, cause) in self._warned_at:
                return False
            self._warned_at[heading, cause] = now
        _log.warning("%s (%s): %s", heading, job, cause)
        return True

    def _current(self) -> list[_Problem]:
        with self._lock:
            return [each for each in self._problems.values() if time.monotonic() < each.forgotten_at]

    def _reason_to_end(self, writes: bool) -> str:
        lasting = [each for each in self._current() if time.monotonic() >= each.first_seen + OUTAGE_S]
        if any(problem.out_of_reach for problem in lasting):
            return _CUT_OFF  # The cause names the database, and the caller may be a stranger.
        return f"{lasting[0].cause}; try again with the same command id" if lasting and writes else ""

    def _end_guarded(self) -> None:
        ends = {writes: self._reason_to_end(writes) for writes in (False, True)}
        for scope, writes in self._guarded.items():
            if ends[writes] and not scope.expired():
                scope.reschedule(0)

    def _on_loop(self, callback: Callable[..., object], *arguments: Any) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(callback, *arguments)


def tell(listeners: Iterable[Callable[..., object]], *news: Any) -> None:
    """Call each listener. One that fails keeps the news from no other."""
    for listener in listeners:
        try:
            listener(*news)
        except Exception:
            _log.exception("A listener to the database failed.")
