"""What all codecs do with a reply: rewrite it, check its calls, and word a repair prompt."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from perdure.kernel.codecs.lenient import CUT_OFF, read_whole
from perdure.kernel.errors import CodecError
from perdure.kernel.messages import ContentBlock, Message, TextBlock, ThinkingBlock, ToolCall
from perdure.kernel.model import ModelResponse
from perdure.kernel.text import dump_json, parse_object

ARGUMENT_KEYS = ("input", "arguments", "parameters", "args")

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


def checked_call(call: ToolCall) -> ToolCall:
    """Return a provider's call with a whole JSON object as its arguments, or raise `CodecError`."""
    if not call.arguments.strip():
        return replace(call, arguments="{}")
    try:
        input = parse_object(call.arguments)
    except ValueError as error:
        with suppress(CodecError):  # Some servers pass on whatever a small model wrote.
            if isinstance(loose := read_whole(call.arguments), dict):
                return replace(call, arguments=dump_json(loose))
        problem = f"the arguments for {call.name} were cut off or are not one JSON object ({error})"
        raise CodecError(problem, call.arguments) from None
    # Half an emoji, sent back as it came, would make the provider reject every later request.
    return replace(call, arguments=dump_json(input)) if _SURROGATE_ESCAPE.search(call.arguments) else call


def written_call(entry: object, output: str) -> ToolCall:
    """Make a call from `{"name": ..., "input": ...}` as a model wrote it somewhere in `output`."""
    if not isinstance(entry, dict) or not isinstance(name := entry.get("name"), str) or not name:
        raise CodecError('each call must be a JSON object with the tool\'s "name"', output)
    given = [entry[key] for key in ARGUMENT_KEYS if entry.get(key) is not None]
    if not given and entry.keys() - {"name", "type", "id", *ARGUMENT_KEYS}:
        raise CodecError(f"the arguments for {name} must be in an object of their own", output)
    input = given[0] if given else {}
    try:
        return checked_call(ToolCall(name, input if isinstance(input, str) else dump_json(input)))
    except CodecError as error:
        raise CodecError(str(error), output) from None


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
