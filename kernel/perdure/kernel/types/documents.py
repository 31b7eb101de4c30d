"""Documents that come with an input: what each really is, where it is kept, and what a model is told."""

import codecs
import re
from dataclasses import replace

from perdure.kernel.types.errors import RefusedError
from perdure.kernel.types.messages import DocumentBlock, Message, TextBlock

PDF = "application/pdf"
TEXT_BYTES_MAX = 400_000
"""A model is not sent a longer text, which would fill most windows. It can read it in pieces."""

_UNKNOWN = "application/octet-stream"
_MEDIA_TYPE = re.compile(r"[a-z0-9][a-z0-9.+_-]{0,126}/[a-z0-9][a-z0-9.+_-]{0,126}")
_NAME_CHARS_MAX = 255
_STEM_CHARS_MAX, _SUFFIX_CHARS_MAX = 40, 10  # At four bytes each, a name still fits any file system.
_PATH = re.compile(r"attachments/[0-9]+-[^/]+")
_PAGE = re.compile(rb"/Type ?/Page\b")
_BYTES_A_PAGE = 50_000


def checked_document(document: DocumentBlock) -> DocumentBlock:
    """The document with a plain name, the type that its bytes show, and no path. Or raise `RefusedError`."""
    base = re.split(r"[/\\]", document.name)[-1]
    name = "".join(char if char.isprintable() else " " for char in base).strip()
    if not 0 < len(name) <= _NAME_CHARS_MAX:
        raise RefusedError("invalid", f"a document needs a name of 1 to {_NAME_CHARS_MAX} characters")
    if not document.data:
        raise RefusedError("invalid", f"the document {name!r} is empty")
    return DocumentBlock(name, document.data, _real_type(document))


def attachment_path(number: int, name: str) -> str:
    """The number keeps it from replacing a file, and from having a name that some program acts on."""
    stem, dot, suffix = re.sub(r"[^\w.-]+", "_", name).rpartition(".")
    if not dot or len(suffix) > _SUFFIX_CHARS_MAX:
        stem, dot, suffix = stem + dot + suffix, "", ""
    return f"attachments/{number}-{stem[:_STEM_CHARS_MAX]}{dot}{suffix}"


def is_attachment(path: str) -> bool:
    return bool(_PATH.fullmatch(path))


def is_pdf(block: object) -> bool:
    return isinstance(block, DocumentBlock) and block.media_type == PDF


def is_short_text(document: DocumentBlock) -> bool:
    return document.media_type.startswith("text/") and len(document.data) <= TEXT_BYTES_MAX


def pages_in(pdf: bytes) -> int:
    """A guess that parses nothing. Where the pages' headers are compressed, it goes by size."""
    return len(_PAGE.findall(pdf)) or 1 + len(pdf) // _BYTES_A_PAGE


def about(document: DocumentBlock) -> str:
    """A sentence that tells a model what came, and where it is."""
    place = f" It is in the workspace at {document.path}." if document.path else ""
    return f'Attached: "{document.name}" ({document.media_type}, {len(document.data):,} bytes).{place}'


def as_text(document: DocumentBlock) -> TextBlock:
    """What a model is given for a document that it is not sent as a file: its text, or else a note."""
    if is_short_text(document):
        text = document.data.decode(text_encoding(document.data), "replace")
        return TextBlock(f"[{about(document)}]\n<document>\n{text}\n</document>")
    is_text = document.media_type.startswith("text/")
    return left_out(document, "it is too long" if is_text else "this model cannot take such a file")


def left_out(document: DocumentBlock, why: str) -> TextBlock:
    remedy = "Use a tool to read it, or say" if document.path else "Say"
    return TextBlock(
        f"[{about(document)} You are not shown its content, because {why}. {remedy} that you cannot read it.]"
    )


def with_note_for(message: Message, document: DocumentBlock, why: str) -> Message:
    content = [left_out(document, why) if block is document else block for block in message.content]
    return replace(message, content=tuple(content))


def text_encoding(data: bytes) -> str:
    """Unicode only. A guess at any other would give the model wrong words, with no sign of it."""
    return "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def _real_type(document: DocumentBlock) -> str:
    label = document.media_type.partition(";")[0].strip().lower()
    label = label if _MEDIA_TYPE.fullmatch(label) else _UNKNOWN
    if document.data[:1024].lstrip(b"\xef\xbb\xbf\0 \t\r\n").startswith(b"%PDF-"):
        return PDF
    if _is_text(document.data):
        return label if label.startswith("text/") else "text/plain"
    return _UNKNOWN if label == PDF or label.startswith("text/") else label


def _is_text(data: bytes) -> bool:
    try:
        return "\0" not in data.decode(text_encoding(data))
    except UnicodeDecodeError:
        return False
