"""Each tenant's share of the sessions that a replica runs at once.

A tenant may take a slot while it holds fewer than nine times as many as are free. So one busy tenant
gets nine tenths of the slots, several busy tenants tend to equal shares, and some are left for the
next to come. Network switches share their buffers in this way, as "dynamic thresholds".
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

_HELD_PER_FREE_SLOT = 9
_ROUNDS_MIN = 4


class Offer(NamedTuple):
    """Slots that can go to any tenants but the `barred`. Those in `served` come last, in that order."""

    slots: int
    barred: list[str]
    served: list[str]


def share_of(held: int, free: int, capacity: int) -> int:
    """How many of the `free` slots a tenant that has `held` may take."""
    ratio = max(min(_HELD_PER_FREE_SLOT, capacity - 1), 1)  # A small replica keeps one slot free too.
    return max(math.ceil((ratio * free - held) / (ratio + 1)), 0)


def offer(held: Mapping[str, int], free: int, capacity: int) -> Offer:
    shares = {tenant: share_of(count, free, capacity) for tenant, count in held.items() if count}
    served = sorted((tenant for tenant, share in shares.items() if share), key=held.__getitem__)
    # One tenant may take a whole offer, so when many slots come free at once they are dealt in rounds.
    round_size = math.ceil(free / _ROUNDS_MIN)
    slots = min([round_size, share_of(0, free, capacity), *(shares[tenant] for tenant in served)])
    return Offer(slots, [tenant for tenant, share in shares.items() if not share], served)
