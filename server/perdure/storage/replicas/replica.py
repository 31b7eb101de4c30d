"""One daemon among any number: its place in the database, and its claims on sessions."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Self

import asyncpg

from perdure.storage.commits.takeovers import TAKEOVERS_ISOLATED
from perdure.storage.connection.connecting import Connection
from perdure.storage.database import Database
from perdure.storage.errors import StorageError
from perdure.storage.replicas.heartbeat import Heartbeat
from perdure.storage.replicas.lease import Lease

_VERDICT_POLL_S = 0.02

# A session that is ours under an abandoned ticket was claimed by a statement whose reply nobody got.
# One that is ours in a disowned epoch was dropped without a release.
_CLAIM = f"""
update perdure.sessions set owner = $1, ticket = $2, epoch = nextval('perdure.epochs'), problem = '',
    takeovers = case when owner is null then 0 when owner = $1 then takeovers else takeovers + 1 end,
    lone_deaths = case when owner <> $1 and takeovers >= {TAKEOVERS_ISOLATED} then lone_deaths else 0 end
where key = any(array(
    select key from perdure.sessions
    where wake_at <= now() and agent = any($3::text[])
        and (owner is null or owner <> all(array(select id from perdure.replicas))
             or (owner = $1 and (ticket = any($4::int8[]) or epoch = any($6::int8[]))))
        and case when owner is null then 0 when owner = $1 then takeovers else takeovers + 1 end
            between $7 and coalesce($8, takeovers + 1)
        and tenant <> all($9::text[])
        and exists (select from perdure.replicas where id = $1)
    order by {{order}} limit $5 for no key update skip locked
))
returning tenant, id, epoch, takeovers, lone_deaths
"""
# Only the first follows an index. The others sort all that is due, so they are used only when they matter.
_CLAIM_OLDEST = _CLAIM.format(order="wake_at")
_CLAIM_SUSPECTS = _CLAIM.format(order="takeovers desc, wake_at")
_CLAIM_IN_TURN = _CLAIM.format(order="array_position($10::text[], tenant) nulls first, wake_at")
_LEAVE = """
with released as (update perdure.sessions set owner = null where owner = $1 and wake_at is not null)
delete from perdure.replicas where id = $1
"""
_OWNED_EPOCHS = "select epoch from perdure.sessions where owner = $1 and wake_at is not null"
_OWNER_ADDRESS = """
select address from perdure.replicas
where id = (select owner from perdure.sessions where (tenant, id) = ($1, $2)) and expires_at > now()
"""

_log = logging.getLogger(__name__)


class Replica:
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

    async def claim(
        self,
        agents: Collection[str],
        limit: int,
        takeovers_max: int | None = None,
        *,
        takeovers_min: int = 0,
        barred: Sequence[str] = (),
        served: Sequence[str] = (),
    ) -> list[Lease]:
        """Take up to `limit` due sessions of these agents that nobody alive owns, longest due first.

        Their count of takeovers must then be within the two bounds. With a lower bound, the highest
        count goes first. Tenants that are `barred` get nothing, and those in `served` come after all
        others, in that order.
        """
        sql = _CLAIM_IN_TURN if served else _CLAIM_SUSPECTS if takeovers_min else _CLAIM_OLDEST
        choice = takeovers_min, takeovers_max, barred, *([served] if served else [])

        async def take(connection: Connection) -> list[asyncpg.Record]:
            tickets.append(self.new_ticket())
            abandoned = [*self._abandoned, *tickets[:-1]]
            arguments = tickets[-1], list(agents), abandoned, limit, list(self._disowned), *choice
            return await connection.fetch(sql, self.id, *arguments)

        tickets: list[int] = []  # One for each try.
        try:
            rows = await self.database.run(take)
            tickets.pop()
        finally:
            self._abandoned.extend(tickets)
        return [Lease(self, *row) for row in rows]

    def lease(self, tenant: str, session: str) -> Lease:
        """An unowned lease, through which to send the session commands."""
        return Lease(self, tenant, session)

    async def owner_address(self, tenant: str, session: str) -> str | None:
        """The address of the live replica that owns a session, which may be this one."""
        rows = await self.database.fetch(_OWNER_ADDRESS, tenant, session)
        return rows[0][0] if rows else None

    def new_ticket(self) -> int:
        """A name for one attempt to claim, by which its result can be found if the reply is lost."""
        return next(self._tickets)

    def abandon(self, ticket: int) -> None:
        """Let `claim` take again whatever was claimed under `ticket`, since nobody is running it."""
        self._abandoned.append(ticket)

    def disown(self, lease: Lease) -> None:
        """Let `claim` take a session again that nobody here runs, should it still be this replica's."""
        if lease.epoch is not None:
            self._disowned.append(lease.epoch)

    async def owned_epochs(self) -> set[int]:
        """The epoch of each session that the database says this replica owns."""
        return {row[0] for row in await self.database.fetch(_OWNED_EPOCHS, self.id)}

    def disown_epochs(self, epochs: Iterable[int]) -> None:
        self._disowned.extend(epochs)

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
