"""Noticing edits, for `serve --reload`.

It polls the few files that were read, as Django's reloader does. A watch on the whole folder would also hear
the workspaces, the database and the virtual environment that may be in it.
"""

import asyncio
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from perdure.server.config.tables import Config

_POLL_S = 0.2
_SEARCHED_MAX = 5_000
_Stamp = tuple[float, int, int] | None  # When it was changed, its size and its inode.


class Watcher:
    """Make it before the config is first read, so that it misses no edit."""

    def __init__(self) -> None:
        self.has_failed = False  # Then the mend may be in a file that has never been read.
        self._read_at = time.time()

    async def keep_watching(
        self, sources: Callable[[], tuple[Config, Iterable[Path]]], on_edit: Callable[[], object]
    ) -> None:
        """`sources` gives the config in use and its modules' files. A burst of edits counts as one."""
        seen: dict[Path, _Stamp] = {}
        is_due = False
        while True:
            stamps = await asyncio.to_thread(self._stamps, *sources())
            is_edited = any(
                stamp != seen[file] if file in seen else stamp and stamp[0] >= self._read_at
                for file, stamp in stamps.items()
            )
            if is_due and not is_edited:
                self._read_at = time.time()
                on_edit()
            seen, is_due = stamps, is_edited
            await asyncio.sleep(_POLL_S)

    def _stamps(self, config: Config, modules: Iterable[Path]) -> dict[Path, _Stamp]:
        files = [config.path or config.folder / "perdure.toml", config.folder / ".env", *config.named_files]
        for folder in {folder for agent in config.agents.values() for folder in agent.skills}:
            files += [folder / "SKILL.md", *folder.glob("*/SKILL.md")]
        for path in {path for agent in config.agents.values() for path in agent.subagent_files}:
            files += [path, *itertools.islice(path.rglob("*.[mM][dD]"), _SEARCHED_MAX)]
        if self.has_failed:
            files += [it for it in itertools.islice(_walk(config.folder), _SEARCHED_MAX) if _is_source(it)]
        return {file: _stamp(file) for file in (*files, *modules)}


def _walk(top: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(top):
        if {"pyvenv.cfg", "daemon.lock"} & set(files):
            folders.clear()
        folders[:] = [it for it in folders if not it.startswith(".") and it != "node_modules"]
        yield from (Path(folder, name) for name in (*folders, *files))


def _is_source(file: Path) -> bool:
    """Not any text file, as that may be the very log in which each failure is reported."""
    return file.suffix in (".py", ".md", ".json")


def _stamp(file: Path) -> _Stamp:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_mtime, status.st_size, status.st_ino
