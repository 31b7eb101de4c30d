"""Carrying on after Postgres has restarted or failed over, whether or not it has kept every commit."""

import asyncio

from perdure.kernel import Diagnostic, RefusedError
from perdure.kernel.internal import Log
from perdure.machine.logs import get_logger
from perdure.server.failures import reported
from perdure.server.hints import Hints
from perdure.server.sessions.hosted import Key
from perdure.server.sessions.runtime import Runtime
from perdure.storage import StorageError
from perdure.storage.replicas.lost_events import LogWentBackError

_CLAIMS_SETTLE_S = 1.0
_RETRY_S, _POLL_S = 1.0, 3600.0

log = get_logger()


class Failovers:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._health = runtime.replica.database.health
        self._checked = self._health.server_changes
        self._unrecorded: dict[Key, int] = {}  # The last event that each session is known to have lost.
        self._news = Hints[None](_POLL_S)
        self._health.on_new_server.append(self._news.wake)
        runtime.replica.on_lost_events = self._on_lost_events

    async def keep_checking(self) -> None:
        while True:
            has_work = self._unrecorded or self._checked != self._health.server_changes
            await self._news.take(_RETRY_S if has_work else _POLL_S)
            with reported("checking for lost commits", StorageError):
                if (server_changes := self._health.server_changes) != self._checked:
                    await self._check_open_sessions()
                    await self._record_losses()
                    await self._take_back_released()
                    self._checked = server_changes
                await self._record_losses()

    async def _check_open_sessions(self) -> None:
        """Each would check at its next read or write, but a tool may keep it from either for long."""
        for hosted in self._runtime.open_sessions:
            try:
                await hosted.lease.confirm()
            except LogWentBackError as error:
                hosted.abandon(str(error))

    async def _take_back_released(self) -> None:
        """A session whose release was lost is still this replica's, so no other would ever claim it."""
        epochs = await self._runtime.replica.owned_epochs()
        await asyncio.sleep(_CLAIMS_SETTLE_S)  # The reply to a claim among them may still be on its way.
        held = {hosted.lease.epoch for hosted in self._runtime.open_sessions}
        self._runtime.replica.disown(*(epochs - held))

    def _on_lost_events(self, tenant: str, session: str, seq: int) -> None:
        log.error("the database has lost events", tenant=tenant, session=session, last_seq_lost=seq)
        self._unrecorded[tenant, session] = seq
        self._news.wake()

    async def _record_losses(self) -> None:
        for key, seq in list(self._unrecorded.items()):
            loss = Diagnostic(
                f"The database lost this session's last events, which had reached number {seq}, as in a "
                "failover to a standby that lagged. Input that they held is gone, and a tool that they "
                "started may run again.",
                "events_lost",
                "error",
            )
            with reported("recording lost events", RefusedError):  # The whole session may be gone.
                await self._runtime.submit(key, Log(loss, id=f"lost-{self._health.server_changed_at}-{seq}"))
            del self._unrecorded[key]
