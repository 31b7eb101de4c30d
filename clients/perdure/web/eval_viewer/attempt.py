"""One attempt's files, as the parts that the console draws too."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from perdure.evals.comparison.files import Folder
from perdure.evals.comparison.records import Changes, TraceSpan
from perdure.evals.diff import is_cache
from perdure.evals.reports.artifacts import SUBAGENTS
from perdure.kernel.internal import MASK
from perdure.web.diffs import Diff, compare
from perdure.web.eval_viewer.conversation import EVENTS, STORED, conversation
from perdure.web.waterfall import Span, Waterfall

_Json: TypeAlias = dict[str, Any]

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_OPERATION = re.compile(r"^(execute_tool|invoke_agent|chat) ")  # A bar's colour says as much.
_MASKED = "Some changed lines are masked, and cannot be shown."
_SPAN_KINDS = ("model", "tool", "agent", "turn")


@dataclass(frozen=True)
class View:
    """A tab. It reads the first of its `files` that exists, into rows shown `page_size` at a time."""

    label: str
    files: tuple[str, ...]
    read: Callable[[Folder, str], Sequence[Any]]
    page_size: int
    with_subagents: bool = False

    def file_in(self, folder: Folder) -> str | None:
        folders = [folder, *subagent_folders(folder)] if self.with_subagents else [folder]
        return next((name for name in self.files if any(it.has(name) for it in folders)), None)


def _records(folder: Folder, name: str) -> list[_Json]:
    return folder.read(name, list[_Json])


@dataclass(frozen=True, slots=True)
class _MaskedDiff(Diff):
    """Masking made some of its changed lines look alike. `counts` are those of the real text."""

    counts: tuple[int, int] = (0, 0)

    @property
    def added(self) -> int:
        return self.counts[0]

    @property
    def removed(self) -> int:
        return self.counts[1]


def _diffs(folder: Folder, name: str) -> list[Diff]:
    """Those of the attempt's own workspace, and then those of its subagents'."""
    diffs = _own_diffs(folder.read(name, Changes)) if folder.has(name) else []
    for child in subagent_folders(folder):
        if child.has(name):
            where = f"In the workspace of the subagent {child.path.name}."
            diffs += [replace(it, note=f"{where} {it.note}") for it in _own_diffs(child.read(name, Changes))]
    return diffs


def subagent_folders(folder: Folder) -> list[Folder]:
    """At any depth."""
    if not folder.has(STORED):  # Then the folder may not even be inside the run's.
        return []
    found = sorted(folder.path.glob(f"{SUBAGENTS}/**/{STORED}"))
    return [Folder(folder.run, file.parent) for file in found]


def _own_diffs(changes: Changes) -> list[Diff]:
    paths = sorted(path for path in {*changes.generated_files, *changes.deleted_files} if not is_cache(path))
    return [_diff(path, changes) for path in paths]


def _diff(path: str, changes: Changes) -> Diff:
    old, new = (changes.original_files or {}).get(path), changes.generated_files.get(path)
    if new is None:
        note = "Deleted."
    elif changes.original_files is None:
        note = "The file's final text. The run did not record what it held before."
    else:
        note = "A new file." if old is None else ""
    shown, real = compare(path, old or "", new or "", note), changes.line_counts.get(path)
    if real and (real.added, real.removed) != (shown.added, shown.removed):
        return _MaskedDiff(path, shown.lines, f"{note} {_MASKED}".strip(), counts=(real.added, real.removed))
    if old and old == new and MASK in old and not real:  # Not every run has the counts.
        return Diff(path, (), _MASKED)
    return shown


def _test_output(folder: Folder, name: str) -> list[str]:
    return _COLOUR.sub("", folder.text(name)).splitlines(keepends=True)


def _timing(folder: Folder, name: str) -> list[Span]:
    return list(_nested(folder.read(name, list[TraceSpan])))


def _nested(spans: Sequence[TraceSpan]) -> Iterator[Span]:
    """Each span below its parent. One whose parent comes later, or never, stands at the top level."""
    roots: list[int] = []
    children: dict[int, list[int]] = {}
    places: dict[str | None, int] = {}
    spans = sorted(spans, key=lambda span: (span.start_ms, -span.end_ms))
    for place, span in enumerate(spans):
        parent = places.get(span.parent_span_id)
        (roots if parent is None else children.setdefault(parent, [])).append(place)
        places[span.span_id] = place
    stack = [(place, 0) for place in reversed(roots)]
    while stack:
        place, depth = stack.pop()
        span = spans[place]
        kind = span.kind if span.kind in _SPAN_KINDS else "wait" if span.name.startswith("wait") else "other"
        name, failed = _OPERATION.sub("", span.name), span.status == "error"
        yield Span(name, kind, span.start_ms / 1000, span.end_ms / 1000, failed, depth=depth)
        stack += [(child, depth + 1) for child in reversed(children.get(place, ()))]


def waterfall_of(spans: Sequence[Span]) -> Waterfall:
    return Waterfall("Where the time went", tuple(spans))


VIEWS = {
    "": View("Transcript", EVENTS, conversation, 200),
    "events": View("Events", EVENTS, _records, 400),
    "diff": View("Diff", ("diff.json",), _diffs, 20, with_subagents=True),
    "tests": View("Test output", ("test-output.txt",), _test_output, 5000),
    "timing": View("Timing", ("trace.json",), _timing, 400),
    "log": View("Raw log", (STORED,), _records, 400),
}
