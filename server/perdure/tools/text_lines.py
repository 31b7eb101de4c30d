"""Reading a text file line by line, in bounded memory and time."""

import io
import time
from typing import BinaryIO, NamedTuple

from perdure.kernel import ToolError
from perdure.tools.text_files import SAMPLE_BYTES, encoding_of, is_binary, named_encoding

_READ_TIMEOUT_S = 20


class Line(NamedTuple):
    text: str
    cut_chars: int
    end: str  # Empty, or "\n" whatever the file has.


class Lines:
    """`number` is that of the last line read. Unless `encoding` is given, the file's start decides it."""

    def __init__(self, file: BinaryIO, encoding: str | None = None) -> None:
        sample = file.read(SAMPLE_BYTES)
        self.encoding = named_encoding(encoding) if encoding else encoding_of(sample)
        self.is_binary = is_binary(self.encoding.decode(sample))
        self.number = 0
        mark, codec = self.encoding.layout(sample)
        file.seek(len(mark))
        self._text = io.TextIOWrapper(file, codec, "replace")
        self._deadline = time.monotonic() + _READ_TIMEOUT_S

    def skip(self, count: int) -> None:
        while self.number < count and self.read(0):
            pass

    def read(self, chars_max: int, *, skipped_chars: int = 0) -> Line | None:
        """Up to `chars_max` characters of the next line, after `skipped_chars`. None at the file's end."""
        kept, length, end = "", 0, ""
        while not end and (part := self._text.readline(SAMPLE_BYTES)):
            if time.monotonic() > self._deadline:
                raise ToolError(f"The file is too large to read in {_READ_TIMEOUT_S} s.")
            if part.endswith("\n"):
                part, end = part[:-1], "\n"
            kept += part[max(skipped_chars - length, 0) :][: chars_max - len(kept)]
            length += len(part)
        if not (length or end):
            return None
        self.number += 1
        return Line(kept, max(length - skipped_chars - len(kept), 0), end)
