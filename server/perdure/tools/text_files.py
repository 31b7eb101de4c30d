"""Text in the encoding and with the line ends that its file has."""

import codecs
from dataclasses import dataclass

from perdure.kernel import ToolError

SAMPLE_BYTES = 65_536
_MARK = "\ufeff"
# These are written in ASCII, so source code or a terminal's log could pass for them.
_NEVER_GUESSED = ("utf-7", "hz", "iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "iso2022_kr")
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-32")


@dataclass(frozen=True, slots=True)
class Encoding:
    """`name` is a Python codec. It `is_guess` unless the file is Unicode, or somebody named it."""

    name: str = "utf-8"
    is_guess: bool = False

    def layout(self, data: bytes) -> tuple[bytes, str]:
        """The byte-order mark that `data` begins with, if any, and the codec of what follows it."""
        codec = self.name.removesuffix("-sig")
        if codec in ("utf-16", "utf-32"):
            codec += "-be" if data.startswith(_MARK.encode(f"{codec}-be")) else "-le"
        mark = _MARK.encode(codec, "ignore")
        return mark if data.startswith(mark) else b"", codec

    def decode(self, data: bytes) -> str:
        """With U+FFFD for bytes that do not fit."""
        mark, codec = self.layout(data)
        return data[len(mark) :].decode(codec, "replace")

    def rewrite(self, data: bytes, text: str) -> bytes:
        """`text` as the new content of a file that holds `data`, with the same mark and byte order."""
        mark, codec = self.layout(data)
        try:
            written = text.encode(codec)
        except UnicodeEncodeError as error:
            raise ToolError(f"The file is in {self.name}, which cannot hold {text[error.start]!r}.") from None
        if (read := written.decode(codec, "replace")) != text:  # Shift-JIS writes ¥ as a backslash.
            lost = next((meant for meant, got in zip(text, read, strict=False) if meant != got), text[-1])
            raise ToolError(f"The file is in {self.name}, which cannot hold {lost!r}.")
        return mark + written

    def is_lossless(self, data: bytes) -> bool:
        """Whether reading `data` and writing it again gives the same bytes."""
        try:
            return self.rewrite(data, self.decode(data)) == data
        except ToolError:
            return False


def encoding_of(data: bytes) -> Encoding:
    """The encoding of a file that is, or begins with, `data`."""
    import chardet

    found = chardet.detect(
        data,
        encoding_era=chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO,
        exclude_encodings=_NEVER_GUESSED,
        max_bytes=len(data) + 1,
        compat_names=False,
        prefer_superset=False,
    )
    name = codecs.lookup(found["encoding"] or "ascii").name.replace("ascii", "utf-8")
    return Encoding(name, name not in _UNICODE)


def named_encoding(name: str) -> Encoding:
    try:
        b"\xff".decode(name, "replace")  # Also refuses a codec that is not for text files, such as base64.
    except (LookupError, ValueError):
        raise ToolError(f"There is no encoding named {name!r}. Try utf-8, cp1252 or shift_jis.") from None
    return Encoding(codecs.lookup(name).name)


def is_binary(text: str) -> bool:
    return "\0" in text[:SAMPLE_BYTES]


def line_end_of(text: str) -> str:
    return max(("\n", "\r\n", "\r"), key=lambda end: _count_line_ends(text, end))


def with_line_ends(text: str, line_end: str) -> str:
    return text.replace("\r\n", "\n").replace("\n", line_end)


def read_config_text(data: bytes) -> tuple[str, str]:
    """A file that a person wrote, as if it had been saved as UTF-8 with plain line ends; and any doubt."""
    encoding = encoding_of(data)
    text = encoding.decode(data).lstrip(_MARK).replace("\r\n", "\n").replace("\r", "\n")
    return text, doubt_about(text, encoding)


def doubt_about(text: str, encoding: Encoding) -> str:
    """A sentence on why `text`, read from a file in `encoding`, may not be what its author wrote."""
    if encoding.is_guess and not text.isascii():
        return f"It is not UTF-8, and was read as {encoding.name}, which is a guess."
    return f"Each \ufffd may stand for bytes that are not valid {encoding.name}." * ("\ufffd" in text)


def _count_line_ends(text: str, end: str) -> int:
    return text.count(end) - (0 if end == "\r\n" else text.count("\r\n"))
