"""Running a shell command with bounds on its time, its output and its life."""

import asyncio
import codecs
import os
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from perdure.kernel import Command, Sandbox
from perdure.tools.supervisor import supervised

OUTPUT_CHARS_MAX = 30_000
COMMAND_BYTES_MAX = 100_000  # Linux takes at most 128 KiB in one argument.
SEARCH_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/homebrew/bin"
_STOP_GRACE_S = 1.5


@dataclass(frozen=True, slots=True)
class CommandResult:
    """How a command ended. `output` is stdout and stderr together, less the middle if it was long."""

    exit_code: int
    output: str
    timed_out: bool = False


async def run_command(
    sandbox: Sandbox,
    cwd: Path,
    command: str,
    timeout_s: float | None,
    *,
    on_output: Callable[[str], object] | None = None,
) -> CommandResult:
    """Run `command` with bash, with no input and none of this process's environment.

    Whatever it started is ended when it exits, times out or is cancelled, and if this process dies.
    Raises `ValueError` for a command that holds NUL or is too long.
    """
    if "\0" in command or len(command.encode()) > COMMAND_BYTES_MAX:
        raise ValueError(f"a command is at most {COMMAND_BYTES_MAX:,} bytes long, and holds no NUL")
    # With the workspace as its home, programs would obey dot files that an earlier call wrote.
    with tempfile.TemporaryDirectory(prefix="perdure-home-", ignore_cleanup_errors=True) as home:
        env = {"PATH": SEARCH_PATH, "HOME": home, "LANG": "C.UTF-8", "TERM": "dumb"}
        confined = sandbox.wrap(Command(("bash", "--noprofile", "--norc", "-c", command), cwd, env))
        return await _run(confined, timeout_s, _Output(on_output))


async def _run(command: Command, timeout_s: float | None, output: "_Output") -> CommandResult:
    transport, _ = await asyncio.get_running_loop().subprocess_exec(
        lambda: output,
        *supervised(command.argv),
        cwd=os.fspath(command.cwd),
        env=dict(command.env),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        await asyncio.wait([output.exited], timeout=timeout_s)
    finally:
        if timed_out := not output.exited.done():
            with suppress(ProcessLookupError):
                transport.terminate()
        # Closing kills the supervisor, so it waits until that has done its work, even after a second cancel.
        try:
            await asyncio.wait([output.exited, output.drained], timeout=_STOP_GRACE_S)
        finally:
            output.exited.add_done_callback(lambda _: transport.close())
    if (code := transport.get_returncode()) is None or timed_out:
        code = -signal.SIGKILL
    return CommandResult(code if code >= 0 else 128 - code, output.text, timed_out)


class _Output(asyncio.SubprocessProtocol):
    """Keeps the start and the end of what a process writes."""

    def __init__(self, on_output: Callable[[str], object] | None) -> None:
        loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[None] = loop.create_future()
        self.drained: asyncio.Future[None] = loop.create_future()
        self._on_output = on_output
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._head = self._tail = ""
        self._chars = 0

    @property
    def text(self) -> str:
        cut_chars = self._chars - len(self._head) - len(self._tail)
        return self._head + f"\n[{cut_chars:,} characters were cut]\n" * bool(cut_chars) + self._tail

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._add(self._decoder.decode(data))

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self._add(self._decoder.decode(b"", final=True))
            self.drained.set_result(None)

    def process_exited(self) -> None:
        self.exited.set_result(None)

    def _add(self, text: str) -> None:
        half = OUTPUT_CHARS_MAX // 2
        room = half - len(self._head)
        self._head += text[:room]
        self._tail = (self._tail + text[room:])[-half:]
        self._chars += len(text)
        if self._on_output and text:
            self._on_output(text)
