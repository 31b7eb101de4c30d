"""What an agent changed in its workspace, going by the log, as a patch."""

import time
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from perdure.kernel import FileChange, Forked, RefusedError, StoredEvent, WorkspaceChanged
from perdure.tools.changes import DELETED, TOO_MANY, UNRECORDED, digest, named
from perdure.tools.git.diff import file_diff
from perdure.tools.git.repository import is_git

CONTENT_BYTES_MAX = 64_000_000
_MATCHING_S = 5.0
_LEAVE_OUT = "leave files out with `exclude`"


def as_patch(events: Sequence[StoredEvent], *, exclude: Iterable[str] | str = ()) -> bytes:
    """The agent's changes to its files, for `git apply`, less the paths that match a glob in `exclude`.

    `events` is a session's log from its start. Raises `RefusedError` rather than give a part of the changes.
    """
    patch = Patch(exclude)
    for event in events:
        patch.add(event)
    needed = set(patch.needed())
    for event in events:
        if event.seq in needed:
            patch.take(event)
    return patch.render()


class _Version(NamedTuple):
    digest: str
    seq: int = 0
    size: int = 0


_ABSENT = _Version(DELETED)


class Patch:
    """`add` each event, `take` those that are `needed` again, and `render`. It holds no other content."""

    def __init__(self, exclude: Iterable[str] | str) -> None:
        self._exclude = [exclude] if isinstance(exclude, str) else list(exclude)
        self._given: dict[str, _Version] = {}
        self._latest: dict[str, _Version] = {}
        self._written: dict[str, set[str]] = {}
        self._pairs: dict[str, tuple[_Version, _Version]] = {}
        self._contents: dict[tuple[str, int], FileChange] = {}

    def add(self, event: StoredEvent) -> None:
        if isinstance(event, Forked):
            self._latest.clear()
        elif isinstance(event, WorkspaceChanged):
            for change in event.changes:
                version = self._latest[change.path] = _Version(digest(change), event.seq, len(change.content))
                if not event.baseline:
                    self._written.setdefault(change.path, set()).add(version.digest)
                elif version.digest not in self._written.get(change.path, ()):  # Else a restore put it back.
                    self._given[change.path] = version

    def needed(self) -> list[int]:
        """The events that hold the changed files. Raises `RefusedError` if the patch cannot be whole."""
        if self._latest.get(TOO_MANY, _ABSENT).digest != DELETED:
            raise RefusedError("state", "the workspace has more files than the log records")
        for path, written in sorted(self._written.items()) if self._latest else ():
            old, new = self._given.get(path, _ABSENT), self._latest.get(path, _ABSENT)
            differs = old.digest != new.digest or new.digest == UNRECORDED
            is_left_out = is_git(path) or any(
                fnmatchcase(path, glob) or path == glob for glob in self._exclude
            )
            if differs and new.digest in written and not is_left_out:
                self._pairs[path] = old, new
        if lacking := [
            path for path, pair in self._pairs.items() if UNRECORDED in (it.digest for it in pair)
        ]:
            problem = f"the log lacks the content of {named(lacking)}, which is too large or was unreadable"
            raise RefusedError("state", f"{problem}; {_LEAVE_OUT}")
        versions = [it for pair in self._pairs.values() for it in pair if it.digest != DELETED]
        if sum(it.size for it in versions) > CONTENT_BYTES_MAX:
            problem = f"the changed files, before and after, are over {CONTENT_BYTES_MAX // 10**6} MB"
            raise RefusedError("limit", f"{problem}; {_LEAVE_OUT}")
        return sorted({it.seq for it in versions})

    def take(self, event: StoredEvent) -> None:
        for change in event.changes if isinstance(event, WorkspaceChanged) else ():
            if _Version(digest(change), event.seq, len(change.content)) in self._pairs.get(change.path, ()):
                self._contents[change.path, event.seq] = change

    def render(self) -> bytes:
        """This blocks for some seconds at most."""
        deadline, pieces = time.thread_time() + _MATCHING_S, list[bytes]()
        for path, pair in self._pairs.items():
            old, new = (None if it.digest == DELETED else self._contents[path, it.seq] for it in pair)
            pieces += file_diff(path, old, new, deadline)
        return b"".join(pieces)
