"""A daemon of its own for one run of evals, with the config's agents and an empty database."""

import asyncio
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from perdure.client import Client
from perdure.evals.errors import EvalError
from perdure.machine import Child

_START_TIMEOUT_S = 900  # The first start on a machine may fetch Postgres.
_STOP_GRACE_S = 30


@asynccontextmanager
async def temporary_daemon(config: Path | None = None) -> AsyncIterator[Client]:
    """Yield a client of a new daemon, which ends with the block or with this process."""
    with tempfile.TemporaryDirectory(prefix="perdure-eval-", ignore_cleanup_errors=True) as folder:
        if os.geteuid() == 0:
            os.chmod(folder, 0o711)  # Postgres runs as another user.
        token, data = secrets.token_urlsafe(24), Path(folder, "data")
        command = [
            *("/bin/sh", "-c", 'cd "$0" && exec "$@"', os.getcwd()),
            *(sys.executable, "-P", "-m", "perdure.cli", "serve", "--listen", "127.0.0.1:0", "--web", "off"),
            *("--data-dir", str(data), *([f"--config={config}"] if config else [])),
        ]
        # With PERDURE_TEMPORARY the daemon ignores the config's database, addresses and webhook.
        env = os.environ | {"PERDURE_TEMPORARY": "1", "PERDURE_TOKEN": token}
        daemon = Child(command, log=Path(folder, "daemon.log"), stop_signal=signal.SIGTERM, env=env)
        try:
            async with Client(await _address(daemon, data), token, tls=False, patience_s=5) as client:
                yield client
        finally:
            await daemon.stop(_STOP_GRACE_S)


async def _address(daemon: Child, data: Path) -> str:
    published, deadline = data / "address", asyncio.get_running_loop().time() + _START_TIMEOUT_S
    while not published.exists():
        if await daemon.wait(0.02) is not None or asyncio.get_running_loop().time() > deadline:
            last_words = ["it printed nothing", *daemon.last_output()][-1].removeprefix("perdure: ")
            raise EvalError(f"The temporary daemon did not start: {last_words}")
    return published.read_text().strip()
