"""The OpenTelemetry SDK, set up for the daemon. Exporters have their own threads, and never hold up a run."""

import importlib.metadata
import logging
import os
import threading
import time
import uuid
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from perdure.kernel.internal import describe
from perdure.machine import SetupError
from perdure.machine.logs import get_logger
from perdure.server.api.services import Backend
from perdure.server.observability import logs
from perdure.server.observability.light_spans import LightTracerProvider
from perdure.server.observability.metrics import DaemonMetrics
from perdure.server.observability.schedules import watch_firings
from perdure.server.observability.span_encoding import SpanEncoder
from perdure.server.observability.span_trial import try_light_spans
from perdure.telemetry import Tracing, current_span_context

_FLUSH_S = 1.0
_QUEUE_SPANS = 16_384  # The SDK's default holds less than half a second of a busy daemon.

log = get_logger()


class Exporting:
    """Its providers become the global ones, so spans that a tool makes hang under the tool's call."""

    def __init__(self, traces: str, otlp_metrics: str, prometheus: str) -> None:
        logging.getLogger("opentelemetry.util.re").setLevel(logging.ERROR)  # It quotes a malformed header.
        self._providers: list[TracerProvider | MeterProvider] = []
        self._measuring = bool(otlp_metrics or prometheus)
        try:
            resource = _resource()
            if traces:
                trace.set_tracer_provider(tracing := _tracer_provider(traces, resource))
                self._providers.append(tracing)
            if self._measuring:
                measuring = MeterProvider(
                    _readers(otlp_metrics, prometheus), resource, shutdown_on_exit=False
                )
                metrics.set_meter_provider(measuring)
                self._providers.append(measuring)
        except SetupError:
            raise
        except Exception as error:  # The SDK's complaints about its variables share no base class.
            cause = str(error).rstrip(".")
            raise SetupError(f"Cannot start telemetry: {cause}. Check the OTEL_ variables.") from None
        self.middleware = [Tracing()]
        logs.annotators.append(_trace_ids)

    def watch(self, backend: Backend) -> None:
        watch_firings(backend.scheduler.firer, metrics.get_meter("perdure"), trace.get_tracer("perdure"))
        if self._measuring:
            DaemonMetrics(metrics.get_meter("perdure"), backend)

    def close(self) -> None:
        """The SDK would retry a dead collector for half a minute, so its threads are left behind."""
        threads = [threading.Thread(target=provider.shutdown, daemon=True) for provider in self._providers]
        deadline = time.monotonic() + _FLUSH_S
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))


def _resource() -> Resource:
    ours = {
        "service.name": "perdure",
        "service.version": importlib.metadata.version("perdure"),
        "service.instance.id": str(uuid.uuid4()),
    }
    return Resource.create(ours).merge(OTELResourceDetector().detect())


def _tracer_provider(protocol: str, resource: Resource) -> TracerProvider:
    otlp = _otlp(protocol, "trace")
    queue_size = None if os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") else _QUEUE_SPANS
    provider = LightTracerProvider(resource, BatchSpanProcessor(otlp.OTLPSpanExporter(), queue_size))
    try:
        if not hasattr(otlp, "encode_spans"):
            raise ValueError("its exporter has no encode_spans")
        try_light_spans(resource, encode := SpanEncoder(resource))
    except Exception as error:
        provider.is_light = False
        log.warning("tracing is slower with this version of OpenTelemetry", cause=describe(error))
    else:
        otlp.encode_spans = encode  # An exporter takes no encoder, so the one that it imported is replaced.
    return provider


def _readers(otlp_metrics: str, prometheus: str) -> list[MetricReader]:
    readers: list[MetricReader] = []
    if otlp_metrics:
        exporter = _otlp(otlp_metrics, "metric").OTLPMetricExporter()
        readers.append(PeriodicExportingMetricReader(exporter))
    if prometheus:
        readers.append(_serve_prometheus(prometheus))
    return readers


def _otlp(protocol: str, signal: str) -> Any:
    transport = "grpc" if protocol == "grpc" else "http"
    return importlib.import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{signal}_exporter")


def _serve_prometheus(address: str) -> MetricReader:
    import prometheus_client
    from opentelemetry.exporter.prometheus import PrometheusMetricReader

    host, _, port = address.rpartition(":")
    try:
        prometheus_client.start_http_server(int(port), host.strip("[]") or "0.0.0.0")
    except (OSError, ValueError, OverflowError) as error:
        cause = error.strerror if isinstance(error, OSError) else "that is not a port"
        raise SetupError(f"Cannot serve metrics on {address}: {cause}. Set metrics under [server].") from None
    return PrometheusMetricReader(scope_info_enabled=False)


def _trace_ids() -> dict[str, str]:
    ids = current_span_context()
    return {"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}"} if ids.is_valid else {}
