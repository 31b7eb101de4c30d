"""Where many sessions stand, in one query: what owners and viewers poll for."""

from collections.abc import Iterable
from typing import NamedTuple

from perdure.storage.database import Database

_POSITIONS = """
select k.tenant, k.id, s.key, s.head, s.running, s.epoch,
    (select address from perdure.replicas r where r.id = s.owner and r.expires_at > now()),
    exists(select from perdure.sessions below where parent <> '' and ancestors @> array[k.id])
from unnest($1::text[], $2::text[]) as k(tenant, id),
    lateral (select * from perdure.sessions s where (s.tenant, s.id) = (k.tenant, k.id) limit 1) s
"""


class Position(NamedTuple):
    """`incarnation` differs between a deleted session and a new one with its id."""

    incarnation: int
    head: int
    run_open: bool
    epoch: int | None
    owner_address: str | None  # Of a live owner.
    may_have_subagents: bool  # They may be those of another tenant's session with the same id.


async def positions(database: Database, keys: Iterable[tuple[str, str]]) -> dict[tuple[str, str], Position]:
    """The position of each (tenant, session) that exists."""
    pairs = list(keys)
    if not pairs:
        return {}
    rows = await database.fetch(_POSITIONS, [key[0] for key in pairs], [key[1] for key in pairs])
    return {(row[0], row[1]): Position(*row[2:]) for row in rows}
