"""The codec that has a model write each reply as one JSON object."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from perdure.kernel.codecs import replies
from perdure.kernel.codecs.grammar import reply_schema
from perdure.kernel.codecs.lenient import OPENER, STRING_BODY, extract_json, find_values, unescape
from perdure.kernel.codecs.prompted import decode_text, describe_tools, encode_as_text
from perdure.kernel.codecs.thinking import ThinkingFilter
from perdure.kernel.types.errors import CodecError
from perdure.kernel.types.messages import Message, ToolCall, ToolResultBlock
from perdure.kernel.types.model import ModelRequest, ModelResponse
from perdure.kernel.types.text import dump_json

# Small models copy placeholders into their replies, so the examples are whole and real.
_CALLING = """\
To use a tool, reply with the call and wait for its result. If you had a tool named "translate":
User: How do you say "cat" in French?
You: {"type":"tool_calls","calls":[{"name":"translate","input":{"word":"cat","language":"French"}}]}
User: Result of translate: chat
You: """
_ANSWER = '{"type":"final","text":"In French, cat is chat."}'
_TYPED_ANSWER = '{"type":"final","value":{"french":"chat"}}'
_DIRECT_ANSWER = """\
When no tool is needed, answer at once:
User: What colour is snow?
You: {"type":"final","text":"Snow is white."}"""
_DIRECT_TYPED_ANSWER = """\
Your answer goes in "value", and must fit the schema that you were given:
User: What colour is snow?
You: {"type":"final","value":{"colour":"white"}}"""

_FINAL_OPENING = re.compile(
    r"""\{\s*(["']?)type\1\s*:\s*(["'])final\2\s*,\s*(["']?)text\3\s*:\s*(?P<quote>["'])"""
)
_OPENING_CHARS_MAX = 200
_OPENS_WITH_AN_OBJECT = re.compile(r"\s*+(?:```++[A-Za-z]*+)?\s*+\{")
# Whole characters only: not half an escape, nor the first of an emoji's two.
_DECODABLE = re.compile(
    r"""(?: [^\\]++
          | \\u[dD][89abAB][0-9a-fA-F]{2} (?: \\u[dD][c-fC-F][0-9a-fA-F]{2} | (?=.{6}) )
          | \\u(?![dD][89abAB])[0-9a-fA-F]{4}
          | \\u(?=.{4})(?![0-9a-fA-F]{4})
          | \\[^u] |(?!))*+""",
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True, slots=True)
class JsonCodec:
    """A codec that puts tool calls in the prompt as JSON, for models or servers with no function calling.

    The model replies `{"type":"tool_calls","calls":[{"name":…,"input":…}]}` or `{"type":"final","text":…}`;
    with an output schema the final holds a `value`. A provider that can constrain its output is given
    a schema of these. Only the final's text streams.
    """

    name: ClassVar[str] = "json"
    delimits_answers: ClassVar[bool] = True  # One that decodes is whole, whatever ended the reply.

    def encode(self, request: ModelRequest) -> ModelRequest:
        is_typed = request.output_schema is not None
        parts = ["Always reply with exactly one JSON object."]
        if request.tools:
            parts = [describe_tools(request.tools), *parts]
            parts.append(_CALLING + (_TYPED_ANSWER if is_typed else _ANSWER))
        parts.append(_DIRECT_TYPED_ANSWER if is_typed else _DIRECT_ANSWER)
        write_reply = partial(_write_reply, is_typed=is_typed)
        encoded = encode_as_text(request, "\n\n".join(parts), write_reply, _write_result)
        return replace(encoded, response_schema=reply_schema(request))

    def decode(self, response: ModelResponse, request: ModelRequest) -> Message:
        def read(text: str) -> tuple[str, str | list[ToolCall]]:
            # In a reply that was cut off, an object amid prose may be a draft, and a bare number half of one.
            if not _OPENS_WITH_AN_OBJECT.match(text):
                replies.refuse_cut_off(response, text)
            return "", _read_reply(text, request)

        message = decode_text(response, read)
        if message.tool_calls:
            replies.refuse_cut_off(response, response.message.text)
        return message

    def text_filter(self, request: ModelRequest) -> Callable[[str], str]:
        return ThinkingFilter(_FinalText()) if request.output_schema is None else lambda _: ""

    def repair_prompt(self, error: CodecError) -> str:
        return replies.repair_prompt(
            error,
            'Reply again with one complete JSON object, as in the examples. Its "type" is "tool_calls" '
            'to use a tool, or "final" to answer.',
        )


json_codec = JsonCodec


def _write_reply(message: Message, is_typed: bool) -> str:
    text = message.text
    if calls := message.tool_calls:
        written = ",".join(f'{{"name":{dump_json(call.name)},"input":{call.arguments}}}' for call in calls)
        return f'{text}\n{{"type":"tool_calls","calls":[{written}]}}'.lstrip()
    if is_typed:
        try:
            return dump_json({"type": "final", "value": json.loads(text)})
        except (ValueError, RecursionError):
            pass  # An answer from before the schema was set, or one that failed it.
    return dump_json({"type": "final", "text": text})


def _write_result(tool: str, result: ToolResultBlock) -> str:
    return f"{'Error from' if result.is_error else 'Result of'} {tool}: {result.content}"


def _read_reply(text: str, request: ModelRequest) -> str | list[ToolCall]:
    """The first object of the protocol counts. Whatever follows it was written without its results."""
    bare_calls: list[object] = []
    for value, _, _ in find_values(text):
        bare_calls = bare_calls or _bare_calls(value, request)
        if not isinstance(value, dict):
            continue
        if value.get("type") == "final":
            return _read_final(value, text, request)
        if value.get("type") == "tool_calls":
            calls = value.get("calls")
            if not isinstance(calls, list) or not calls:
                raise CodecError('"calls" must be a list of at least one call', text)
            return replies.written_calls(calls, text)
    if bare_calls:
        return replies.written_calls(bare_calls, text)
    if request.output_schema is not None:  # The bare value, which is validated like any other.
        return dump_json(extract_json(text))
    raise CodecError('the reply holds no JSON object whose "type" is "tool_calls" or "final"', text)


def _bare_calls(value: object, request: ModelRequest) -> list[object]:
    """Calls without the protocol's wrapping, such as `{"tool": "ls", "arguments": "{}"}`."""
    entries: list[Any] = value if isinstance(value, list) else [value]
    tools = {tool.name for tool in request.tools}
    schema = request.output_schema
    answer_keys = {key for key in replies.NAME_KEYS if schema and f'"{key}":' in dump_json(schema)}
    are_calls = all(
        replies.name_in(entry) in tools
        and entry.keys() <= replies.CALL_KEYS - answer_keys
        and not entry.keys().isdisjoint(replies.ARGUMENT_KEYS)
        for entry in entries
    )
    return entries if are_calls else []


def _read_final(final: dict[str, Any], text: str, request: ModelRequest) -> str:
    if final.get("calls"):
        raise CodecError('a final answer cannot also hold "calls"', text)
    key = "text" if request.output_schema is None else "value"
    if key == "value" and key in final:
        return dump_json(final[key])
    answer = final.get("text")
    if answer is None:
        raise CodecError(f'the final answer has no "{key}"', text)
    return answer if isinstance(answer, str) else dump_json(answer)


class _FinalText:
    """Streams the inside of the text string, if the reply's first bracket opens a final answer."""

    def __init__(self) -> None:
        self._held = self._quote = ""
        self._stopped = False

    def __call__(self, piece: str) -> str:
        if self._stopped:
            return ""
        text = self._held + piece
        if not self._quote:
            opener = OPENER.search(text)
            self._held = text[opener.start() :] if opener else ""
            opening = _FINAL_OPENING.match(self._held, 0, _OPENING_CHARS_MAX)
            if opening is None:
                self._stopped = len(self._held) > _OPENING_CHARS_MAX
                return ""
            self._quote, text = opening["quote"], self._held[opening.end() :]

        body = STRING_BODY[self._quote].match(text)
        assert body is not None
        self._stopped = text.startswith(self._quote, body.end())
        ready = body if self._stopped else _DECODABLE.match(text, 0, body.end())
        assert ready is not None
        self._held = text[ready.end() :]
        return unescape(ready[0])
