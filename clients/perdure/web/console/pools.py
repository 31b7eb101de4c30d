"""The page of pools: their workers, tools and open calls."""

import asyncio
from collections.abc import Iterable, Mapping

from perdure.web.console.live import LivePage, Part

_PARTS = "console/pool_parts.html"
_READ_INTERVAL_S = 1.0


class PoolsPage(LivePage):
    template = "console/pools.html"

    async def load(self) -> None:
        self._pools = await self.client.pools()

    async def follow(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            await asyncio.sleep(_READ_INTERVAL_S)
            shown = self._pools
            await self.load()
            if self._pools != shown:
                self.changed.set()

    def regions(self) -> Mapping[str, Iterable[Part]]:
        cards = [self.part(f"pool-{it.name}", _PARTS, "card", it, self.person) for it in self._pools]
        return {"pools": cards or [self.part("no-pools", _PARTS, "no_pools")]}
