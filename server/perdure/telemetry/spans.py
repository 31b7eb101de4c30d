"""Starting and failing spans, and carrying a span's ids through the log."""

from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind, StatusCode, TraceFlags, Tracer

from perdure.telemetry import names


def start_child(
    tracer: Tracer,
    name: str,
    parent: Context,
    attributes: dict[str, Any],
    kind: SpanKind = SpanKind.INTERNAL,
    start_ns: int | None = None,
) -> Span:
    """A turn is sampled whole or not at all, so one that is left out costs the SDK nothing more."""
    turn = trace.get_current_span(parent).get_span_context()
    if not turn.trace_flags & TraceFlags.SAMPLED and turn.is_valid:
        return NonRecordingSpan(turn)
    return tracer.start_span(name, parent, kind, attributes, start_time=start_ns)


def mark_failed(span: Span, error_type: str) -> None:
    """An error's own words may quote a prompt, so they stay in the log."""
    span.set_attribute(names.ERROR_TYPE, error_type)
    span.set_status(StatusCode.ERROR)


def under(span: Span) -> Context:
    return trace.set_span_in_context(span, Context())


def traceparent_of(span: Span) -> str:
    ids = span.get_span_context()
    return f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}" if ids.is_valid else ""


def span_of(traceparent: str) -> Span:
    try:
        _, trace_id, span_id, flags = traceparent.split("-")
        return NonRecordingSpan(SpanContext(int(trace_id, 16), int(span_id, 16), True, TraceFlags(flags, 16)))
    except ValueError:
        return trace.INVALID_SPAN
