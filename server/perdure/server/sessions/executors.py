"""Noticing executors that have gone, and ending the calls that they leave behind."""

import asyncio
import time

from perdure.kernel import RefusedError
from perdure.kernel.internal import ExpelExecutor
from perdure.machine.logs import get_logger
from perdure.server.config import ServerConfig
from perdure.server.failures import reported
from perdure.server.sessions.runtime import Runtime
from perdure.storage import StorageError
from perdure.storage.queries import executors, offers

_BATCH = 200

log = get_logger()


async def keep_watching_executors(runtime: Runtime, settings: ServerConfig) -> None:
    database, ttl_s = runtime.replica.database, settings.lease_ttl_s
    looked_at = expel_from = 0.0
    while True:
        if runtime.agents.have_remote_tools or runtime.agents.pools.has_had_executors:
            with reported("watching executors", StorageError):
                await runtime.agents.pools.refresh(database)
                # What kept this replica away may have kept their heartbeats away too.
                if (now := time.monotonic()) - looked_at > settings.poll_interval_s + ttl_s / 4:
                    expel_from = now + ttl_s
                for tenant, pool, name in (
                    await executors.expel_silent(database, ttl_s) if now > expel_from else ()
                ):
                    if pool:
                        log.warning("a worker has gone silent", tenant=tenant, pool=pool, worker=name)
                        await executors.relist_tools(database, tenant, pool)
                for tenant, session, id, claim in await offers.stranded(database, _BATCH):
                    with reported("ending a stranded call", RefusedError):
                        await runtime.submit((tenant, session), ExpelExecutor(id, claim))
                looked_at = time.monotonic()
        await asyncio.sleep(settings.poll_interval_s)
