"""The codec for ReAct's lines: Thought, Action, Action Input, Observation and Final Answer."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from perdure.kernel.codecs import replies
from perdure.kernel.codecs.lenient import read_value
from perdure.kernel.codecs.prompted import decode_text, describe_tools, encode_as_text
from perdure.kernel.codecs.thinking import ThinkingFilter
from perdure.kernel.types.errors import CodecError
from perdure.kernel.types.messages import Message, ThinkingBlock, ToolCall, ToolResultBlock
from perdure.kernel.types.model import ModelRequest, ModelResponse
from perdure.kernel.types.text import dump_json

_STOP = "\nObservation:"
_CALLING = """\
To use a tool, write one Action and its Action Input, a JSON object. Then stop: the Observation is sent \
to you. If you had a tool named "translate":
Thought: I need the French word.
Action: translate
Action Input: {"word": "cat", "language": "French"}"""
_ANSWERING = """\
When you know the answer, or need no tool, reply like this:
Thought: I know the answer.
Final Answer: Snow is white."""

_LABELS = ("Thought", "Action Input", "Action", "Observation", "Final Answer")
_LABEL_CHARS_MAX = 32


def _label(*names: str) -> str:
    name = "|".join(names)
    return rf"(?:\*\*(?:{name})(?::\*\*|\*\*:)|(?:{name}):)"


# These are searched for in text that has a line break put before it.
_STEP = re.compile(rf"(?<=[\n.!?])[ \t]{{0,8}}(?:(?P<answer>{_label('Final Answer')})|{_label('Action')})")
_ANY_LABEL = re.compile(rf"\n[ \t]{{0,8}}{_label(*_LABELS)}")
_TELLTALE_LABEL = re.compile(rf"\n[ \t]{{0,8}}{_label('Action Input', 'Observation', 'Final Answer')}")
_OBSERVATION = re.compile(rf"\n[ \t]{{0,8}}{_label('Observation')}")
_THOUGHT = re.compile(rf"\s*+(?:```\w*+\s*+)?{_label('Thought')}?")
_TOOL_NAME = re.compile(r"[ \t`*\"'\[]*+(?P<name>[^\s`*\"'\[\](),]++)[`*\"'\]]*+(?:\(\))?\s*+")
_INPUT = re.compile(rf"{_label('Action Input')}\s*+(?:`++(?:[A-Za-z]++(?=\s))?\s*+)?")
_FENCED = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_LABEL_STARTS = {
    written[:size]
    for name in _LABELS
    for written in (f"{name}:", f"**{name}:**", f"**{name}**:")
    for size in range(1, len(written))
}


@dataclass(frozen=True, slots=True)
class ReactCodec:
    """A codec that puts tool calls in the prompt as `Action:`, `Action Input:` and `Final Answer:` lines.

    Only a reply's first action runs. What follows it, such as an observation that the model made up,
    is dropped. The thought is optional and is kept as thinking. Only the final answer streams.

    Nothing constrains the reply, and a very small model may repeat its action: give it `json_codec`.
    """

    name: ClassVar[str] = "react"

    def encode(self, request: ModelRequest) -> ModelRequest:
        parts = [describe_tools(request.tools), _CALLING, _ANSWERING] if request.tools else [_ANSWERING]
        encoded = encode_as_text(request, "\n\n".join(parts), _write_reply, _write_result)
        return replace(encoded, stop=(*request.stop, _STOP))

    def decode(self, response: ModelResponse, request: ModelRequest) -> Message:
        return decode_text(response, lambda text: _read_reply(text, response, request))

    def text_filter(self, request: ModelRequest) -> Callable[[str], str]:
        return ThinkingFilter(_FinalAnswer())

    def repair_prompt(self, error: CodecError) -> str:
        return replies.repair_prompt(
            error,
            'Reply again, either with an "Action:" line that names a tool and an "Action Input:" line '
            'with one complete JSON object, or with a "Final Answer:" line.',
        )


react_codec = ReactCodec


def _write_reply(message: Message) -> str:
    thoughts = [
        block.text for block in message.content if isinstance(block, ThinkingBlock) and not block.provider
    ]
    if calls := message.tool_calls:
        thoughts.append(message.text)
        steps = [f"Action: {call.name}\nAction Input: {call.arguments}" for call in calls]
    else:
        steps = [f"Final Answer: {message.text}"]
    thought = " ".join(thoughts).strip()
    return "\n".join([f"Thought: {thought}", *steps] if thought else steps)


def _write_result(tool: str, result: ToolResultBlock) -> str:
    return f"Observation: {f'Error from {tool}: ' if result.is_error else ''}{result.content}"


def _read_reply(
    text: str, response: ModelResponse, request: ModelRequest
) -> tuple[str, str | list[ToolCall]]:
    lines = "\n" + text
    step = _STEP.search(lines)
    if step is None:
        raise CodecError('the reply has neither an "Action:" nor a "Final Answer:" line', text)
    before, after = lines[: step.start()], lines[step.end() :]
    thought = _THOUGHT.sub("", _TELLTALE_LABEL.split(before, maxsplit=1)[0], count=1).strip()
    if step["answer"]:
        return thought, _read_answer(after, is_fenced=before.count("```") % 2 == 1)
    if not _OBSERVATION.search(after):  # Otherwise the model had finished its action, and ran on.
        replies.refuse_cut_off(response, text)
    try:
        return thought, [_read_action(after, response, request)]
    except CodecError as error:
        raise CodecError(str(error), text) from None


def _read_answer(text: str, is_fenced: bool) -> str:
    answer = text.strip().removesuffix("```") if is_fenced else text
    # A lone "Action:" line may be part of the answer. With the other labels, the model has run on.
    unfenced = _FENCED.sub(lambda code: "`" * len(code[0]), answer)
    if _TELLTALE_LABEL.search(unfenced) and (label := _ANY_LABEL.search(unfenced)):
        answer = answer[: label.start()]
    return answer.strip()


def _read_action(text: str, response: ModelResponse, request: ModelRequest) -> ToolCall:
    named = _TOOL_NAME.match(text)
    if named is None:
        raise CodecError('"Action:" must be followed by the name of a tool', text)
    name = named["name"]
    label = _INPUT.match(text, named.end())
    if label and text.startswith("{", label.end()):
        return ToolCall(name, dump_json(read_value(text, label.end())[0]))
    # For a tool that takes any input, a missing one may be one that was cut off.
    takes_nothing = any(tool.name == name and tool.schema.get("properties") == {} for tool in request.tools)
    if takes_nothing and response.finish_reason != "length":
        return ToolCall(name)
    raise CodecError(f'the "Action Input:" for {name} is missing, cut off or not a JSON object', text)


class _FinalAnswer:
    """Streams what follows `Final Answer:`, up to any line that starts with another label."""

    def __init__(self) -> None:
        self._step: Callable[[str], str] = self._seek
        self._before = ["\n"]
        self._held = "\n"
        self._spaces: list[str] = []
        self._started = False

    def __call__(self, piece: str) -> str:
        return self._step(piece)

    def _seek(self, piece: str) -> str:
        self._before.append(piece)
        text = self._held + piece
        step = _STEP.search(text)
        if step is None:
            self._held = text[-_LABEL_CHARS_MAX:]
            return ""
        rest, seen = text[step.end() :], "".join(self._before)
        is_fenced = seen[: len(seen) - len(rest)].count("```") % 2 == 1
        self._step, self._held = self._stream if step["answer"] and not is_fenced else self._stay_silent, ""
        return self._step(rest)

    def _stream(self, piece: str) -> str:
        text = self._held + piece
        if label := _ANY_LABEL.search(text):
            self._step, end = self._stay_silent, label.start()
        else:
            end = text.rfind("\n", max(0, len(text) - _LABEL_CHARS_MAX))
            last_line = text[end + 1 :].lstrip(" \t")
            if end < 0 or (last_line and last_line not in _LABEL_STARTS):
                end = len(text)
        self._held = text[end:]
        # The answer is stripped, so spaces wait until more of it follows them.
        words = text[:end].rstrip()
        if not words:
            self._spaces.append(text[:end])
            return ""
        shown = "".join(self._spaces) + words if self._started else words.lstrip()
        self._spaces, self._started = [text[len(words) : end]], True
        return shown

    def _stay_silent(self, piece: str) -> str:
        return ""
