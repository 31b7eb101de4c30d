"""Regular expressions from models and clients. They run on RE2, whose time is linear in the text."""

import re
from collections.abc import Callable
from typing import TypeAlias

from perdure.kernel import ToolError

PATTERN_CHARS_MAX = 2_000
LINE_CHARS_MAX = 100_000

Search: TypeAlias = Callable[[str], re.Match[bytes] | None]


class LineFilter:
    """Keeps the lines that match, of a text that comes in pieces. A bad pattern raises `ToolError`."""

    def __init__(self, pattern: str) -> None:
        self._search = compile_pattern(pattern, pattern)
        self.held = ""  # The start of a line, which may yet match.

    def feed(self, text: str, *, last: bool = False) -> str:
        *lines, self.held = (self.held + text).split("\n")
        if self.held and (last or len(self.held) > LINE_CHARS_MAX):
            lines, self.held = [*lines, self.held], ""
        return "".join(f"{line}\n" for line in lines if self._search(line.removesuffix("\r")))


def compile_pattern(regex: str, shown: str) -> Search:
    import re2  # type: ignore[import-untyped]

    if len(shown) > PATTERN_CHARS_MAX:
        raise ToolError(f"The pattern is over {PATTERN_CHARS_MAX:,} characters long.")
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
