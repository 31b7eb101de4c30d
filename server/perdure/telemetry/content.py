"""Messages, arguments and results as span attributes: redacted, bounded, in the conventions' JSON shape."""

from collections.abc import Iterator
from typing import Any

from perdure import kernel
from perdure.kernel.internal import dump_json
from perdure.telemetry import names

_TEXT_CHARS_MAX = 8_000
_HISTORY_CHARS_MAX = 32_000  # The latest messages that fit are sent, so a step's cost stays the same.


def of_request(request: kernel.ModelRequest, redact: kernel.Redactor) -> dict[str, str]:
    latest: list[str] = []
    room = _HISTORY_CHARS_MAX
    for message in reversed(request.messages):
        latest.append(dump_json(_message(message, redact)))
        if (room := room - len(latest[-1])) <= 0:
            break
    content = {names.INPUT_MESSAGES: f"[{','.join(reversed(latest))}]"}
    if request.system:
        system = {"type": "text", "content": text(request.system, redact)}
        content[names.SYSTEM_INSTRUCTIONS] = dump_json([system])
    return content


def of_response(response: kernel.ModelResponse, redact: kernel.Redactor) -> str:
    return dump_json([_message(response.message, redact) | {"finish_reason": response.finish_reason}])


def of_arguments(call: kernel.ToolCall, redact: kernel.Redactor) -> str:
    return _cut(dump_json(_arguments(call, redact)))


def text(value: str, redact: kernel.Redactor) -> str:
    """The final cut comes after redaction: half a secret might no longer look like one."""
    return _cut(redact(value[: 2 * _TEXT_CHARS_MAX]))


def _message(message: kernel.Message, redact: kernel.Redactor) -> dict[str, Any]:
    return {"role": message.role, "parts": list(_parts(message, redact))}


def _parts(message: kernel.Message, redact: kernel.Redactor) -> Iterator[dict[str, Any]]:
    for block in message.content:
        match block:
            case kernel.TextBlock():
                yield {"type": "text", "content": text(block.text, redact)}
            case kernel.ThinkingBlock():
                yield {"type": "reasoning", "content": text(block.text, redact)}
            case kernel.ToolCall():
                arguments = _arguments(block, redact)
                if len(block.arguments) > _TEXT_CHARS_MAX:
                    arguments = _cut(dump_json(arguments))
                yield {"type": "tool_call", "id": block.id, "name": block.name, "arguments": arguments}
            case kernel.ToolResultBlock():
                response = text(block.content, redact)
                yield {"type": "tool_call_response", "id": block.call_id, "response": response}
            case _:
                yield {"type": block.type}


def _arguments(call: kernel.ToolCall, redact: kernel.Redactor) -> Any:
    try:
        return redact(call.input)
    except ValueError:
        return text(call.arguments, redact)


def _cut(value: str) -> str:
    return value if len(value) <= _TEXT_CHARS_MAX else f"{value[:_TEXT_CHARS_MAX]}…"
