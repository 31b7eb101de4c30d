"""Runs one command, and ends everything that it started when it exits, on SIGTERM, or if `PARENT` dies.

    python -I -S supervisor.py PARENT PROCESSES_MAX COMMAND...

A process group would lose whatever calls `setsid`. On Linux, orphans are handed to this process instead,
so none gets away; elsewhere only the group is ended. It starts before every command, so it imports little.
"""

import os
import select
import signal
import sys

_POLL_S = 0.1
_PR_SET_CHILD_SUBREAPER = 36


def supervised(argv: "tuple[str, ...]", *, processes_max: int = 0) -> "tuple[str, ...]":
    """The arguments that run `argv` under a supervisor. With `processes_max` it may be nested in another."""
    parent = 0 if processes_max else os.getpid()
    return (sys.executable, "-I", "-S", __file__, str(parent), str(processes_max), *argv)


def _main(parent: int, processes_max: int, argv: "list[str]") -> int:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    try:
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        child = os.posix_spawnp(argv[0], argv, os.environ, setpgroup=0, setsigdef=ignored_by_python)
    except OSError as error:
        print(f"Cannot run {argv[0]}: {error.strerror}", file=sys.stderr)
        return 127
    os.close(0)
    os.close(1)
    try:
        while os.getppid() == parent:
            if select.select([signals], [], [], _POLL_S)[0] and signal.SIGTERM in os.read(signals, 4096):
                break
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child:
                    code = os.waitstatus_to_exitcode(ended[1])
                    return code if code >= 0 else 128 - code
            if processes_max and len(_descendants()) > processes_max:
                print(f"Stopped: the limit of {processes_max} processes was passed.", file=sys.stderr)
                break
        return 128 + signal.SIGKILL
    finally:
        _end_all(child)


def _end_all(group: int) -> None:
    doomed = [-group]
    while True:
        for pid in doomed:
            try:  # noqa: SIM105
                os.kill(pid, signal.SIGKILL)
            except OSError:
                pass
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        select.select([], [], [], 0.002)
        doomed = _descendants()


def _descendants() -> "list[int]":
    children: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc") if sys.platform == "linux" else ()):
        try:
            with open(f"/proc/{name}/stat", "rb") as status:
                children.setdefault(int(status.read().rpartition(b")")[2].split()[1]), []).append(int(name))
        except (OSError, IndexError):
            continue
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, ())
    return found


if __name__ == "__main__":
    sys.exit(_main(int(sys.argv[1]) or os.getppid(), int(sys.argv[2]), sys.argv[3:]))
