"""How the agent changed its workspace, going by the log."""

import difflib
import hashlib
import re
from dataclasses import dataclass

from perdure.evals.logs import SessionLog
from perdure.kernel import FileChange, Forked, WorkspaceChanged

NOT_RECORDED = "[too large to record]\n"
_CACHE = re.compile(r"(?:\A|/)(?:__pycache__/[^/]*\.pyc\Z|\.(?:pytest|mypy|ruff)_cache/)")
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


@dataclass(frozen=True, slots=True)
class Diff:
    """`changed` maps each added or changed path to its final text, and `before` to what it held at first.

    A line in square brackets stands for a link, a binary file or a file too large to log.
    """

    changed: dict[str, str]
    deleted: list[str]
    before: dict[str, str]

    def get(self, path: str) -> str | None:
        """The file's final text, or `None` if the agent neither added nor changed it."""
        return self.changed.get(path)

    def patch(self, path: str) -> str:
        """The file's unified diff, which is empty if the agent left it alone."""
        old, new = self.before.get(path, "").splitlines(), self.changed.get(path, "").splitlines()
        return "\n".join(difflib.unified_diff(old, new, f"a/{path}", f"b/{path}", lineterm=""))

    def line_counts(self, path: str) -> tuple[int, int]:
        """How many lines of the file were added, and how many removed."""
        old, new = (_LINE.findall(files.get(path, "")) for files in (self.before, self.changed))
        for _ in range(2):  # Matching is quadratic at worst, so each end that they share is cut off first.
            while old and new and old[-1] == new[-1]:
                del old[-1], new[-1]
            old, new = old[::-1], new[::-1]
        same = sum(block.size for block in difflib.SequenceMatcher(None, old, new).get_matching_blocks())
        return len(new) - same, len(old) - same


def is_cache(path: str) -> bool:
    """Whether Python or its tools left the file there, which is no work of the agent's."""
    return bool(_CACHE.search(path))


def workspace_diff(log: SessionLog) -> Diff:
    """Compare the workspace's end with its start. Baseline files, whenever they came, are its start."""
    start: dict[str, FileChange] = {}
    end: dict[str, FileChange] = {}
    for event in log.history:
        if isinstance(event, Forked):
            start, end = {}, {}
        elif isinstance(event, WorkspaceChanged):
            for change in (it for it in event.changes if not is_cache(it.path)):
                if event.baseline or event.seq <= log.after_seq:
                    start[change.path] = change
                    end.pop(change.path, None)
                else:
                    end[change.path] = change
    start = {path: change for path, change in start.items() if not change.deleted}
    end = {path: it for path, it in sorted(end.items()) if it != start.get(path) or not it.recorded}
    return Diff(
        changed={path: _text(change) for path, change in end.items() if not change.deleted},
        deleted=[path for path, change in end.items() if change.deleted and path in start],
        before={path: _text(start[path]) for path in end if path in start},
    )


def _text(change: FileChange) -> str:
    if not change.recorded:
        return NOT_RECORDED
    if change.link_target:
        return f"[link to {change.link_target}]\n"
    try:
        if b"\0" not in change.content:
            return change.content.decode()
    except UnicodeDecodeError:
        pass
    return f"[binary, {len(change.content)} bytes, sha256 {hashlib.sha256(change.content).hexdigest()}]\n"
