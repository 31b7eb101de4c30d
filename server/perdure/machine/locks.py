"""Locks between processes. They are `flock`s, so the kernel frees them however their holder ends."""

import asyncio
import fcntl
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Self

from perdure.machine import descriptors
from perdure.machine.errors import SetupError
from perdure.machine.folders import make_folder

_POLL_S = 0.02
# A killed daemon keeps its lock for a moment, while the kernel takes it apart.
_DYING_HOLDER_S = 1.0


class DataFolderLock:
    """One daemon per data folder. Whoever holds this knows that the folder's previous daemon is dead.

    Use it as a context manager, or call `acquire` and `release`. Children do not inherit it.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "daemon.lock"
        self._descriptor: int | None = None

    def acquire(self) -> None:
        """Create the folder if need be and lock it, or raise a `SetupError` that names the holder's pid."""
        descriptor = _open(self._path)
        deadline = time.monotonic() + _DYING_HOLDER_S
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                pid = os.pread(descriptor, 32, 0).decode(errors="replace").strip() or "unknown"
                descriptors.release(descriptor)
                raise SetupError(
                    f"Another perdure daemon (pid {pid}) is using the data folder {self._path.parent}. "
                    "Stop it, or give this one its own folder with --data-dir."
                )
            time.sleep(_POLL_S)
        try:  # Over the old one, which takes no new space in a full folder.
            os.ftruncate(descriptor, os.pwrite(descriptor, b"%d\n" % os.getpid(), 0))
        except OSError as error:
            descriptors.release(descriptor)
            raise SetupError(
                f"Cannot write in the data folder {self._path.parent}: {error.strerror}. "
                "Make room there, or choose another with --data-dir."
            ) from error
        self._descriptor = descriptor

    def release(self) -> None:
        """Unlock. The file stays: removing it would let two daemons lock two different files."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None and descriptors.is_held(descriptor):
            try:  # Blank the pid, or a script would signal whoever gets that number next.
                os.pwrite(descriptor, b" " * os.fstat(descriptor).st_size, 0)
            finally:
                descriptors.release(descriptor)

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


@asynccontextmanager
async def file_lock(path: Path, *, timeout_s: float, refusal: str) -> AsyncIterator[int]:
    """Hold the lock file `path`, or raise `SetupError(refusal)` if it stays taken for `timeout_s`.

    Yields the descriptor. A child that is passed it keeps the lock for as long as it lives.
    """
    descriptor = _open(path)
    try:
        deadline = time.monotonic() + timeout_s
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise SetupError(refusal)
            await asyncio.sleep(_POLL_S)
        yield descriptor
    finally:
        descriptors.release(descriptor)


def _open(path: Path) -> int:
    make_folder(path.parent)
    try:
        return descriptors.hold(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError as error:
        raise SetupError(
            f"Cannot open {path}: {error.strerror}. Run perdure as the folder's owner, or use another folder."
        ) from error


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
