"""A real PostgreSQL that lives in the data folder and runs for as long as we do.

In the data folder:

    postgres/        the cluster. It is built as postgres.new, so it is there whole or not at all
    postgres.lock    held by every Postgres process that we start: whoever gets it knows that all are gone
    postgres.log     the server's output since it last started; postgres.log.1 is the time before
    socket/          the only way in, closed to other users
"""

import asyncio
import os
import shutil
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self
from urllib.parse import quote

from perdure.machine import Child, SetupError, file_lock, make_folder
from perdure.machine.logs import get_logger
from perdure.server.embedded import host as postgres_host

_SETTINGS = {"listen_addresses": "", "port": "5432", "fsync": "on", "log_checkpoints": "off"}
_INITDB_OPTIONS = ("--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale")
_INHERITED_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "TZ")
_START_TIMEOUT_S = 600  # Replaying the write-ahead log after a power cut can take minutes.
_STOP_TIMEOUT_S = 60
_POLL_S = 0.01
_SUPERVISE_EVERY_S = 0.5
_RETRY_AFTER_S = 5

log = get_logger()


class EmbeddedPostgres:
    """Runs Postgres in `data_dir`, until `stop` or the death of this process.

    Use it as an async context manager, or call `start` and `stop`. While the event loop that started it
    runs, a server that dies is started again. `settings` adds to or overrides its configuration parameters.
    """

    bin_dir: Path
    """The folder with `postgres`, `psql` and the rest. Set by `start`."""

    def __init__(self, data_dir: Path, *, settings: Mapping[str, str] | None = None) -> None:
        self._data_dir = data_dir.resolve()
        self._cluster = self._data_dir / "postgres"
        self._log = self._data_dir / "postgres.log"
        self._settings = {**_SETTINGS, **(settings or {})}
        self._user: postgres_host.User = None
        self._server: Child | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self.socket_dir = postgres_host.socket_dir_for(self._data_dir)

    @property
    def dsn(self) -> str:
        """The URL to connect to. It is the same after a restart."""
        host = quote(str(self.socket_dir))
        return f"postgresql://postgres@/postgres?host={host}&port={self._settings['port']}"

    @property
    def pid(self) -> int | None:
        """The server's process id, or None if it is not running."""
        return self._server.pid if self._server and self._server.returncode is None else None

    async def start(self) -> None:
        """Return once the server takes connections, or raise `SetupError`. Does nothing if it is running."""
        if self.pid is not None:
            return
        await self.stop()
        await self._launch()
        self._supervisor = asyncio.create_task(self._supervise())

    async def stop(self) -> None:
        """Close the server's connections and shut it down cleanly."""
        if self._supervisor is not None and self._supervisor.cancel():
            await asyncio.wait([self._supervisor])
        await self._shut_down()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def _supervise(self) -> None:
        while True:
            await asyncio.sleep(_SUPERVISE_EVERY_S)
            if self.pid is None:
                log.warning("postgres is down; starting it again")
                try:
                    await self._launch()
                except SetupError as error:
                    log.error("postgres could not be started", cause=str(error))
                    await asyncio.sleep(_RETRY_AFTER_S)

    async def _launch(self) -> None:
        await self._shut_down()
        try:
            async with file_lock(
                make_folder(self._data_dir) / "postgres.lock",
                timeout_s=_STOP_TIMEOUT_S,
                refusal=f"An earlier Postgres is still running in {self._cluster}. "
                "Stop it (its pid is in postmaster.pid there), or use another --data-dir.",
            ) as lock:
                await self._prepare(lock)
                await self._serve(lock)
        except OSError as error:
            raise SetupError(
                f"Cannot set up Postgres in {self._data_dir}: {error}. Use another --data-dir, or --database."
            ) from error

    async def _shut_down(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            await server.stop(_STOP_TIMEOUT_S)
            with suppress(OSError):
                self.socket_dir.rmdir()

    async def _prepare(self, lock: int) -> None:
        self._user = postgres_host.choose_user(self._cluster)
        postgres_host.require_reachable(self._data_dir, self._user, setting="--data-dir")
        version = self._data_version()
        self.bin_dir = await postgres_host.find_bin_dir(version, self._user)
        if version is None:
            await self._create_cluster(lock)
        postgres_host.make_private_folder(self.socket_dir, self._user)
        self._remove_stale_pid_files()

    def _data_version(self) -> int | None:
        if not self._cluster.exists():
            return None
        try:
            return int((self._cluster / "PG_VERSION").read_text())
        except (FileNotFoundError, ValueError):
            raise SetupError(
                f"{self._cluster} is not a Postgres database: it has no valid PG_VERSION. "
                "Restore it from a backup, or move it away to start afresh."
            ) from None

    async def _create_cluster(self, lock: int) -> None:
        unfinished = self._data_dir / "postgres.new"
        shutil.rmtree(unfinished, ignore_errors=True)
        postgres_host.make_private_folder(unfinished, self._user)
        initdb = self._run("initdb", ["-D", str(unfinished), *_INITDB_OPTIONS], signal.SIGKILL, lock)
        try:
            if await initdb.wait(_START_TIMEOUT_S) != 0:
                raise self._failure("could not create its database", initdb)
        finally:
            await initdb.stop()
        unfinished.rename(self._cluster)
        folder = os.open(self._data_dir, os.O_RDONLY)
        try:
            os.fsync(folder)  # Were a power cut to undo the rename, the next start would erase the data.
        finally:
            os.close(folder)

    def _remove_stale_pid_files(self) -> None:
        """Postgres believes a pid file whose number is a zombie's, or was reused, as in a new container."""
        for pid_file in (self._cluster / "postmaster.pid", *self.socket_dir.glob("*.lock")):
            lines = _lines(pid_file)
            # The lock rules out a server of ours, but not one that an operator started by hand.
            if not (lines and _may_be_postgres(lines[0])):
                pid_file.unlink(missing_ok=True)

    async def _serve(self, lock: int) -> None:
        settings = {**self._settings, "unix_socket_directories": f'"{self.socket_dir}"'}
        options = [f"--{name}={value}" for name, value in settings.items()]
        with suppress(FileNotFoundError):
            self._log.replace(f"{self._log}.1")  # It may tell why the last server died.
        # SIGINT is the fast shutdown, which does not wait for clients to leave.
        server = self._run("postgres", ["-D", str(self._cluster), *options], signal.SIGINT, lock)
        deadline = time.monotonic() + _START_TIMEOUT_S
        try:
            while not self._is_ready(server):
                if await server.wait(_POLL_S) is not None or time.monotonic() > deadline:
                    raise self._failure("did not start", server)
        except BaseException:
            await server.stop()
            raise
        self._server = server

    def _is_ready(self, server: Child) -> bool:
        # pg_ctl reads the same two lines.
        lines = _lines(self._cluster / "postmaster.pid")
        return lines[:1] == [str(server.pid)] and lines[-1] == "ready"

    def _run(self, program: str, arguments: list[str], stop_signal: signal.Signals, lock: int) -> Child:
        env = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        return Child(
            [self.bin_dir / program, *arguments],
            log=self._log,
            stop_signal=stop_signal,
            env={**env, "LC_ALL": "C"},
            user=self._user,
            pass_fds=[lock],
        )

    def _failure(self, what: str, child: Child) -> SetupError:
        output = child.last_output()
        errors = [line for line in output if any(mark in line for mark in ("FATAL", "PANIC", "error:"))]
        cause = (errors[-1:] or output[-1:] or ["it gave no reason"])[0]
        return SetupError(f"Postgres {what} ({cause}). See {self._log}, or pass --database.")


def _lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text(errors="replace").splitlines()]
    except FileNotFoundError:
        return []


def _may_be_postgres(pid: str) -> bool:
    if not Path("/proc/self/stat").exists():
        return True  # Postgres will judge for itself.
    try:
        status = Path(f"/proc/{abs(int(pid))}/stat").read_text(errors="replace")
    except (OSError, ValueError):
        return False
    _, name, state = status.split()[:3]
    return name in ("(postgres)", "(postmaster)") and state != "Z"
