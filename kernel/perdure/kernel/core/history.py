"""A conversation from elsewhere, as the first events of a session. Its calls are closed, so none can run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from perdure.kernel import events as e
from perdure.kernel.core.commands import Import, Log
from perdure.kernel.types.documents import checked_document
from perdure.kernel.types.errors import RefusedError
from perdure.kernel.types.messages import (
    ContentBlock,
    DocumentBlock,
    ImageBlock,
    Message,
    OpaqueBlock,
    TextBlock,
    ThinkingBlock,
    ToolCall,
    ToolResultBlock,
    image_type_of,
    numbered_call_id,
)
from perdure.kernel.types.text import parse_object
from perdure.kernel.types.view import ORIGIN_OF_ROLE

History: TypeAlias = Iterable[Message | Mapping[str, Any]]

HISTORY_IMPORTED = "history_imported"
HISTORY_MESSAGES_MAX = 10_000
_BLOCKS_OF_ROLE: dict[str, tuple[type, ...]] = {
    "user": (TextBlock, ImageBlock, DocumentBlock),
    "assistant": (TextBlock, ThinkingBlock, ToolCall, OpaqueBlock),
    "tool": (ToolResultBlock,),
}


def to_messages(history: History) -> tuple[Message, ...]:
    """Take messages as they are, and mappings in OpenAI's chat format. Raise `RefusedError` for the rest."""
    if isinstance(history, str | Mapping) or not isinstance(history, Iterable):
        raise RefusedError("invalid", f"a history is a list of messages, not a {type(history).__name__}")
    messages: list[Message] = []
    for index, item in enumerate(history):
        if index == HISTORY_MESSAGES_MAX:
            raise RefusedError("limit", f"a history may have at most {HISTORY_MESSAGES_MAX} messages")
        try:
            messages.append(_checked(item if isinstance(item, Message) else _from_chat_format(item)))
        except (ValueError, RefusedError) as error:
            raise _mistake(index, str(error)) from None
    return tuple(messages)


def creation(created: e.SessionCreated, history: History) -> Import | Log:
    """The command that makes a session, or `RefusedError` if a call and its result do not pair up."""
    messages = to_messages(history)
    events: list[e.StoredEvent] = []
    for message in _paired(messages):
        events.append(e.MessageEvent(message, ORIGIN_OF_ROLE[message.role]))
        events += [e.ToolUse(call.id, call.name, call.arguments) for call in message.tool_calls]
    note = f"The {len(messages)} messages so far were imported. No call in them was run here."
    return (
        Import((*events, e.Diagnostic(note, HISTORY_IMPORTED)), creates=created) if events else Log(created)
    )


def _paired(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call with an id of ours, and its result in a message of its own, in the order of the calls."""
    calls_made, index = 0, 0
    while index < len(messages):
        asked_at, message = index, messages[index]
        if message.role == "tool":
            raise _mistake(index, "it has a tool result, and the message before it has no call")
        results: dict[str, ToolResultBlock | None] = dict.fromkeys(call.id for call in message.tool_calls)
        if len(results) < len(message.tool_calls):
            raise _mistake(index, "two of its calls have the same id")
        index += 1
        while results and index < len(messages) and messages[index].role == "tool":
            for result in messages[index].tool_results:
                if results.get(result.call_id, result) is not None:
                    raise _mistake(index, f"no call {result.call_id!r:.100} is waiting for a result")
                results[result.call_id] = result
            index += 1
        blocks: list[ContentBlock] = []
        answers: list[Message] = []
        for block in message.content:
            if isinstance(block, ToolCall):
                if (found := results[block.id]) is None:
                    problem = f"its call {block.id!r:.100} has no result, and an imported call is never run"
                    raise _mistake(asked_at, f"{problem}. Add the result, or leave the call out")
                calls_made += 1
                id = numbered_call_id(calls_made)
                answers.append(
                    Message("tool", (ToolResultBlock(id, found.content, found.is_error, found.images),))
                )
                block = ToolCall(
                    block.name, block.arguments, id, block.provider_id or block.id, block.provider
                )
            blocks.append(block)
        yield Message(message.role, tuple(blocks))
        yield from answers


def _checked(message: Message) -> Message:
    if message.role not in _BLOCKS_OF_ROLE:
        hint = ". A system prompt belongs to the agent" if message.role in ("system", "developer") else ""
        raise ValueError(f"its role must be user, assistant or tool, not {message.role!r:.100}{hint}")
    for block in message.content:
        if not isinstance(block, _BLOCKS_OF_ROLE[message.role]):
            raise ValueError(f"the role {message.role} cannot have a {type(block).__name__}")
        if isinstance(block, ToolCall):
            _check_call(block)
        for image in [block] if isinstance(block, ImageBlock) else getattr(block, "images", ()):
            if not image_type_of(image.data):
                raise ValueError("an image must be a PNG, JPEG, GIF or WebP")
    kept = [it for it in message.content if not isinstance(it, TextBlock) or it.text]
    if not message.text.strip() and all(isinstance(block, TextBlock) for block in kept):
        raise ValueError("it is empty")
    return Message(
        message.role, tuple(checked_document(it) if isinstance(it, DocumentBlock) else it for it in kept)
    )


def _check_call(call: ToolCall) -> None:
    if not (call.name and call.id and isinstance(call.id, str)):
        raise ValueError("a tool call needs a name and an id")
    try:
        parse_object(call.arguments)
    except ValueError as error:
        raise ValueError(f"the arguments of its call {call.id!r:.100} are no JSON object: {error}") from None


def _from_chat_format(item: object) -> Message:
    if not (isinstance(item, Mapping) and isinstance(item.get("role"), str)):
        raise ValueError("it must be a Message, or a mapping with a role and content")
    if unread := [key for key in ("function_call", "refusal", "audio", "parts") if item.get(key)]:
        raise ValueError(f"its {unread[0]} cannot be imported. Give a Message in its place")
    content = item.get("content") or ""
    texts = [_text_of(part) for part in (content if isinstance(content, list | tuple) else [content])]
    if item["role"] == "tool":
        if not isinstance(id := item.get("tool_call_id"), str):
            raise ValueError("a tool message needs a tool_call_id")
        return Message("tool", (ToolResultBlock(id, "".join(texts)),))
    calls = item.get("tool_calls") or ()
    blocks = [*map(TextBlock, texts), *map(_call_of, calls if isinstance(calls, list | tuple) else [calls])]
    return Message(item["role"], tuple(blocks))


def _text_of(part: object) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
    raise ValueError("a mapping's content must be text. For anything else, give a Message")


def _call_of(call: object) -> ContentBlock:
    match call:
        case {"id": str(id), "function": {"name": str(name), "arguments": str(arguments)}}:
            return ToolCall(name, arguments or "{}", id)
    raise ValueError("each of its tool_calls needs an id, and a function with a name and arguments as text")


def _mistake(index: int, problem: str) -> RefusedError:
    return RefusedError("invalid", f"history[{index}]: {problem}")
