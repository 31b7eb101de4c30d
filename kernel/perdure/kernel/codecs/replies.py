"""What all codecs do with a reply: rewrite it, check its calls, and word a repair prompt."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from perdure.kernel.codecs.lenient import CUT_OFF, read_whole
from perdure.kernel.types.errors import CodecError
from perdure.kernel.types.messages import ContentBlock, Message, TextBlock, ThinkingBlock, ToolCall
from perdure.kernel.types.model import ModelResponse
from perdure.kernel.types.text import dump_json, parse_object, shorten

ARGUMENT_KEYS = ("input", "arguments", "parameters", "args")
NAME_KEYS = ("name", "tool")
CALL_KEYS = frozenset({"type", "id", *NAME_KEYS, *ARGUMENT_KEYS})

_UNREADABLE = "__unreadable__"
_QUOTED_CHARS_MAX = 600
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def rewrite(message: Message, thinking: str, text: str, calls: Sequence[ToolCall] = ()) -> Message:
    """Give `message` new text and calls. Its other blocks, such as signed reasoning, stay in order."""
    blocks: list[ContentBlock] = [
        block for block in message.content if not isinstance(block, TextBlock | ToolCall)
    ]
    if thinking:
        blocks.append(ThinkingBlock(thinking))
    if text.strip():
        blocks.append(TextBlock(text))
    return Message("assistant", (*blocks, *calls))


def checked_calls(calls: Sequence[ToolCall]) -> list[ToolCall]:
    """Return a provider's calls, each with a whole JSON object as its arguments.

    One that cannot be read is marked for `problem_with`, so that the others still run. If none can be
    read, this raises `CodecError`.
    """
    return _some_readable([_checked_call(call) for call in calls], calls[0].arguments if calls else "")


def written_calls(entries: Sequence[object], output: str) -> list[ToolCall]:
    """Like `checked_calls`, from each `{"name": ..., "input": ...}` that a model wrote in `output`."""
    return _some_readable([_written_call(entry) for entry in entries], output)


def problem_with(call: ToolCall) -> str:
    """Why the model's call could not be read, or nothing if it could. Such a call never runs."""
    return str(call.input[_UNREADABLE]) if call.arguments.startswith(f'{{"{_UNREADABLE}":') else ""


def name_in(entry: object) -> str:
    """The tool that a written call names."""
    names = [entry.get(key) for key in NAME_KEYS] if isinstance(entry, dict) else []
    return next((name for name in names if isinstance(name, str) and name), "")


def _some_readable(calls: list[ToolCall], output: str) -> list[ToolCall]:
    if calls and all(map(problem_with, calls)):
        raise CodecError(problem_with(calls[0]), output)
    return calls


def _unreadable(call: ToolCall, problem: str) -> ToolCall:
    """Providers refuse a history whose arguments are not JSON, so what was written becomes a string."""
    written = shorten(call.arguments, _QUOTED_CHARS_MAX)
    return replace(call, arguments=dump_json({_UNREADABLE: problem, "written": written}))


def _checked_call(call: ToolCall) -> ToolCall:
    if not call.arguments.strip():
        return replace(call, arguments="{}")
    try:
        input = parse_object(call.arguments)
    except ValueError as error:
        with suppress(CodecError):  # Some servers pass on whatever a small model wrote.
            if isinstance(loose := read_whole(call.arguments), dict):
                return replace(call, arguments=dump_json(loose))
        return _unreadable(
            call, f"the arguments for {call.name} were cut off or are not one JSON object ({error})"
        )
    # Half an emoji, sent back as it came, would make the provider reject every later request.
    return replace(call, arguments=dump_json(input)) if _SURROGATE_ESCAPE.search(call.arguments) else call


def _written_call(entry: object) -> ToolCall:
    if not isinstance(entry, dict) or not (name := name_in(entry)):
        problem = 'each call must be a JSON object with the tool\'s "name"'
        return _unreadable(ToolCall("unnamed", dump_json(entry)), problem)
    given = [entry[key] for key in ARGUMENT_KEYS if entry.get(key) is not None]
    if any(entry.get(key, name) != name for key in NAME_KEYS) or (not given and entry.keys() - CALL_KEYS):
        problem = f"the arguments for {name} must be in an object of their own"
        return _unreadable(ToolCall(name, dump_json(entry)), problem)
    input = given[0] if given else {}
    return _checked_call(ToolCall(name, input if isinstance(input, str) else dump_json(input)))


def refuse_cut_off(response: ModelResponse, output: str) -> None:
    """Raise if a reply with calls hit the length limit: even a call that parses may be one of several."""
    if response.finish_reason == "length":
        raise CodecError(f"{CUT_OFF}, at the limit on its length; write less at a time", output)


def empty_reply(response: ModelResponse) -> CodecError:
    """The error for a reply with neither an answer nor a call."""
    problem = CUT_OFF if response.finish_reason == "length" else "the reply was empty"
    return CodecError(problem, response.message.text)


def repair_prompt(error: CodecError, instruction: str) -> str:
    """Say what was wrong, quote both ends of the output, and end with the codec's `instruction`."""
    output, half = error.output.strip(), _QUOTED_CHARS_MAX // 2
    if len(output) > _QUOTED_CHARS_MAX:
        output = f"{output[:half]} […] {output[-half:]}"
    quoted = f"You wrote:\n{output}\n\n" if output else ""
    problem = str(error)[:_QUOTED_CHARS_MAX]
    return f"Your last reply could not be used, and no tool was run: {problem}.\n{quoted}{instruction}"
