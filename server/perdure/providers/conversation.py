"""Trims a conversation to what any model API accepts."""

import base64
import functools
import hashlib
import re
from collections.abc import Iterable, Iterator

from perdure.kernel.messages import (
    IMAGE_TYPES,
    ContentBlock,
    ImageBlock,
    Message,
    OpaqueBlock,
    TextBlock,
    ThinkingBlock,
    ToolCall,
    ToolResultBlock,
)

_NAME_CHARS_MAX = 64
_DIGEST_CHARS = 8
_NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_-]")


@functools.lru_cache(maxsize=4096)
def wire_name(name: str) -> str:
    """`name` if every API accepts it as a tool's name, or else an alias that depends on it alone."""
    plain = _NOT_IN_A_NAME.sub("_", name)
    if plain == name and 0 < len(name) <= _NAME_CHARS_MAX:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:_DIGEST_CHARS]
    return f"{plain[: _NAME_CHARS_MAX - _DIGEST_CHARS - 1]}_{digest}"


def sendable(messages: Iterable[Message], provider_id: str) -> Iterator[Message]:
    """The messages without empty blocks, and without reasoning that this provider cannot take back."""
    for message in messages:
        blocks = [kept for block in message.content if (kept := _sendable_block(block, provider_id))]
        # Reasoning that led to nothing is unfinished, and is refused.
        while blocks and isinstance(blocks[-1], ThinkingBlock | OpaqueBlock):
            blocks.pop()
        if blocks:
            yield Message(message.role, tuple(blocks))
        elif message.role == "user":
            yield Message.user("(empty message)")


def base64_text(image: ImageBlock) -> str:
    return base64.b64encode(image.data).decode()


def data_url(image: ImageBlock) -> str:
    return f"data:{image.media_type};base64,{base64_text(image)}"


def _sendable_block(block: ContentBlock, provider_id: str) -> ContentBlock | None:
    match block:
        case TextBlock():
            return None if _is_blank(block.text) else block
        case ToolCall():
            return block
        case ToolResultBlock():
            return _sendable_result(block) if block.images or _is_blank(block.content) else block
        case ImageBlock():
            return block if _can_be_shown(block) else TextBlock(_left_out(block))
        case ThinkingBlock():
            return block if block.provider == provider_id and block.signature else None
        case OpaqueBlock():
            return block if block.provider == provider_id else None


def _sendable_result(result: ToolResultBlock) -> ToolResultBlock:
    images = tuple(filter(_can_be_shown, result.images))
    lines = [] if _is_blank(result.content) else [result.content]
    lines += [_left_out(image) for image in result.images if not _can_be_shown(image)]
    content = "\n".join(lines) or ("(image)" if images else "(no output)")
    return ToolResultBlock(result.call_id, content, result.is_error, images)


def _is_blank(text: str) -> bool:
    return not text or text.isspace()


def _can_be_shown(image: ImageBlock) -> bool:
    return bool(image.data) and image.media_type in IMAGE_TYPES


def _left_out(image: ImageBlock) -> str:
    return f"(An image was left out: {len(image.data)} bytes of {image.media_type} cannot be shown.)"
