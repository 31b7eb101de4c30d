"""The sandbox, on bubblewrap."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from perdure.kernel import Command
from perdure.machine import SetupError, cache_dir, conda_prefix, data_dir, installed_prefix
from perdure.tools.processes import run_command
from perdure.tools.supervisor import supervised

# The sandbox starts empty and is given these, so sockets, data and homes are hidden wherever they are.
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/nix/store")
# A command keeps our user id, and for root that alone opens these.
_SECRETS = ("/etc/perdure", "/etc/ssh", "/etc/ssl/private")
_CONDA_PACKAGE = "bubblewrap"
_CHECK_TIMEOUT_S = 30
_WITHOUT = 'or set sandbox = "none" to run commands unconfined.'


class BubblewrapSandbox:
    """A `Sandbox` in which a command sees the system's programs, read-only, and its own workspace.

    `readable` shows more paths, and puts their `bin` folders on `PATH`; `python` does so for the running
    Python. `hidden` covers paths inside what is shown. The more specific path wins. `memory_mb` bounds each
    process's heap, and `/tmp`. `network` shares the host's network, loopback included.
    """

    def __init__(
        self,
        network: bool = False,
        *,
        hidden: Iterable[Path | str] = (),
        readable: Iterable[Path | str] = (),
        python: bool = False,
        memory_mb: int = 4096,
        processes_max: int = 512,
    ) -> None:
        if min(memory_mb, processes_max) < 1:
            raise ValueError("a sandbox's memory_mb and processes_max must be at least 1")
        self.network, self.memory_mb, self.processes_max = network, memory_mb, processes_max
        self.readable = _absolute([*readable, *(_python_paths() if python else ())])
        self.hidden = _absolute([*hidden, *_SECRETS, "~", data_dir(), cache_dir() / "workspaces"])
        if missing := [path for path in self.readable if not path.exists()]:
            raise ValueError(f"{missing[0]} does not exist, so the sandbox cannot show it")

    @classmethod
    async def check(cls, *, install: bool = False) -> None:
        """Raise `SetupError`, with the remedy, unless a command can be confined on this machine.

        With `install`, fetch conda-forge's bubblewrap into the cache if the machine has none.
        """
        if install and sys.platform == "linux" and not _find_bwrap():
            await conda_prefix(_CONDA_PACKAGE)
        with tempfile.TemporaryDirectory() as folder:
            result = await run_command(cls(), Path(folder), "true", _CHECK_TIMEOUT_S)
        if result.exit_code:
            raise SetupError(
                f"The sandbox cannot start ({result.output.strip()[:300] or 'it timed out'}). "
                "Allow unprivileged user namespaces "
                f"(in a container, in its seccomp and AppArmor profiles too), {_WITHOUT}"
            )

    def wrap(self, command: Command) -> Command:
        if not (bwrap := _find_bwrap()):
            remedy = "Install it (apt install bubblewrap)," if sys.platform == "linux" else "Run on Linux,"
            raise SetupError(
                f"The sandbox needs bubblewrap, which is not on this machine. {remedy} {_WITHOUT}"
            )
        workspace = os.path.realpath(command.cwd)
        programs = [str(path / "bin") for path in self.readable if (path / "bin").is_dir()]
        env = {
            **command.env,
            "HOME": "/tmp",
            "PATH": ":".join([*programs, command.env.get("PATH", os.defpath)]),
        }
        limits = f'ulimit -c 0 -d {self.memory_mb * 1024} -u {self.processes_max}; exec "$@"'
        argv = (
            *(bwrap, "--unshare-all", *(["--share-net"] if self.network else ())),
            *("--die-with-parent", "--new-session", "--cap-drop", "ALL"),
            *self._mounts(bwrap, workspace),
            *("--chdir", workspace, "--"),
            *("bash", "--noprofile", "--norc", "-c", limits, "bash", *command.argv),
        )
        if os.getuid() == 0:  # Linux exempts root from the process limit.
            argv = supervised(argv, processes_max=self.processes_max)
        return Command(argv, command.cwd, env)

    def _mounts(self, bwrap: str, workspace: str) -> Iterator[str]:
        size = ("--size", str(self.memory_mb << 20)) if _can_size_tmpfs(bwrap) else ()
        yield from ("--proc", "/proc", "--ro-bind", "/proc/sys", "/proc/sys", "--dev", "/dev")
        yield from (*size, "--tmpfs", "/dev/shm", *size, "--tmpfs", "/tmp")
        shown = [Path(path) for path in _SYSTEM if os.path.exists(path)] + self.readable
        if self.network and (resolver := Path("/etc/resolv.conf").resolve()).exists():
            shown.append(resolver)
        mounts: dict[Path, tuple[str, ...]] = {}
        for path in shown:
            mounts[path] = ("--ro-bind", str(path), str(path))
        mounts[Path(workspace)] = ("--bind", workspace, workspace)
        for cover in _covers([*self.hidden, *_private_settings()], list(mounts)):
            mounts.setdefault(
                cover, ("--tmpfs", str(cover)) if cover.is_dir() else ("--ro-bind", os.devnull, str(cover))
            )
        for path in sorted(mounts):  # A folder sorts before what is inside it.
            yield from mounts[path]
        covered = [path for path, mount in mounts.items() if mount[0] == "--tmpfs"]
        for path in (*covered, Path("/dev"), Path("/")):
            yield from ("--remount-ro", str(path))


def _covers(hidden: list[Path], shown: list[Path]) -> Iterator[Path]:
    """Each place at which a hidden path would show, by whatever link it is reached."""
    sources = {path: path.resolve() for path in shown}
    for secret in (Path(os.path.realpath(path)) for path in hidden if os.path.exists(path)):
        for path, source in sources.items():
            if secret.is_relative_to(source):
                yield path / secret.relative_to(source)


@functools.cache
def _private_settings() -> tuple[Path, ...]:
    """What in /etc is closed to other users, such as password hashes and keys."""
    private = []
    for folder, folders, files in os.walk("/etc"):
        for name in (*folders, *files):
            path = Path(folder, name)
            if not path.is_symlink() and not path.stat().st_mode & 0o004:
                private.append(path)
                folders[:] = [other for other in folders if other != name]
    return tuple(private)


def _find_bwrap() -> str | None:
    fetched = installed_prefix(_CONDA_PACKAGE)
    return shutil.which("bwrap") or (str(fetched / "bin" / "bwrap") if fetched else None)


@functools.cache
def _can_size_tmpfs(bwrap: str) -> bool:
    usage = subprocess.run([bwrap, "--help"], capture_output=True, env={}, timeout=_CHECK_TIMEOUT_S)
    return b"--size" in usage.stdout


def _python_paths() -> list[str]:
    """A virtual environment's interpreter is a link into the installation that it was made from.

    An editable perdure lies outside both, and pytest would fail to load its plugin.
    """
    ours = [path for path in sys.modules["perdure"].__path__ if not Path(path).is_relative_to(sys.prefix)]
    return [sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix), *ours]


def _absolute(paths: Iterable[Path | str]) -> list[Path]:
    return list(dict.fromkeys(Path(os.path.abspath(os.path.expanduser(path))) for path in paths))
