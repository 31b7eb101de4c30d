"""Which files of a repository's `.git` the log keeps, so that commits follow a session to another machine.

They are copied as plain files. Running git here would obey whatever config and hooks the agent wrote.
"""

import os
from collections.abc import Container, Iterable
from pathlib import Path

from perdure.tools.folder import Folder

# The config can hold a remote's password.
_LOCAL = {"config", "config.worktree", "FETCH_HEAD"}


def is_git(path: str) -> bool:
    return "/.git/" in f"/{path}"


def is_object(path: str) -> bool:
    """Whether a file of `.git` is named after its content."""
    return "objects" in _parts(path)


def is_kept(path: str, template: Path | None) -> bool:
    """Whether a file of `.git` is logged. The objects that a template supplies are not."""
    parts = _parts(path)  # Those in the middle may be a submodule's name, which can be any word.
    is_hook = parts[:1] == ["hooks"] or ("hooks" in parts and path.endswith(".sample"))
    if is_hook or path.endswith(".lock") or _LOCAL.intersection(parts[-1:]):
        return False
    return not (template and is_object(path) and os.path.lexists(template / path))


def repository_of(path: str) -> str:
    """The `.git` folder that a file is in."""
    return (f"/{path}".partition("/.git/")[0] + "/.git")[1:]


def unlogged_state(folder: Folder, logged: Container[str]) -> list[str]:
    """The branches and other files of `.git` that the log would keep, and lacks. Objects do no harm."""
    found = (path for path, _ in folder.walk(git=True) if is_git(path) and path not in logged)
    return [path for path in found if is_kept(path, None) and not is_object(path)]


def mend_repositories(folder: Folder, paths: Iterable[str]) -> None:
    """Make the two folders that git insists on, which the log leaves out while they are empty."""
    for git in {repository_of(path) for path in paths if is_git(path)}:
        for needed in (f"{git}/refs", f"{git}/objects"):
            if folder.stat(f"{git}/HEAD") and not folder.stat(needed):
                folder.make(needed)


def _parts(path: str) -> list[str]:
    """Those below `.git`, up to the name of a branch or a tag, which may be any word."""
    parts = f"/{path}".partition("/.git/")[2].split("/")
    return parts[: parts.index("refs") + 1] if "refs" in parts else parts
