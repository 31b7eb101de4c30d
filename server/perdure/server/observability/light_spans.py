"""The daemon's own spans, which cost a fraction of the SDK's.

The SDK locks, checks and copies at each touch of a span, and a step makes five. These only note plain
values. One that is given anything else, such as an event or a status, becomes the SDK's under the same ids.
"""

import contextlib
import random
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, Decision
from opentelemetry.trace import Link, NonRecordingSpan, SpanContext, SpanKind, TraceFlags

from perdure.telemetry.names import SCOPE

_SCALARS = frozenset({str, int, float, bool})
_ATTRIBUTES_MAX = 128  # The SDK's default.
_RANDOM_ID = 0x02  # The flag by which W3C's trace context says that a trace's id is random.


class LightTracerProvider(TracerProvider):
    """The SDK's provider, with light spans for perdure's scope. `exporting` must be able to take those.

    They are given up if limits on spans are set, or once an agent's code adds a processor of its own.
    """

    def __init__(self, resource: Resource, exporting: SpanProcessor) -> None:
        super().__init__(resource=resource, shutdown_on_exit=False)
        self.add_span_processor(exporting)
        self.exporting = exporting
        limits = SpanLimits()
        set_limits = limits.max_span_attributes, limits.max_span_attribute_length, limits.max_links != 0
        self.is_light = set_limits == (_ATTRIBUTES_MAX, None, True)

    def add_span_processor(self, span_processor: SpanProcessor) -> None:
        super().add_span_processor(span_processor)
        self.is_light = False

    def get_tracer(self, instrumenting_module_name: str, *more: Any, **options: Any) -> trace.Tracer:
        tracer = super().get_tracer(instrumenting_module_name, *more, **options)
        return _LightTracer(self, tracer) if instrumenting_module_name == SCOPE else tracer


class _GivenIds(IdGenerator, threading.local):
    ids: SpanContext

    def generate_trace_id(self) -> int:
        return self.ids.trace_id

    def generate_span_id(self) -> int:
        return self.ids.span_id


class _LightTracer(trace.Tracer):
    def __init__(self, provider: LightTracerProvider, full: trace.Tracer) -> None:
        self.provider = provider
        self._full = full
        self._given = _GivenIds()
        copying = TracerProvider(ALWAYS_ON, provider.resource, False, id_generator=self._given)
        copying.add_span_processor(provider.exporting)
        self._copier = copying.get_tracer(SCOPE)

    def start_span(
        self,
        name: str,
        context: Context | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
        attributes: Mapping[str, Any] | None = None,
        links: Sequence[Link] | None = None,
        start_time: int | None = None,
        *more: Any,
        **options: Any,
    ) -> trace.Span:
        if more or options or not self.provider.is_light:
            return self._full.start_span(name, context, kind, attributes, links, start_time, *more, **options)
        above = trace.get_current_span(context)
        if type(above) is LightSpan:  # A turn is sampled whole.
            parent = above.context
            trace_id, _, _, flags, state = parent[:5]
        else:
            parent = above.get_span_context()
            trace_id = parent.trace_id if parent.is_valid else random.getrandbits(128) or 1
            verdict = self.provider.sampler.should_sample(context, trace_id, name, kind, attributes, links)
            is_random = parent.trace_flags & _RANDOM_ID if parent.is_valid else _RANDOM_ID
            flags = TraceFlags(is_random | (verdict.decision is Decision.RECORD_AND_SAMPLE))
            state = verdict.trace_state or trace.DEFAULT_TRACE_STATE
            attributes = {**(attributes or {}), **verdict.attributes}
        ids = SpanContext(trace_id, random.getrandbits(64) or 1, False, flags, state)
        if not flags & TraceFlags.SAMPLED:
            return NonRecordingSpan(ids)
        span = LightSpan(self, name, ids, parent, kind, links or (), start_time or time.time_ns())
        if attributes:
            span.set_attributes(attributes)
        if links and any(link.attributes for link in links):
            span.in_full()
        return span

    @contextlib.contextmanager
    def start_as_current_span(self, *arguments: Any, **options: Any) -> Iterator[trace.Span]:  # type: ignore[override]
        with self._full.start_as_current_span(*arguments, **options) as span:
            yield span

    def copy(self, span: "LightSpan") -> trace.Span:
        self._given.ids = span.context
        under = trace.set_span_in_context(NonRecordingSpan(span.parent), Context())
        return self._copier.start_span(
            span.name, under, span.kind, span.attributes, span.links, span.start_time
        )


class LightSpan(trace.Span):
    """Its `parent` is invalid if it has none, and `end_time` is zero while it is open."""

    def __init__(
        self,
        tracer: _LightTracer,
        name: str,
        context: SpanContext,
        parent: SpanContext,
        kind: SpanKind,
        links: Sequence[Link],
        start_time: int,
    ) -> None:
        self.name, self.context, self.parent, self.kind, self.links = name, context, parent, kind, links
        self.start_time, self.end_time = start_time, 0
        self.attributes: dict[str, Any] = {}
        self._tracer = tracer
        self._full: trace.Span | None = None

    def get_span_context(self) -> SpanContext:
        return self.context

    def is_recording(self) -> bool:
        return not self.end_time

    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        values = attributes.values()
        are_plain = _SCALARS.issuperset(map(type, values)) or all(map(_is_plain, values))
        if self._full or not are_plain or len(self.attributes) + len(attributes) > _ATTRIBUTES_MAX:
            self.in_full().set_attributes(attributes)
        elif not self.end_time:
            self.attributes.update(attributes)

    def update_name(self, name: str) -> None:
        if self._full:
            self._full.update_name(name)
        elif not self.end_time:
            self.name = name

    def end(self, end_time: int | None = None) -> None:
        if self.end_time:
            return
        self.end_time = end_time or time.time_ns()
        if self._full:
            self._full.end(self.end_time)
        else:
            self._tracer.provider.exporting.on_end(self)  # type: ignore[arg-type]

    def in_full(self) -> trace.Span:
        """The SDK's span that takes this one's place from now on."""
        if self._full is None and not self.end_time:
            self._full = self._tracer.copy(self)
        return self._full or trace.INVALID_SPAN

    def add_event(self, *arguments: Any, **options: Any) -> None:
        self.in_full().add_event(*arguments, **options)

    def add_link(self, *arguments: Any, **options: Any) -> None:
        self.in_full().add_link(*arguments, **options)

    def set_status(self, *arguments: Any, **options: Any) -> None:
        self.in_full().set_status(*arguments, **options)

    def record_exception(self, *arguments: Any, **options: Any) -> None:
        self.in_full().record_exception(*arguments, **options)


def _is_plain(value: object) -> bool:
    return type(value) in _SCALARS or (type(value) is tuple and all(type(item) is str for item in value))
