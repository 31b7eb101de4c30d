"""One file's change, in the format of `git diff --binary`."""

import base64
import difflib
import hashlib
import io
import re
import string
import time
import zlib
from collections.abc import Iterator

from perdure.kernel import FileChange
from perdure.tools.changes import FILE_BYTES_MAX

_CONTEXT_LINES = 3
_MATCHED_LINES_MAX = 20_000
_BINARY_LINE_BYTES = 52
_LENGTHS = (string.ascii_uppercase + string.ascii_lowercase).encode()


def file_diff(path: str, old: FileChange | None, new: FileChange | None, deadline: float) -> Iterator[bytes]:
    """`None` is no file. After `deadline`, in this thread's CPU time, a diff is still right but longer."""
    if old and new and bool(old.link_target) != bool(new.link_target):
        yield from file_diff(path, old, None, deadline)
        old = None
    a, b = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    lines = [f"diff --git {a} {b}"]
    if old and new:
        lines += [f"old mode {_mode(old)}", f"new mode {_mode(new)}"] * (_mode(old) != _mode(new))
    elif either := old or new:
        lines.append(f"{'deleted' if old else 'new'} file mode {_mode(either)}")
    before, after = _content(old), _content(new)
    if _blob_id(old) != _blob_id(new):
        mode = f" {_mode(new)}" if old and new and _mode(old) == _mode(new) else ""
        lines.append(f"index {_blob_id(old)}..{_blob_id(new)}{mode}")
    # Only an attachment can be larger, and as lines it would take many times its size in memory.
    is_binary = any(b"\0" in it or len(it) > FILE_BYTES_MAX for it in (before, after))
    if before != after:
        names = [f"--- {a if old else '/dev/null'}", f"+++ {b if new else '/dev/null'}"]
        lines += ["GIT binary patch"] if is_binary else names
    yield "".join(f"{line}\n" for line in lines).encode()
    if before != after:
        yield from [*_literal(after), *_literal(before)] if is_binary else _hunks(before, after, deadline)


class _Matcher(difflib.SequenceMatcher[bytes]):
    """Matching is cubic at worst, so it gives up on what is too long or too late, which is then replaced."""

    deadline: float

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        if time.thread_time() > self.deadline or max(ahi or 0, bhi or 0) > _MATCHED_LINES_MAX:
            return difflib.Match(alo, blo, 0)
        return super().find_longest_match(alo, ahi, blo, bhi)


def _hunks(before: bytes, after: bytes, deadline: float) -> Iterator[bytes]:
    old, new = io.BytesIO(before).readlines(), io.BytesIO(after).readlines()
    head = _count_same(old, new)
    tail = _count_same(old[head:][::-1], new[head:][::-1])
    matcher = _Matcher(None, old[head : len(old) - tail], new[head : len(new) - tail])
    matcher.deadline = deadline
    edits = [[head + at for at in span] for tag, *span in matcher.get_opcodes() if tag != "equal"]
    groups: list[list[list[int]]] = []
    for edit in edits:
        if not groups or edit[0] - groups[-1][-1][1] > 2 * _CONTEXT_LINES:
            groups.append([])
        groups[-1].append(edit)
    for group in groups:
        (old_start, _, new_start, _), (_, old_end, _, new_end) = group[0], group[-1]
        above, below = min(old_start, _CONTEXT_LINES), min(len(old) - old_end, _CONTEXT_LINES)
        spans = _span(old_start - above, old_end + below), _span(new_start - above, new_end + below)
        yield "@@ -{} +{} @@\n".format(*spans).encode()
        at = old_start - above
        for start, end, added_start, added_end in group:
            yield _marked(b" ", old[at:start]) + _marked(b"-", old[start:end])
            yield _marked(b"+", new[added_start:added_end])
            at = end
        yield _marked(b" ", old[at : at + below])


def _count_same(old: list[bytes], new: list[bytes]) -> int:
    differing = (at for at, (one, other) in enumerate(zip(old, new, strict=False)) if one != other)
    return next(differing, min(len(old), len(new)))


def _span(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


def _marked(mark: bytes, lines: list[bytes]) -> bytes:
    text = b"".join(mark + line for line in lines)
    return text + b"\n\\ No newline at end of file\n" if text and not text.endswith(b"\n") else text


def _literal(content: bytes) -> Iterator[bytes]:
    yield b"literal %d\n" % len(content)
    packed = zlib.compress(content)
    for start in range(0, len(packed), _BINARY_LINE_BYTES):
        piece = packed[start : start + _BINARY_LINE_BYTES]
        yield b"%c%s\n" % (_LENGTHS[len(piece) - 1], base64.b85encode(piece, pad=True))
    yield b"\n"


def _content(file: FileChange | None) -> bytes:
    return file.link_target.encode() or file.content if file else b""


def _mode(file: FileChange) -> str:
    return "120000" if file.link_target else "100755" if file.executable else "100644"


def _blob_id(file: FileChange | None) -> str:
    blob = b"blob %d\0%s" % (len(content := _content(file)), content)
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest() if file else "0" * 40


def _quoted(name: str) -> str:
    escaped = re.sub(rb'[^ -~]|["\\]', lambda byte: b"\\%03o" % ord(byte[0]), name.encode()).decode()
    return name if escaped == name and " " not in name else f'"{escaped}"'
