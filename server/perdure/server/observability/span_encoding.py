"""Light spans as OTLP. Most attributes recur from span to span, and are encoded once."""

from collections.abc import Sequence
from typing import Any

from opentelemetry.exporter.otlp.proto.common import trace_encoder
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import DEFAULT_TRACE_STATE, INVALID_SPAN_CONTEXT

from perdure.kernel.internal import clean_text
from perdure.server.observability.light_spans import LightSpan
from perdure.telemetry.names import SCOPE

_KEPT_MAX = 4096
_KEPT_BYTES_MAX = 256  # What is longer is content, which does not recur.
_LOCAL = trace_pb2.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
_FLAGS = {False: _LOCAL, True: _LOCAL | trace_pb2.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK}


class SpanEncoder:
    """Does what the SDK's `encode_spans` does, for a batch that has light spans among the SDK's."""

    def __init__(self, resource: Resource) -> None:
        scope = InstrumentationScope(SCOPE, "")
        sample = ReadableSpan("", INVALID_SPAN_CONTEXT, resource=resource, instrumentation_scope=scope)
        [self._no_spans] = trace_encoder.encode_spans([sample]).resource_spans
        del self._no_spans.scope_spans[0].spans[:]
        self._attributes = _Attributes()

    def __call__(self, spans: Sequence[Any]) -> ExportTraceServiceRequest:
        request = trace_encoder.encode_spans([span for span in spans if type(span) is not LightSpan])
        if light := [span for span in spans if type(span) is LightSpan]:
            request.resource_spans.append(self._no_spans)
            add = request.resource_spans[-1].scope_spans[0].spans.add
            for span in light:
                self._fill(add(), span)
        return request

    def _fill(self, message: trace_pb2.Span, span: LightSpan) -> None:
        # A `SpanContext` is a tuple, and each of its properties costs a call.
        trace_id, span_id, _, _, state = span.context[:5]
        _, parent_id, is_remote = span.parent[:3]
        values = span.attributes.values()
        attributes = zip(span.attributes, values, map(type, values), strict=True)
        message.MergeFromString(b"".join(map(self._attributes.__getitem__, attributes)))
        message.trace_id, message.span_id = trace_id.to_bytes(16), span_id.to_bytes(8)
        message.name, message.flags = clean_text(span.name), _FLAGS[is_remote]
        message.kind = span.kind.value + 1  # type: ignore[assignment]  # OTLP's zero is "unspecified".
        message.start_time_unix_nano, message.end_time_unix_nano = span.start_time, span.end_time
        if parent_id:
            message.parent_span_id = parent_id.to_bytes(8)
        if state is not DEFAULT_TRACE_STATE:
            message.trace_state = state.to_header()
        for link in span.links:
            trace_id, span_id, is_remote = link.context[:3]
            message.links.add(
                trace_id=trace_id.to_bytes(16), span_id=span_id.to_bytes(8), flags=_FLAGS[is_remote]
            )


class _Attributes(dict[tuple[str, Any, type], bytes]):
    """Each attribute as an encoded span that has nothing else. The type tells 1 from `True`."""

    def __missing__(self, attribute: tuple[str, Any, type]) -> bytes:
        key, value, _ = attribute
        span = trace_pb2.Span()
        _set(span.attributes.add(key=clean_text(str(key))).value, value)
        encoded = span.SerializeToString()
        if len(self) >= _KEPT_MAX:
            self.clear()
        if len(encoded) <= _KEPT_BYTES_MAX:
            self[attribute] = encoded
        return encoded


def _set(message: AnyValue, value: object) -> None:
    match value:
        case bool():
            message.bool_value = value
        case int() if -(2**63) <= value < 2**63:
            message.int_value = value
        case float():
            message.double_value = value
        case tuple():
            message.array_value.SetInParent()
            for item in value:
                _set(message.array_value.values.add(), item)
        case _:
            message.string_value = clean_text(str(value))
