"""A replica's sign of life, on a thread and a connection of its own so that no tool can hold it up.

A replica is alive for as long as it has a row. It keeps moving the row's expiry on, by the database's
clock, and deletes the expired rows of others. Renewing and deleting lock the same row, so a replica is
never both renewed and taken over. One that was away, but that nobody deleted, has lost nothing.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable

from perdure.storage.connection.faults import is_transient
from perdure.storage.connection.health import OUTAGE_S
from perdure.storage.connection.pool import Line
from perdure.storage.connection.watchdog import END_ORPHANS
from perdure.storage.database import Database

# Nobody could renew while Postgres was down, so after its start everyone gets a lease's time to.
_EXPIRED = "expires_at < now() and pg_postmaster_start_time() < now() - make_interval(secs => {ttl_s})"
_JOIN = f"""
with retired as (
    delete from perdure.replicas where ({_EXPIRED.format(ttl_s="$3")}) or (folder_id = $2 and $4)
)
insert into perdure.replicas (address, folder_id, expires_at)
values ($1, $2, now() + make_interval(secs => $3)) returning id
"""
# A failover that loses a replica's row may give its id to another, so the rest of the row must match too.
_RENEW = f"""
with reaped as (
    delete from perdure.replicas where id in (
        select id from perdure.replicas where $3 and id <> $1 and {_EXPIRED.format(ttl_s="$2")}
        for update skip locked
    )
)
update perdure.replicas set expires_at = now() + make_interval(secs => $2)
where (id, address, folder_id) = ($1, $4, $5) returning pg_postmaster_start_time()
"""
_TRUSTED_SHARE = 0.9  # Of the lease. The rest allows for clocks that run at different rates.
_GIVE_UP_AFTER_S = 2 * OUTAGE_S
_JOB = "heartbeat"

_log = logging.getLogger(__name__)


class Heartbeat:
    """Keeps a replica's row. If the row is gone, it calls `on_lost` on its thread and makes a new one."""

    def __init__(
        self, database: Database, address: str, folder_id: str, ttl_s: float, on_lost: Callable[[], object]
    ) -> None:
        self.id = 0
        self.valid_until = 0.0  # By the monotonic clock.
        self._database = database
        self._identity = address, folder_id, ttl_s
        self._ttl_s = ttl_s
        self._on_lost = on_lost
        self._may_end_orphans = True
        self._thread: threading.Thread | None = None
        self._cancel: Callable[[], object] = lambda: None

    async def start(self) -> None:
        began = time.monotonic()
        retires_its_folder = bool(self._identity[1])
        self.id = (await self._database.fetch(_JOIN, *self._identity, retires_its_folder))[0][0]
        self.valid_until = began + self._ttl_s * _TRUSTED_SHARE
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        loop = runner.get_loop()
        beating = loop.create_task(self._beat())
        self._cancel = lambda: loop.call_soon_threadsafe(beating.cancel)

        def run() -> None:
            with runner:
                runner.run(asyncio.wait([beating]))

        self._thread = threading.Thread(target=run, name="perdure-heartbeat", daemon=True)
        self._thread.start()

    async def stop(self) -> None:
        if thread := self._thread:
            self._thread = None
            self._cancel()
            await asyncio.to_thread(thread.join)
        self.valid_until = 0.0

    async def _beat(self) -> None:
        health = self._database.health
        with contextlib.closing(Line(self._database.pool, _JOB)) as line:
            reap_from, failures, working_since = 0.0, 0, time.monotonic()
            while True:
                await asyncio.sleep(0 if failures == 1 else min(self._ttl_s / 5, 1.0))
                began = time.monotonic()
                if failures or began > self.valid_until:
                    # What kept us away may have kept the others away too. Give them time to renew.
                    reap_from = began + self._ttl_s
                if not failures and health.out_of_reach_for_s(working_since) > _GIVE_UP_AFTER_S:
                    continue  # Only this connection works, so the sessions are better off with another.
                try:
                    await self._end_orphans(line)
                    await self._renew(line, reap=began > reap_from)
                except Exception as error:
                    health.failed(_JOB, error)
                    failures += 1
                else:
                    health.worked(_JOB)
                    failures, working_since = 0, time.monotonic() if failures else working_since
                    self.valid_until = began + self._ttl_s * _TRUSTED_SHARE

    async def _end_orphans(self, line: Line) -> None:
        """Their locks would keep sessions from being claimed, and a dead replica's row from being deleted."""
        try:
            ended = await line.fetch(END_ORPHANS) if self._may_end_orphans else []
        except Exception as error:
            if is_transient(error):
                raise
            self._may_end_orphans = False
            _log.warning("This replica cannot end backends that a partition leaves in mid-commit: %s", error)
        else:
            if ended:
                _log.warning("Ended %d backends whose clients had vanished in mid-commit.", len(ended))

    async def _renew(self, line: Line, *, reap: bool) -> None:
        if rows := await line.fetch(_RENEW, self.id, self._ttl_s, reap, *self._identity[:2]):
            if self._database.target.pooled:  # It can change servers under an open connection.
                self._database.health.reached(rows[0][0])
            return
        self.valid_until = 0.0
        _log.warning("Other replicas took this one for dead. It rejoins without its sessions.")
        self._on_lost()  # First, so that it cannot be taken to mean a claim made under the new id.
        self.id = (await line.fetch(_JOIN, *self._identity, False))[0][0]
