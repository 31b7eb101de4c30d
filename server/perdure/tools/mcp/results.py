"""What a model is told of an MCP tool's result. Each part reaches it, or is said to be left out."""

from __future__ import annotations

import base64
import json
from typing import TYPE_CHECKING

from perdure.kernel import ImageBlock, ToolOutput
from perdure.kernel.internal import dump_json, image_type_of
from perdure.tools.text_files import doubt_about, encoding_of, is_binary

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock

_TEXT_TYPES = ("text/", "json", "xml", "yaml", "javascript")


def output_of(result: CallToolResult) -> ToolOutput:
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    if (structured := result.structured_content) is not None and not _is_told(structured, texts):
        texts.append(dump_json(structured))
    images = tuple(part for part in parts if isinstance(part, ImageBlock))
    return ToolOutput("\n".join(texts), "failed" if result.is_error else "completed", images)


def _part(block: ContentBlock) -> str | ImageBlock:
    from mcp.types import TextResourceContents

    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        about = ", ".join(filter(None, [block.name, block.mime_type, block.description]))
        return f"[A link to the resource {block.uri}{f' ({about})' * bool(about)}, which was not fetched.]"
    if block.type != "resource":
        return _from_bytes(f"The {block.type}", block.mime_type, block.data)
    if isinstance(resource := block.resource, TextResourceContents):
        return f"[The resource {resource.uri}:]\n{resource.text}"
    return _from_bytes(f"The resource {resource.uri}", resource.mime_type or "no type", resource.blob)


def _from_bytes(what: str, label: str, encoded: str) -> str | ImageBlock:
    try:  # Servers send data URLs too, and leave the padding out.
        data = base64.b64decode("".join(encoded.rpartition(",")[2].split()) + "==", altchars=b"-_")
    except ValueError:
        return f"[{what} ({label}) was left out: it is not valid base64.]"
    if image_type := image_type_of(data):
        return ImageBlock(image_type, data)
    if any(kind in label.lower() for kind in _TEXT_TYPES):
        encoding = encoding_of(data)
        if not is_binary(text := encoding.decode(data)):
            return f"[{what} ({label}): {doubt_about(text, encoding)}".rstrip() + f"]\n{text}"
    return f"[{what} ({label}, {len(data):,} bytes) was left out: a model cannot be shown it.]"


def _is_told(structured: object, texts: list[str]) -> bool:
    """Servers should repeat it as text. Some put a value that is not an object under one key."""
    forms = [structured]
    if isinstance(structured, dict) and len(structured) == 1:
        forms += structured.values()
    values = [_json_or_text(text) for text in texts]
    return bool(texts) and any(form in (*texts, *values, texts, values) for form in forms)


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
