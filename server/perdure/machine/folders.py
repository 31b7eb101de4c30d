"""Where data and caches live."""

import os
from pathlib import Path

import platformdirs

from perdure.machine.errors import SetupError


def data_dir() -> Path:
    """The folder for the database and the token: `PERDURE_DATA_DIR`, else the usual one. Not created here."""
    return _choose("PERDURE_DATA_DIR", "/var/lib/perdure", platformdirs.user_data_dir("perdure"))


def cache_dir() -> Path:
    """The folder for what can be fetched again: `PERDURE_CACHE_DIR`, else the usual one. Not created here."""
    return _choose("PERDURE_CACHE_DIR", "/var/cache/perdure", platformdirs.user_cache_dir("perdure"))


def make_folder(path: Path) -> Path:
    """Create `path` and its missing parents, and return it. Folders that exist keep their permissions.

    New folders are private. Root's can be passed through, though not listed, by other users, because
    Postgres runs as one: a secret that is kept there needs a mode of its own.
    """
    mode = 0o711 if os.geteuid() == 0 else 0o700
    try:
        for folder in (*reversed(path.parents), path):
            if not folder.is_dir():
                folder.mkdir(mode, exist_ok=True)
                folder.chmod(mode)  # The umask may have taken bits away.
    except OSError as error:
        raise SetupError(
            f"Cannot create the folder {path}: {error.strerror}. Name one that you can write to "
            "(--data-dir or PERDURE_DATA_DIR for data, PERDURE_CACHE_DIR for the cache)."
        ) from error
    return path


def _choose(variable: str, for_root: str, for_others: str) -> Path:
    # Root's home is closed to the user that Postgres runs as.
    usual = for_root if os.geteuid() == 0 else for_others
    return Path(os.environ.get(variable) or usual).expanduser().absolute()
