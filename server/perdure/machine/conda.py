"""Programs that the machine lacks, installed from conda-forge into the cache."""

import hashlib
import os
import re
import shutil
import sys
from pathlib import Path

from perdure.machine.errors import SetupError
from perdure.machine.folders import cache_dir
from perdure.machine.locks import file_lock

_OTHER_INSTALL_TIMEOUT_S = 1800
# Packages have their prefix written into them, so a finished folder cannot be renamed into place.
_FINISHED = ".finished"


async def conda_prefix(package_spec: str) -> Path:
    """The folder that holds `package_spec` (say "postgresql 18.*"), with its programs in `bin`.

    The first call installs it; later ones need no network. Processes that race install it once, and an
    interrupted install is never used. Raises `SetupError`, to which the caller adds its own remedy.
    """
    if prefix := installed_prefix(package_spec):
        return prefix
    prefix = _prefix_of(package_spec)
    async with file_lock(
        Path(f"{prefix}.lock"),
        timeout_s=_OTHER_INSTALL_TIMEOUT_S,
        refusal=f"Another process is still installing {package_spec} into {prefix}. Wait for it, or stop it.",
    ):
        if not installed_prefix(package_spec):
            try:
                await _install(package_spec, prefix)
            except Exception as error:  # rattler's errors share no base class.
                raise SetupError(
                    f"Cannot install {package_spec} from conda-forge ({str(error)[:300].strip()}). "
                    "Check the network and the free disk space."
                ) from error
            (prefix / _FINISHED).touch()
    return prefix


def installed_prefix(package_spec: str) -> Path | None:
    """What `conda_prefix` would return, if that needs no download."""
    prefix = _prefix_of(package_spec)
    return prefix if os.path.exists(prefix / _FINISHED) else None


def _prefix_of(package_spec: str) -> Path:
    name = re.split(r"[^\w.-]", package_spec)[0]
    return cache_dir() / "programs" / f"{name}-{hashlib.sha256(package_spec.encode()).hexdigest()[:8]}"


async def _install(package_spec: str, prefix: Path) -> None:
    import rattler

    downloads = Path(f"{prefix}.downloads")
    for leftover in (prefix, downloads):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        records = await rattler.solve(
            ["conda-forge"],
            [package_spec],
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        size_mb = sum(record.size or 0 for record in records) / 1e6
        print(
            f"Installing {package_spec} from conda-forge ({size_mb:,.0f} MB) into {prefix}", file=sys.stderr
        )
        await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)
    finally:
        shutil.rmtree(downloads, ignore_errors=True)
    _open_to_all(prefix)


def _open_to_all(prefix: Path) -> None:
    """Undo a strict umask, since root runs Postgres as another user."""
    for path in (prefix, *prefix.rglob("*")):
        if not path.is_symlink():
            mode = path.stat().st_mode
            path.chmod(mode | (0o555 if mode & 0o100 else 0o444))
