"""What a raw event says, on one line. It reads JSON, since the eval viewer's events may be anyone's."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from perdure.kernel.internal import shorten

_CHARS_MAX = 200
_PARTS_MAX = 12
# Fields that only place an event, repeat another, or are not for reading.
_LEFT_OUT = frozenset(
    {
        *("seq", "type", "time", "id", "call_id", "callId", "parent_call_id", "command_id", "provider_id"),
        *("digest", "traceparent", "deadline", "signature", "provider", "body", "recording", "splices"),
        *("origin", "estimated_tokens", "full_bytes", "preamble"),
    }
)
# Fields whose text makes sense without their name.
_PLAIN = frozenset(
    {
        *("text", "content", "message", "output", "prompt", "problem", "label", "arguments", "data"),
        *("name", "tool", "role", "kind", "mode", "decision", "status", "reason", "finish_reason", "options"),
    }
)


def outline(record: Mapping[str, Any]) -> str:
    return shorten(" · ".join(islice(_parts(record, ""), _PARTS_MAX)), _CHARS_MAX)


def _parts(value: Any, name: str) -> Iterator[str]:
    label = name.replace("_", " ")
    match value:
        case {"type": "configured", "model": str(model), "codec": str(codec), "tools": list(tools)}:
            yield f"{model} · {codec} codec · {len(tools)} tool{'s' * (len(tools) != 1)}"
        case {"path": str(path), "recorded": recorded, "deleted": deleted}:
            yield path + (" (deleted)" if deleted else "" if recorded else " (not recorded)")
        case {"media_type": str(media_type), "data": _}:
            yield media_type
        case {"type": "opaque"}:
            pass
        case {"input_tokens": int(read), "output_tokens": int(written)}:
            if read or written:
                yield f"{read:,} tokens in, {written:,} out"
        case dict():
            for key in sorted(value, key=lambda key: key == "by"):  # What was done, then by whom.
                yield from () if key in _LEFT_OUT else _parts(value[key], key)
        case list():
            for item in value:
                yield from _parts(item, name)
        case True:
            yield label
        case _ if value:
            text = str(value)[:_CHARS_MAX]
            yield text if name in _PLAIN and isinstance(value, str) else f"{label} {text}"
