"""Reads JSON as small models write it, in one pass, and never completes what they left unfinished."""

import math
import re
from bisect import bisect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from perdure.kernel.codecs.thinking import OPENING_TAG, closing_tags, split_thinking
from perdure.kernel.types.errors import CodecError
from perdure.kernel.types.text import JSON_DEPTH_MAX, clean_text

CUT_OFF = "the reply was cut off before it was complete"
OPENER = re.compile(r"[{\[]")
STRING_BODY = {quote: re.compile(rf"(?:[^{quote}\\]++|\\.|(?!))*+", re.DOTALL) for quote in "\"'"}

_SPACE = re.compile(r"\s*+")
_WORD = re.compile(r"[\w.+-]++")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*+)(\.[0-9]++)?([eE][+-]?[0-9]++)?")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
# What follows a tag in reasoning that left a string open: the reply's first quote ends it, before a key.
_UP_TO_A_KEY = re.compile(r"""[^"]*+"\w|[^']*+'\w""")
_OPENING_FENCE = re.compile(r"\s*+(?:```++[A-Za-z]*+)?\s*+")
_CLOSING_FENCE = re.compile(r"\s*+`*+\s*+")


def extract_json(text: str) -> Any:
    """Return the JSON value in a model's `text`, or raise `CodecError`.

    Code fences, prose around an object or array, reasoning before it, trailing commas, single
    quotes, bare keys and Python's constants are all accepted. Of several values the longest is taken.
    Text that is cut off or broken inside a value is an error: no part of it is returned.
    """
    with suppress(CodecError):  # A string may hold what looks like reasoning.
        return read_whole(text)
    _, body = split_thinking(text, closing_tags_outside_json(text))
    with suppress(CodecError):  # Prose may still hold a value.
        return read_whole(body)
    found = max(find_values(body), key=lambda found: found[2] - found[1], default=None)
    if found is None:
        raise CodecError("the reply holds no complete JSON value", text)
    return found[0]


def closing_tags_outside_json(text: str) -> list[re.Match[str]]:
    """The tags that may end a model's reasoning. One inside a whole JSON value is part of a string.

    One inside a value that is cut off or broken later on may be either, so it raises `CodecError`: read
    the wrong way, a draft before it or an argument's text after it would run as a call.
    """
    tags = closing_tags(text)
    spans = list(_value_spans(text)) if tags else []
    starts = [start for start, _, _ in spans]
    outside: list[re.Match[str]] = []
    for tag in tags:
        _, end, error = spans[at - 1] if (at := bisect(starts, tag.start())) else (0, 0, None)
        if end > tag.start() and not error:
            continue
        closes_an_open_block = not outside and OPENING_TAG.match(text.lstrip())
        if error and end > tag.end() and not closes_an_open_block:
            before_a_key = _UP_TO_A_KEY.fullmatch(text, tag.end(), end + 1)
            if end >= len(text) or not before_a_key:
                raise error
        outside.append(tag)
    return outside


def _value_spans(text: str) -> Iterator[tuple[int, int, CodecError | None]]:
    """Unlike `find_values` this reads past broken JSON, of which reasoning may hold any amount."""
    position = 0
    while opener := OPENER.search(text, position):
        reader, error = _Reader(text, opener.start()), None
        try:
            reader.value(depth=0)
        except CodecError as raised:
            error = raised
        yield opener.start(), reader.position, error
        position = max(reader.position, opener.end())


def find_values(text: str) -> Iterator[tuple[Any, int, int]]:
    """Yield each outermost object or array in `text`, with its start and end. Skip brackets in prose."""
    position = 0
    while opener := OPENER.search(text, position):
        reader = _Reader(text, opener.start())
        try:
            value = reader.value(depth=0)
        except CodecError:
            if reader.is_json or reader.position >= len(text):
                raise
        else:
            yield value, opener.start(), reader.position
        position = reader.position


def read_value(text: str, start: int) -> tuple[Any, int]:
    """Read the one value at `start`, and return it with its end."""
    reader = _Reader(text, start)
    return reader.value(depth=0), reader.position


def read_whole(text: str) -> Any:
    """Read text that is one value and nothing else, but for a code fence around it."""
    value, end = read_value(text, _end_of(_OPENING_FENCE, text, 0))
    if not _CLOSING_FENCE.fullmatch(text, end):
        raise CodecError("more text follows the JSON", text)
    return value


def unescape(body: str) -> str:
    """Decode the inside of a string. An unknown escape, as in a regex, keeps its backslash."""
    return clean_text(_ESCAPE.sub(_unescape_one, body))


def _unescape_one(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, escape[0])


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


class _Reader:
    def __init__(self, text: str, position: int) -> None:
        self.text = text
        self.position = position
        self.is_json = False  # Whether enough was read to rule out a bracket in prose.

    def value(self, depth: int) -> Any:
        if depth > JSON_DEPTH_MAX:
            self.is_json = True
            raise CodecError(f"the JSON is nested more than {JSON_DEPTH_MAX} levels deep", self.text)
        if self._take("{"):
            entries = [self._entry(depth) for _ in self._items("}")]
            if len(value := dict(entries)) < len(entries):
                raise CodecError("an object in the JSON has the same key twice", self.text)
            return value
        if self._take("["):
            return [self.value(depth + 1) for _ in self._items("]")]
        if self._peek() in STRING_BODY:
            return self._string()
        word = self._word("a value")
        return _CONSTANTS[word] if word in _CONSTANTS else self._number(word)

    def _items(self, closer: str) -> Iterator[None]:
        while not self._take(closer):
            yield
            if self._take(","):
                self.is_json = True
            elif self._peek() != closer:
                raise self._expected(f"a comma or {closer}")

    def _entry(self, depth: int) -> tuple[str, Any]:
        is_quoted = self._peek() in STRING_BODY
        key = self._string() if is_quoted else self._word("a key")
        self.is_json |= is_quoted
        if not self._take(":"):
            raise self._expected("a colon")
        self.is_json |= self._peek() in "\"'{["
        return key, self.value(depth + 1)

    def _string(self) -> str:
        quote, start = self.text[self.position], self.position + 1
        end = _end_of(STRING_BODY[quote], self.text, start)
        if not self.text.startswith(quote, end):
            self.position = len(self.text)
            raise CodecError(CUT_OFF, self.text)
        self.position = end + 1
        return unescape(self.text[start:end])

    def _word(self, expected: str) -> str:
        start, self.position = self.position, _end_of(_WORD, self.text, self.position)
        if start == self.position:
            raise self._expected(expected)
        return self.text[start : self.position]

    def _number(self, word: str) -> int | float:
        match = _NUMBER.fullmatch(word)
        if match is None:
            raise self._expected("a value, with text in quotes,")
        try:
            number = float(word) if match.lastindex else int(word)
        except ValueError:  # Python refuses to convert thousands of digits.
            number = math.inf
        if abs(number) == math.inf:
            self.is_json = True
            raise CodecError("a number in the JSON is too large", self.text)
        return number

    def _peek(self) -> str:
        self.position = _end_of(_SPACE, self.text, self.position)
        if self.position >= len(self.text):
            raise CodecError(CUT_OFF, self.text)
        return self.text[self.position]

    def _take(self, char: str) -> bool:
        found = self._peek() == char
        self.position += found
        return found

    def _expected(self, what: str) -> CodecError:
        if self.position >= len(self.text):
            return CodecError(CUT_OFF, self.text)
        near = self.text[max(0, self.position - 20) : self.position + 20]
        return CodecError(f"the JSON is invalid: expected {what} near {near!r}", self.text)
