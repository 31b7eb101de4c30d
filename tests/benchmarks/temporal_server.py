"""Temporal's development server, on loopback, with its SQLite store in a file."""

import contextlib
import socket
import subprocess

from perdure.machine.conda import conda_prefix
from tests.support.daemon import eventually, free_port

PACKAGE = "temporalio-cli 1.7.*"

_SETTINGS = (
    "frontend.enableServerVersionCheck=false",  # Or it reports itself to its makers.
    "system.enableActivityEagerExecution=true",
    "system.enableEagerWorkflowStart=true",
    "history.transferProcessorMaxPollRPS=10000",  # The default of 20 makes each activity wait 50 ms.
)
# As durable as Postgres with fsync on, and quicker than SQLite's default journal.
_PRAGMAS = ("journal_mode=WAL", "synchronous=FULL")


@contextlib.asynccontextmanager
async def temporal_server(folder, env):
    """Give its address and its process."""
    folder.mkdir()
    port, log_path = free_port(), folder / "server.log"
    command = [await conda_prefix(PACKAGE) / "bin" / "temporal", "server", "start-dev", "--headless"]
    command += ["--ip=127.0.0.1", f"--port={port}", f"--db-filename={folder / 'temporal.db'}"]
    command += ["--disable-config-file", *(f"--sqlite-pragma={each}" for each in _PRAGMAS)]
    command += [f"--dynamic-config-value={each}" for each in _SETTINGS]
    with _started(command, env, log_path) as process:

        def listens():
            assert process.poll() is None, f"Temporal's server exited:\n{log_path.read_text()}"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        await eventually(listens)
        yield f"127.0.0.1:{port}", process


@contextlib.contextmanager
def _started(command, env, log_path):
    with (
        log_path.open("wb") as log,
        subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
