"""Two versions of a text, as lines to colour."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

_CONTEXT_LINES = 3
_PAIRS_MAX = 4_000_000  # Matching is quadratic at worst. Past this, the changed stretch is shown whole.
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_WORD_OR_CHARACTER = re.compile(r"[^\W\d_]+|.")


@dataclass(frozen=True, slots=True)
class Line:
    """A line and its number in each version, 0 where it has none. A `gap` stands for unchanged lines.

    `differs` is the stretch of the text that its counterpart in the other version lacks.
    """

    kind: Literal["same", "added", "removed", "gap"]
    text: str
    old: int = 0
    new: int = 0
    differs: tuple[int, int] = (0, 0)


@dataclass(frozen=True, slots=True)
class Diff:
    path: str
    lines: tuple[Line, ...]
    note: str = ""
    numbered: bool = True  # False for an excerpt, whose place in the file is not known.

    @property
    def added(self) -> int:
        return sum(line.kind == "added" for line in self.lines)

    @property
    def removed(self) -> int:
        return sum(line.kind == "removed" for line in self.lines)


def compare(path: str, old: str, new: str, note: str = "", *, numbered: bool = True) -> Diff:
    """Every changed line, with a little context. Only a newline ends a line, so no other character hides."""
    before, after = _LINE.findall(old), _LINE.findall(new)
    lines: list[Line] = []
    for tag, old_from, old_to, new_from, new_to in _opcodes(before, after):
        if tag != "equal":
            removed = [Line("removed", before[n].removesuffix("\n"), n + 1) for n in range(old_from, old_to)]
            added = [Line("added", after[n].removesuffix("\n"), 0, n + 1) for n in range(new_from, new_to)]
            for n in range(len(added) if len(added) == len(removed) else 0):
                removed[n], added[n] = _narrowed(removed[n], added[n])
            lines += removed + added
            continue
        shift = new_from - old_from
        same = [
            Line("same", before[n].removesuffix("\n"), n + 1, n + 1 + shift) for n in range(old_from, old_to)
        ]
        lead = _CONTEXT_LINES if old_from or new_from else 0
        trail = _CONTEXT_LINES if (old_to, new_to) != (len(before), len(after)) else 0
        if (skipped := len(same) - lead - trail) > 1:
            same[lead : lead + skipped] = [Line("gap", f"{skipped:,} unchanged lines")]
        lines += same
    if old and new and old.endswith("\n") != new.endswith("\n"):
        note = f"{note} The final newline is {'added' if new.endswith(chr(10)) else 'removed'}.".strip()
    return Diff(path, tuple(lines), note, numbered)


def _narrowed(old: Line, new: Line) -> tuple[Line, Line]:
    # By whole words, or `true` and `false` would share their last letter.
    before, after = _WORD_OR_CHARACTER.findall(old.text), _WORD_OR_CHARACTER.findall(new.text)
    first, last = _shared_ends(before, after)
    head, tail = sum(map(len, before[:first])), sum(map(len, before[len(before) - last :]))
    if head + tail < max(len(old.text), len(new.text)) / 2:  # A rewritten line has nothing to point at.
        return old, new
    return replace(old, differs=(head, len(old.text) - tail)), replace(
        new, differs=(head, len(new.text) - tail)
    )


def _shared_ends(before: Sequence[str], after: Sequence[str]) -> tuple[int, int]:
    shorter = min(len(before), len(after))
    head = next((n for n in range(shorter) if before[n] != after[n]), shorter)
    tail = next((n for n in range(shorter - head) if before[-n - 1] != after[-n - 1]), shorter - head)
    return head, tail


def _opcodes(before: list[str], after: list[str]) -> list[tuple[str, int, int, int, int]]:
    head, tail = _shared_ends(before, after)
    old_end, new_end = len(before) - tail, len(after) - tail
    middle: list[tuple[str, int, int, int, int]] = [("replace", head, old_end, head, new_end)]
    if (old_end - head) * (new_end - head) <= _PAIRS_MAX:
        found = difflib.SequenceMatcher(None, before[head:old_end], after[head:new_end]).get_opcodes()
        middle = [(tag, a + head, b + head, c + head, d + head) for tag, a, b, c, d in found]
    return [("equal", 0, head, 0, head), *middle, ("equal", old_end, len(before), new_end, len(after))]
