"""What a conversation is made of, in terms that belong to no provider."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeAlias

from perdure.kernel.types.frozen import frozen
from perdure.kernel.types.text import clean_text, parse_object

IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
"""What every provider takes and a browser can safely show. An SVG can hold scripts."""

_NUMBERED_CALL_ID = re.compile(r"call([0-9]{5,12})")
_IMAGE_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)", re.DOTALL
)


def image_type_of(data: bytes) -> str | None:
    """The one of `IMAGE_TYPES` that `data` is, if any. It goes by the bytes, as labels are often wrong."""
    found = _IMAGE_SIGNATURE.match(data)
    return f"image/{found.lastgroup}" if found else None


@frozen
class TextBlock:
    """Plain text."""

    type: ClassVar[Literal["text"]] = "text"
    text: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", clean_text(self.text))


@frozen
class ImageBlock:
    """An image: its raw bytes and a media type such as `image/png`."""

    type: ClassVar[Literal["image"]] = "image"
    media_type: str
    data: bytes


@frozen
class DocumentBlock:
    """A file that goes with an input, such as a PDF.

    When it is sent, `media_type` is corrected by the bytes, and `path` is set if a workspace will have it.
    """

    type: ClassVar[Literal["document"]] = "document"
    name: str
    data: bytes
    media_type: str = ""
    path: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", clean_text(self.name))


@frozen
class ThinkingBlock:
    """A model's reasoning. It is sent back, signature and all, only to the `provider` that made it."""

    type: ClassVar[Literal["thinking"]] = "thinking"
    text: str
    signature: str = ""
    provider: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", clean_text(self.text))


@frozen
class ToolCall:
    """A model's request to run a tool, with its arguments as JSON text.

    Models repeat ids, so the kernel gives each call an `id` that is unique in the session and keeps
    the model's own in `provider_id`. That one is sent back only to the `provider` that made it.
    """

    type: ClassVar[Literal["tool_call"]] = "tool_call"
    name: str
    arguments: str = "{}"
    id: str = ""
    provider_id: str = ""
    provider: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", clean_text(self.name))
        object.__setattr__(self, "arguments", clean_text(self.arguments))

    @property
    def input(self) -> dict[str, Any]:
        """A fresh copy of the parsed arguments."""
        return parse_object(self.arguments)


def numbered_call_id(number: int) -> str:
    """Nine letters and digits is the one shape of id that every provider accepts."""
    return f"call{number:05}"


def call_number(id: str) -> int:
    """The number in a `numbered_call_id`, or 0 for any other id."""
    return int(found[1]) if (found := _NUMBERED_CALL_ID.fullmatch(id)) else 0


@frozen
class ToolResultBlock:
    """What the model is told about one call."""

    type: ClassVar[Literal["tool_result"]] = "tool_result"
    call_id: str
    content: str
    is_error: bool = False
    images: tuple[ImageBlock, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "content", clean_text(self.content))


@frozen
class OpaqueBlock:
    """Something only its `provider` understands, such as encrypted reasoning. Kept unchanged."""

    type: ClassVar[Literal["opaque"]] = "opaque"
    provider: str
    data: str


ContentBlock: TypeAlias = (
    TextBlock | ImageBlock | DocumentBlock | ThinkingBlock | ToolCall | ToolResultBlock | OpaqueBlock
)
"""One part of a message. Blocks keep their order and their signatures through the log."""

Role: TypeAlias = Literal["user", "assistant", "tool"]


@frozen
class Message:
    """One message of a conversation.

    An assistant message with calls is followed at once by one `tool` message per call, in the order
    of the calls, each holding a single `ToolResultBlock`.
    """

    role: Role
    content: tuple[ContentBlock, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.content, tuple):
            object.__setattr__(self, "content", _blocks(self.content))

    @classmethod
    def user(cls, *content: str | ContentBlock) -> "Message":
        return cls("user", _blocks(content))

    @classmethod
    def assistant(cls, *content: str | ContentBlock) -> "Message":
        return cls("assistant", _blocks(content))

    @property
    def text(self) -> str:
        """The text blocks, joined."""
        return "".join([block.text for block in self.content if isinstance(block, TextBlock)])

    @property
    def documents(self) -> list[DocumentBlock]:
        return [block for block in self.content if isinstance(block, DocumentBlock)]

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [block for block in self.content if isinstance(block, ToolCall)]

    @property
    def tool_results(self) -> list[ToolResultBlock]:
        return [block for block in self.content if isinstance(block, ToolResultBlock)]


Input: TypeAlias = str | Message | Sequence[str | ContentBlock]
"""What a person can send: text, a list of blocks, or a whole user message."""


text_block = TextBlock


def to_message(value: Input) -> Message:
    """Turn any form of input into a message."""
    if isinstance(value, Message):
        return value
    if isinstance(value, Mapping) or not isinstance(value, Iterable):  # A mapping would give just its keys.
        raise TypeError(f"input must be text, a list of blocks or a Message, not a {type(value).__name__}")
    return Message("user", _blocks(value))


def _blocks(content: str | Sequence[str | ContentBlock]) -> tuple[ContentBlock, ...]:
    parts = [content] if isinstance(content, str) else content
    return tuple([TextBlock(part) if isinstance(part, str) else part for part in parts])


@frozen
class Usage:
    """Tokens spent. `input_tokens` counts the whole prompt, the cached parts included.

    `cost_usd` is an estimate. It is `None`, not zero, when no price is known.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost_usd: float | None = None

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.cost_usd if other.cost_usd is None else (self.cost_usd or 0.0) + other.cost_usd,
        )


NO_USAGE = Usage()


def countable(usage: Usage) -> Usage:
    """Without a negative count or a cost that is not a number, either of which would turn a cap off."""
    tokens = usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens
    has_cost = usage.cost_usd is not None and usage.cost_usd >= 0
    if min(tokens) >= 0 and (has_cost or usage.cost_usd is None):
        return usage
    sent, made, read, written = (max(count, 0) for count in tokens)
    return Usage(sent, made, read, written, usage.cost_usd if has_cost else None)
