"""Finds tool calls that a server failed to parse and passed on as plain text."""

import re
from collections.abc import Iterator

from perdure.kernel.codecs.lenient import read_value
from perdure.kernel.codecs.replies import ARGUMENT_KEYS, written_calls
from perdure.kernel.types.errors import CodecError
from perdure.kernel.types.messages import ToolCall
from perdure.kernel.types.model import ModelRequest

_MARKERS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<function=", "<function_calls>")
MARKER = re.compile("|".join(map(re.escape, _MARKERS)))
_TOKEN = re.compile(rf'\n|`{{1,8}}|~{{3,8}}|["“”]|{MARKER.pattern}')
_MARKER_STARTS = sorted({marker[:size] for marker in _MARKERS for size in range(1, len(marker))})
_UNFINISHED_TOKEN = re.compile(rf"(?:`+|~+|{'|'.join(map(re.escape, _MARKER_STARTS))})\Z")
_TOKEN_CHARS_MAX = max(map(len, _MARKERS))
# What tells a call from a mere mention of its tag.
_PAYLOAD = re.compile(r"\s*+(?:[{\[<]|\Z)|[\w.-]++\s*+[>{\[(<]")
_BETWEEN_CALLS = re.compile(r"(?:\s|</?tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|(?!))*+")
_BARE_CALL = re.compile(
    rf'\s*+\[?\s*+\{{\s*+"name"\s*+:\s*+"([^"]++)"\s*+,\s*+"(?:{"|".join(ARGUMENT_KEYS)})"\s*+:'
)


def find_markup(text: str, request: ModelRequest) -> int | None:
    """Return where call markup starts in `text`. Quoted and fenced examples don't count."""
    bare = _BARE_CALL.match(text) if request.output_schema is None else None
    if bare and any(tool.name == bare[1] for tool in request.tools):
        return 0
    if MARKER.search(text):
        for marker in _Quoting().unquoted_markers(text):
            if _PAYLOAD.match(text, marker.end()):
                return marker.start()
    return None


def parse_markup(text: str, start: int) -> list[ToolCall]:
    """Read the calls from `start` on. They must be JSON, and nothing else may follow them."""
    entries: list[object] = []
    position = start
    while (gap := _BETWEEN_CALLS.match(text, position)) and gap.end() < len(text):
        if text[gap.end()] not in "{[":
            raise CodecError("a tool call must be written as JSON, with no text after it", text)
        value, position = read_value(text, gap.end())
        entries += value if isinstance(value, list) else [value]
    if not entries:
        raise CodecError("the tool call was empty or cut off", text)
    return written_calls(entries, text)


class MarkupFilter:
    """Lets streamed text through until something that may be call markup begins."""

    def __init__(self, request: ModelRequest) -> None:
        self._may_be_bare_call = request.output_schema is None
        self._quoting = _Quoting()
        self._held = ""
        self._started = self._stopped = False

    def __call__(self, piece: str) -> str:
        if self._stopped:
            return ""
        text = self._held + piece
        if not self._started and self._may_be_bare_call:
            opening = "".join(text.split()).removeprefix("[")
            if '{"name"'.startswith(opening[:7]):
                self._held = text
                self._stopped = len(opening) >= 7 or len(text) > 256
                return ""
        unfinished = _UNFINISHED_TOKEN.search(text, max(0, len(text) - _TOKEN_CHARS_MAX))
        end = unfinished.start() if unfinished else len(text)
        if not self._started and not text[:end].strip():
            self._held = text
            return ""
        shown, self._held = text[:end], text[end:]
        if marker := next(self._quoting.unquoted_markers(shown), None):
            self._stopped = True
            shown = shown[: marker.start()]
            return shown if self._started or shown.strip() else ""
        self._started = True
        return shown


class _Quoting:
    """Follows Markdown's code spans, fences and block quotes, and quotation marks, across pieces of text."""

    def __init__(self) -> None:
        self._fence = self._span = self._line_head = self._previous = ""
        self._in_quotes = False

    def unquoted_markers(self, text: str) -> Iterator[re.Match[str]]:
        line_start = 0
        for match in _TOKEN.finditer(text):
            token = match[0]
            if token == "\n":
                line_start, self._line_head, self._span, self._in_quotes = match.end(), "", "", False
            elif self._fence:
                self._fence = "" if token.startswith(self._fence) else self._fence
            elif self._span:
                self._span = "" if token == self._span else self._span
            elif token.startswith(("```", "~~~")):
                self._fence = token
            elif token.startswith("`"):
                self._span = token
            elif token in '"“”':
                self._in_quotes = not self._in_quotes
            else:
                head = self._line_head + text[line_start : line_start + 4]
                previous = text[match.start() - 1] if match.start() else self._previous
                if not (self._in_quotes or previous in ("'", "‘") or head.startswith((">", "    ", "\t"))):
                    yield match
        self._line_head = (self._line_head + text[line_start : line_start + 4])[:4]
        self._previous = text[-1:] or self._previous
