"""One daemon among any number, and its claims on sessions."""

from collections.abc import Collection, Sequence

import asyncpg

from perdure.storage.commits.takeovers import TAKEOVERS_ISOLATED
from perdure.storage.connection.connecting import Connection
from perdure.storage.replicas.lease import Lease
from perdure.storage.replicas.membership import Membership

_TAKEOVERS = "case when owner is null then 0 when owner = $1 then takeovers else takeovers + 1 end"
# A session that is ours under an abandoned ticket was claimed by a statement whose reply nobody got.
# One that is ours in a disowned epoch was dropped without a release.
_CLAIM = f"""
update perdure.sessions set owner = $1, ticket = $2, epoch = nextval('perdure.epochs'), problem = '',
    takeovers = {_TAKEOVERS},
    lone_deaths = case when owner <> $1 and takeovers >= {TAKEOVERS_ISOLATED} then lone_deaths else 0 end
where key = any(array(
    select key from perdure.sessions
    where wake_at <= now() and agent = any($3::text[])
        and (owner is null or owner <> all(array(select id from perdure.replicas))
             or (owner = $1 and (ticket = any($4::int8[]) or epoch = any($6::int8[]))))
        and {_TAKEOVERS} between $7 and coalesce($8, takeovers + 1)
        and tenant <> all($9::text[]) and ($10 or waits = '{{{{}}}}')
        and exists (select from perdure.replicas where id = $1)
    order by {{order}} limit $5 for no key update skip locked
))
returning tenant, id, epoch, takeovers, lone_deaths, waits <> '{{{{}}}}'
"""
# Only the first follows an index. The others sort all that is due, so they are used only when they matter.
_CLAIM_OLDEST = _CLAIM.format(order="wake_at")
_CLAIM_CRASH_LOOPING = _CLAIM.format(order="takeovers desc, wake_at")
_CLAIM_IN_TURN = _CLAIM.format(order="array_position($11::text[], tenant) nulls first, wake_at")
_NEXT_DUE = (
    "select extract(epoch from min(wake_at) - now())::float8 from perdure.sessions where wake_at > now()"
)
_OWNER_ADDRESS = """
select address from perdure.replicas
where id = (select owner from perdure.sessions where (tenant, id) = ($1, $2)) and expires_at > now()
"""


class Replica(Membership):
    async def claim(
        self,
        agents: Collection[str],
        limit: int,
        takeovers_max: int | None = None,
        *,
        takeovers_min: int = 0,
        barred: Sequence[str] = (),
        served: Sequence[str] = (),
        sleepers: bool = True,
    ) -> list[Lease]:
        """Take up to `limit` due sessions of these agents that nobody alive owns, longest due first.

        Their count of takeovers must then be within the two bounds. With a lower bound, the highest
        count goes first. Tenants that are `barred` get nothing, and those in `served` come after all
        others, in that order. Without `sleepers`, those that wait for a time or a signal are left.
        """
        sql = _CLAIM_IN_TURN if served else _CLAIM_CRASH_LOOPING if takeovers_min else _CLAIM_OLDEST
        choice = takeovers_min, takeovers_max, barred, sleepers, *([served] if served else [])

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

    async def next_due_in_s(self) -> float | None:
        """How long it is, by the database's clock, until the next session falls due."""
        seconds: float | None = (await self.database.fetch(_NEXT_DUE))[0][0]
        return seconds

    def lease(self, tenant: str, session: str) -> Lease:
        """An unowned lease, through which to send the session commands."""
        return Lease(self, tenant, session)

    async def owner_address(self, tenant: str, session: str) -> str | None:
        """The address of the live replica that owns a session, which may be this one."""
        rows = await self.database.fetch(_OWNER_ADDRESS, tenant, session)
        return rows[0][0] if rows else None
