"""A daemon's place in the database, which each of its leases depends on."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Self

from perdure.storage.database import Database
from perdure.storage.errors import StorageError
from perdure.storage.replicas.heartbeat import Heartbeat

_VERDICT_POLL_S = 0.02
_LEAVE = """
with released as (update perdure.sessions set owner = null where owner = $1 and wake_at is not null)
delete from perdure.replicas where id = $1
"""
_OWNED_EPOCHS = "select epoch from perdure.sessions where owner = $1 and wake_at is not null"

_log = logging.getLogger(__name__)


class Membership:
    """A daemon's membership, under an id that is new at each start.

    Others reach it at `address`. `folder_id` names a data folder whose lock the caller holds: an earlier
    replica with the same one must be dead, so its sessions can be claimed at once.

    If others found it expired, it rejoins under a new id and calls `on_lost` on the event loop. Every
    lease that it held is fenced by then. `on_lost_events` is told the tenant, session and seq of an event
    that a lease saw and the database no longer has.
    """

    def __init__(
        self,
        database: Database,
        address: str = "",
        lease_ttl_s: float = 6.0,
        folder_id: str = "",
        *,
        on_lost: Callable[[], object] = lambda: None,
    ) -> None:
        self.database = database
        self.address = address
        self.on_lost = on_lost
        self.on_lost_events: Callable[[str, str, int], object] = lambda tenant, session, seq: None
        self._heartbeat = Heartbeat(database, address, folder_id, lease_ttl_s, self._report_lost)
        self._tickets = itertools.count(1)
        self._abandoned: deque[int] = deque(maxlen=4096)
        self._disowned: deque[int] = deque(maxlen=4096)

    @property
    def id(self) -> int:
        return self._heartbeat.id

    @property
    def valid(self) -> bool:
        """Whether, by the local clock, nobody can have taken this replica's sessions."""
        return time.monotonic() < self._heartbeat.valid_until

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        await self._heartbeat.start()

    async def stop(self) -> None:
        """Leave. The sessions that it still owns stay due, and others can claim them at once."""
        await self._heartbeat.stop()
        try:
            async with self.database.health.guard(writes=True):
                await self.database.fetch(_LEAVE, self.id)
        except StorageError as error:
            _log.warning("Others must wait for this replica's lease to run out: %s", error)

    def new_ticket(self) -> int:
        """A name for one attempt to claim, by which its result can be found if the reply is lost."""
        return next(self._tickets)

    def abandon(self, ticket: int) -> None:
        """Let `claim` take again whatever was claimed under `ticket`, since nobody is running it."""
        self._abandoned.append(ticket)

    def disown(self, *epochs: int | None) -> None:
        """Let `claim` take sessions again that nobody here runs, should they still be this replica's."""
        self._disowned.extend(epoch for epoch in epochs if epoch is not None)

    async def owned_epochs(self) -> set[int]:
        """The epoch of each session that the database says this replica owns."""
        return {row[0] for row in await self.database.fetch(_OWNED_EPOCHS, self.id)}

    async def is_still(self, id: int) -> bool:
        """Whether this replica has kept `id`. If its lease has lapsed, wait for the heartbeat to find out."""
        while self.id == id and not self.valid:
            await asyncio.sleep(_VERDICT_POLL_S)
        return self.id == id

    def _report_lost(self) -> None:
        self._loop.call_soon_threadsafe(self.on_lost)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()
