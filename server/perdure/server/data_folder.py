"""The data folder: its free space, and the small files by which clients on this machine find the daemon."""

import asyncio
import os
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from perdure.machine import SetupError
from perdure.machine.logs import get_logger
from perdure.server.access import new_secret
from perdure.server.failures import reported

_FULL_BELOW_BYTES = 1_000_000
_SPACE_POLL_S = 2.0

log = get_logger()


class DataFolder:
    """Use it only while holding the folder's lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.free_bytes: int | None = None  # As last measured.

    def owner_secret(self) -> str:
        """The daemon's own token: PERDURE_TOKEN, or else one kept here for the folder's owner alone."""
        if secret := os.environ.get("PERDURE_TOKEN", "").strip():
            if not (secret.isascii() and secret.isprintable()):
                raise SetupError("PERDURE_TOKEN must be printable ASCII, as it travels in a header.")
            return secret
        return self._kept("token", new_secret)

    def identity(self) -> str:
        """Names this very folder. A copy, as in a machine image, has another inode and so another name."""
        stat = self.path.stat()
        return f"{self._kept('id', lambda: secrets.token_hex(8))}-{os.uname().nodename}-{stat.st_ino}"

    def publish_address(self, address: str) -> None:
        """A daemon must start in a full folder too, since deleting sessions is how to make room."""
        with reported("publishing the address", SetupError):
            if self._read("address") != address:
                (self.path / "address").unlink(missing_ok=True)  # Better none than another daemon's.
                self._write("address", address)

    async def keep_watching_space(self) -> None:
        was_full = False
        while True:
            with reported("measuring the data folder", OSError):
                self.free_bytes = (await asyncio.to_thread(shutil.disk_usage, self.path)).free
                full = self.free_bytes < _FULL_BELOW_BYTES
                if full and not was_full:
                    remedy = "free some space, or delete sessions that have large workspaces"
                    log.error("the data folder is full", folder=str(self.path), remedy=remedy)
                elif was_full and not full:
                    log.info("the data folder has room again", folder=str(self.path))
                was_full = full
            await asyncio.sleep(_SPACE_POLL_S)

    def _kept(self, name: str, make: Callable[[], str]) -> str:
        return self._read(name) or self._write(name, make())

    def _read(self, name: str) -> str:
        try:
            return (self.path / name).read_text("utf-8-sig").strip()
        except FileNotFoundError:
            return ""

    def _write(self, name: str, value: str) -> str:
        draft = self.path / f".{name}.new"
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                file.write(value + "\n")
            draft.replace(self.path / name)
        except OSError as error:
            raise SetupError(
                f"Cannot write in the data folder {self.path}: {error.strerror}. "
                "Make room there, or choose another with --data-dir."
            ) from error
        return value
