"""Word that a session has changed, here or on another replica. It is a hint: whoever listens also polls."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from perdure.storage import Database
from perdure.storage.commits.writes import Commit
from perdure.storage.replicas.notifier import Notice, Notifier

_SESSIONS_NAMED_MAX = 50  # Past this, reading everything again is cheaper than reading each.


class Changes:
    def __init__(self, database: Database, notifier: Notifier) -> None:
        self._notifier = notifier
        self._listeners: list[Callable[[Notice | None], object]] = []
        notifier.subscribe(self._tell)
        database.on_commit.append(self._on_commit)

    def listen_to_others(self, listener: Callable[[Notice | None], object]) -> None:
        """Hear of other replicas' commits. `None` means that some may have been missed."""
        self._notifier.subscribe(listener)

    def tell_others(self, notice: Notice) -> None:
        self._notifier.publish(notice)

    def announce(self, notice: Notice) -> None:
        """Tell everyone of a change that is no commit."""
        self._tell(notice)
        self.tell_others(notice)

    @contextlib.contextmanager
    def collect(self, tenant: str, matters: Callable[[Notice], bool]) -> Iterator["Changed"]:
        """Collect the ids of a tenant's sessions that change, on any replica."""
        changed = Changed()

        def listener(notice: Notice | None) -> None:
            if notice is None or (notice.tenant == tenant and matters(notice)):
                changed.add(notice.session if notice else None)

        self._listeners.append(listener)
        try:
            yield changed
        finally:
            self._listeners.remove(listener)

    def _on_commit(self, commit: Commit) -> None:
        if self._listeners and commit.change.columns:
            self._tell(Notice.of(commit))

    def _tell(self, notice: Notice | None) -> None:
        for listener in self._listeners:
            listener(notice)


class Changed:
    """The sessions that have changed since a watcher last looked."""

    def __init__(self) -> None:
        self._sessions: set[str] | None = set()
        self._any = asyncio.Event()

    def add(self, session: str | None) -> None:
        if session is None or self._sessions is None or len(self._sessions) >= _SESSIONS_NAMED_MAX:
            self._sessions = None
        else:
            self._sessions.add(session)
        self._any.set()

    async def take(self, poll_at: float) -> set[str] | None:
        """Wait for a change. `None` says to read everything, as it does at the loop's time `poll_at`."""
        loop = asyncio.get_running_loop()
        await pause(self._any, poll_at - loop.time())
        sessions, self._sessions = self._sessions, set()
        return None if loop.time() >= poll_at else sessions


async def pause(event: asyncio.Event, timeout_s: float) -> bool:
    """Wait until `event` is set or the time is up. Clear it, and return whether it was set."""
    if not event.is_set():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await event.wait()
    was_set = event.is_set()
    event.clear()
    return was_set
