"""The GenAI metrics. No label names a session or a tenant, so the number of series stays small."""

from collections.abc import Sequence

from opentelemetry.metrics import Histogram, Meter

from perdure.kernel import Usage
from perdure.telemetry import names

Labels = dict[str, str]

_SECONDS = tuple(0.01 * 2**step for step in range(17))  # The conventions' buckets, and on to 11 minutes.
_TOKENS = tuple(4**step for step in range(14))
_CALLS = (0, 1, 2, 4, 8, 16, 32, 64)


class Instruments:
    def __init__(self, meter: Meter, old_names: bool) -> None:
        def histogram(name: str, unit: str, buckets: Sequence[float], about: str) -> Histogram:
            return meter.create_histogram(name, unit, about, explicit_bucket_boundaries_advisory=buckets)

        def seconds(name: str, about: str, old_name: str = "") -> Histogram:
            return histogram(old_name if old_names and old_name else name, "s", _SECONDS, about)

        self.inference = seconds(names.INFERENCE_DURATION, "A model call, with retries.", names.OLD_DURATION)
        self.first_chunk = seconds(names.INFERENCE_FIRST_CHUNK, "To the first text.", names.OLD_FIRST_CHUNK)
        self.chunk_gap = seconds(names.INFERENCE_CHUNK_GAP, "A call's mean gap.", names.OLD_CHUNK_GAP)
        self.tool = seconds(names.TOOL_DURATION, "A tool call, without its waits.")
        self.turn = seconds(names.AGENT_DURATION, "A turn, or its part before or after a wait.")
        self.inference_calls = histogram(names.AGENT_INFERENCE_CALLS, "{call}", _CALLS, "Turns in a run.")
        self.tool_calls = histogram(names.AGENT_TOOL_CALLS, "{call}", _CALLS, "Tool calls in a turn.")
        self.runs = meter.create_counter("perdure.runs", "{run}", "Runs that ended.")
        self._cost = meter.create_counter("perdure.cost_usd", "{USD}", "The estimated cost of model calls.")
        self._spent = {
            field: meter.create_counter(name, "{token}", "Tokens spent.")
            for field, name in ({} if old_names else names.USAGE_COUNTERS).items()
        }
        if old_names:
            usage = histogram(names.OLD_TOKEN_USAGE, "{token}", _TOKENS, "Tokens in a call.")
            self._input = usage, {names.OLD_TOKEN_TYPE: "input"}
            self._output = usage, {names.OLD_TOKEN_TYPE: "output"}
        else:
            self._input = histogram(names.INFERENCE_INPUT_TOKENS, "{token}", _TOKENS, "Tokens read."), {}
            self._output = histogram(names.INFERENCE_OUTPUT_TOKENS, "{token}", _TOKENS, "Tokens written."), {}

    def spend(self, usage: Usage, model: Labels) -> None:
        for (tokens, kind), count in ((self._input, usage.input_tokens), (self._output, usage.output_tokens)):
            tokens.record(count, model | kind)
        labels = model | {names.TOKEN_MODALITY: "unknown"}
        for field, counter in self._spent.items():
            if count := getattr(usage, field):
                counter.add(count, labels)
        if usage.cost_usd:
            self._cost.add(usage.cost_usd, model)


def model_labels(model_id: str) -> Labels:
    provider, model = names.split_model(model_id)
    return {names.OPERATION: "chat", names.PROVIDER: provider, names.REQUEST_MODEL: model}


def usage_attributes(usage: Usage) -> dict[str, float]:
    optional = (
        (names.CACHE_READ_TOKENS, usage.cache_read_tokens),
        (names.CACHE_WRITE_TOKENS, usage.cache_write_tokens),
        (names.COST, usage.cost_usd),
    )
    counts: dict[str, float] = {names.INPUT_TOKENS: usage.input_tokens}
    counts[names.OUTPUT_TOKENS] = usage.output_tokens
    return counts | {name: value for name, value in optional if value}
