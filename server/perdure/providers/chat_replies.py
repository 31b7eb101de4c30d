"""Reads a Chat Completions stream, with the fields that gateways and other vendors add to it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from perdure import kernel
from perdure.kernel.internal import clean_text, dump_json, parse_object
from perdure.providers import replies

# Servers differ in where they put reasoning. A block's signature names the place that it came from.
REASONING_FIELDS = ("reasoning_content", "reasoning")
REASONING_IN_CONTENT = "content"
OF_MESSAGE = "message"
"""In an opaque block, the key of the fields that go back on the message. The others go on the next call."""

_REASONING_LISTS = ("reasoning_details", "thinking_blocks")  # OpenRouter's and LiteLLM's.
_STREAMED_KEYS = ("text", "summary", "thinking")
SIGNATURE_FIELDS = ("extra_content", "provider_specific_fields")  # Gemini's, directly and through LiteLLM.


@dataclass(slots=True)
class _Call:
    index: int | None
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    signatures: replies.Json = field(default_factory=dict)

    @property
    def has_whole_arguments(self) -> bool:
        try:
            parse_object("".join(self.arguments))
        except ValueError:
            return False
        return True


class Reader:
    def __init__(self, provider_id: str, may_reason: bool) -> None:
        self._provider_id = provider_id
        self._may_reason = may_reason
        self._id = ""
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._reasoning_field = ""
        self._to_send_back: replies.Json = {}
        self._calls: list[_Call] = []
        self._usage = kernel.NO_USAGE
        self._finish_reason: kernel.FinishReason | None = None
        self._has_refused = self._has_ended = False

    @property
    def is_thinking(self) -> bool:
        return self._may_reason and not (self._text or self._calls)

    def feed(self, event: replies.Json) -> Iterator[kernel.Delta]:
        self._id = self._id or event.get("id") or ""
        if usage := event.get("usage"):
            self._usage = replies.read_usage(usage, "prompt", "completion")
        if not event.get("choices"):
            if event.get("object") == "error":
                raise replies.ReportedError(event)
            self._has_ended |= event.get("type") == replies.END_OF_STREAM
            return
        choice = event["choices"][0]
        if choice.get("error"):
            raise replies.ReportedError(choice["error"])
        delta = choice.get("delta") or {}
        if len(delta) == 1 and isinstance(text := delta.get("content"), str) and text:  # As nearly all are.
            yield self._write(text)
        else:
            yield from self._read_delta(delta)
        if (word := choice.get("finish_reason")) and word != "null":
            reason = replies.finish_reason(replies.telling_word(word, choice.get("native_finish_reason")))
            # Some gateways add a "stop" of their own.
            if self._finish_reason in (None, "stop") or reason in ("length", "refusal"):
                self._finish_reason = reason

    def response(self) -> kernel.ModelResponse | None:
        if self._finish_reason is None and not (self._has_ended and (self._text or self._calls)):
            return None
        return kernel.ModelResponse(
            kernel.Message.assistant(*self._blocks()),
            self._usage,
            "refusal" if self._has_refused else self._finish_reason or "stop",
            id=str(self._id),
            warning="" if self._finish_reason else replies.NO_FINISH_REASON,
        )

    def _read_delta(self, delta: replies.Json) -> Iterator[kernel.Delta]:
        if name := next(filter(delta.get, REASONING_FIELDS), None):
            yield self._think(delta[name], name)
        elif delta.get(REASONING_FIELDS[0]) == "":  # DeepSeek wants the field back even so.
            self._reasoning_field = self._reasoning_field or REASONING_FIELDS[0]
        for name in _REASONING_LISTS:
            for piece in delta.get(name) or ():
                _extend(self._to_send_back.setdefault(name, []), piece)
        if signature := delta.get(SIGNATURE_FIELDS[0]):
            self._to_send_back[SIGNATURE_FIELDS[0]] = signature
        content = delta.get("content")
        for part in content if isinstance(content, list) else [content]:  # Mistral sends a list of parts.
            if isinstance(part, dict) and (thinking := _text_in(part.get("thinking"))):
                yield self._think(thinking, REASONING_IN_CONTENT)
            elif text := _text_in(part):
                yield self._write(text)
        if refusal := delta.get("refusal"):
            self._has_refused = True
            yield self._write(refusal)
        for piece in delta.get("tool_calls") or ():
            self._add_to_call(piece)

    def _think(self, text: str, field: str) -> kernel.Delta:
        self._reasoning_field = field
        self._thinking.append(text)
        return kernel.ThinkingDelta(clean_text(text))

    def _write(self, text: str) -> kernel.Delta:
        self._text.append(text)
        return kernel.TextDelta(clean_text(text))

    def _blocks(self) -> Iterator[kernel.ContentBlock]:
        provider = self._provider_id
        if self._reasoning_field:
            yield kernel.ThinkingBlock("".join(self._thinking), self._reasoning_field, provider)
        fields = self._to_send_back | {
            "thinking_blocks": _signed(self._to_send_back.get("thinking_blocks", []))
        }
        if fields := {name: value for name, value in fields.items() if value}:
            yield kernel.OpaqueBlock(provider, dump_json({OF_MESSAGE: fields}))
        if self._text:
            yield kernel.TextBlock("".join(self._text))
        for call in self._calls:
            if call.signatures:
                yield kernel.OpaqueBlock(provider, dump_json(call.signatures))
            yield kernel.ToolCall(call.name, "".join(call.arguments), provider_id=call.id)

    def _add_to_call(self, piece: replies.Json) -> None:
        function = piece.get("function") or {}
        index, call_id = piece.get("index"), clean_text(str(piece.get("id") or ""))
        name, arguments = function.get("name") or "", function.get("arguments") or ""
        arguments = arguments if isinstance(arguments, str) else dump_json(arguments)
        call = self._call_continued_by(index, call_id, name, arguments)
        if call is None:
            self._calls.append(call := _Call(index, call_id))
        call.id, call.name = call.id or call_id, call.name or name
        call.signatures = {key: piece[key] for key in SIGNATURE_FIELDS if piece.get(key)} | call.signatures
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


def _text_in(part: object) -> str:
    if isinstance(part, list):
        return "".join(map(_text_in, part))
    text = part.get("text") if isinstance(part, dict) else part
    return text if isinstance(text, str) else ""


def _extend(entries: list[replies.Json], piece: replies.Json) -> None:
    """Join the pieces of a streamed list. An entry is whole once it is signed, or if it is encrypted."""
    last = entries[-1] if entries else {}
    is_same = all(last.get(key) == piece.get(key) for key in ("type", "index"))
    if not (last and is_same) or last.get("signature") or last.get("data"):
        entries.append(dict(piece))
        return
    for key, value in piece.items():
        if value:
            last[key] = (last.get(key) or "") + value if key in _STREAMED_KEYS else value


def _signed(thinking_blocks: list[replies.Json]) -> list[replies.Json]:
    """The finished blocks, as Anthropic takes them back."""
    return [
        {key: value for key, value in block.items() if key != "index" and value is not None}
        for block in thinking_blocks
        if block.get("signature") or block.get("data")
    ]
