"""The changes that make a refused history acceptable. Each is a pure function of messages."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from perdure.kernel.types import documents, messages as m

_BRIDGE = "(I have read the results.)"


def is_reasoning(block: m.ContentBlock) -> bool:
    """Whether this goes back to its provider as the provider's own."""
    return isinstance(block, m.ThinkingBlock | m.OpaqueBlock | m.ToolCall) and bool(block.provider)


def without_reasoning(message: m.Message) -> m.Message:
    blocks = [
        replace(block, provider="") if isinstance(block, m.ToolCall) else block
        for block in message.content
        if isinstance(block, m.ToolCall) or not is_reasoning(block)
    ]
    return m.Message(message.role, tuple(blocks))


def images_in(message: m.Message) -> int:
    own = sum(isinstance(block, m.ImageBlock) for block in message.content)
    return own + sum(len(result.images) for result in message.tool_results)


def without_images(message: m.Message, note: str) -> m.Message:
    def noted(block: m.ContentBlock) -> m.ContentBlock:
        if isinstance(block, m.ToolResultBlock) and block.images:
            return replace(block, content=f"{block.content}\n{note}".lstrip(), images=())
        return m.TextBlock(note) if isinstance(block, m.ImageBlock) else block

    return m.Message(message.role, tuple(map(noted, message.content)))


def pdfs_in(message: m.Message) -> int:
    return sum(map(documents.is_pdf, message.content))


def without_pdfs(message: m.Message) -> m.Message:
    for pdf in filter(documents.is_pdf, message.documents):
        message = documents.with_note_for(message, pdf, "the model's provider refused it")
    return message


def alternating(messages: Sequence[m.Message]) -> tuple[m.Message, ...]:
    """The user speaks first, never twice in a row, and never straight after a tool."""
    arranged: list[m.Message] = []

    def add(message: m.Message) -> None:
        last = arranged[-1].role if arranged else None
        if message.role == last != "tool":
            message = _joined(arranged.pop(), message)
        elif (last, message.role) == ("tool", "user"):
            arranged.append(m.Message.assistant(_BRIDGE))
        elif (last, message.role) == (None, "assistant"):
            arranged.append(m.Message.user("(The conversation continues.)"))
        arranged.append(message)

    images: list[m.ImageBlock] = []  # Some APIs would have to add a user's message of their own for these.
    for message, following in pairwise([*messages, m.Message.user()]):
        if message.role == "tool":
            images += [image for result in message.tool_results for image in result.images]
            add(without_images(message, "(Its images follow.)"))
        elif message.role == "user" or message.tool_calls or message.text.strip():
            add(message)
        if images and following.role != "tool":
            add(m.Message.user("The images from those results:", *images))
            images = []
    return tuple(arranged)


def _joined(first: m.Message, second: m.Message) -> m.Message:
    match first.content, second.content:
        case (*before, m.TextBlock() as end), (m.TextBlock() as start, *after):
            return m.Message(first.role, (*before, m.TextBlock(f"{end.text}\n\n{start.text}"), *after))
    return m.Message(first.role, (*first.content, *second.content))
