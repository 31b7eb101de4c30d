"""Light spans rely on how the SDK works inside, which any release may change. So they are tried at start."""

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import Link, Span, StatusCode, Tracer

from perdure.server.observability.light_spans import LightTracerProvider
from perdure.server.observability.span_encoding import SpanEncoder
from perdure.telemetry.names import SCOPE
from perdure.telemetry.spans import under


def try_light_spans(resource: Resource, encode: SpanEncoder) -> None:
    """Take one trace as far as its encoding. Raise if that fails, or if a span is lost or gets other ids."""
    kept = InMemorySpanExporter()
    provider = LightTracerProvider(resource, BatchSpanProcessor(kept, 8, max_export_batch_size=8))
    provider.sampler = ALWAYS_ON
    try:
        made = [span.get_span_context() for span in _trace_a_turn(provider.get_tracer(SCOPE))]
    finally:
        provider.shutdown()
    groups = encode(kept.get_finished_spans()).resource_spans
    sent = [span for group in groups for scope in group.scope_spans for span in scope.spans]
    sent_ids = {(int.from_bytes(span.trace_id), int.from_bytes(span.span_id)) for span in sent}
    if sent_ids != {(made[0].trace_id, ids.span_id) for ids in made}:
        raise ValueError("the spans that were encoded are not those that were made")


def _trace_a_turn(tracer: Tracer) -> list[Span]:
    turn = tracer.start_span("turn", Context(), attributes={"turn": 1})
    call = tracer.start_span("call", under(turn), links=[Link(turn.get_span_context())])
    failed = tracer.start_span("failed call", under(turn))
    failed.set_status(StatusCode.ERROR)
    for span in (spans := [turn, call, failed]):
        span.end()
    return spans
