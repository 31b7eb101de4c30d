"""Helpers for tests about processes that must, or must not, outlive others."""

import asyncio
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager


@contextmanager
def python_process(code, *arguments):
    """Runs `code`, then idles. On leaving the block it gets SIGKILL, if the test has not sent that."""
    command = [sys.executable, "-u", "-c", textwrap.dedent(code) + "\ninput()", *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def is_running(pid):
    """False for a zombie too: in a container, nothing may reap orphans."""
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        if sys.platform == "linux":
            return False
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


async def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)
