"""Requests to OpenAI's Chat Completions API, which most other servers speak too."""

from collections.abc import Iterable, Iterator

from perdure import kernel
from perdure.kernel.internal import parse_object
from perdure.providers import chat_replies
from perdure.providers.conversation import (
    data_url,
    openai_file,
    output_format,
    tool_choice,
    wire_name,
)
from perdure.providers.history import Format, history_of
from perdure.providers.replies import Json
from perdure.providers.settings import Settings
from perdure.providers.tool_schemas import described
from perdure.providers.vendors import Quirks

PATH = "/chat/completions"


def request_body(request: kernel.ModelRequest, settings: Settings, quirks: Quirks, provider_id: str) -> Json:
    system = [{"role": "system", "content": request.system}] if request.system.strip() else []
    schema = output_format(request, quirks)
    mode, tool = tool_choice(request, settings)
    return {
        "model": settings.model,
        "messages": [*system, *history_of(request.messages, Format(_messages), provider_id, quirks).items],
        "tools": [_tool(tool) for tool in request.tools] or None,
        "tool_choice": {"type": "function", "function": {"name": tool}} if tool else mode,
        "stop": list(request.stop) or None,
        "response_format": schema and {"type": "json_schema", "json_schema": schema},
        quirks.max_tokens_field: request.max_output_tokens,
        "temperature": request.temperature,
        "top_p": settings.top_p,
        quirks.seed_field: settings.seed,
        "reasoning_effort": settings.reasoning_effort,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def _tool(tool: kernel.ToolSpec) -> Json:
    description, schema = described(tool)
    function = {"name": wire_name(tool.name), "description": description, "parameters": schema}
    return {"type": "function", "function": function}


def _messages(messages: Iterable[kernel.Message], quirks: Quirks) -> Iterator[Json]:
    # A tool message cannot hold images, so they follow the turn's last result in a user message.
    images: list[kernel.ContentBlock] = []
    for message in messages:
        if images and message.role != "tool":
            yield _user_message(images)
            images = []
        if message.role == "user":
            yield _user_message(message.content)
        elif message.role == "assistant":
            yield _assistant_message(message, quirks)
        for result in message.tool_results:
            yield {"role": "tool", "tool_call_id": result.call_id, "content": result.content}
            if result.images:
                images += [kernel.TextBlock(f"Images from the result of {result.call_id}:"), *result.images]
    if images:
        yield _user_message(images)


def _user_message(blocks: Iterable[kernel.ContentBlock]) -> Json:
    parts: list[Json] = []
    for block in blocks:
        if isinstance(block, kernel.TextBlock):
            parts.append({"type": "text", "text": block.text})
        elif isinstance(block, kernel.ImageBlock):
            parts.append({"type": "image_url", "image_url": {"url": data_url(block)}})
        elif isinstance(block, kernel.DocumentBlock):
            parts.append({"type": "file", "file": openai_file(block)})
    is_plain = all("text" in part for part in parts)
    return {"role": "user", "content": "\n\n".join(part["text"] for part in parts) if is_plain else parts}


def _assistant_message(message: kernel.Message, quirks: Quirks) -> Json:
    item: Json = {"role": "assistant", "content": message.text or None, **(quirks.reply_defaults or {})}
    of_call: Json = dict(quirks.first_call_defaults or {})
    for block in message.content:
        if isinstance(block, kernel.ThinkingBlock) and block.signature in chat_replies.REASONING_FIELDS:
            item[block.signature] = block.text
        elif isinstance(block, kernel.ThinkingBlock) and block.signature == chat_replies.REASONING_IN_CONTENT:
            texts = [{"type": "text", "text": message.text}] if message.text else []
            item["content"] = [
                {"type": "thinking", "thinking": [{"type": "text", "text": block.text}]},
                *texts,
            ]
        elif isinstance(block, kernel.OpaqueBlock):
            fields = parse_object(block.data)
            item |= fields.get(chat_replies.OF_MESSAGE, {})
            # Any other field came through Responses, to which a provider may have changed before a restart.
            of_call |= {name: fields[name] for name in chat_replies.SIGNATURE_FIELDS if name in fields}
        elif isinstance(block, kernel.ToolCall):
            function = {"name": wire_name(block.name), "arguments": block.arguments}
            item.setdefault("tool_calls", []).append(
                {"id": block.id, "type": "function", "function": function, **of_call}
            )
            of_call = {}
    return item
