"""An ordinary `perdure serve` with a folder, a port and a token of its own, for the tour and for evals."""

import os
import secrets
import signal
import stat
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from perdure.cli.failures import CommandError
from perdure.client import Client
from perdure.machine import Child

_POLL_S = 0.02
_START_TIMEOUT_S = 1800  # The first start on a machine may have to install Postgres.
_STOP_TIMEOUT_S = 60


class TemporaryDaemon:
    """It ends with this process at the latest. Its data is in `folder`, which the caller removes.

    What it prints, such as a download's progress or why it cannot start, goes to our standard error.
    """

    def __init__(self, folder: Path, config: Path | None, env: Mapping[str, str]) -> None:
        self.folder = folder
        self.data_dir = folder / "data"
        self.address = "127.0.0.1:0"
        self._config = config
        self._token = secrets.token_urlsafe()
        self._env = {**env, "PERDURE_TOKEN": self._token}
        self._child: Child | None = None

    def client(self, patience_s: float = 120.0) -> Client:
        return Client(self.address, self._token, tls=False, patience_s=patience_s)

    async def start(self) -> int:
        """Return its pid once it takes calls. It keeps the port that it was first given."""
        published = self.data_dir / "address"
        published.unlink(missing_ok=True)
        command = [
            *("/bin/sh", "-c", 'cd "$0" && exec "$@"', os.getcwd()),  # A `Child` starts in the root folder.
            *(sys.executable, "-P", "-m", "perdure.cli", "serve", "--listen", self.address, "--web", "off"),
            *("--data-dir", str(self.data_dir), *([f"--config={self._config}"] if self._config else [])),
        ]
        self._child = Child(command, log=None, stop_signal=signal.SIGTERM, env=self._env)
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not published.exists():
            if await self._child.wait(_POLL_S) is not None or time.monotonic() > deadline:
                raise CommandError("The temporary daemon did not start. Any reason that it gave is above.")
        self.address = published.read_text().strip()
        return self._child.pid

    async def kill(self) -> bool:
        """Send SIGKILL, and return whether it died of that."""
        assert self._child
        os.kill(self._child.pid, signal.SIGKILL)
        status = await self._child.wait(_STOP_TIMEOUT_S)
        await self.stop()
        return status == -signal.SIGKILL

    async def stop(self) -> None:
        if self._child:
            await self._child.stop(_STOP_TIMEOUT_S)


def new_folder(prefix: str) -> Path:
    """A temporary folder in which the daemon's own Postgres can run."""
    if os.geteuid() != 0:
        return Path(tempfile.mkdtemp(prefix=prefix))
    # Root's Postgres runs as another user, who must be able to pass through.
    parent = Path(tempfile.gettempdir())
    is_open = all(each.stat().st_mode & stat.S_IXOTH for each in (parent, *parent.parents))
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent if is_open else "/tmp"))
    folder.chmod(0o711)
    return folder
