"""What a request must fit before anything is done with it."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar, cast, get_args

from perdure.kernel import RefusedError
from perdure.kernel.internal import (
    COMMENT_CHARS_MAX,
    IMAGE_TYPES,
    JSON_DEPTH_MAX,
    USER_ID_CHARS_MAX,
    parse_object,
    shorten,
)
from perdure.server.config import LimitsConfig
from perdure.server.config.values import ID_PATTERN

_T = TypeVar("_T")

ID_CHARS_MAX = 128
FILES_MAX = 10_000
RECORDING_BYTES_MAX = 32_000_000
_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_LONG_TEXT = frozenset(
    {"text", "data", "arguments", "instructions", "command", "system", "prompt", "response_schema", "context"}
    | {"output_schema"}
)
SHORT_TEXT_CHARS_MAX = {
    "reason": 4_000,
    "comment": COMMENT_CHARS_MAX,
    "label": 1_000,
    "topic": 1_000,
    "search": 1_000,
    "id": 2 * ID_CHARS_MAX,
    "model": 512,
    "title": 1_000,
    "path": 20_000,
    "after_path": 20_000,
    "user": USER_ID_CHARS_MAX,
    "issuer": 1_000,
    "redirect_uri": 1_000,
    "code": 8_000,
}


def check_id(what: str, value: str) -> str:
    if len(value) > ID_CHARS_MAX:
        raise RefusedError("limit", f"the {what} id is over the limit of {ID_CHARS_MAX} characters")
    if not ID_PATTERN.fullmatch(value):
        raise RefusedError(
            "invalid",
            f"{value!r} is no {what} id: use letters, digits and _.:@-, starting with a letter or digit",
        )
    return value


def check_sizes(request: Any, limits: LimitsConfig) -> None:
    """Bound every text, image and document in a request, whatever its type."""
    for field, value in request.ListFields():
        if field.name == "images":
            _check_images(value, limits)
        elif field.name == "documents":
            _check_size("the input", len(value), limits.documents, "documents (documents)")
            for document in value:
                _check_size("a document", len(document.data), limits.document_bytes, "bytes (document_bytes)")
        elif field.name == "history":
            _check_history(value, limits)
        elif field.name == "files":
            _check_size("the request", len(value), FILES_MAX, "files")
        elif not isinstance(value, str):
            continue
        elif field.name == "recording":
            _check_size(field.name, len(value.encode()), RECORDING_BYTES_MAX, "bytes")
        elif field.name in _LONG_TEXT:
            _check_size(field.name, len(value.encode()), limits.input_bytes, "bytes (input_bytes)")
        else:
            _check_size(
                field.name, len(value), SHORT_TEXT_CHARS_MAX.get(field.name, ID_CHARS_MAX), "characters"
            )


def check_reason(text: str) -> None:
    _check_size("reason", len(text), SHORT_TEXT_CHARS_MAX["reason"], "characters")


def checked_json(name: str, text: str) -> dict[str, Any]:
    try:
        return parse_object(text)
    except ValueError as error:
        too_deep = f"{JSON_DEPTH_MAX} levels" in str(error)
        raise RefusedError("limit" if too_deep else "invalid", f"{name}: {error}") from None


def check_caps(caps: Mapping[str, object]) -> None:
    """A budget's caps must fit the log's 64-bit numbers."""
    if not all(isinstance(cap, int | float) and 0 < cap < 2**63 for cap in caps.values()):
        raise RefusedError("invalid", "a cap must be a positive number, below 2**63")


def one_of(name: str, value: str, literal: Any, default: _T) -> _T:
    """`value` if it is one of a `Literal`'s, or `default` if it is empty."""
    if value and value not in get_args(literal):
        choices = ", ".join(repr(choice) for choice in get_args(literal) if choice)
        raise RefusedError("invalid", f"{name} is one of {choices}, not {shorten(value, 40)!r}")
    return cast(_T, value) or default


def checked_time(name: str, time: float) -> float:
    if not 0 <= time < 1e11:
        raise RefusedError("invalid", f"{name} is Unix time in seconds, which {time} is not")
    return time


def checked_traceparent(header: str) -> str:
    """A malformed one is ignored, as the W3C standard says."""
    return header if _TRACEPARENT.fullmatch(header) else ""


def _check_history(messages: Any, limits: LimitsConfig) -> None:
    """Each message is held to the limits of one input."""
    for index, message in enumerate(messages):
        name, blocks = f"history[{index}]", message.content
        documents = [block.document for block in blocks if block.HasField("document")]
        images = [block.image for block in blocks if block.HasField("image")]
        images += [image for block in blocks for image in block.tool_result.images]
        _check_images(images, limits)
        _check_size(name, len(documents), limits.documents, "documents (documents)")
        for document in documents:
            _check_size(name, len(document.data), limits.document_bytes, "bytes (document_bytes)")
        text_bytes = message.ByteSize() - sum(len(file.data) for file in (*images, *documents))
        _check_size(name, text_bytes, limits.input_bytes, "bytes (input_bytes)")


def _check_images(images: Any, limits: LimitsConfig) -> None:
    _check_size("the input", len(images), limits.images, "images (images)")
    for image in images:
        _check_size("an image", len(image.data), limits.image_bytes, "bytes (image_bytes)")
        if image.media_type not in IMAGE_TYPES or not image.data:
            raise RefusedError(
                "invalid", f"an image needs data and one of the types {', '.join(IMAGE_TYPES)}"
            )


def _check_size(name: str, size: int, most: int, unit: str) -> None:
    if size > most:
        raise RefusedError("limit", f"{name} has {size}, over the limit of {most} {unit}")
