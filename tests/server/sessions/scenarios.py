"""Lets many scenarios share one restart, which is the slow part of a crash test."""

import asyncio


async def play(shop, scenarios, *, crash=True):
    """Run async generators side by side. The daemon is killed once all have reached their one `yield`."""
    async with shop.daemon.client() as client:
        players = [scenario(shop, client) for scenario in scenarios]
        await _advance(players)
        if crash:
            await asyncio.to_thread(shop.daemon.restart)
        await _advance(players)


async def _advance(players):
    async def step(player):
        await anext(player, None)

    async with asyncio.TaskGroup() as group:
        for player in players:
            group.create_task(step(player))
