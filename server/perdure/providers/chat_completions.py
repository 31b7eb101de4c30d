"""OpenAI's Chat Completions API, which most other servers speak too."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from perdure.kernel.events import Delta, TextDelta, ThinkingDelta
from perdure.kernel.messages import (
    NO_USAGE,
    ContentBlock,
    ImageBlock,
    Message,
    OpaqueBlock,
    TextBlock,
    ThinkingBlock,
    ToolCall,
)
from perdure.kernel.model import FinishReason, ModelRequest, ModelResponse, ToolSpec
from perdure.kernel.text import clean_text, dump_json, parse_object
from perdure.providers.base import Json, ReportedError
from perdure.providers.conversation import data_url, sendable, wire_name
from perdure.providers.openai_sdk import OpenAiSdkProvider, read_usage

_FINISH_REASONS: dict[str, FinishReason] = {"length": "length", "content_filter": "refusal"}
_FAILED_FINISH_REASONS = ("error", "abort", "insufficient_system_resource")
# Servers differ in the field that holds reasoning. A block's signature names the one that it came in.
_REASONING_FIELDS = ("reasoning_content", "reasoning")
_OPENAI_MODEL = re.compile(r"gpt-\d|o\d")


class ChatCompletionsProvider(OpenAiSdkProvider):
    """`openai:MODEL`."""

    path = "/chat/completions"

    def _body(self, request: ModelRequest) -> Json:
        model = self.model_name
        system = [{"role": "system", "content": request.system}] if request.system.strip() else []
        output_format = self._output_format(request)
        # OpenAI's reasoning models refuse the old name, and some other servers know no other.
        is_openai = self.vendor and (self._is_default_endpoint or _OPENAI_MODEL.match(model))
        return {
            "model": model,
            "messages": [*system, *_messages(sendable(request.messages, self.id))],
            "tools": [_tool(tool) for tool in request.tools] or None,
            "stop": list(request.stop) or None,
            "response_format": output_format and {"type": "json_schema", "json_schema": output_format},
            "max_completion_tokens" if is_openai else "max_tokens": request.max_output_tokens,
            "temperature": request.temperature,
            "reasoning_effort": self._settings.reasoning_effort,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def _reader(self) -> "_Reader":
        return _Reader(self.id)


def _tool(tool: ToolSpec) -> Json:
    function = {"name": wire_name(tool.name), "description": tool.description, "parameters": tool.schema}
    return {"type": "function", "function": function}


def _messages(messages: Iterable[Message]) -> Iterator[Json]:
    # A tool message cannot hold images, so they follow the turn's last result in a user message.
    images: list[ContentBlock] = []
    for message in messages:
        if images and message.role != "tool":
            yield _user_message(images)
            images = []
        if message.role == "user":
            yield _user_message(message.content)
        elif message.role == "assistant":
            yield _assistant_message(message)
        for result in message.tool_results:
            yield {"role": "tool", "tool_call_id": result.call_id, "content": result.content}
            if result.images:
                images += [TextBlock(f"Images from the result of {result.call_id}:"), *result.images]
    if images:
        yield _user_message(images)


def _user_message(blocks: Iterable[ContentBlock]) -> Json:
    parts: list[Json] = []
    for block in blocks:
        if isinstance(block, TextBlock):
            parts.append({"type": "text", "text": block.text})
        elif isinstance(block, ImageBlock):
            parts.append({"type": "image_url", "image_url": {"url": data_url(block)}})
    is_plain = all("text" in part for part in parts)
    return {"role": "user", "content": "\n\n".join(part["text"] for part in parts) if is_plain else parts}


def _assistant_message(message: Message) -> Json:
    item: Json = {"role": "assistant", "content": message.text or None}
    extra: Json = {}
    for block in message.content:
        if isinstance(block, ThinkingBlock) and block.signature in _REASONING_FIELDS:
            item[block.signature] = block.text
        elif isinstance(block, OpaqueBlock):
            extra = parse_object(block.data)
        elif isinstance(block, ToolCall):
            function = {"name": wire_name(block.name), "arguments": block.arguments}
            item.setdefault("tool_calls", []).append(
                {"id": block.id, "type": "function", "function": function, **extra}
            )
            extra = {}
    return item


@dataclass(slots=True)
class _Call:
    index: int | None
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra_content: object = None  # Gemini signs its calls here, and wants the signature back.

    @property
    def has_whole_arguments(self) -> bool:
        try:
            parse_object("".join(self.arguments))
        except ValueError:
            return False
        return True


class _Reader:
    def __init__(self, provider_id: str) -> None:
        self._provider_id = provider_id
        self._id = ""
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._reasoning_field = ""
        self._calls: list[_Call] = []
        self._usage = NO_USAGE
        self._finish_reason: FinishReason | None = None
        self._has_refused = False

    def feed(self, event: Json) -> Iterator[Delta]:
        self._id = self._id or event.get("id") or ""
        if usage := event.get("usage"):
            self._usage = read_usage(
                usage.get("prompt_tokens"), usage.get("completion_tokens"), usage.get("prompt_tokens_details")
            )
        if not event.get("choices"):
            if event.get("object") == "error":
                raise ReportedError(event)
            return
        choice = event["choices"][0]
        delta = choice.get("delta") or {}
        for name in _REASONING_FIELDS:
            if thinking := delta.get(name):
                self._reasoning_field = name
                self._thinking.append(thinking)
                yield ThinkingDelta(clean_text(thinking))
                break
        if text := delta.get("content") or delta.get("refusal"):
            self._has_refused |= not delta.get("content")
            self._text.append(text)
            yield TextDelta(clean_text(text))
        for piece in delta.get("tool_calls") or ():
            self._add_to_call(piece)
        if reason := choice.get("finish_reason"):
            if reason in _FAILED_FINISH_REASONS:
                raise ReportedError(choice.get("error") or f"the reply ended with {reason!r}")
            self._finish_reason = "refusal" if self._has_refused else _FINISH_REASONS.get(reason, "stop")

    def response(self) -> ModelResponse | None:
        if self._finish_reason is None:
            return None
        blocks: list[ContentBlock] = []
        if self._thinking:
            blocks.append(ThinkingBlock("".join(self._thinking), self._reasoning_field, self._provider_id))
        if self._text:
            blocks.append(TextBlock("".join(self._text)))
        for call in self._calls:
            if call.extra_content:
                blocks.append(
                    OpaqueBlock(self._provider_id, dump_json({"extra_content": call.extra_content}))
                )
            blocks.append(ToolCall(call.name, "".join(call.arguments), provider_id=call.id))
        return ModelResponse(Message.assistant(*blocks), self._usage, self._finish_reason, id=str(self._id))

    def _add_to_call(self, piece: Json) -> None:
        function = piece.get("function") or {}
        index, call_id = piece.get("index"), clean_text(str(piece.get("id") or ""))
        name, arguments = function.get("name") or "", function.get("arguments") or ""
        arguments = arguments if isinstance(arguments, str) else dump_json(arguments)
        call = self._call_continued_by(index, call_id, name, arguments)
        if call is None:
            self._calls.append(call := _Call(index, call_id))
        call.id, call.name = call.id or call_id, call.name or name
        call.extra_content = call.extra_content or piece.get("extra_content")
        if arguments:
            call.arguments.append(arguments)

    def _call_continued_by(self, index: int | None, call_id: str, name: str, arguments: str) -> _Call | None:
        """Some servers send no index, or always 0, or no id, or repeat the id and name in every piece."""
        candidates = [call for call in self._calls if index is None or call.index == index]
        if not candidates:
            return None
        same_id = [call for call in candidates if call_id and call.id == call_id]
        call = (same_id or candidates)[-1]
        if not name or not call.name:
            return call
        if name != call.name or (call_id and call.id and not same_id):
            return None
        is_echo = same_id and not arguments
        return None if call.has_whole_arguments and not is_echo else call
