"""Whether the daemon reports anything, and where to. With nowhere to report, none of it is even imported."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from perdure.kernel import Middleware
from perdure.machine import SetupError
from perdure.server.api.services import Backend
from perdure.server.config import ServerConfig

_PROTOCOLS = ("http/protobuf", "grpc")


class Destinations(NamedTuple):
    """The OTLP protocol of each signal, and the address for Prometheus to scrape. Empty means off."""

    traces: str = ""
    metrics: str = ""
    prometheus: str = ""


class Telemetry(NamedTuple):
    """`watch` reports on the daemon itself, and is called on its event loop."""

    middleware: Sequence[Middleware] = ()
    watch: Callable[[Backend], None] = lambda backend: None


@contextlib.contextmanager
def start_telemetry(settings: ServerConfig) -> Iterator[Telemetry]:
    if not any(destinations := find_destinations(settings)):
        yield Telemetry()
        return
    from perdure.server.observability.telemetry_sdk import Exporting

    with contextlib.closing(Exporting(*destinations)) as exporting:
        yield Telemetry(exporting.middleware, exporting.watch)


def applications_telemetry() -> Telemetry:
    """Inside an application, sessions report to its OpenTelemetry providers, if it has set up tracing."""
    from opentelemetry import trace

    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return Telemetry()
    from perdure.telemetry import Tracing

    return Telemetry([Tracing()])


def find_destinations(settings: ServerConfig) -> Destinations:
    """The standard variables, but for one default: OTLP is off until an endpoint or exporter is named."""
    if _variable("OTEL_SDK_DISABLED").lower() == "true":
        return Destinations()
    traces, metrics = _exporters("TRACES", "otlp"), _exporters("METRICS", "otlp", "prometheus")
    prometheus = settings.metrics or ""
    if "prometheus" in metrics and not prometheus:
        host = _variable("OTEL_EXPORTER_PROMETHEUS_HOST") or "localhost"
        prometheus = f"{host}:{_variable('OTEL_EXPORTER_PROMETHEUS_PORT') or 9464}"
    return Destinations(
        _protocol("TRACES") if "otlp" in traces else "",
        _protocol("METRICS") if "otlp" in metrics else "",
        prometheus,
    )


def _exporters(signal: str, *known: str) -> list[str]:
    name = f"OTEL_{signal}_EXPORTER"
    default = "otlp" if _otlp_variable(signal, "ENDPOINT")[1] else "none"
    chosen = [each.strip() for each in (_variable(name) or default).lower().split(",")]
    if unknown := [each for each in chosen if each not in (*known, "none")]:
        raise SetupError(f"{name} names {unknown[0]!r}. Choose from: {', '.join(known)}, none.")
    return chosen


def _protocol(signal: str) -> str:
    name, headers = _otlp_variable(signal, "HEADERS")
    if not all("=" in header for header in headers.split(",") if header.strip()):
        raise SetupError(f"{name} must have the form name=value,name=value.")
    name, protocol = _otlp_variable(signal, "PROTOCOL")
    if protocol and protocol not in _PROTOCOLS:
        raise SetupError(f"{name} is {protocol!r}. Choose from: {', '.join(_PROTOCOLS)}.")
    return protocol or _PROTOCOLS[0]


def _otlp_variable(signal: str, suffix: str) -> tuple[str, str]:
    """The name and value of a signal's own variable or, if that is not set, of the shared one."""
    own = f"OTEL_EXPORTER_OTLP_{signal}_{suffix}"
    name = own if _variable(own) else f"OTEL_EXPORTER_OTLP_{suffix}"
    return name, _variable(name)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
