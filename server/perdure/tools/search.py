"""Tools that find files and lines. Patterns run on RE2, whose time is linear in the text."""

import re
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from perdure.kernel import ToolContext, ToolError
from perdure.kernel.text import clean_text, shorten
from perdure.tools.files import OUTPUT_CHARS_MAX, in_folder, lines_of, read_file, reading_tool
from perdure.tools.folder import Folder
from perdure.tools.permissions import PathRules

SEARCH_TIMEOUT_S = 20.0
_RESULTS_MAX = 500
_PATTERN_CHARS_MAX = 2_000
_SEARCHED_LINE_CHARS_MAX = 100_000
_SHOWN_LINE_CHARS_MAX = 300
_GLOB_SYNTAX = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", "{": "(?:", "}": ")"}


class _OutOfTimeError(Exception):
    """Not a `TimeoutError`, which is an `OSError` and would pass for one file that cannot be read."""


@reading_tool
async def glob(ctx: ToolContext, pattern: str = "*", path: str = ".") -> str:
    """List the files that match a pattern, such as `*.py` or `src/**/*.ts`."""

    def find(folder: Folder) -> str:
        deadline = time.monotonic() + SEARCH_TIMEOUT_S
        return _listed(_files(folder, path, pattern, deadline)) or "No files match."

    return await in_folder(ctx, path, find, changes=False)


@reading_tool
async def grep(
    ctx: ToolContext, pattern: str, path: str = ".", glob: str = "*", ignore_case: bool = False
) -> str:
    """Find the lines that match a regular expression, in the files that match `glob`."""
    rules = PathRules(ctx)
    skipped: list[str] = []

    def matches(folder: Folder) -> Iterator[str]:
        deadline = time.monotonic() + SEARCH_TIMEOUT_S
        found_in = _compile("(?i)" * ignore_case + pattern, pattern)
        is_closed = rules.closed_to_search(read_file)
        for name in _files(folder, path, glob, deadline):
            try:
                target = folder.resolve(name)
            except (OSError, ToolError):
                continue
            if any(map(is_closed, {name, target})):
                skipped.append(name)
                continue
            with suppress(OSError, ToolError), folder.open(target) as file:
                for number, line in enumerate(lines_of(file, _SEARCHED_LINE_CHARS_MAX) or (), 1):
                    _check(deadline)
                    if found_in(line := line.removesuffix("\n")):
                        yield f"{name}:{number}:{shorten(line, _SHOWN_LINE_CHARS_MAX)}"

    found = await in_folder(
        ctx, path, lambda folder: _listed(matches(folder)) or "No matches.", changes=False
    )
    if skipped:
        found += f"\n[Rules kept {len(skipped)} of the files from this search, such as {skipped[0]}.]"
    return found


def _files(folder: Folder, path: str, pattern: str, deadline: float) -> Iterator[str]:
    matches, under = _compile(_glob_to_regex(pattern), pattern), folder.resolve(path)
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
    for token in re.findall(r"\*\*/|\*\*|\[!?[^\]\[]+\]|.", pattern.removeprefix("./")[:_PATTERN_CHARS_MAX]):
        depth += (token == "{") - (token == "}")
        if token == "," and depth > 0:
            parts.append("|")
        elif token.startswith("[") and len(token) > 1:
            parts.append(token.replace("[!", "[^"))
        else:
            parts.append(_GLOB_SYNTAX.get(token) or re.escape(token))
    return f"(?s){'^' if '/' in pattern else '(?:^|/)'}{''.join(parts)}$"


def _compile(regex: str, shown: str) -> Callable[[str], object]:
    import re2  # type: ignore[import-untyped]

    if len(shown) > _PATTERN_CHARS_MAX:
        raise ToolError(f"The pattern is over {_PATTERN_CHARS_MAX:,} characters long.")
    options = re2.Options()
    options.log_errors, options.never_capture, options.max_mem = False, True, 1 << 20
    try:
        compiled = re2.compile(regex.encode(), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise ToolError(
            f"Invalid pattern {shown!r}: {cause}. Look-around and back-references are not supported."
        ) from None
    return lambda text: compiled.search(text.encode())
