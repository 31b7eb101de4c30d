"""Child processes that do not outlive us, even when we are killed with SIGKILL.

Each child shares a new process group with a watcher: a shell that reads a pipe whose other end only we
hold. However we end, the kernel closes our end, and the watcher signals the group. Unlike Linux's
parent-death signal, this is portable, survives a change of user, and is not tied to the spawning thread.
"""

import asyncio
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from perdure.machine import descriptors
from perdure.machine.errors import SetupError

_WATCHER = 'trap "" HUP INT TERM; read -r _; kill -s "$0" 0'
_POLL_S = 0.01
_STDERR = 2
_LOG_TAIL_BYTES = 8192


class Child:
    """A program, started at once, that gets `stop_signal` when `stop` is called or this process dies.

    It belongs to no thread or event loop, and Ctrl-C in our terminal does not reach it. Its output replaces
    the file `log`, or with None goes to our stderr. `user` is a (uid, gid) to run it as.
    Raises `SetupError` if it cannot be started.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        log: Path | None,
        stop_signal: signal.Signals = signal.SIGKILL,
        env: Mapping[str, str] | None = None,
        user: tuple[int, int] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self._log = log
        self._stop_signal = stop_signal
        watched, self._lifeline = os.pipe()
        descriptors.hold(self._lifeline)
        # The watcher comes first, so that there is no instant at which the child is unwatched.
        with open(watched, "rb") as stdin:
            self._watcher = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHER, stop_signal.name.removeprefix("SIG")],
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
                process_group=0,
            )
        try:
            with open(log, "wb", opener=_open_private) if log else nullcontext(_STDERR) as output:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd="/",
                    env=env,
                    pass_fds=pass_fds,
                    process_group=self._watcher.pid,
                    user=user[0] if user else None,
                    group=user[1] if user else None,
                    extra_groups=[] if user else None,
                )
        except OSError as error:
            self._end_group()
            raise SetupError(f"Cannot run {command[0]}: {error}. Check that path's permissions.") from error

    @property
    def pid(self) -> int:
        """The program's own process id."""
        return self._process.pid

    @property
    def returncode(self) -> int | None:
        """The exit status, or None while the program runs."""
        return self._process.poll()

    def last_output(self) -> list[str]:
        """The last lines that the program wrote, to explain a failure with."""
        if self._log is None:
            return []
        with suppress(OSError), self._log.open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            return [line for line in log.read().decode(errors="replace").splitlines() if line.strip()]
        return []

    async def wait(self, timeout_s: float) -> int | None:
        """Wait for the program to end. Returns its exit status, or None if it still runs."""
        deadline = time.monotonic() + timeout_s
        while self.returncode is None and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)
        return self.returncode

    async def stop(self, grace_s: float = 10) -> None:
        """Send `stop_signal`, and kill the group after `grace_s`. Call it also if the program has ended."""
        try:
            self._process.send_signal(self._stop_signal)
            await self.wait(grace_s)
        finally:
            self._end_group()
        await self.wait(grace_s)

    def _end_group(self) -> None:
        # Until the watcher is reaped, its id cannot come to name someone else's group.
        if self._watcher.returncode is None:
            with suppress(ProcessLookupError, PermissionError):  # macOS, for a group of zombies.
                os.killpg(self._watcher.pid, signal.SIGKILL)
            self._watcher.wait()
            descriptors.release(self._lifeline)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
