"""Anthropic's Messages API."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any
from urllib.parse import quote

from perdure import kernel
from perdure.kernel.internal import clean_text, dump_json, parse_object
from perdure.providers.base import Exchange, SdkProvider, Window
from perdure.providers.conversation import base64_text, tool_choice, wire_name
from perdure.providers.credentials import NO_KEY
from perdure.providers.history import Format, history_of
from perdure.providers.replies import NO_FINISH_REASON, Json, finish_reason, token_count
from perdure.providers.settings import Settings
from perdure.providers.tool_schemas import described
from perdure.providers.vendors import ANTHROPIC, Quirks, Vendor

_OUTPUT_TOKENS_IF_UNKNOWN = 8192
_OUTPUT_TOKENS_DEFAULT_MAX = 32_000
_CACHE_BREAKPOINT = {"type": "ephemeral"}
_THINKING_TYPES = ("thinking", "redacted_thinking")
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_OPENING = kernel.Message.user("(The conversation continues.)")


class AnthropicProvider(SdkProvider):
    """The provider on the `anthropic` package. Its `base_url` may end in `/v1` or not."""

    models_path = "/v1/models?limit=1000"
    _model_output_tokens_max: int | None = None

    def __init__(self, settings: Settings, vendor: Vendor) -> None:
        super().__init__(settings, vendor)
        self._budget, self._effort = settings.thinking_tokens, settings.reasoning_effort
        if (budgets := self._quirks.thinking_budgets) and self._effort:
            if self._effort not in budgets:
                raise ValueError(
                    f"reasoning_effort must be one of {', '.join(budgets)}, not {self._effort!r}"
                )
            self._budget, self._effort = self._budget or budgets[self._effort], None
        if settings.seed is not None:
            raise ValueError(f"{self.id} takes no seed")
        if settings.temperature is not None and settings.top_p is not None:
            raise ValueError(f"{self.id} takes temperature or top_p, not both")
        if self._budget and settings.forces_a_call:
            raise ValueError(f"{self.id} cannot be made to call a tool while it thinks: remove one setting")

    def _connect(self) -> tuple[ModuleType, Any]:
        import anthropic

        base_url = self.base_url.removesuffix("/v1")
        # The daemon makes its own span for each call, and a second would count the tokens twice.
        client = anthropic.AsyncAnthropic(
            api_key=NO_KEY,
            base_url=base_url,
            max_retries=0,
            open_telemetry=False,
            http_client=anthropic.DefaultAioHttpClient(),
        )
        if self._vendor.key_variable != ANTHROPIC.key_variable:
            client._custom_headers = {}  # Those from ANTHROPIC_* variables are not meant for this server.
        return anthropic, client

    async def _learn_window(self) -> Window:
        try:
            model = await self._look_up(f"/v1/models/{quote(self.model_name, safe='')}")
        except kernel.ProviderError:
            return Window()  # The price list has the window too, and the call itself may well succeed.
        self._model_output_tokens_max = model.get("max_tokens")
        return Window(model.get("max_input_tokens"))

    def _exchange(self, request: kernel.ModelRequest) -> Exchange:
        system: list[Json] = [{"type": "text", "text": request.system}] if request.system.strip() else []
        tools = [_tool(tool) for tool in request.tools]
        history = history_of(request.messages, Format(_messages, _OPENING), self.id, self._quirks)
        _mark_cache_breakpoints(system or tools, history.recent)
        thinking = self._thinking(history.older + history.recent)
        mode, tool = tool_choice(request, self._settings)
        choice = (
            {"type": "tool", "name": tool} if tool else mode and {"type": mode.replace("required", "any")}
        )
        body = {
            "model": self.model_name,
            "system": system or None,
            "tools": tools or None,
            "tool_choice": choice,
            "messages": history.items,
            "stop_sequences": list(request.stop) or None,
            "max_tokens": self._max_tokens(request),
            "temperature": None if thinking else request.temperature,  # The API refuses these with thinking.
            "top_p": None if thinking else self._settings.top_p,
            "thinking": thinking,
            "output_config": {"effort": self._effort} if self._effort else None,
            "stream": True,
        }
        betas = (_BINDING_BETA,) if thinking and "block_binding" in thinking else ()
        return Exchange(self._address.of("/v1/messages", beside_v1=True), body, _Reader(self.id), betas)

    def _thinking(self, messages: list[Json]) -> Json | None:
        thinking: Json | None = None
        if self._budget:
            thinking = {"type": "enabled", "budget_tokens": self._budget} if _may_think(messages) else None
        elif self._effort:
            thinking = {"type": "adaptive", "display": "summarized"}
        if self._quirks.drops_stale_thinking and any(map(_has_thinking, messages)):
            # A compaction, or a change of prompt or tools, would otherwise have every request refused.
            binding = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
            return (thinking or {"type": "adaptive"}) | binding
        return thinking

    def _max_tokens(self, request: kernel.ModelRequest) -> int:
        """The API requires a limit, and takes the thinking budget out of it."""
        model_max = self._model_output_tokens_max
        default = _OUTPUT_TOKENS_DEFAULT_MAX if model_max else _OUTPUT_TOKENS_IF_UNKNOWN
        tokens = (request.max_output_tokens or default) + (self._budget or 0)
        return min(tokens, model_max or tokens)


def _has_thinking(message: Json) -> bool:
    return any(block["type"] in _THINKING_TYPES for block in message["content"])


def _may_think(messages: list[Json]) -> bool:
    """With a budget, a run of tool calls is refused unless it began with thinking."""
    first_of_run = None
    for message in reversed(messages):
        if message["role"] == "assistant":
            first_of_run = message
        elif message["content"][0]["type"] != "tool_result":
            break
    return first_of_run is None or _has_thinking(first_of_run)


def _tool(tool: kernel.ToolSpec) -> Json:
    description, schema = described(tool)
    return {"name": wire_name(tool.name), "description": description, "input_schema": schema}


def _messages(messages: Iterable[kernel.Message], _: Quirks) -> list[Json]:
    """Roles alternate, and the user's messages also carry the results of tools."""
    items: list[Json] = []
    for message in messages:
        role = "assistant" if message.role == "assistant" else "user"
        if not items or items[-1]["role"] != role:
            items.append({"role": role, "content": []})
        items[-1]["content"] += map(_block, message.content)
    return items


def _block(block: kernel.ContentBlock) -> Json:
    match block:
        case kernel.TextBlock():
            return {"type": "text", "text": block.text}
        case kernel.ImageBlock() | kernel.DocumentBlock():
            source = {"type": "base64", "media_type": block.media_type, "data": base64_text(block)}
            return {"type": block.type, "source": source}
        case kernel.ThinkingBlock():
            return {"type": "thinking", "thinking": block.text, "signature": block.signature}
        case kernel.OpaqueBlock():
            return parse_object(block.data)
        case kernel.ToolCall():
            return {"type": "tool_use", "id": block.id, "name": wire_name(block.name), "input": block.input}
        case kernel.ToolResultBlock():
            is_error = block.is_error and not block.images  # The API allows an error no images.
            text = block.content if is_error == block.is_error else f"The call failed: {block.content}"
            return {
                "type": "tool_result",
                "tool_use_id": block.call_id,
                "content": [{"type": "text", "text": text}, *map(_block, block.images)],
                "is_error": is_error,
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
        self._has_ended = self.is_thinking = False

    def feed(self, event: Json) -> Iterator[kernel.Delta]:
        match event.get("type"):
            case "content_block_delta":
                yield from self._extend(self._blocks[event["index"]], event["delta"])
            case "content_block_start":
                block = self._blocks[event["index"]] = _Block(event["content_block"])
                self.is_thinking = block.start["type"] in _THINKING_TYPES
                yield from self._extend(block, block.start)
            case "message_start":
                self._id = str(event["message"].get("id") or "")
                self._count(event["message"])
            case "message_delta":
                self._stop_reason = event["delta"].get("stop_reason") or self._stop_reason
                self._count(event)
            case "message_stop":
                self._has_ended = True

    def response(self) -> kernel.ModelResponse | None:
        if not (self._has_ended or self._stop_reason):
            return None
        fresh, output, read, written = (
            token_count(self._counts, f"{kind}_tokens")
            for kind in ("input", "output", "cache_read_input", "cache_creation_input")
        )
        return kernel.ModelResponse(
            kernel.Message.assistant(*filter(None, map(self._finished, self._blocks.values()))),
            kernel.Usage(fresh + read + written, output, read, written),
            finish_reason(self._stop_reason or "stop"),
            id=self._id,
            warning="" if self._stop_reason else NO_FINISH_REASON,
        )

    def _count(self, holder: Json) -> None:
        """Counts are running totals, and a later event may leave some out."""
        counts = holder.get("usage") or {}
        self._counts |= {name: count for name, count in counts.items() if count is not None}

    def _extend(self, block: _Block, delta: Json) -> Iterator[kernel.Delta]:
        if text := delta.get("text"):
            block.pieces.append(text)
            yield kernel.TextDelta(clean_text(text))
        elif thinking := delta.get("thinking"):
            block.pieces.append(thinking)
            yield kernel.ThinkingDelta(clean_text(thinking))
        elif arguments := delta.get("partial_json"):
            block.pieces.append(arguments)
        block.signature = delta.get("signature") or block.signature

    def _finished(self, block: _Block) -> kernel.ContentBlock | None:
        start, text = block.start, "".join(block.pieces)
        match start["type"]:
            case "text" if text:
                return kernel.TextBlock(text)
            case "thinking":
                return kernel.ThinkingBlock(text, block.signature, self._provider_id)
            case "redacted_thinking":
                return kernel.OpaqueBlock(self._provider_id, dump_json(start))
            case "tool_use":
                arguments = text or (dump_json(start["input"]) if start.get("input") else "")
                return kernel.ToolCall(start["name"], arguments, provider_id=start.get("id") or "")
        return None
