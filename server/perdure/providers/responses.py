"""OpenAI's Responses API, used without server-side state: reasoning travels encrypted, through the log."""

from collections.abc import Iterable, Iterator

from perdure import kernel
from perdure.kernel.internal import clean_text, dump_json, parse_object
from perdure.providers.conversation import (
    data_url,
    openai_file,
    output_format,
    tool_choice,
    wire_name,
)
from perdure.providers.history import Format, history_of
from perdure.providers.replies import END_OF_STREAM, NO_FINISH_REASON, Json, ReportedError, read_usage
from perdure.providers.settings import Settings
from perdure.providers.tool_schemas import described
from perdure.providers.vendors import Quirks

PATH = "/responses"


def request_body(request: kernel.ModelRequest, settings: Settings, quirks: Quirks, provider_id: str) -> Json:
    """The API has no stop sequences."""
    effort, schema = settings.reasoning_effort, output_format(request, quirks)
    mode, tool = tool_choice(request, settings)
    return {
        "model": settings.model,
        "instructions": request.system if request.system.strip() else None,
        "input": history_of(request.messages, Format(_input), provider_id, quirks).items,
        "tools": [_tool(tool) for tool in request.tools] or None,
        "tool_choice": {"type": "function", "name": tool} if tool else mode,
        "text": schema and {"format": {"type": "json_schema", **schema}},
        "max_output_tokens": request.max_output_tokens,
        "temperature": request.temperature,
        "top_p": settings.top_p,
        "reasoning": {"effort": effort, "summary": "auto"} if effort else None,
        "include": ["reasoning.encrypted_content"] if quirks.has_encrypted_reasoning else None,
        "store": False,
        "stream": True,
    }


def _tool(tool: kernel.ToolSpec) -> Json:
    description, schema = described(tool)
    # Left to itself this API is strict, which makes every optional parameter required.
    return {
        "type": "function",
        "name": wire_name(tool.name),
        "description": description,
        "parameters": schema,
        "strict": False,
    }


def _input(messages: Iterable[kernel.Message], _: Quirks) -> list[Json]:
    return [item for message in messages for item in _items(message)]


def _items(message: kernel.Message) -> Iterator[Json]:
    if message.role == "user":
        parts = [
            _part(block)
            for block in message.content
            if isinstance(block, kernel.TextBlock | kernel.ImageBlock | kernel.DocumentBlock)
        ]
        yield {"role": "user", "content": parts}
        return
    labels: Json = {}
    for block in message.content:
        match block:
            case kernel.OpaqueBlock():
                item = parse_object(block.data)
                if item.get("type") == "reasoning":
                    yield item
                elif "phase" in item:
                    labels = item
            case kernel.TextBlock():
                yield {"role": "assistant", "content": block.text, **labels}
                labels = {}
            case kernel.ToolCall():
                name = wire_name(block.name)
                yield {
                    "type": "function_call",
                    "call_id": block.id,
                    "name": name,
                    "arguments": block.arguments,
                }
            case kernel.ToolResultBlock():
                parts = (
                    [_part(kernel.TextBlock(block.content)), *map(_part, block.images)]
                    if block.images
                    else []
                )
                yield {
                    "type": "function_call_output",
                    "call_id": block.call_id,
                    "output": parts or block.content,
                }


def _part(block: kernel.TextBlock | kernel.ImageBlock | kernel.DocumentBlock) -> Json:
    if isinstance(block, kernel.DocumentBlock):
        return {"type": "input_file", **openai_file(block)}
    if isinstance(block, kernel.TextBlock):
        return {"type": "input_text", "text": block.text}
    return {"type": "input_image", "image_url": data_url(block), "detail": "auto"}


class Reader:
    def __init__(self, provider_id: str) -> None:
        self._provider_id = provider_id
        self._items: list[Json] = []
        self._final: Json | None = None
        self._open_items = 0
        self.is_thinking = False

    def feed(self, event: Json) -> Iterator[kernel.Delta]:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta" if event["delta"]:
                yield kernel.TextDelta(clean_text(event["delta"]))
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" if event["delta"]:
                yield kernel.ThinkingDelta(clean_text(event["delta"]))
            case "response.reasoning_summary_part.added" if event.get("summary_index"):
                yield kernel.ThinkingDelta("\n\n")
            case "response.output_item.added":
                self._open_items += 1
                self.is_thinking = event["item"].get("type") == "reasoning"
            case "response.output_item.done":
                self._open_items -= 1
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete":
                self._final = event["response"]
            case "response.failed":
                raise ReportedError(event["response"].get("error"))
            case "error":
                raise ReportedError(event)
            case kind if (
                kind == END_OF_STREAM and self._final is None and self._items and self._open_items <= 0
            ):
                self._final = {}

    def response(self) -> kernel.ModelResponse | None:
        if (final := self._final) is None:
            return None
        # An item that was cut off may be in the final list alone. Some servers leave that list empty.
        items = [*self._items, *(final.get("output") or [])[len(self._items) :]]
        return kernel.ModelResponse(
            kernel.Message.assistant(*(block for item in items for block in self._blocks(item))),
            read_usage(final.get("usage") or {}, "input", "output"),
            _finish_reason(final, items),
            id=str(final.get("id") or ""),
            warning="" if final else NO_FINISH_REASON,
        )

    def _blocks(self, item: Json) -> Iterator[kernel.ContentBlock]:
        match item.get("type"):
            case "reasoning":
                parts = item.get("summary") or item.get("content") or []
                if text := "\n\n".join(part["text"] for part in parts):
                    # Unsigned, so only for people.
                    yield kernel.ThinkingBlock(text, provider=self._provider_id)
                if item.get("encrypted_content") and item.get("status") in (None, "completed"):
                    kept = {name: item[name] for name in item.keys() - {"status"} if item[name] is not None}
                    yield kernel.OpaqueBlock(self._provider_id, dump_json(dict(sorted(kept.items()))))
            case "message":
                if text := "".join(part.get("text") or part.get("refusal") or "" for part in item["content"]):
                    if item.get("phase") and text.strip():
                        yield kernel.OpaqueBlock(self._provider_id, dump_json({"phase": item["phase"]}))
                    yield kernel.TextBlock(text)
            case "function_call":
                yield kernel.ToolCall(
                    item["name"], item.get("arguments") or "", provider_id=item.get("call_id") or ""
                )


def _finish_reason(final: Json, items: list[Json]) -> kernel.FinishReason:
    if final.get("status") == "incomplete":
        reason = (final.get("incomplete_details") or {}).get("reason")
        return "refusal" if reason == "content_filter" else "length"
    if (status := final.get("status")) not in (None, "completed"):
        raise ReportedError(final.get("error") or f"the reply ended as {status!r}")
    has_refused = any(part.get("type") == "refusal" for item in items for part in item.get("content") or ())
    return "refusal" if has_refused else "stop"
