"""The tour's daemon: an ordinary `perdure serve` with a folder, a port and a token of its own."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import stat
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from perdure.cli.failures import CommandError
from perdure.client import Client
from perdure.machine import Child, cache_dir

_CONFIG = """\
[server]
log_level = "error"
log_format = "text"
drain_s = 0

[agents.writer]
tools = ["write_file"]
ask = ["write_file"]
workspace = "workspace"
max_turns = 4
retries = 2
"""
_POLL_S = 0.02
_START_TIMEOUT_S = 1800  # The first start may have to install Postgres.
_STOP_TIMEOUT_S = 60


class DemoDaemon:
    """What it prints, such as a download's progress or why it cannot start, goes to our standard error."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.workspace = folder / "workspace"
        self.data_dir = folder / "data"
        self.config = folder / "perdure.toml"
        self.address = "127.0.0.1:0"
        self._token = secrets.token_urlsafe()
        self._child: Child | None = None

    def client(self) -> Client:
        return Client(self.address, self._token, tls=False)

    async def start(self) -> int:
        """Return its pid once it takes calls. It keeps the port that it was first given."""
        published = self.data_dir / "address"
        published.unlink(missing_ok=True)
        command: list[str | Path] = [sys.executable, "-m", "perdure.cli", "serve", "--config", self.config]
        command += ["--data-dir", self.data_dir, "--listen", self.address, "--web", "off"]
        self._child = Child(command, log=None, stop_signal=signal.SIGTERM, env=self._environment())
        for _ in range(int(_START_TIMEOUT_S / _POLL_S)):
            if published.exists():
                self.address = published.read_text().strip()
                return self._child.pid
            if await self._child.wait(_POLL_S) is not None:
                break
        raise CommandError("The tour's daemon did not start. Any reason that it gave is above.")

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

    def _environment(self) -> dict[str, str]:
        """The user's own daemon and database must stay out of this. The cache is shared."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PERDURE_")}
        return inherited | {"PERDURE_TOKEN": self._token, "PERDURE_CACHE_DIR": str(cache_dir())}


@contextlib.asynccontextmanager
async def demo_daemon(model: str, base_url: str | None, codec: str | None) -> AsyncIterator[DemoDaemon]:
    """A daemon that is not yet started. Afterwards its database is gone, and after a failure all of it is."""
    daemon = DemoDaemon(_new_folder())
    unwanted = daemon.folder
    try:
        daemon.workspace.mkdir(0o700)
        daemon.config.touch(0o600)
        keys = {"model": _from_any_folder(model), "base_url": base_url, "codec": codec}
        given = [f"{key} = {json.dumps(it, ensure_ascii=False)}\n" for key, it in keys.items() if it]
        daemon.config.write_text(_CONFIG + "".join(given), "utf-8", errors="replace")
        yield daemon
        unwanted = daemon.data_dir
    finally:
        await daemon.stop()
        shutil.rmtree(unwanted, ignore_errors=True)


def _from_any_folder(model: str) -> str:
    provider, _, name = model.partition(":")
    return f"local:{os.path.abspath(name)}" if provider == "local" and os.path.isfile(name) else model


def _new_folder() -> Path:
    if os.geteuid() != 0:
        return Path(tempfile.mkdtemp(prefix="perdure-demo-"))
    # Root's Postgres runs as another user, who must be able to pass through.
    parent = Path(tempfile.gettempdir())
    is_open = all(each.stat().st_mode & stat.S_IXOTH for each in (parent, *parent.parents))
    folder = Path(tempfile.mkdtemp(prefix="perdure-demo-", dir=parent if is_open else "/tmp"))
    folder.chmod(0o711)
    return folder
