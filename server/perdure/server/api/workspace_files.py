"""The files in a session's workspace, read from its log, and which of them are the agent's own work."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from typing import Literal

from perdure.kernel import FileChange, Forked, RefusedError, StoredEvent, WorkspaceChanged
from perdure.kernel.internal import is_attachment
from perdure.server.sessions.hosted import Key
from perdure.storage import Database
from perdure.storage.reads import decode_all, read_events, read_rows_of_kinds
from perdure.tools.changes import TOO_MANY, digest
from perdure.tools.git.patches import Patch

_KINDS = ("workspace_changed", "forked")
_PAGE_EVENTS = 500


@dataclass(frozen=True, slots=True)
class File:
    path: str
    size: int
    origin: Literal["agent", "input", "given"]
    seq: int
    time: float
    recorded: bool


@dataclass
class Listing:
    """`not_own` has each path that ever held something of the operator's, which an edit may have kept."""

    files: dict[str, File] = field(default_factory=dict)
    not_own: set[str] = field(default_factory=set)
    incomplete: bool = False
    _written: set[tuple[str, str]] = field(default_factory=set)

    def add(self, event: StoredEvent) -> None:
        if isinstance(event, Forked):
            self.files, self.incomplete = {}, False
        elif isinstance(event, WorkspaceChanged):
            for change in event.changes:
                self._change(change, event)

    def _change(self, change: FileChange, event: WorkspaceChanged) -> None:
        path = change.path
        self.files.pop(path, None)
        if path == TOO_MANY:
            self.incomplete = not change.deleted
        if path == TOO_MANY or change.deleted or change.link_target:
            return
        version = path, digest(change)
        origin: Literal["agent", "input", "given"] = "given"
        if not event.baseline or version in self._written:  # A restore puts the agent's own work back.
            origin = "agent"
            self._written.add(version)
        elif is_attachment(path):
            origin = "input"
        if origin == "given" or event.shared:
            self.not_own.add(path)
        self.files[path] = File(path, len(change.content), origin, event.seq, event.time, change.recorded)


async def read_listing(database: Database, key: Key) -> Listing:
    listing = Listing()
    async for event in _events(database, key):
        listing.add(event)
    return listing


async def read_content(database: Database, key: Key, file: File) -> bytes:
    if not file.recorded:
        raise RefusedError(
            "state", f"the log lacks the content of {file.path!r:.200}: it was too large, or unreadable"
        )
    event = await _whole(database, key, file.seq)
    changes = event.changes if isinstance(event, WorkspaceChanged) and event.time == file.time else ()
    for change in reversed(changes):
        if change.path == file.path:
            return change.content
    raise _deleted(key)


async def read_patch(database: Database, key: Key, exclude: Iterable[str]) -> bytes:
    patch = Patch(exclude)
    async for event in _events(database, key):
        patch.add(event)
    for seq in await asyncio.to_thread(patch.needed):
        patch.take(await _whole(database, key, seq))
    try:
        return await asyncio.to_thread(patch.render)
    except KeyError:  # Those events were another session's, which has taken the id.
        raise _deleted(key) from None


async def _events(database: Database, key: Key) -> AsyncIterator[StoredEvent]:
    """A page or one large event at a time, so that memory stays bounded."""
    seq = 0
    while rows := await read_rows_of_kinds(database, *key, _KINDS, seq, _PAGE_EVENTS):
        for event in decode_all(rows, key[1]):
            seq = event.seq
            yield await _whole(database, key, seq) if event.full_bytes else event


async def _whole(database: Database, key: Key, seq: int) -> StoredEvent:
    if events := await read_events(database, *key, seq - 1, 1):
        return events[0]
    raise _deleted(key)


def _deleted(key: Key) -> RefusedError:
    return RefusedError("not_found", f"session {key[1]!r} was deleted while it was being read")
