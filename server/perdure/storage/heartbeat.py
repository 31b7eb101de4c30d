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

from perdure.storage.connections import Line, storage_error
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
_RENEW = f"""
with reaped as (
    delete from perdure.replicas where id in (
        select id from perdure.replicas where $3 and id <> $1 and {_EXPIRED.format(ttl_s="$2")}
        for update skip locked
    )
)
update perdure.replicas set expires_at = now() + make_interval(secs => $2) where id = $1 returning id
"""
_TRUSTED_SHARE = 0.9  # Of the lease. The rest allows for clocks that run at different rates.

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
        self._thread: threading.Thread | None = None
        self._cancel: Callable[[], object] = lambda: None

    async def start(self) -> None:
        began = time.monotonic()
        retires_its_folder = bool(self._identity[1])
        self.id = (await self._database.fetch(_JOIN, *self._identity, retires_its_folder))[0][0]
        self.valid_until = began + self._ttl_s * _TRUSTED_SHARE
        loop = asyncio.new_event_loop()
        beating = loop.create_task(self._beat())
        self._cancel = lambda: loop.call_soon_threadsafe(beating.cancel)

        def run() -> None:
            with contextlib.closing(loop):
                loop.run_until_complete(asyncio.wait([beating]))

        self._thread = threading.Thread(target=run, name="perdure-heartbeat", daemon=True)
        self._thread.start()

    async def stop(self) -> None:
        if thread := self._thread:
            self._thread = None
            self._cancel()
            await asyncio.to_thread(thread.join)
        self.valid_until = 0.0

    async def _beat(self) -> None:
        with contextlib.closing(Line(self._database.target)) as line:
            reap_from = 0.0
            failing = False
            while True:
                await asyncio.sleep(min(self._ttl_s / 5, 1.0))
                began = time.monotonic()
                if failing or began > self.valid_until:
                    # What kept us away may have kept the others away too. Give them time to renew.
                    reap_from = began + self._ttl_s
                try:
                    async with asyncio.timeout(max(self._ttl_s / 2, 2.0)):
                        await self._renew(line, reap=began > reap_from)
                except Exception as error:
                    if not failing:
                        _log.warning("The heartbeat failed: %s", storage_error(error, self._database.target))
                    failing = True
                else:
                    failing = False
                    self.valid_until = began + self._ttl_s * _TRUSTED_SHARE
                self._database.reachable = not failing

    async def _renew(self, line: Line, *, reap: bool) -> None:
        if await line.fetch(_RENEW, self.id, self._ttl_s, reap):
            return
        self.valid_until = 0.0
        _log.warning("Other replicas took this one for dead. It rejoins without its sessions.")
        self._on_lost()  # First, so that it cannot be taken to mean a claim made under the new id.
        self.id = (await line.fetch(_JOIN, *self._identity, False))[0][0]
