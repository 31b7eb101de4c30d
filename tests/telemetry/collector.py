"""An OTLP collector on loopback, over gRPC and HTTP, that keeps what it is sent."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

_SERVICES = {
    "traces": "opentelemetry.proto.collector.trace.v1.TraceService",
    "metrics": "opentelemetry.proto.collector.metrics.v1.MetricsService",
}


@dataclass
class Span:
    name: str
    trace_id: str
    id: str
    parent: str
    links: list
    start: float
    end: float
    failed: bool
    is_client: bool
    attributes: dict
    resource: dict
    protocol: str


class Collector:
    """`received` holds (protocol, signal, headers, body). Bodies are parsed only when asked for."""

    def __init__(self):
        self.received = []
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        self._grpc.add_generic_rpc_handlers([self._grpc_service(signal) for signal in _SERVICES])
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), self._http_handler())
        self._ports = {
            "grpc": self._grpc.add_insecure_port("127.0.0.1:0"),
            "http/protobuf": self._http.server_port,
        }

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(None)
        self._http.shutdown()
        self._http.server_close()

    def env(self, protocol):
        """The variables that send a process's telemetry here."""
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._ports[protocol]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        }

    @property
    def spans(self):
        found = [
            _span(span, group.resource, protocol)
            for protocol, body in self._bodies("traces")
            for group in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]
        return sorted(found, key=lambda span: span.start)

    def metric_names(self, protocol):
        return {
            metric.name
            for sent_by, body in self._bodies("metrics")
            if sent_by == protocol
            for group in ExportMetricsServiceRequest.FromString(body).resource_metrics
            for scope in group.scope_metrics
            for metric in scope.metrics
        }

    def _bodies(self, signal):
        return [(protocol, body) for protocol, kind, _, body in list(self.received) if kind == signal]

    def _grpc_service(self, signal):
        def export(body, context):
            self.received.append(("grpc", signal, dict(context.invocation_metadata()), body))
            return b""

        methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
        return grpc.method_handlers_generic_handler(_SERVICES[signal], methods)

    def _http_handler(self):
        received = self.received

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                size = int(self.headers["Content-Length"])
                if len(body := self.rfile.read(size)) < size:  # Its sender was killed.
                    return
                headers = {name.lower(): value for name, value in self.headers.items()}
                received.append(("http/protobuf", self.path.removeprefix("/v1/"), headers, body))
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        return Handler


def _span(span, resource, protocol):
    return Span(
        span.name,
        span.trace_id.hex(),
        span.span_id.hex(),
        span.parent_span_id.hex(),
        [link.span_id.hex() for link in span.links],
        span.start_time_unix_nano / 1e9,
        span.end_time_unix_nano / 1e9,
        span.status.code == span.status.STATUS_CODE_ERROR,
        span.kind == span.SPAN_KIND_CLIENT,
        _attributes(span),
        _attributes(resource),
        protocol,
    )


def _attributes(owner):
    return {pair.key: _value(pair.value) for pair in owner.attributes}


def _value(value):
    kind = value.WhichOneof("value")
    return list(map(_value, value.array_value.values)) if kind == "array_value" else getattr(value, kind)
