"""File operations that cannot leave one folder.

Each path is opened part by part from the folder's own descriptor, following no link. So a process that
swaps a link in meanwhile makes the operation fail, but cannot lead it outside.
"""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from perdure.kernel import FileChange, ToolError
from perdure.kernel.internal import clean_text

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_DEPTH_MAX = 64
_NAME_BYTES_MAX = 255
_GITIGNORE_BYTES_MAX = 100_000
_UNFINISHED = ".perdure-write-"


class Folder:
    """Its methods block, take paths relative to `root`, and raise `OSError` or `ToolError`.

    Files among `hidden`, which are absolute paths, cannot be listed, read, written or deleted.
    """

    def __init__(self, root: Path, hidden: Iterable[Path] = ()) -> None:
        self.root = Path(os.path.realpath(root))
        inside = (path.relative_to(self.root) for path in hidden if path.is_relative_to(self.root))
        self._hidden = {str(path).casefold() for path in inside}  # The file system may ignore case.

    def resolve(self, path: str) -> str:
        """Follow the links in `path`, which the other methods will not do. It must end up inside."""
        resolved = Path(os.path.realpath(self.root / path))
        if not resolved.is_relative_to(self.root):
            raise ToolError(f"{path} is outside the workspace.")
        return str(resolved.relative_to(self.root))

    def stat(self, path: str) -> os.stat_result | None:
        with suppress(OSError), self._parent(path) as (parent, name):
            return os.stat(name, dir_fd=parent, follow_symlinks=False)
        return None

    def open(self, path: str) -> BinaryIO:
        with self._parent(path) as (parent, name):
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        if not stat.S_ISREG(mode := os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise ToolError(f"{path} is {'a folder' if stat.S_ISDIR(mode) else 'not a regular file'}.")
        return open(descriptor, "rb")

    def read(self, path: str, bytes_max: int) -> bytes:
        with self.open(path) as file:
            return file.read(bytes_max)

    def read_link(self, path: str) -> str:
        with self._parent(path) as (parent, name):
            return os.readlink(name, dir_fd=parent)

    def write(self, path: str, content: bytes, *, executable: bool | None = None) -> None:
        """Replace a file in one step, keeping its permissions, and make the folders above it."""
        with self._parent(path, make=True) as (parent, name):
            draft = _UNFINISHED + secrets.token_hex(6)
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=parent)
            try:
                with open(descriptor, "wb") as file:
                    file.write(content)
                    self._take_permissions(descriptor, path, executable)
                os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
            except BaseException:
                os.unlink(draft, dir_fd=parent)
                raise

    def make(self, path: str) -> None:
        """Make a folder, and those above it, if they are missing."""
        with self._parent(f"{path}/_", make=True):
            pass

    def check_writable(self, path: str) -> None:
        """Raise what `write` would for the path itself, and change nothing."""
        with suppress(FileNotFoundError), self._parent(path) as (parent, name):
            if stat.S_ISDIR(os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode):
                raise ToolError(f"{path} is a folder.")
        if any(len(os.fsencode(part)) > _NAME_BYTES_MAX for part in split(path)):
            raise ToolError(f"A name in {path} is over {_NAME_BYTES_MAX} bytes.")

    def delete(self, path: str) -> None:
        """Delete a file, or a link itself."""
        with self._parent(path) as (parent, name):
            os.unlink(name, dir_fd=parent)

    def apply(self, change: FileChange) -> None:
        """Give a path the state that the log records for it, whatever is in the way."""
        parts = split(change.path)
        if change.deleted:
            with suppress(OSError):
                self.delete(change.path)
                for depth in range(len(parts) - 1, 0, -1):
                    with self._parent("/".join(parts[:depth])) as (parent, name):
                        os.rmdir(name, dir_fd=parent)
            return
        for above in ("/".join(parts[:depth]) for depth in range(1, len(parts))):
            if (found := self.stat(above)) and not stat.S_ISDIR(found.st_mode):
                self.delete(above)
        with self._parent(change.path, make=True) as (parent, name):
            found = self.stat(change.path)
            if found and stat.S_ISDIR(found.st_mode):
                shutil.rmtree(name, dir_fd=parent)
            elif found and change.link_target:
                os.unlink(name, dir_fd=parent)
            if change.link_target:
                os.symlink(change.link_target, name, dir_fd=parent)
            else:
                self.write(change.path, change.content, executable=change.executable)

    def walk(self, under: str = ".", *, git: bool = False) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the files and links below `under` in order, except what `.gitignore` names.

        `.git` folders are entered only with `git`.
        """
        parts = [] if under == "." else split(under)
        above = ["".join(f"{part}/" for part in parts[:depth]) for depth in range(len(parts) + 1)]
        ignores = [(prefix, spec) for prefix in above[:-1] if (spec := self._gitignore(prefix))]
        # Whoever names an ignored folder wants what is in it.
        yield from self._walk(above[-1], [] if _is_ignored(above[-1], ignores) else ignores, git)

    def _walk(
        self, prefix: str, ignores: list[tuple[str, GitIgnoreSpec]], git: bool
    ) -> Iterator[tuple[str, os.stat_result]]:
        entries = self._list(prefix) if prefix.count("/") < _DEPTH_MAX else {}
        if ".gitignore" in entries and (spec := self._gitignore(prefix)):
            ignores = [*ignores, (prefix, spec)]
        for name, found in entries.items():
            is_folder = stat.S_ISDIR(found.st_mode)
            path = prefix + name + "/" * is_folder
            if name == ".git" and git and is_folder:
                yield from self._walk(path, [], False)
            if name == ".git" or name.startswith(_UNFINISHED) or _is_ignored(path, ignores):
                continue
            if is_folder:
                yield from self._walk(path, ignores, git)
            elif path.casefold() in self._hidden:
                continue
            elif stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
                yield path, found

    def _list(self, prefix: str) -> dict[str, os.stat_result]:
        entries = {}
        with suppress(OSError), self._parent(prefix + "_") as (parent, _):
            for name in sorted(os.listdir(parent)):
                with suppress(OSError):
                    entries[name] = os.stat(name, dir_fd=parent, follow_symlinks=False)
        return entries

    def _gitignore(self, prefix: str) -> GitIgnoreSpec | None:
        from pathspec import GitIgnoreSpec

        try:
            text = self.read(prefix + ".gitignore", _GITIGNORE_BYTES_MAX).decode("utf-8-sig", "replace")
        except (OSError, ToolError):
            return None
        patterns: list[Any] = []
        for line in text.splitlines():
            with suppress(Exception):  # Like git, pass over a line that makes no sense.
                patterns += GitIgnoreSpec.from_lines([line], backend="simple").patterns
        with suppress(Exception):
            return GitIgnoreSpec(patterns, backend="re2")  # So that no pattern can take exponential time.
        return None

    def _take_permissions(self, descriptor: int, path: str, executable: bool | None) -> None:
        old = self.stat(path)
        if old is None or not stat.S_ISREG(old.st_mode):
            old = os.fstat(descriptor)
        with suppress(PermissionError):
            os.fchown(descriptor, old.st_uid, old.st_gid)
        mode = old.st_mode & 0o777
        if executable is not None:
            mode = mode & ~0o111 | ((mode & 0o444) >> 2 if executable else 0)
        os.fchmod(descriptor, mode)

    @contextmanager
    def _parent(self, path: str, *, make: bool = False) -> Iterator[tuple[int, str]]:
        *above, name = split(path)
        if path.casefold() in self._hidden:
            raise PermissionError(errno.EACCES, "This file holds config or secrets, and is closed to tools")
        descriptor = os.open(self.root, _DIRECTORY)
        try:
            for part in above:
                if make:
                    with suppress(FileExistsError):
                        os.mkdir(part, dir_fd=descriptor)
                outer, descriptor = descriptor, os.open(part, _DIRECTORY, dir_fd=descriptor)
                os.close(outer)
            yield descriptor, name
        finally:
            os.close(descriptor)


def split(path: str) -> list[str]:
    """The parts of a plain relative path."""
    parts = path.split("/")
    if path == ".":
        raise ToolError("That is the workspace folder itself. Name a file.")
    if "\0" in path or {"", ".", ".."}.intersection(parts) or len(parts) > _DEPTH_MAX:
        raise ToolError(f"{path!r} is not a plain path inside the workspace.")
    return parts


def _is_ignored(path: str, ignores: list[tuple[str, GitIgnoreSpec]]) -> bool:
    for prefix, spec in reversed(ignores):
        if (verdict := spec.check_file(clean_text(path[len(prefix) :])).include) is not None:
            return verdict
    return False
