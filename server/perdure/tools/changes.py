"""How a folder differs from what the log says of it."""

import hashlib
import json
import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from perdure.kernel import FileChange, Forked, StoredEvent, ToolError, WorkspaceChanged
from perdure.kernel.internal import clean_text, is_attachment
from perdure.tools.folder import Folder
from perdure.tools.git.repository import is_git, is_kept

FILE_BYTES_MAX = 1_000_000
ATTACHMENT_BYTES_MAX = 64 * 2**20
"""No input is larger, so the log can give every replica a document that came with one."""
SCAN_BYTES_MAX = 32_000_000
FILES_MAX = 20_000
TOO_MANY = f"(the files beyond the first {FILES_MAX:,})"
"""Stands in the log, as a file that was not recorded, for all those that are not listed."""

DELETED, UNRECORDED = "deleted", "unrecorded"

_EVENT_BYTES = 1_000_000
_PATHS_NAMED_MAX = 10
_CLOCK_TICK_NS = 2_000_000_000  # A file written twice within one tick can keep its timestamps.


def files_at(events: Iterable[StoredEvent]) -> dict[str, FileChange]:
    """The workspace's files, by path, after `events`. A fork starts with none of its source's."""
    return {path: it for path, it in last_changes(events).items() if not (it.deleted or is_git(path))}


def last_changes(events: Iterable[StoredEvent]) -> dict[str, FileChange]:
    changes: dict[str, FileChange] = {}
    for event in events:
        follow(changes, event)
    return changes


def follow(changes: dict[str, FileChange], event: StoredEvent) -> None:
    """Keep each path's last change."""
    if isinstance(event, WorkspaceChanged):
        changes.update((change.path, change) for change in (*event.changes, *event.git))
    elif isinstance(event, Forked):
        changes.clear()


def digest(change: FileChange) -> str:
    if change.deleted or not change.recorded:
        return DELETED if change.deleted else UNRECORDED
    header = f"{change.executable}\0{change.link_target}\0".encode()
    return hashlib.sha256(header + change.content).hexdigest()[:32]


def named(paths: Sequence[str]) -> str:
    return ", ".join(paths[:_PATHS_NAMED_MAX]) + ", …" * (len(paths) > _PATHS_NAMED_MAX)


def as_events(
    changes: Iterable[FileChange], *, baseline: bool = False, shared: bool = False
) -> Iterator[WorkspaceChanged]:
    """Pack changes into events of about a megabyte."""
    changes = list(changes)
    for batch in _batches(it for it in changes if not is_git(it.path)):
        yield WorkspaceChanged(batch, baseline, shared)
    for batch in _batches(it for it in changes if is_git(it.path)):
        yield WorkspaceChanged((), baseline, shared, git=batch)


def _batches(changes: Iterable[FileChange]) -> Iterator[tuple[FileChange, ...]]:
    batch: list[FileChange] = []
    size = 0
    for change in changes:
        batch.append(change)
        size += len(change.content) + len(change.path)
        if size >= _EVENT_BYTES:
            yield tuple(batch)
            batch, size = [], 0
    if batch:
        yield tuple(batch)


@dataclass(slots=True)
class Index:
    """A cache, kept beside a folder, of the log up to event `seq`, which is dated `time`.

    Both maps give a path's digest, and a stamp of the file on disk if it is known to have that digest.
    `logged` changes only by reading the log, so a change whose event is lost in a crash is found again.
    `offered` holds what was found here since, to tell those events from another replica's.
    """

    seq: int = 0
    time: float = 0.0
    logged: dict[str, tuple[str, str]] = field(default_factory=dict)
    offered: dict[str, tuple[str, str]] = field(default_factory=dict)
    has_baseline: bool = False

    @classmethod
    def load(cls, file: Path) -> Self:
        try:
            return cls(*json.loads(file.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return cls()

    def save(self, file: Path) -> None:
        Folder(file.parent).write(
            file.name,
            json.dumps([self.seq, self.time, self.logged, self.offered, self.has_baseline]).encode(),
        )

    def scan(self, folder: Folder, template: Path | None, *, git: bool) -> tuple[FileChange, ...]:
        """Find how `folder`, a copy of `template`, differs from `logged`, and note it in `offered`."""
        changes: list[FileChange] = []
        room_bytes = dict.fromkeys((False, True), SCAN_BYTES_MAX)  # `.git` has room of its own.
        for path, found in self._files(folder, template, git).items():
            name, stamp = clean_text(path), _stamp(found)
            logged_digest, logged_stamp = self.logged.get(name, (DELETED, ""))
            if stamp and stamp == logged_stamp:
                continue
            change = read_change(folder, path, found)
            new_digest = digest(change)
            if change.recorded and found and time.time_ns() - found.st_ctime_ns < _CLOCK_TICK_NS:
                stamp = ""
            if new_digest == logged_digest and (change.recorded or not logged_stamp):
                if not change.deleted:
                    self.logged[name] = new_digest, stamp
                continue
            if len(change.content) > room_bytes[is_git(path)]:
                change, stamp = FileChange(name, recorded=False), _stamp(found)
            room_bytes[is_git(path)] -= len(change.content)
            self.offered[name] = digest(change), stamp
            changes.append(change)
        return tuple(changes)

    def _files(self, folder: Folder, template: Path | None, git: bool) -> dict[str, os.stat_result | None]:
        files: dict[str, os.stat_result | None] = {}
        counts = dict.fromkeys((False, True), 0)
        for path, found in folder.walk(git=git):
            if (in_git := is_git(path)) and not is_kept(path, template):
                continue
            counts[in_git] += 1
            if counts[in_git] <= FILES_MAX:
                files[path] = found
                continue
            marker = f".git/{TOO_MANY}" if in_git else TOO_MANY
            files[marker] = os.stat_result((stat.S_IFREG, *[0] * 9), {"st_ctime_ns": 0})
            if not in_git:
                break
        # As in git, a file that is in the log stays there when it comes to be ignored.
        unseen = sorted(self.logged.keys() - set(map(clean_text, files)))
        return {path: folder.stat(path) for path in unseen} | files


def read_change(folder: Folder, path: str, found: os.stat_result | None) -> FileChange:
    """The state of one file, as the log would hold it."""
    name, bytes_max = clean_text(path), ATTACHMENT_BYTES_MAX if is_attachment(path) else FILE_BYTES_MAX
    bytes_max = SCAN_BYTES_MAX if is_git(path) else bytes_max
    if found is None or not (stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)):
        return FileChange(name, deleted=True)
    try:
        if name == path and stat.S_ISLNK(found.st_mode):
            if (target := folder.read_link(path)) == clean_text(target):
                return FileChange(name, link_target=target)
        elif name == path and found.st_size <= bytes_max:
            content = folder.read(path, bytes_max + 1)
            if len(content) <= bytes_max:
                return FileChange(name, content, executable=bool(found.st_mode & stat.S_IXUSR))
    except (OSError, ToolError) as error:
        if isinstance(error, FileNotFoundError) and not path.endswith(TOO_MANY):
            return FileChange(name, deleted=True)
    return FileChange(name, recorded=False)


def _stamp(found: os.stat_result | None) -> str:
    return f"{found.st_ino}:{found.st_size}:{found.st_ctime_ns}" if found else ""
