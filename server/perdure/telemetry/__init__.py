"""OpenTelemetry for agents: `Agent(model, middleware=[Tracing()])` gives the daemon's spans and metrics."""

from perdure.telemetry.middleware import Tracing
from perdure.telemetry.turns import current_span_context

__all__ = ["Tracing", "current_span_context"]
