"""The log in memory, and the numbering and paging that every log shares."""

import builtins
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace

from perdure.kernel.events import StoredEvent
from perdure.kernel.interfaces.calling import accepts
from perdure.kernel.interfaces.strategies import Checkpointer
from perdure.kernel.types.errors import CheckpointConflictError


def store_events(events: Iterable[StoredEvent], after_seq: int = 0) -> list[StoredEvent]:
    """Return the events as a log stores them: numbered on from `after_seq`, and dated now if undated."""
    return [
        event if event.seq == seq and event.time else replace(event, seq=seq, time=event.time or time.time())
        for seq, event in enumerate(events, after_seq + 1)
    ]


def reads_pages(log: Checkpointer) -> bool:
    """Whether the log's `read` takes the optional `limit`."""
    return accepts(log.read, 3)


async def read_page(
    log: Checkpointer, session: str, since_seq: int, limit: int | None
) -> Sequence[StoredEvent]:
    """The first `limit` events after `since_seq`, from any log."""
    read: Callable[..., Awaitable[Sequence[StoredEvent]]] = log.read
    if reads_pages(log):
        return await read(session, since_seq, limit)
    return (await read(session, since_seq))[:limit]


class MemoryCheckpointer:
    """A `Checkpointer` that lasts as long as the process. It is an agent's default."""

    def __init__(self) -> None:
        self._logs: dict[str, builtins.list[StoredEvent]] = {}
        self._snapshots: dict[str, tuple[str, bytes]] = {}

    async def append(
        self, session: str, events: Sequence[StoredEvent], expected_head: int | None = None
    ) -> int:
        head = len(self._logs.get(session, ()))
        if expected_head not in (None, head):
            raise CheckpointConflictError(session, expected_head or 0, head)
        if stored := store_events(events, head):
            self._logs.setdefault(session, []).extend(stored)
        return head + len(stored)

    async def read(self, session: str, since_seq: int = 0, limit: int | None = None) -> Sequence[StoredEvent]:
        return self._logs.get(session, [])[since_seq : None if limit is None else since_seq + limit]

    async def head(self, session: str) -> int:
        return len(self._logs.get(session, ()))

    async def list(self) -> builtins.list[str]:
        return sorted(self._logs)

    async def delete(self, session: str) -> None:
        self._logs.pop(session, None)
        self._snapshots.pop(session, None)

    async def load_snapshot(self, session: str, version: str) -> bytes | None:
        saved_version, data = self._snapshots.get(session, ("", b""))
        return data if saved_version == version else None

    async def save_snapshot(self, session: str, version: str, seq: int, data: bytes) -> None:
        if session in self._logs:
            self._snapshots[session] = (version, data)


memory_checkpointer = MemoryCheckpointer
