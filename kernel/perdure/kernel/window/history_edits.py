"""The changes that make a refused history acceptable. Each is a pure function of messages."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from perdure.kernel.types.messages import (
    ContentBlock,
    ImageBlock,
    Message,
    OpaqueBlock,
    TextBlock,
    ThinkingBlock,
    ToolCall,
    ToolResultBlock,
)

_BRIDGE = "(I have read the results.)"


def is_reasoning(block: ContentBlock) -> bool:
    """Whether this goes back to its provider as the provider's own."""
    return isinstance(block, ThinkingBlock | OpaqueBlock | ToolCall) and bool(block.provider)


def without_reasoning(message: Message) -> Message:
    blocks = [
        replace(block, provider="") if isinstance(block, ToolCall) else block
        for block in message.content
        if isinstance(block, ToolCall) or not is_reasoning(block)
    ]
    return Message(message.role, tuple(blocks))


def images_in(message: Message) -> int:
    own = sum(isinstance(block, ImageBlock) for block in message.content)
    return own + sum(len(result.images) for result in message.tool_results)


def without_images(message: Message, note: str) -> Message:
    def noted(block: ContentBlock) -> ContentBlock:
        if isinstance(block, ToolResultBlock) and block.images:
            return replace(block, content=f"{block.content}\n{note}".lstrip(), images=())
        return TextBlock(note) if isinstance(block, ImageBlock) else block

    return Message(message.role, tuple(map(noted, message.content)))


def alternating(messages: Sequence[Message]) -> tuple[Message, ...]:
    """The user speaks first, never twice in a row, and never straight after a tool."""
    arranged: list[Message] = []

    def add(message: Message) -> None:
        last = arranged[-1].role if arranged else None
        if message.role == last != "tool":
            message = _joined(arranged.pop(), message)
        elif (last, message.role) == ("tool", "user"):
            arranged.append(Message.assistant(_BRIDGE))
        elif (last, message.role) == (None, "assistant"):
            arranged.append(Message.user("(The conversation continues.)"))
        arranged.append(message)

    images: list[ImageBlock] = []  # Some APIs would have to add a user's message of their own for these.
    for message, following in pairwise([*messages, Message.user()]):
        if message.role == "tool":
            images += [image for result in message.tool_results for image in result.images]
            add(without_images(message, "(Its images follow.)"))
        elif message.role == "user" or message.tool_calls or message.text.strip():
            add(message)
        if images and following.role != "tool":
            add(Message.user("The images from those results:", *images))
            images = []
    return tuple(arranged)


def _joined(first: Message, second: Message) -> Message:
    match first.content, second.content:
        case (*before, TextBlock() as end), (TextBlock() as start, *after):
            return Message(first.role, (*before, TextBlock(f"{end.text}\n\n{start.text}"), *after))
    return Message(first.role, (*first.content, *second.content))
