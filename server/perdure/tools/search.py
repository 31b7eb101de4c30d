"""Tools that find files and lines."""

import re
import stat
import time
from collections.abc import Iterator

from perdure.kernel import ToolContext, ToolError
from perdure.kernel.internal import clean_text, shorten
from perdure.tools.files import OUTPUT_CHARS_MAX, in_folder, read_file, reading_tool
from perdure.tools.folder import Folder
from perdure.tools.patterns import PATTERN_CHARS_MAX, Search, compile_pattern
from perdure.tools.permissions import PathRules
from perdure.tools.text_lines import Lines

SEARCH_TIMEOUT_S = 20.0
_RESULTS_MAX = 500
_SEARCHED_LINE_CHARS_MAX = 100_000
_SHOWN_LINE_CHARS_MAX = 300
_GLOB_SYNTAX = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", "{": "(?:", "}": ")"}
_CLOSED = "[Rules kept {} of the files from this search.]"  # A name may be what a rule protects.
_UNSEARCHED = "[{} of the files could not be opened, or were too long to search in full, such as {}.]"
_GUESSED = "[The encoding of {} of the files is a guess, so their text may be misread, such as {}.]"


class _OutOfTimeError(Exception):
    """Not a `TimeoutError`, which is an `OSError` and would pass for one file that cannot be read."""


@reading_tool
async def glob(ctx: ToolContext, pattern: str = "*", path: str = ".") -> str:
    """List the files that match a pattern, such as `*.py` or `src/**/*.ts`."""
    rules, denied = PathRules(ctx), []

    def allowed(folder: Folder) -> Iterator[str]:
        is_denied = rules.closed_to_search(read_file, denied_only=True)
        for name in _files(folder, path, pattern, time.monotonic() + SEARCH_TIMEOUT_S):
            if is_denied(name):
                denied.append(name)
            else:
                yield name

    found = await in_folder(
        ctx, path, lambda folder: _listed(allowed(folder)) or "No files match.", changes=False
    )
    return f"{found}\n{_CLOSED.format(len(denied))}" if denied else found


@reading_tool
async def grep(
    ctx: ToolContext, pattern: str, path: str = ".", glob: str = "*", ignore_case: bool = False
) -> str:
    """Find the lines that match a regular expression, in the files that match `glob`."""
    rules = PathRules(ctx)
    notes: dict[str, dict[str, None]] = {_CLOSED: {}, _UNSEARCHED: {}, _GUESSED: {}}

    def matches(folder: Folder) -> Iterator[str]:
        deadline = time.monotonic() + SEARCH_TIMEOUT_S
        found_in = compile_pattern("(?i)" * ignore_case + pattern, pattern)
        is_closed = rules.closed_to_search(read_file)
        for name in _files(folder, path, glob, deadline):
            try:
                target = folder.resolve(name)
            except (OSError, ToolError):
                continue
            if any(map(is_closed, {name, target})):
                notes[_CLOSED][name] = None
                continue
            try:
                with folder.open(target) as file:
                    yield from matches_in(name, Lines(file), found_in, deadline)
            except (OSError, ToolError):
                if (entry := folder.stat(target)) and stat.S_ISREG(entry.st_mode):
                    notes[_UNSEARCHED][name] = None

    def matches_in(name: str, lines: Lines, found_in: Search, deadline: float) -> Iterator[str]:
        while not lines.is_binary and (line := lines.read(_SEARCHED_LINE_CHARS_MAX)):
            _check(deadline)
            match = found_in(line.text)
            if line.cut_chars:
                notes[_UNSEARCHED][name] = None
            if lines.encoding.is_guess and not line.text.isascii() and (match or not pattern.isascii()):
                notes[_GUESSED][name] = None
            if match:
                yield f"{name}:{lines.number}:{_around(line.text, match.start())}"

    found = await in_folder(
        ctx, path, lambda folder: _listed(matches(folder)) or "No matches.", changes=False
    )
    told = (note.format(len(names), next(iter(names))) for note, names in notes.items() if names)
    return "\n".join([found, *told])


def _around(line: str, start_byte: int) -> str:
    """As much of a line as is shown, with the start of its match."""
    start = len(line.encode()[:start_byte].decode(errors="ignore"))
    if len(line) > _SHOWN_LINE_CHARS_MAX and start > _SHOWN_LINE_CHARS_MAX * 2 // 3:
        line = "…" + line[start - _SHOWN_LINE_CHARS_MAX // 3 :]
    return shorten(line, _SHOWN_LINE_CHARS_MAX)


def _files(folder: Folder, path: str, pattern: str, deadline: float) -> Iterator[str]:
    matches, under = compile_pattern(_glob_to_regex(pattern), pattern), folder.resolve(path)
    if under != ".":
        if not (found := folder.stat(under)):
            raise ToolError(f"{path}: No such file or directory.")
        if not stat.S_ISDIR(found.st_mode):
            yield under
            return
    for name, _ in folder.walk(under):
        _check(deadline)
        if matches(clean_text(name)) or matches(clean_text(name.removeprefix(f"{under}/"))):
            yield name


def _listed(results: Iterator[str]) -> str:
    lines: list[str] = []
    chars = 0
    try:
        for result in results:
            if len(lines) == _RESULTS_MAX or chars > OUTPUT_CHARS_MAX:
                lines.append("[There are more. Narrow the search.]")
                break
            lines.append(result)
            chars += len(result)
    except _OutOfTimeError:
        lines.append(f"[The search stopped after {SEARCH_TIMEOUT_S:g} s. Narrow it.]")
    return "\n".join(lines)


def _check(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise _OutOfTimeError


def _glob_to_regex(pattern: str) -> str:
    """A pattern without a slash matches a file's name in any folder."""
    parts, depth = [], 0
    for token in re.findall(r"\*\*/|\*\*|\[!?[^\]\[]+\]|.", pattern.removeprefix("./")[:PATTERN_CHARS_MAX]):
        depth += (token == "{") - (token == "}")
        if token == "," and depth > 0:
            parts.append("|")
        elif token.startswith("[") and len(token) > 1:
            parts.append(token.replace("[!", "[^"))
        else:
            parts.append(_GLOB_SYNTAX.get(token) or re.escape(token))
    return f"(?s){'^' if '/' in pattern else '(?:^|/)'}{''.join(parts)}$"
