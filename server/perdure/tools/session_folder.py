"""One session's folder on this machine, kept in step with its log."""

import asyncio
import contextvars
import functools
import hashlib
import itertools
import os
import re
import shutil
import stat
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

from perdure.kernel import FileChange, Forked, StoredEvent, ToolError, WorkspaceChanged
from perdure.machine import make_folder
from perdure.tools.changes import DELETED, UNRECORDED, Index, digest, last_changes, read_change
from perdure.tools.folder import Folder, split
from perdure.tools.git.repository import is_git, mend_repositories, repository_of, unlogged_state
from perdure.tools.setup import Setup

ReadLog: TypeAlias = Callable[[int, int], Awaitable[Sequence[StoredEvent]]]

_T = TypeVar("_T")
_PAGE_EVENTS = 128
_PLAIN_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")
_locks: weakref.WeakValueDictionary[Path, asyncio.Lock] = weakref.WeakValueDictionary()


class _Logged(NamedTuple):
    seq: int
    time: float
    baseline: bool
    digest: str


class SessionFolder:
    """Hold `lock` while using it. Methods that are not async block."""

    def __init__(
        self,
        root: Path,
        tenant: str,
        session: str,
        template: Path | None,
        named: Path | None,
        hidden: Sequence[Path],
        setup: Setup | None,
    ) -> None:
        own = root / _safe_name(tenant) / _safe_name(session)
        self.path = named or own
        self.lock = lock_for(own)
        self._own, self._template, self._is_named = own, template, named is not None
        self._hidden, self._setup = hidden, setup
        self._unready_file = own.with_name(f".{own.name}.unready")
        self._index_file = own.with_name(f".{own.name}.{'named' if named else 'index'}")

    async def catch_up(self, read_log: ReadLog) -> tuple[Index, list[str]]:
        """Make the folder, or bring it up to date with what was logged elsewhere.

        Returns the index, and the paths that the log lacks the content of.
        """
        made, index = await self.make(), await in_thread(lambda: Index.load(self._index_file))
        events = await read_log(max(index.seq - 1, 0), _PAGE_EVENTS)
        if index.seq and not (events and abs(events[0].time - index.time) < 0.001):
            # The index is another log's. In the daemon, that was a deleted session with this id.
            # A library may start each time with a new log, and its files are all that it has.
            hosted = any(event.type == "session_created" for event in await read_log(0, 1))
            await in_thread(self.remove if hosted else self._index_file.unlink)
            return await self.catch_up(read_log)
        latest: dict[str, _Logged] = {}
        while events:
            for event in events:
                if isinstance(event, Forked) and event.seq > index.seq:
                    latest.clear()
                elif isinstance(event, WorkspaceChanged) and event.seq > index.seq:
                    for change in (*event.changes, *event.git):
                        latest[change.path] = _Logged(event.seq, event.time, event.baseline, digest(change))
            index.seq, index.time = events[-1].seq, events[-1].time
            events = await read_log(index.seq, _PAGE_EVENTS) if len(events) == _PAGE_EVENTS else ()
        foreign = _absorb(index, latest)
        lacking = [] if self._is_named else await self._fetch(foreign, read_log, made)
        if not lacking:
            await in_thread(lambda: self.save(index))
        return index, lacking

    async def make(self) -> bool:
        """Make the folder if it is missing, and return whether it was.

        The set-up comes before the log's files do, so it never runs what the agent wrote.
        """
        made = await in_thread(self._copy_template)
        if made and self._setup:
            await self._setup.run(self.path)
            await in_thread(self._unready_file.unlink)
        return made

    def _copy_template(self) -> bool:
        make_folder(self._own.parent)
        if self._unready_file.exists():  # Its set-up failed or was cut short.
            self.remove()
        if self.path.is_dir():
            return False
        if self._is_named:
            raise ToolError(f"The workspace folder {self.path} does not exist on this machine.")
        self._index_file.unlink(missing_ok=True)
        draft = self._own.with_name(f".{self._own.name}.draft")
        _remove_tree(draft)
        if self._template:
            shutil.copytree(self._template, draft, symlinks=True, ignore=self._hidden_among)
        draft.mkdir(exist_ok=True)
        draft.chmod(0o700)
        if self._setup:
            self._unready_file.touch()
        draft.rename(self._own)
        return True

    def scan(self, index: Index) -> tuple[FileChange, ...]:
        changes = index.scan(Folder(self.path, self._hidden), self._template, git=not self._is_named)
        self.save(index)
        return changes

    def save(self, index: Index) -> None:
        index.save(self._index_file)

    def compare(self, events: Sequence[StoredEvent]) -> tuple[FileChange, ...]:
        if not self.path.is_dir() or self._unready_file.exists():
            return ()
        files = last_changes(events).items()
        index = Index(logged={path: (digest(change), "") for path, change in files if not change.deleted})
        changes = index.scan(Folder(self.path, self._hidden), self._template, git=not self._is_named)
        self._offer(changes)
        return changes

    def put(self, files: Mapping[str, bytes]) -> tuple[FileChange, ...]:
        paths = {os.path.normpath(path): content for path, content in files.items()}
        for path in paths:
            if clash := paths.keys() & itertools.accumulate(split(path)[:-1], os.path.join):
                raise ToolError(f"{clash.pop()} cannot be both a file and the folder of {path}.")
        folder = Folder(self.path, self._hidden)
        for path in paths:  # All of them first, so that a refusal leaves nothing half written.
            try:
                folder.check_writable(path)
            except OSError as error:
                raise ToolError(f"{path}: {error.strerror}.") from None
        for path, content in paths.items():
            folder.write(path, content)
        changes = tuple(read_change(folder, path, folder.stat(path)) for path in paths)
        self._offer(changes)
        return changes

    def restore(self, wanted: Mapping[str, FileChange]) -> list[str]:
        folder = Folder(self.path, self._hidden)
        unwanted = {path for path, _ in folder.walk()} - wanted.keys()
        if any(map(is_git, wanted)):  # Otherwise the events say nothing of commits, which then stay.
            unwanted.update(unlogged_state(folder, wanted))
        if self._template:  # The events may be from before the folder's first use.
            template = Folder(self._template, self._hidden)
            for path, found in template.walk():
                unwanted.discard(path)
                is_due = path not in wanted and not self._setup  # A set-up may have deleted it.
                if is_due and (change := read_change(template, path, found)).recorded:
                    folder.apply(change)
        _apply(
            folder, itertools.chain((FileChange(path, deleted=True) for path in unwanted), wanted.values())
        )
        mend_repositories(folder, wanted)
        return sorted(path for path, change in wanted.items() if not change.recorded)

    def remove(self) -> None:
        if not self._is_named:
            _remove_tree(self._own)
        self._index_file.unlink(missing_ok=True)
        self._unready_file.unlink(missing_ok=True)

    def _hidden_among(self, folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name) in self._hidden]

    def _offer(self, changes: Iterable[FileChange]) -> None:
        make_folder(self._own.parent)
        index = Index.load(self._index_file)
        index.offered.update((change.path, (digest(change), "")) for change in changes)
        self.save(index)

    async def _fetch(self, foreign: Mapping[str, _Logged], read_log: ReadLog, made: bool) -> list[str]:
        """Write what others logged, reading one event at a time so that memory stays bounded."""
        folder = Folder(self.path, self._hidden)
        if made:
            await in_thread(lambda: _drop_newer_branches(folder, foreign))
        for seq in sorted({logged.seq for logged in foreign.values()}):
            (event,) = await read_log(seq - 1, 1)
            assert isinstance(event, WorkspaceChanged)
            due = [
                c for c in (*event.changes, *event.git) if c.path in foreign and foreign[c.path].seq == seq
            ]
            await in_thread(functools.partial(_apply, folder, due))
        if any(map(is_git, foreign)):
            await in_thread(lambda: mend_repositories(folder, foreign))
        unrecorded = {path: logged for path, logged in foreign.items() if logged.digest == UNRECORDED}
        return await in_thread(lambda: _lacking(folder, unrecorded, made)) if unrecorded else []


def lock_for(folder: Path) -> asyncio.Lock:
    """The folder's lock, which takes memory only while it is in use."""
    return _locks.setdefault(folder, asyncio.Lock())


async def in_thread(work: Callable[[], _T]) -> _T:
    """Run `work` in a thread. A cancel waits for it, so that it never writes after its caller has left."""
    running = asyncio.get_running_loop().run_in_executor(None, contextvars.copy_context().run, work)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise


def _absorb(index: Index, latest: Mapping[str, _Logged]) -> dict[str, _Logged]:
    """Enter new events in the index, and return those that did not come from this folder."""
    foreign = {}
    for path, logged in latest.items():
        offered_digest, stamp = index.offered.get(path, ("", ""))
        if offered_digest != logged.digest:
            foreign[path], stamp = logged, ""
        index.logged[path] = logged.digest, stamp
        if logged.digest == DELETED:
            del index.logged[path]
    index.offered = {}
    return foreign


def _apply(folder: Folder, changes: Iterable[FileChange]) -> None:
    for change in sorted(changes, key=lambda change: not change.deleted):
        if change.recorded:
            folder.apply(change)


def _drop_newer_branches(folder: Folder, logged: Mapping[str, _Logged]) -> None:
    """A template that has moved on would move a branch under the agent, whose next commit would undo that."""
    repositories = {repository_of(path) for path in logged if is_git(path)}
    for path in unlogged_state(folder, logged) if repositories else ():
        if repository_of(path) in repositories:
            folder.apply(FileChange(path, deleted=True))


def _lacking(folder: Folder, unrecorded: Mapping[str, _Logged], made: bool) -> list[str]:
    """A file that the log lacks will do if it is the template's, or was put here since it was logged."""
    lacking = []
    for path, logged in unrecorded.items():
        found = folder.stat(path)
        if found and made and not logged.baseline:
            folder.delete(path)  # The template's version is out of date.
            found = None
        if found is None or found.st_ctime < logged.time:
            lacking.append(path)
    return sorted(lacking)


def _safe_name(name: str) -> str:
    """Different names stay different, also where the file system ignores case."""
    if _PLAIN_NAME.fullmatch(name):
        return name
    hashed = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:24]
    return f"{re.sub(r'[^A-Za-z0-9_]', '_', name)[:40]}+{hashed}"


def _remove_tree(path: Path) -> None:
    if not path.exists():
        return
    path.chmod(0o700)
    for _, folders, _, parent in os.fwalk(path):  # Tools such as Go's leave read-only folders.
        for name in folders:
            mode = os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode
            if stat.S_ISDIR(mode) and mode & 0o700 != 0o700:
                os.chmod(name, 0o700, dir_fd=parent)
    shutil.rmtree(path)
