"""Readings of each pool of workers."""

import time
from collections import Counter, defaultdict

from perdure.server.agents import Agents
from perdure.storage import Database
from perdure.storage.queries.executors import list_workers
from perdure.storage.queries.offers import backlogs

POOL_GAUGES = {
    "perdure.cluster.pool.workers": ("{worker}", "Workers that are connected."),
    "perdure.cluster.pool.workers.mismatched": ("{worker}", "Those with another version of a listed tool."),
    "perdure.cluster.pool.calls.waiting": ("{call}", "Calls that no worker has claimed."),
    "perdure.cluster.pool.calls.running": ("{call}", "Calls that a worker has claimed."),
    "perdure.cluster.pool.oldest_waiting": ("s", "How long the oldest unclaimed call has waited."),
    "perdure.cluster.pool.oldest_running": ("s", "How long ago the oldest claimed call was offered."),
}


async def read_pools(database: Database, agents: Agents) -> dict[str, dict[str, float]]:
    """Each gauge by pool, over all tenants. Only the config's pools count, as tenants can make up others."""
    if not (pools := agents.pool_names()):
        return {}
    workers, now = await list_workers(database), time.time()
    connected = Counter(worker.pool for worker in workers)
    mismatched = Counter(worker.pool for worker in workers if worker.mismatched)
    by_pool = defaultdict(list)
    for backlog in await backlogs(database):
        by_pool[backlog.pool].append(backlog)
    readings = {
        pool: (
            connected[pool],
            mismatched[pool],
            sum(it.waiting for it in by_pool[pool]),
            sum(it.running for it in by_pool[pool]),
            max((now - (it.oldest_waiting_at or now) for it in by_pool[pool]), default=0.0),
            max((now - (it.oldest_running_at or now) for it in by_pool[pool]), default=0.0),
        )
        for pool in pools
    }
    return {name: {pool: readings[pool][index] for pool in pools} for index, name in enumerate(POOL_GAUGES)}
