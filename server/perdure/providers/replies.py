"""What the readers of every API's stream share, such as how a reply may end."""

import re
from collections.abc import Iterator
from typing import Any, Protocol, TypeAlias

from perdure.kernel import Delta, FinishReason, ModelResponse, Usage

Json: TypeAlias = dict[str, Any]

END_OF_STREAM = "[DONE]"
NO_FINISH_REASON = "ended its stream cleanly but gave no finish reason. The reply was taken as whole"

_THINKING_PATIENCE = 6  # Times the idle timeout, for a model that is known to be reasoning.
_TOKENS_MAX = 10**12

_WORDS: dict[FinishReason, str] = {
    "stop": "stop end end_turn eos eos_token stop_sequence complete completed",
    "tool_calls": "tool_calls tool_call tool_use function_call",
    "length": "length max_tokens max_output_tokens model_length",
    "refusal": "refusal content_filter content_filtered sensitive safety recitation prohibited_content "
    "blocklist spii guardrail_intervened",
}
_FINISH_REASONS = {word: reason for reason, words in _WORDS.items() for word in words.split()}
_FAILURE = re.compile("error|malformed|exceeded|insufficient|unexpected")


class ReplyReader(Protocol):
    """Puts one reply together from the events of its stream."""

    @property
    def is_thinking(self) -> bool:
        """Whether silence now may be the model's hidden reasoning."""

    def feed(self, event: Json) -> Iterator[Delta]:
        """Take the next event and yield its deltas. Raise `ReportedError` if it reports a failure."""

    def response(self) -> ModelResponse | None:
        """The whole reply, or `None` if its end has not come."""


class ReportedError(Exception):
    """An event inside a stream said that the call failed. `body` is the error as the server gave it."""

    def __init__(self, body: object) -> None:
        self.body = body


def finish_reason(word: object) -> FinishReason:
    """Any API's word for why a reply ended. One that is not known to be a finish is a failure."""
    code = str(word).rpartition(":")[2].strip().lower()
    if code not in _FINISH_REASONS:
        raise ReportedError({"code": code, "message": f"the reply ended with {word!r}"})
    return _FINISH_REASONS[code]


def telling_word(word: object, native_word: object) -> object:
    """OpenRouter says "stop" for any word of its provider's that it does not know, a failure included."""
    code = str(native_word).lower()
    is_no_stop = _FINISH_REASONS.get(code) in ("length", "refusal") or _FAILURE.search(code)
    return native_word if is_no_stop else word


def token_count(counts: Json, name: str) -> int:
    """Zero if it is missing or cannot be true, as when a server says -1 for unknown."""
    count = int(counts.get(name) or 0)
    return count if 0 <= count <= _TOKENS_MAX else 0


def read_usage(counts: Json, input_name: str, output_name: str) -> Usage:
    """Both of OpenAI's APIs count cached tokens as part of the input."""
    input_tokens = token_count(counts, f"{input_name}_tokens")
    details = counts.get(f"{input_name}_tokens_details") or {}
    # Gemini counts its thinking in the total alone, and bills it as output.
    beyond_input = token_count(counts, "total_tokens") - input_tokens if input_tokens else 0
    return Usage(
        input_tokens,
        max(token_count(counts, f"{output_name}_tokens"), beyond_input),
        token_count(details, "cached_tokens"),
        token_count(details, "cache_write_tokens"),
    )


def patience_s(reader: ReplyReader, idle_timeout_s: float) -> float:
    return idle_timeout_s * (_THINKING_PATIENCE if reader.is_thinking else 1)
