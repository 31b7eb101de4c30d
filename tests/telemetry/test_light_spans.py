"""Whatever is done with the daemon's light spans, a collector gets what the SDK's would have sent."""

import pytest
import structlog.testing
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import Link, NonRecordingSpan, SpanContext, SpanKind, TraceFlags, TraceState

from perdure.server.observability import light_spans, telemetry_sdk
from perdure.server.observability.light_spans import LightSpan, LightTracerProvider
from perdure.server.observability.span_encoding import SpanEncoder
from perdure.telemetry.spans import under
from tests.telemetry.collector import Collector

RESOURCE = Resource({"service.name": "shop"})
CALLER = SpanContext(7, 8, True, TraceFlags(1), TraceState([("vendor", "a"), ("other", "b")]))
PLAIN = {"text": "é", "long": "x" * 999, "one": 1, "half": 0.5, "no": False, "words": ("a", "b"), "none": ()}


def fail(span):
    error = ValueError("no")
    span.record_exception(error, timestamp=3)
    span.set_status(trace.StatusCode.ERROR, "no")
    span.set_attribute("later", 1)
    span.update_name("call failed")


def change_a_list(span):
    span.set_attribute("list", items := [1])
    items.append(2)


USES = {
    "nothing": lambda span: None,
    "plain values": lambda span: span.set_attributes(PLAIN),
    "equal values": lambda span: span.set_attribute("one", True),
    "a name": lambda span: span.update_name("call again"),
    "an event": lambda span: span.add_event("seen", {"n": 1}, timestamp=3),
    "a link": lambda span: span.add_link(CALLER, {"why": "so"}),
    "a failure": fail,
    "a list": change_a_list,
    "too many": lambda span: [span.set_attribute(f"key {n}", n) for n in range(200)],
    "too late": lambda span: (span.end(4), span.set_attribute("late", 1), span.add_event("late")),
}
STAY_LIGHT = {"nothing", "plain values", "equal values", "a name", "too late"}


def providers():
    """Each with what keeps its spans, and its encoder."""
    kept, light_kept, full = InMemorySpanExporter(), InMemorySpanExporter(), TracerProvider(resource=RESOURCE)
    full.add_span_processor(BatchSpanProcessor(kept))
    light = LightTracerProvider(RESOURCE, BatchSpanProcessor(light_kept))
    return (full, kept, encode_spans), (light, light_kept, SpanEncoder(RESOURCE))


def trace_a_turn(provider, kept, encode, use, caller=CALLER):
    """What a collector gets, with each span's name in place of its id."""
    tracer = provider.get_tracer("perdure")
    parent = under(NonRecordingSpan(caller))
    turn = tracer.start_span("turn", parent, attributes={"one": 1}, links=[Link(CALLER)], start_time=1)
    call = tracer.start_span("call", under(turn), SpanKind.CLIENT, {"a": "b"}, start_time=2)
    use(call)
    provider.get_tracer("a tool").start_span("query", under(call), start_time=3).end(4)
    call.end(5)
    turn.end(6)
    provider.shutdown()
    found = [
        (group.resource, scope.scope, span)
        for group in encode(kept.get_finished_spans()).resource_spans
        for scope in group.scope_spans
        for span in scope.spans
    ]
    names = {span.span_id: span.name.encode() for *_, span in found}
    assert len({span.trace_id for *_, span in found}) <= 1
    for *_, span in found:
        span.span_id, span.parent_span_id = b"", names.get(span.parent_span_id, span.parent_span_id)
        span.trace_id = span.trace_id if caller.is_valid else b""
        span.status.SetInParent()
    return sorted(found, key=lambda each: each[2].name)


@pytest.mark.parametrize("caller", [CALLER, trace.INVALID_SPAN_CONTEXT], ids=["called", "root"])
@pytest.mark.parametrize("use", USES)
def test_a_collector_gets_what_the_sdk_would_send(use, caller):
    full, light = providers()
    sent = trace_a_turn(*light, USES[use], caller)
    assert len(sent) == 3
    assert sent == trace_a_turn(*full, USES[use], caller)
    light_count = sum(isinstance(span, LightSpan) for span in light[1].get_finished_spans())
    assert light_count == 1 + (use in STAY_LIGHT)


@pytest.mark.parametrize(
    ("name", "value", "spans"),
    [
        ("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "5", 3),
        ("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "2", 3),
        ("OTEL_SPAN_LINK_COUNT_LIMIT", "0", 3),
        ("OTEL_TRACES_SAMPLER", "always_off", 0),
    ],
)
def test_the_standard_variables_hold(monkeypatch, name, value, spans):
    monkeypatch.setenv(name, value)
    full, light = (trace_a_turn(*each, USES["plain values"]) for each in providers())
    assert (len(light), light) == (spans, full)


def test_a_value_that_protobuf_refuses_costs_no_span():
    use = lambda span: span.set_attributes({"text": "\ud800", "number": 2**70})  # noqa: E731
    [call, *others] = [span for *_, span in trace_a_turn(*providers()[1], use)]
    assert [each.value.string_value for each in call.attributes] == ["b", "\ufffd", str(2**70)]
    assert len(others) == 2


def test_a_processor_that_an_agent_adds_sees_every_span():
    light, theirs = providers()[1], InMemorySpanExporter()
    light[0].add_span_processor(SimpleSpanProcessor(theirs))
    assert len(trace_a_turn(*light, USES["nothing"])) == 3
    assert sorted(span.name for span in theirs.get_finished_spans()) == ["call", "query", "turn"]


def export_a_span(monkeypatch, protocol):
    """Check that it reaches a collector, and return it."""
    otlp = telemetry_sdk._otlp(protocol, "trace")
    monkeypatch.setattr(otlp, "encode_spans", otlp.encode_spans)  # To have it put back.
    with Collector() as collector:
        for name, value in collector.env(protocol).items():
            monkeypatch.setenv(name, value)
        provider = telemetry_sdk._tracer_provider(protocol, RESOURCE)
        span = provider.get_tracer("perdure").start_span("turn", attributes={"one": 1})
        span.end()
        provider.shutdown()
    assert [(each.name, each.attributes) for each in collector.spans] == [("turn", {"one": 1})]
    return span


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_the_installed_exporters_take_light_spans(monkeypatch, protocol):
    assert isinstance(export_a_span(monkeypatch, protocol), LightSpan)


class NoTuple(SpanContext):
    def __getitem__(self, index):
        if isinstance(index, slice):
            raise TypeError("it is not subscriptable")
        return super().__getitem__(index)


class Reordered(SpanContext):
    def __getitem__(self, index):
        return (1, 2, *self[2:])[index] if index == slice(5) else super().__getitem__(index)


def reads_the_status(self, span, on_end=BatchSpanProcessor.on_end):
    if span.status:
        on_end(self, span)


def drops_what_is_not_its_own(self, span, on_end=BatchSpanProcessor.on_end):
    if not isinstance(span, LightSpan):
        on_end(self, span)


@pytest.mark.parametrize(
    "change",
    [
        (light_spans, "SpanContext", NoTuple),
        (light_spans, "SpanContext", Reordered),
        (BatchSpanProcessor, "on_end", reads_the_status),
        (BatchSpanProcessor, "on_end", drops_what_is_not_its_own),
    ],
    ids=lambda change: change[2].__name__,
)
def test_a_release_of_the_sdk_that_breaks_light_spans_costs_no_span(monkeypatch, change):
    monkeypatch.setattr(*change)
    with structlog.testing.capture_logs() as lines:
        assert not isinstance(export_a_span(monkeypatch, "http/protobuf"), LightSpan)
    assert [line["event"] for line in lines] == ["tracing is slower with this version of OpenTelemetry"]
