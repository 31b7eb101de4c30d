"""The layer that puts a span around each model call and each tool call."""

import functools
import os
import time
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import context, metrics, trace
from opentelemetry.trace import SpanKind

from perdure import kernel
from perdure.kernel.internal import Park, to_output
from perdure.telemetry import content, names
from perdure.telemetry.instruments import Instruments, model_labels, usage_attributes
from perdure.telemetry.spans import mark_failed, start_child
from perdure.telemetry.turns import Turns, was_just_taken


class Tracing(kernel.Middleware):
    """Middleware that reports each turn as a trace, and the GenAI metrics. List it first.

    It uses OpenTelemetry's global providers unless it is given others. With `capture_content`, spans hold
    messages, arguments and results, redacted. `old_metric_names` gives the conventions' names up to v1.41.
    Each of the two is read from the environment if it is not given.
    """

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        *,
        capture_content: bool | None = None,
        old_metric_names: bool | None = None,
    ) -> None:
        if capture_content is None:
            capture_content = _is_set(names.CAPTURE_CONTENT_VARIABLE, "span_only", "span_and_event")
        if old_metric_names is None:
            old_metric_names = _is_set(names.OLD_NAMES_VARIABLE, "1")
        self._capture_content = capture_content
        self._tracer = trace.get_tracer(names.SCOPE, tracer_provider=tracer_provider)
        meter = metrics.get_meter(names.SCOPE, meter_provider=meter_provider)
        self._instruments = Instruments(meter, old_metric_names)

    def observe(self, session_id: str) -> Turns | None:
        # By an outer layer, as when the daemon hosts an agent that has its own.
        if was_just_taken(session_id):
            return None
        return Turns(self._tracer, self._instruments, session_id)

    async def wrap_model_call(
        self, ctx: kernel.ModelCallContext, next: kernel.NextModelCall
    ) -> kernel.ModelResponse:
        if (turns := self._turns_of(ctx)) is None:
            return await next()
        parent, labels = turns.context(ctx.state), model_labels(ctx.model.id)
        turns.meet(ctx.plan, ctx.tenant)
        name = f"chat {labels[names.REQUEST_MODEL]}"
        span = start_child(self._tracer, name, parent, labels | _request_attributes(ctx), SpanKind.CLIENT)
        capturing = self._capture_content and span.is_recording()
        if capturing:
            span.set_attributes(content.of_request(ctx.request, ctx.plan.redactor))
        chunks = _Chunks(ctx.sink)
        token = context.attach(trace.set_span_in_context(span))
        try:
            response = await next(ctx.replace(sink=chunks))
        except Exception as error:
            labels[names.ERROR_TYPE] = _error_type(error)
            mark_failed(span, labels[names.ERROR_TYPE])
            self._instruments.inference.record(chunks.seconds, labels)
            raise
        except BaseException:  # Cancelled, or to be made again after a compaction. Neither is a fault.
            span.set_attribute(names.OUTCOME, "interrupted")
            raise
        else:
            self._measure(chunks, labels)
            if span.is_recording():
                span.set_attributes(_response_attributes(response, chunks))
            if capturing:
                span.set_attribute(names.OUTPUT_MESSAGES, content.of_response(response, ctx.plan.redactor))
            return response
        finally:
            span.end()
            context.detach(token)

    async def wrap_tool_call(self, ctx: kernel.ToolContext, next: kernel.NextToolCall) -> kernel.ToolOutput:
        if (turns := self._turns_of(ctx)) is None:
            return await next()
        parent, call = turns.context(ctx.state), ctx.state.calls[ctx.call_id]
        turns.meet(ctx.plan, ctx.tenant)
        claim = call.wait.claim if call.wait else None
        if call.wait and (claim or not call.started):
            turns.show_wait(ctx.state, call.wait, parent)
        name = ctx.call.name
        ran_s = max(time.time() - claim.time, 0.0) if claim else 0.0  # Elsewhere, before this pass.
        start_ns = time.time_ns() - int(ran_s * 1e9) if claim else None
        attributes = turns.tool_attributes(ctx.call)
        span = start_child(self._tracer, f"execute_tool {name}", parent, attributes, start_ns=start_ns)
        capturing = self._capture_content and span.is_recording()
        if capturing:
            span.set_attribute(names.TOOL_ARGUMENTS, content.of_arguments(ctx.call, ctx.plan.redactor))
        outcome, error_type, began = "interrupted", "", time.perf_counter() - ran_s
        token = context.attach(trace.set_span_in_context(span))
        turns.running_calls[ctx.call_id] = span
        try:
            output = to_output(await next())
            outcome = output.status
            if capturing:
                span.set_attribute(names.TOOL_RESULT, content.text(output.content, ctx.plan.redactor))
            return output
        except Park:
            outcome = "waiting"
            raise
        except Exception as error:
            outcome, error_type = "failed", _error_type(error)
            raise
        finally:
            if outcome not in ("waiting", "interrupted"):
                turns.traced_calls.add(ctx.call_id)
            turns.running_calls.pop(ctx.call_id, None)
            turns.end_tool(span, name, outcome, time.perf_counter() - began, error_type)
            context.detach(token)

    def _turns_of(self, ctx: kernel.Context) -> Turns | None:
        for observer in ctx.effect.observers:
            if isinstance(observer, Turns) and observer.instruments is self._instruments:
                return observer
        return None

    def _measure(self, chunks: "_Chunks", labels: dict[str, str]) -> None:
        self._instruments.inference.record(chunks.seconds, labels)
        if chunks.count:
            self._instruments.first_chunk.record(chunks.first_s, labels)
        if chunks.count > 1:
            self._instruments.chunk_gap.record((chunks.last_s - chunks.first_s) / (chunks.count - 1), labels)


class _Chunks:
    """A sink that times the deltas that pass through it."""

    def __init__(self, sink: kernel.Sink) -> None:
        self.count = 0
        self.first_s = self.last_s = 0.0
        self._sink = sink
        self._began = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def __call__(self, delta: kernel.Delta) -> None:
        self.last_s = self.seconds
        self.first_s = self.first_s if self.count else self.last_s
        self.count += 1
        self._sink(delta)


def _request_attributes(ctx: kernel.ModelCallContext) -> dict[str, Any]:
    request = ctx.request
    optional = {
        names.REQUEST_MAX_TOKENS: request.max_output_tokens,
        names.REQUEST_TEMPERATURE: request.temperature,
        names.OUTPUT_TYPE: "json" if request.output_schema else None,
    }
    given = {name: value for name, value in optional.items() if value is not None}
    server = _server_attributes(getattr(ctx.model, "base_url", None) or "")
    return {names.CONVERSATION: ctx.session_id, names.REQUEST_STREAM: True, **given, **server}


@functools.lru_cache(maxsize=64)
def _server_attributes(base_url: str) -> dict[str, Any]:
    try:
        url = urlsplit(base_url)
        port = url.port or (443 if url.scheme == "https" else 80)
    except ValueError:
        return {}
    return {names.SERVER_ADDRESS: url.hostname, names.SERVER_PORT: port} if url.hostname else {}


def _response_attributes(response: kernel.ModelResponse, chunks: _Chunks) -> dict[str, Any]:
    attributes: dict[str, Any] = usage_attributes(response.usage)
    attributes[names.FINISH_REASONS] = (response.finish_reason,)
    if response.id:
        attributes[names.RESPONSE_ID] = response.id
    if response.model:
        attributes[names.RESPONSE_MODEL] = names.split_model(response.model)[1]
    if chunks.count:
        attributes[names.TIME_TO_FIRST_CHUNK] = chunks.first_s
    return attributes


def _error_type(error: Exception) -> str:
    return (
        str(error.status)
        if isinstance(error, kernel.ProviderError) and error.status
        else type(error).__name__
    )


def _is_set(variable: str, *also_true: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("true", *also_true)
