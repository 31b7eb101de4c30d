"""Telling a slow statement from a dead connection, by asking Postgres on another one.

A timeout alone cannot tell them apart. And a commit that waits for a synchronous standby must be left to
wait: cancelled, it would be visible though the standby lacks it, and abandoned, it would keep its backend.
"""

import asyncio
import time

import asyncpg

from perdure.storage.connection.connecting import SILENCE_S, STATEMENT_TIMEOUT_S, Connection, Target
from perdure.storage.connection.faults import DRIVER_ERRORS, is_out_of_reach
from perdure.storage.connection.health import Health
from perdure.storage.errors import (
    SilentConnectionError,
    SlowStatementError,
    StorageError,
    TooManyConnectionsError,
)

_OURS = "usename = session_user and datname = current_database() and pid <> pg_backend_pid()"
# Behind a pooler the backend is not known, so any that has been at work for long enough may be the one.
_ACTIVITY = f"""
select state, wait_event_type, wait_event from pg_stat_activity
where {_OURS} and coalesce(pid = $1, state = 'active' and query_start < now() - make_interval(secs => $2))
order by wait_event = 'SyncRep' is true desc, wait_event_type = 'Client' is true limit 1
"""
_END_BACKEND = f"""
select pg_terminate_backend(pid) from pg_stat_activity
where {_OURS} and pid = $1 and wait_event is distinct from 'SyncRep'
"""
# A statement that has run, and whose client vanished before the last bytes that commit it. It keeps its
# locks, and before Postgres 17 no timeout applies to it. Ending it rolls it back.
END_ORPHANS = f"""
select pg_terminate_backend(pid) from pg_stat_activity a
where {_OURS} and state = 'active' and wait_event_type = 'Client' and backend_xid is not null
    and query_start < now() - interval '{SILENCE_S} s' and query not ilike 'copy%'
    and (select true from pg_locks l join pg_class c on c.oid = l.relation
         where l.pid = a.pid and c.relnamespace = 'perdure'::regnamespace limit 1)
"""
_ASK_AGAIN_S = 2.0
_LAST_CHANCE_S = 0.2  # The reply may be on its way.
_WAITS = {"SyncRep": "commits wait for a synchronous standby", "Lock": "a statement waits for a lock"}


class Watchdog:
    """Drops a connection whose statement will get no reply. A long wait counts as a failure of `job`."""

    def __init__(self, target: Target, health: Health, job: str = "") -> None:
        self._target = target
        self._health = health
        self._job = job

    async def __call__(self, watched: Connection) -> None:
        began = time.monotonic() - watched.silence_s
        while not watched.is_closed():
            try:
                await self._ask(watched, began)
            except (*DRIVER_ERRORS, StorageError) as error:
                if is_out_of_reach(error) and not isinstance(error, TooManyConnectionsError):
                    await self._drop_as_silent(watched)
                else:  # There is no telling, so the statement gets all of its time.
                    self._health.note("watchdog", error)
                    self._wait_or_drop(watched, began, "")
            if not watched.is_closed():
                await asyncio.sleep(_ASK_AGAIN_S)

    async def _ask(self, watched: Connection, began: float) -> None:
        other = await self._target.connect(SILENCE_S, SILENCE_S)
        try:
            if other.server != watched.server and not watched.behind_pooler:
                return await self._drop_as_silent(watched)
            pid = None if watched.behind_pooler else watched.get_server_pid()
            activity = await other.fetchrow(_ACTIVITY, pid, (time.monotonic() - began) / 2)
            if _waits_for_us(activity, time.monotonic() - began, watched.silence_s):
                await self._drop_as_silent(watched)
            elif activity:
                wait = "SyncRep" if activity["wait_event"] == "SyncRep" else activity["wait_event_type"]
                self._wait_or_drop(watched, began, wait)
                if wait == "Lock":
                    await other.fetch(END_ORPHANS)
            if watched.is_closed():
                await other.fetch(_END_BACKEND, pid)
        finally:
            other.terminate()

    def _wait_or_drop(self, watched: Connection, began: float, wait: str) -> None:
        at = f"the database at {self._target}"
        if wait != "SyncRep" and time.monotonic() > began + STATEMENT_TIMEOUT_S:
            watched.drop(SlowStatementError(f"{at} took over {STATEMENT_TIMEOUT_S:g} s for one statement"))
        elif self._job and not watched.is_closed():
            cause = _WAITS.get(wait, "a statement has not finished")
            self._health.failed(self._job, SlowStatementError(f"{at} is stalled: {cause}"))

    async def _drop_as_silent(self, watched: Connection) -> None:
        await asyncio.sleep(_LAST_CHANCE_S)
        if not watched.is_closed():
            self._health.distrust_connections()
            watched.drop(SilentConnectionError(f"a connection to the database at {self._target} went silent"))


def _waits_for_us(activity: asyncpg.Record | None, waited_s: float, silence_s: float) -> bool:
    if activity is None:
        return True
    if activity["wait_event"] == "ClientWrite":  # A large reply may be on its way.
        return waited_s > 3 * silence_s
    return bool(activity["wait_event_type"] == "Client")
