"""Deleting sessions, on request or by age."""

import asyncio
import contextlib
from collections import deque

import structlog

from perdure.kernel.commands import Log
from perdure.kernel.errors import RefusedError
from perdure.kernel.events import SubagentCompleted
from perdure.server.changes import pause
from perdure.server.feeds import Feeds
from perdure.server.hosted import Key
from perdure.server.runtime import Runtime
from perdure.storage import Notice, StorageError, erase, expired
from perdure.tools import Workspace

_SWEEP_INTERVAL_MAX_S = 600.0
_DAY_S = 86_400

log = structlog.get_logger()


class Eraser:
    def __init__(
        self, runtime: Runtime, feeds: Feeds, workspaces: Workspace, retention_days: float | None
    ) -> None:
        self._runtime = runtime
        self._database = runtime.replica.database
        self._feeds = feeds
        self._workspaces = workspaces
        self._age_s = retention_days * _DAY_S if retention_days else None
        self._erased_elsewhere: deque[Key] = deque(maxlen=10_000)
        self._heard = asyncio.Event()
        runtime.changes.listen_to_others(self._on_notice)

    async def erase(self, key: Key, parent: str = "") -> list[str]:
        """Erase a session, its subagents and their workspaces, and return their ids."""
        tenant, session = key
        if parent:
            await self._release_parent((tenant, parent), session)
        erased = await erase(self._database, tenant, session)
        for each in erased:
            self._runtime.abandon((tenant, each), "the session was deleted")
            self._feeds.close((tenant, each))
            self._runtime.changes.announce(
                Notice(tenant, each, 0, requests_changed=True, listing_changed=True)
            )
        for each in erased:
            await self._workspaces.remove(tenant, each)
        return erased

    async def keep_sweeping(self) -> None:
        """Erase what is past the retention age, and drop workspaces whose sessions others have erased."""
        interval_s = min(_SWEEP_INTERVAL_MAX_S, self._age_s or _SWEEP_INTERVAL_MAX_S)
        while True:
            try:
                while self._erased_elsewhere:
                    await self._workspaces.remove(*self._erased_elsewhere.popleft())
                while self._age_s and (old := await expired(self._database, self._age_s)):
                    for key in old:
                        log.info("session expired", tenant=key[0], sessions=await self.erase(key))
            except (StorageError, OSError) as error:
                log.warning("could not erase old sessions", error=str(error))
            await pause(self._heard, interval_s)

    async def _release_parent(self, parent: Key, child: str) -> None:
        """Or it would wait for ever for a subagent that is gone."""
        with contextlib.suppress(RefusedError):
            async with self._runtime.open(parent) as hosted:
                if started := hosted.session.state.children.get(child):
                    gone = SubagentCompleted(
                        started.call_id, child, "aborted", "The subagent's session was deleted."
                    )
                    await self._runtime.submit(parent, Log(gone))

    def _on_notice(self, notice: Notice | None) -> None:
        if notice and notice.head == 0:
            self._erased_elsewhere.append((notice.tenant, notice.session))
            self._heard.set()
