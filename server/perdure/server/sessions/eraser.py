"""Deleting sessions, on request or by age.

Rows go in one transaction, and files afterwards. Meanwhile a note in the data folder names the sessions,
so that the files go even if the daemon dies between the two.
"""

import contextlib
import json
import secrets
from collections.abc import Callable
from pathlib import Path

from perdure.kernel import RefusedError, SubagentCompleted
from perdure.kernel.internal import Log
from perdure.machine import make_folder
from perdure.machine.logs import get_logger
from perdure.server.failures import reported
from perdure.server.hints import Hints
from perdure.server.sessions.hosted import Key
from perdure.server.sessions.runtime import Runtime
from perdure.storage import StorageError
from perdure.storage.erasure import erase, expired
from perdure.storage.replicas.notifier import Notice
from perdure.storage.replicas.positions import positions
from perdure.tools import Workspace

_SWEEP_INTERVAL_MAX_S = 600.0
_DAY_S = 86_400
_ERASED_ELSEWHERE_MAX = 10_000

log = get_logger()


class Eraser:
    def __init__(
        self,
        runtime: Runtime,
        on_erased: Callable[[Key], object],
        data_dir: Path,
        retention_days: float | None,
    ) -> None:
        self._runtime = runtime
        self._database = runtime.replica.database
        self._on_erased = on_erased
        self._workspaces = Workspace(data_dir / "workspaces")
        self._notes = make_folder(data_dir / "erasing")
        self._unfinished = list(self._notes.iterdir())
        self._age_s = retention_days * _DAY_S if retention_days else None
        self._erased_elsewhere: set[Key] = set()  # Their workspaces may still be here.
        self._heard = Hints[None](min(_SWEEP_INTERVAL_MAX_S, self._age_s or _SWEEP_INTERVAL_MAX_S))
        runtime.driver.erase = self.erase
        runtime.changes.listen_to_others(self._on_notice)

    async def erase(self, key: Key, parent: str = "", *, age_s: float | None = None) -> list[str]:
        """Erase a session, its subagents and their workspaces, and return their ids."""
        tenant, session = key
        if parent:
            await self._release_parent((tenant, parent), session)
        note = self._notes / secrets.token_hex(8)

        def write_note(ids: list[str]) -> None:
            # Deleting is how a full folder is emptied, so it goes ahead without the note.
            with reported("noting an erasure", OSError):
                note.write_text(json.dumps([(tenant, each) for each in ids]))

        try:
            erased = await erase(self._database, tenant, session, age_s=age_s, before=write_note)
            for each in erased:
                self._runtime.abandon((tenant, each), "the session was deleted")
                self._on_erased((tenant, each))
                self._runtime.changes.announce(
                    Notice(tenant, each, 0, requests_changed=True, listing_changed=True)
                )
            for each in erased:
                await self._workspaces.remove(tenant, each)
        except BaseException:
            self._unfinished += [note] if note.exists() else []
            raise
        note.unlink(missing_ok=True)
        return erased

    async def keep_sweeping(self) -> None:
        """Erase what is past the retention age, and the workspaces that erased sessions left here."""
        while True:
            await self._heard.take()
            for key in list(self._erased_elsewhere):
                with reported("erasing", StorageError, OSError):
                    await self._remove_orphans([key])
                    self._erased_elsewhere.remove(key)
            for note in list(self._unfinished):
                with reported("erasing", StorageError, OSError):
                    await self._remove_orphans(_read_note(note))
                    note.unlink(missing_ok=True)
                    self._unfinished.remove(note)
            with reported("erasing", StorageError, OSError):
                while self._age_s and (old := await expired(self._database, self._age_s)):
                    for key in old:  # Input may have reached one since, so its age is checked again.
                        if erased := await self.erase(key, age_s=self._age_s):
                            log.info("session expired", tenant=key[0], sessions=erased)

    async def _remove_orphans(self, keys: list[Key]) -> None:
        """Spare a session that exists: its erasure was rolled back, or its id is in use again."""
        for key in set(keys) - (await positions(self._database, keys)).keys():
            await self._workspaces.remove(*key)

    async def _release_parent(self, parent: Key, child: str) -> None:
        """Or it would wait for ever for a subagent that is gone."""
        with contextlib.suppress(RefusedError):  # It is gone too, or shows its own `problem`.
            async with self._runtime.open(parent) as hosted:
                if started := hosted.session.state.children.get(child):
                    gone = SubagentCompleted(
                        started.call_id, child, "aborted", "The subagent's session was deleted."
                    )
                    await self._runtime.submit(parent, Log(gone))

    def _on_notice(self, notice: Notice | None) -> None:
        if notice and notice.head == 0 and len(self._erased_elsewhere) < _ERASED_ELSEWHERE_MAX:
            self._erased_elsewhere.add((notice.tenant, notice.session))
            self._heard.add()


def _read_note(note: Path) -> list[Key]:
    try:
        return [(tenant, session) for tenant, session in json.loads(note.read_text())]
    except (FileNotFoundError, ValueError):  # If it was cut short, nothing had been erased yet.
        return []
