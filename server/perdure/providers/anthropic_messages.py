"""Anthropic's Messages API."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any
from urllib.parse import quote

from perdure.kernel.errors import ProviderError
from perdure.kernel.events import Delta, TextDelta, ThinkingDelta
from perdure.kernel.messages import (
    ContentBlock,
    ImageBlock,
    Message,
    OpaqueBlock,
    TextBlock,
    ThinkingBlock,
    ToolCall,
    ToolResultBlock,
    Usage,
)
from perdure.kernel.model import FinishReason, ModelRequest, ModelResponse, ToolSpec
from perdure.kernel.text import clean_text, dump_json, parse_object
from perdure.providers.base import NO_KEY, Json, SdkProvider, Window
from perdure.providers.conversation import base64_text, sendable, wire_name

_OUTPUT_TOKENS_IF_UNKNOWN = 8192
_OUTPUT_TOKENS_DEFAULT_MAX = 32_000
_CACHE_BREAKPOINT = {"type": "ephemeral"}
_FINISH_REASONS: dict[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}


class AnthropicProvider(SdkProvider):
    """`anthropic:MODEL`. Its `base_url` may end in `/v1` or not."""

    path = "/v1/messages"
    models_path = "/v1/models?limit=1000"
    default_base_url = "https://api.anthropic.com"
    key_variable = "ANTHROPIC_API_KEY"
    base_url_variable = "ANTHROPIC_BASE_URL"
    vendor = "anthropic"
    _model_output_tokens_max: int | None = None

    def _connect(self) -> tuple[ModuleType, Any]:
        import anthropic

        base_url = self.endpoint.base_url.removesuffix("/v1")
        # The daemon makes its own span for each call, and a second would count the tokens twice.
        client = anthropic.AsyncAnthropic(
            api_key=NO_KEY,
            base_url=base_url,
            max_retries=0,
            open_telemetry=False,
            http_client=anthropic.DefaultAioHttpClient(),
        )
        return anthropic, client

    async def _learn_window(self) -> Window:
        try:
            model = await self._look_up(f"/v1/models/{quote(self.model_name, safe='')}")
        except ProviderError:
            return Window()  # The price list has the window too, and the call itself may well succeed.
        self._model_output_tokens_max = model.get("max_tokens")
        return Window(model.get("max_input_tokens"))

    def _body(self, request: ModelRequest) -> Json:
        system: list[Json] = [{"type": "text", "text": request.system}] if request.system.strip() else []
        tools = [_tool(tool) for tool in request.tools]
        messages = _messages(sendable(request.messages, self.id))
        _mark_cache_breakpoints(system or tools, messages)
        thinking, effort = self._thinking(), self._settings.reasoning_effort
        return {
            "model": self.model_name,
            "system": system or None,
            "tools": tools or None,
            "messages": messages,
            "stop_sequences": list(request.stop) or None,
            "max_tokens": self._max_tokens(request),
            "temperature": None if thinking else request.temperature,  # The API refuses the two together.
            "thinking": thinking,
            "output_config": {"effort": effort} if effort else None,
            "stream": True,
        }

    def _thinking(self) -> Json | None:
        if self._settings.thinking_tokens:
            return {"type": "enabled", "budget_tokens": self._settings.thinking_tokens}
        return {"type": "adaptive", "display": "summarized"} if self._settings.reasoning_effort else None

    def _max_tokens(self, request: ModelRequest) -> int:
        """The API requires a limit, and takes the thinking budget out of it."""
        model_max = self._model_output_tokens_max
        default = _OUTPUT_TOKENS_DEFAULT_MAX if model_max else _OUTPUT_TOKENS_IF_UNKNOWN
        tokens = (request.max_output_tokens or default) + (self._settings.thinking_tokens or 0)
        return min(tokens, model_max or tokens)

    def _reader(self) -> "_Reader":
        return _Reader(self.id)


def _tool(tool: ToolSpec) -> Json:
    schema = {"type": "object", **tool.schema}
    return {"name": wire_name(tool.name), "description": tool.description, "input_schema": schema}


def _messages(messages: Iterable[Message]) -> list[Json]:
    """Roles alternate, starting with the user's, whose messages also carry the results of tools."""
    items: list[Json] = []
    for message in messages:
        role = "assistant" if message.role == "assistant" else "user"
        if not items and role == "assistant":
            items.append({"role": "user", "content": [_block(TextBlock("(The conversation continues.)"))]})
        if not items or items[-1]["role"] != role:
            items.append({"role": role, "content": []})
        items[-1]["content"] += map(_block, message.content)
    return items


def _block(block: ContentBlock) -> Json:
    match block:
        case TextBlock():
            return {"type": "text", "text": block.text}
        case ImageBlock():
            source = {"type": "base64", "media_type": block.media_type, "data": base64_text(block)}
            return {"type": "image", "source": source}
        case ThinkingBlock():
            return {"type": "thinking", "thinking": block.text, "signature": block.signature}
        case OpaqueBlock():
            return parse_object(block.data)
        case ToolCall():
            return {"type": "tool_use", "id": block.id, "name": wire_name(block.name), "input": block.input}
        case ToolResultBlock():
            return {
                "type": "tool_result",
                "tool_use_id": block.call_id,
                "content": [{"type": "text", "text": block.content}, *map(_block, block.images)],
                "is_error": block.is_error,
            }


def _mark_cache_breakpoints(preamble: list[Json], messages: list[Json]) -> None:
    # The preamble is shared by an agent's sessions. The previous request's end is marked as well as this
    # one's, because the cache is searched only 20 blocks back from a mark.
    user_turns = [message["content"] for message in messages if message["role"] == "user"]
    for blocks in filter(None, [preamble, *user_turns[-2:]]):
        blocks[-1]["cache_control"] = _CACHE_BREAKPOINT


@dataclass(slots=True)
class _Block:
    start: Json
    pieces: list[str] = field(default_factory=list)
    signature: str = ""


class _Reader:
    def __init__(self, provider_id: str) -> None:
        self._provider_id = provider_id
        self._id = ""
        self._blocks: dict[int, _Block] = {}
        self._counts: Json = {}
        self._stop_reason = ""
        self._has_ended = False

    def feed(self, event: Json) -> Iterator[Delta]:
        match event.get("type"):
            case "content_block_delta":
                yield from self._extend(self._blocks[event["index"]], event["delta"])
            case "content_block_start":
                block = self._blocks[event["index"]] = _Block(event["content_block"])
                yield from self._extend(block, block.start)
            case "message_start":
                self._id = str(event["message"].get("id") or "")
                self._count(event["message"])
            case "message_delta":
                self._stop_reason = event["delta"].get("stop_reason") or self._stop_reason
                self._count(event)
            case "message_stop":
                self._has_ended = True

    def response(self) -> ModelResponse | None:
        if not self._has_ended:
            return None
        fresh, output, read, written = (
            int(self._counts.get(f"{kind}_tokens", 0))
            for kind in ("input", "output", "cache_read_input", "cache_creation_input")
        )
        return ModelResponse(
            Message.assistant(*filter(None, map(self._finished, self._blocks.values()))),
            Usage(fresh + read + written, output, read, written),
            _FINISH_REASONS.get(self._stop_reason, "stop"),
            id=self._id,
        )

    def _count(self, holder: Json) -> None:
        """Counts are running totals, and a later event may leave some out."""
        counts = holder.get("usage") or {}
        self._counts |= {name: count for name, count in counts.items() if count is not None}

    def _extend(self, block: _Block, delta: Json) -> Iterator[Delta]:
        if text := delta.get("text"):
            block.pieces.append(text)
            yield TextDelta(clean_text(text))
        elif thinking := delta.get("thinking"):
            block.pieces.append(thinking)
            yield ThinkingDelta(clean_text(thinking))
        elif arguments := delta.get("partial_json"):
            block.pieces.append(arguments)
        block.signature = delta.get("signature") or block.signature

    def _finished(self, block: _Block) -> ContentBlock | None:
        start, text = block.start, "".join(block.pieces)
        match start["type"]:
            case "text" if text:
                return TextBlock(text)
            case "thinking":
                return ThinkingBlock(text, block.signature, self._provider_id)
            case "redacted_thinking":
                return OpaqueBlock(self._provider_id, dump_json(start))
            case "tool_use":
                arguments = text or (dump_json(start["input"]) if start.get("input") else "")
                return ToolCall(start["name"], arguments, provider_id=start.get("id") or "")
        return None
