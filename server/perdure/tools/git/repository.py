"""Which files of a repository's `.git` the log keeps, so that commits follow a session to another machine.

They are copied as plain files. Running git here would obey whatever config and hooks the agent wrote.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from perdure.tools.folder import Folder

# The config can hold a remote's password.
_LOCAL = {"config", "config.worktree", "hooks", "FETCH_HEAD"}


def is_git(path: str) -> bool:
    return "/.git/" in f"/{path}"


def is_object(path: str) -> bool:
    """Whether a file of `.git` is named after its content."""
    return "objects" in _parts(path)


def is_kept(path: str, template: Path | None) -> bool:
    """Whether a file of `.git` is logged. The objects that a template supplies are not."""
    if path.endswith(".lock") or _LOCAL.intersection(_parts(path)):
        return False
    return not (template and is_object(path) and os.path.lexists(template / path))


def mend_repositories(folder: Folder, paths: Iterable[str]) -> None:
    """Make the two folders that git insists on, which the log leaves out while they are empty."""
    for git in {f"/{path}".partition("/.git/")[0] + "/.git" for path in paths if is_git(path)}:
        if folder.stat(f"{git[1:]}/HEAD"):
            folder.make(f"{git[1:]}/refs")
            folder.make(f"{git[1:]}/objects")


def _parts(path: str) -> list[str]:
    """Those below `.git`, up to the name of a branch or a tag, which may be any word."""
    parts = f"/{path}".partition("/.git/")[2].split("/")
    return parts[: parts.index("refs")] if "refs" in parts else parts
