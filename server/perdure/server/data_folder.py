"""The small files in the data folder, by which clients on this machine find the daemon."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path

from perdure.machine import SetupError
from perdure.server.access import new_secret


class DataFolder:
    """Use it only while holding the folder's lock."""

    def __init__(self, path: Path) -> None:
        self.path = path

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
        self._write("address", address)

    def _kept(self, name: str, make: Callable[[], str]) -> str:
        try:
            value = (self.path / name).read_text("utf-8-sig").strip()
        except FileNotFoundError:
            value = ""
        return value or self._write(name, make())

    def _write(self, name: str, value: str) -> str:
        draft = self.path / f".{name}.new"
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            file.write(value + "\n")
        draft.replace(self.path / name)
        return value
