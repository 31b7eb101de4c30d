"""Word that a session has changed, here or on another replica. It is a hint: whoever listens also polls."""

import contextlib
from collections.abc import Callable, Iterator

from perdure.server.hints import Hints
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

    def listen(self, listener: Callable[[Notice | None], object]) -> None:
        """Hear of changes on any replica. `None` means that some may have been missed."""
        self._listeners.append(listener)

    def listen_to_others(self, listener: Callable[[Notice | None], object]) -> None:
        """Hear of other replicas' commits. `None` means that some may have been missed."""
        self._notifier.subscribe(listener)

    def announce(self, notice: Notice) -> None:
        """Tell everyone of a change that is no commit."""
        self._tell(notice)
        self._notifier.publish(notice)

    @contextlib.contextmanager
    def collect(self, tenant: str, matters: Callable[[Notice], bool], poll_s: float) -> Iterator[Hints[str]]:
        """Collect the ids of a tenant's sessions that change, on any replica."""
        changed = Hints[str](poll_s, _SESSIONS_NAMED_MAX)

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
