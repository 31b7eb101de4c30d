"""Text in the encoding and with the line ends that its file has."""

import codecs
from dataclasses import dataclass

from perdure.kernel import ToolError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
SNIFFED_BYTES = 65_536


@dataclass(frozen=True, slots=True)
class TextFormat:
    encoding: str = "utf-8"
    mark: bytes = b""
    newline: str = "\n"

    def decode(self, data: bytes, errors: str = "replace") -> str:
        return data.removeprefix(self.mark).decode(self.encoding, errors)

    def encode(self, text: str) -> bytes:
        try:
            return self.mark + text.encode(self.encoding)
        except UnicodeEncodeError as error:
            raise ToolError(
                f"The file is in {self.encoding}, which cannot hold {text[error.start]!r}."
            ) from None

    def with_line_ends(self, text: str) -> str:
        return text.replace("\r\n", "\n").replace("\n", self.newline)


def sniff(data: bytes) -> TextFormat | None:
    """The format of a file that is, or begins with, `data`. None if it is binary."""
    mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
    if not mark and b"\0" in data[:SNIFFED_BYTES]:
        return None
    for encoding in (_MARKS[mark],) if mark else ("utf-8", "cp1252", "latin-1"):
        try:
            decoder = codecs.getincrementaldecoder(encoding)("replace" if mark else "strict")
            text = decoder.decode(data[len(mark) :], final=len(data) < SNIFFED_BYTES)
        except UnicodeDecodeError:
            continue
        return TextFormat(encoding, mark, "\r\n" if text.count("\r\n") * 2 > text.count("\n") else "\n")
    return None


def read_config_text(data: bytes) -> str:
    """A file that a person wrote, as if it had been saved as UTF-8 with plain line ends."""
    return (sniff(data) or TextFormat()).decode(data).replace("\r\n", "\n").replace("\r", "\n")
