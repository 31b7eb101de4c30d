"""The page of pools: their workers, tools and open calls."""

from collections.abc import Iterable, Mapping

from perdure.web.console.live import Part, PolledPage

_PARTS = "console/pool_parts.html"


class PoolsPage(PolledPage):
    template = "console/pools.html"

    async def load(self) -> None:
        self._pools = await self.client.pools()

    def regions(self) -> Mapping[str, Iterable[Part]]:
        cards = [self.part(f"pool-{it.name}", _PARTS, "card", it, self.person) for it in self._pools]
        return {"pools": cards or [self.part("no-pools", _PARTS, "no_pools")]}
