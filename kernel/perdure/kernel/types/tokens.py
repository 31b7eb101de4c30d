"""A quick estimate of how many tokens a model will count."""

from collections.abc import Iterable

from perdure.kernel.types.documents import as_text, is_pdf, pages_in
from perdure.kernel.types.messages import ContentBlock, Message

_IMAGE_TOKENS = 1_600
_PAGE_TOKENS = 2_000
_FRAMING_TOKENS = 4


def estimate_tokens(content: str | Message | Iterable[Message]) -> int:
    """Estimate the tokens in a text, a message or a conversation.

    Latin text counts 4 characters a token, CJK a token a character, an image 1,600 and a PDF's page 2,000.
    A session corrects this by what its provider last reported: see `View.tokens`.
    """
    if isinstance(content, str):
        if content.isascii():
            return (len(content) + 3) // 4
        # Each UTF-8 byte past a character's first marks a script that tokenises less densely.
        extra_bytes = len(content.encode(errors="replace")) - len(content)
        return (2 * len(content) + 3 * extra_bytes + 7) // 8
    if isinstance(content, Message):
        content = (content,)
    tokens = 0
    for message in content:
        tokens += _FRAMING_TOKENS
        for block in message.content:
            tokens += _block_tokens(block)
    return tokens


def _block_tokens(block: ContentBlock) -> int:
    match block.type:
        case "tool_result":
            return _FRAMING_TOKENS + estimate_tokens(block.content) + _IMAGE_TOKENS * len(block.images)
        case "tool_call":
            return _FRAMING_TOKENS + estimate_tokens(block.name) + estimate_tokens(block.arguments)
        case "text" | "thinking":
            return estimate_tokens(block.text)
        case "image":
            return _IMAGE_TOKENS
        case "document":
            return _PAGE_TOKENS * pages_in(block.data) if is_pdf(block) else _block_tokens(as_text(block))
        case "opaque":
            return estimate_tokens(block.data)
