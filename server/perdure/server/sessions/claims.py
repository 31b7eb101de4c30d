"""Finding work: claiming the sessions that are due, and following what other replicas write to ours."""

import asyncio
import math
from typing import Any

from perdure.machine.logs import get_logger
from perdure.server.access import DEFAULT_TENANT
from perdure.server.failures import reported
from perdure.server.sessions.runtime import Runtime
from perdure.storage import StorageError
from perdure.storage.commits.takeovers import TAKEOVERS_TRUSTED
from perdure.storage.queries.hosting import announce_agents
from perdure.storage.queries.tokens import has_other_tenants
from perdure.storage.replicas.lease import Lease
from perdure.storage.replicas.notifier import Notice
from perdure.storage.replicas.positions import positions

_CLAIM_BATCH = 100
_WAKING_BATCH = 20  # While sleepers are being woken.
_BUSY_LOOP_S = 0.002
_GIVE_WAY_S_MAX = 0.1
_CLAIM_PAUSE_S = 0.02  # Others' notices prompt a claim at most this often.
_PROBE_POLL_S = 0.1
_EMPTYING_S = 10.0  # How long to wait for other sessions' tools to end, so that one session can run alone.

log = get_logger()


class Claimer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._replica = runtime.replica
        self._slots = runtime.slots
        self._crash_loops = runtime.slots.crash_loops
        self._probes_due = False
        self._announced: tuple[int, tuple[str, ...]] | None = None
        runtime.changes.listen_to_others(self._on_notice)

    async def keep_claiming(self) -> None:
        slots, crash_loops = self._slots, self._crash_loops
        while True:
            wait_s = _PROBE_POLL_S if crash_loops.is_probing else math.inf
            polling, has_more = await self._runtime.work.take(wait_s) is None, False
            with reported("claiming sessions", StorageError):
                await self._announce_agents()
                slots.ran_out = False
                self._probes_due |= polling or crash_loops.is_probing
                if polling and not slots.shared:
                    slots.shared |= await has_other_tenants(self._replica.database, DEFAULT_TENANT)
                if polling or self._runtime.work.has_rung:
                    await self._set_alarm()
                await self._claim_crash_looping()
                while (has_more := await self._claim_trusted()) and not slots.woken:
                    pass
                if has_more:
                    self._runtime.work.wake()
                if polling:
                    await self._poll_owned()
            await (_give_way() if has_more else asyncio.sleep(_CLAIM_PAUSE_S))

    async def _set_alarm(self) -> None:
        """Before a claim, so that whatever this leaves out is due by the time of that."""
        self._runtime.work.has_rung = False
        if (seconds := await self._replica.next_due_in_s()) is not None:
            self._runtime.work.wake_in(seconds)

    async def _announce_agents(self) -> None:
        """After a start, a reload, or joining again under a new id."""
        if (current := (self._replica.id, self._runtime.agents.names)) != self._announced:
            await announce_agents(self._replica.database, *current)
            self._announced = current

    async def _claim_crash_looping(self) -> None:
        """They go first, while a daemon that has just restarted has nothing else to run."""
        await self._crash_loops.end_probes()
        if self._probes_due and self._slots.free() > 0:
            for count, takeovers_min, takeovers_max in self._crash_loops.free_slots():
                await self._claim(count, takeovers_max, takeovers_min=takeovers_min)
            self._probes_due = False

    async def _claim_trusted(self) -> bool:
        count, barred, served = self._slots.offer()
        count = min(count, _WAKING_BATCH if self._slots.woken else _CLAIM_BATCH)
        # Once sleepers have had their share, a run that is queued behind them may still have a slot.
        if sleepers := (room := self._slots.free_for_sleepers()) > 0:
            count = min(count, room)
        return await self._claim(count, TAKEOVERS_TRUSTED, barred=barred, served=served, sleepers=sleepers)

    async def _claim(self, count: int, takeovers_max: int | None, **choice: Any) -> bool:
        """Claim up to `count` sessions, as the slots allow, and return whether there may be more."""
        if (wanted := min(self._slots.free(), count)) <= 0:
            return False
        self._slots.being_claimed = wanted
        try:
            leases = await self._replica.claim(self._runtime.agents.names, wanted, takeovers_max, **choice)
        finally:
            self._slots.being_claimed = 0
        for lease in leases:
            self._crash_loops.add(lease)
            self._runtime.adopt(lease, self._isolate if self._crash_loops.isolated is lease else None)
        return wanted == len(leases)

    async def _isolate(self, lease: Lease) -> None:
        """Hand the other sessions over, so that this one runs alone."""
        log.warning("running a session alone", tenant=lease.tenant, session=lease.session)
        self._runtime.review_hand_overs()
        deadline = asyncio.get_running_loop().time() + _EMPTYING_S
        while not (alone := (others := self._runtime.owned - 1) == 0 and not self._slots.reserved):
            if asyncio.get_running_loop().time() > deadline:
                log.warning("other sessions' tools have not ended, so they run on", sessions=others)
                break
            await asyncio.sleep(_CLAIM_PAUSE_S)
        await self._crash_loops.begin_isolation(lease, alone=alone)
        self._runtime.review_hand_overs()

    async def _poll_owned(self) -> None:
        owned = [(hosted, hosted.lease.epoch) for hosted in self._runtime.driven_sessions]
        found = await positions(self._replica.database, [hosted.key for hosted, _ in owned])
        for hosted, epoch in owned:
            position = found.get(hosted.key)
            if hosted.lease.epoch != epoch or not hosted.session.driving:
                continue
            if position is None or position.epoch != epoch:
                hosted.abandon("the session was deleted or taken over")
            elif position.head > hosted.session.journal.head:
                hosted.session.journal.catch_up_soon()

    def _on_notice(self, notice: Notice | None) -> None:
        session = notice and self._runtime.driven((notice.tenant, notice.session))
        if notice and session and notice.head == 0:
            self._runtime.work.add()  # It was erased, but ours may be a new one with its id. A poll can tell.
        elif notice and session and notice.head > session.journal.head:
            session.journal.catch_up_soon()
        if notice is None or notice.listing_changed:
            self._runtime.work.wake()


async def _give_way() -> None:
    """Wait until the event loop has time to spare, so that a crowd of timers does not slow other runs."""
    now = asyncio.get_running_loop().time
    deadline = now() + _GIVE_WAY_S_MAX
    while (began := now()) < deadline:
        await asyncio.sleep(_BUSY_LOOP_S)
        if now() - began < 2 * _BUSY_LOOP_S:
            return
