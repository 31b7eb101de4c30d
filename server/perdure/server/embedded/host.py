"""What the embedded Postgres needs from its host: binaries, a user to run as and a folder for its socket."""

import glob
import hashlib
import os
import pwd
import re
import shutil
import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path

from perdure.machine import SetupError, conda_prefix

User = tuple[int, int] | None
"""The uid and gid that Postgres runs as, or None for our own."""

_OLDEST_VERSION = 14
_FETCHED_VERSION = 18
_USUAL_BIN_DIRS = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
)
# A socket's whole path must fit in 104 bytes on macOS, and its own name takes up to 16.
_MAX_SOCKET_DIR_BYTES = 85


def choose_user(cluster: Path) -> User:
    """Postgres refuses to run as root, so root picks the data's owner, else `postgres`, else `nobody`."""
    if os.geteuid() != 0:
        return None
    if cluster.exists() and (status := cluster.stat()).st_uid != 0:
        return status.st_uid, status.st_gid
    accounts = {account.pw_name: (account.pw_uid, account.pw_gid) for account in pwd.getpwall()}
    return accounts.get("postgres") or accounts.get("nobody") or (65534, 65534)


def require_reachable(folder: Path, user: User, *, setting: str) -> None:
    """Refuse a folder that `user` cannot get into. Opening it up is for its owner to decide."""
    if user is None or _can_enter(folder, user):
        return
    closed = next(path for path in (*reversed(folder.parents), folder) if not _can_enter(path, user))
    raise SetupError(
        f"Postgres cannot run as root, and its user (uid {user[0]}) may not enter {closed}. Set {setting} "
        f"to a folder that others can reach, allow that with chmod o+x on {closed}, or pass --database."
    )


async def find_bin_dir(version: int | None, user: User) -> Path:
    """The machine's binaries of that major version (or any recent one), else conda-forge's."""
    for bin_dir in _machine_bin_dirs():
        found = _major_version(bin_dir, user)
        if found == version or (version is None and found >= _OLDEST_VERSION):
            return bin_dir
    version = version or _FETCHED_VERSION
    try:
        bin_dir = (await conda_prefix(f"postgresql {version}.*")).resolve() / "bin"
    except SetupError as error:
        raise SetupError(f"{error} Or install PostgreSQL {version} yourself, or pass --database.") from error
    require_reachable(bin_dir, user, setting="PERDURE_CACHE_DIR")
    return bin_dir


def socket_dir_for(data_dir: Path) -> Path:
    """A folder in `data_dir` if sockets and URLs can bear its path, else one in /tmp named after it."""
    inside = data_dir / "socket"
    path = os.fsencode(inside)
    if len(path) <= _MAX_SOCKET_DIR_BYTES and re.fullmatch(rb"[\w/. -]+", path):
        return inside
    return Path(f"/tmp/perdure-{os.geteuid()}-{hashlib.sha256(path).hexdigest()[:16]}")


def make_private_folder(folder: Path, user: User) -> None:
    """Create a folder for Postgres alone. One that exists must be that already: /tmp is open to anyone."""
    try:
        folder.mkdir(0o700)
    except FileExistsError:
        status = folder.lstat()
        owners = {os.geteuid(), user[0]} if user else {os.geteuid()}
        if not stat.S_ISDIR(status.st_mode) or status.st_uid not in owners:
            raise SetupError(f"{folder} is not a folder that perdure made. Remove it.") from None
        folder.chmod(0o700)
    if user:
        os.chown(folder, *user, follow_symlinks=False)


def _machine_bin_dirs() -> Iterator[Path]:
    if on_path := shutil.which("postgres"):
        yield Path(on_path).resolve().parent
    for pattern in _USUAL_BIN_DIRS:
        yield from map(Path, sorted(glob.glob(pattern), reverse=True))


def _major_version(bin_dir: Path, user: User) -> int:
    """0 if the folder has no server that `user` can run."""
    if not os.path.exists(bin_dir / "initdb"):
        return 0
    match = re.search(r"\(PostgreSQL\) (\d+)", _output([bin_dir / "postgres", "--version"], user))
    return int(match[1]) if match else 0


def _can_enter(folder: Path, user: User) -> bool:
    # Asking as that user takes ACLs and mount options into account.
    return bool(_output(["/bin/sh", "-c", 'cd "$0" && echo yes', folder], user))


def _output(command: list[str | Path], user: User) -> str:
    try:
        return subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            cwd="/",
            timeout=30,
            user=user[0] if user else None,
            group=user[1] if user else None,
            extra_groups=[] if user else None,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
