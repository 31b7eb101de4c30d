"""Metrics and spans for the firings of schedules."""

import contextlib
from collections.abc import Iterator

from opentelemetry.metrics import Meter
from opentelemetry.trace import Tracer

from perdure.server.schedules.firing import Firer
from perdure.storage.queries.schedules import Firing, Schedule
from perdure.telemetry import names
from perdure.telemetry.spans import mark_failed, span_of, traceparent_of, under

_OUTCOMES = ("started", "skipped", "missed", "failed")
_DELAY_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600, 3600)


def watch_firings(firer: Firer, meter: Meter, tracer: Tracer) -> None:
    """Tenants make up schedules' names, so those are in spans and logs and never in a metric's labels."""
    count = meter.create_counter("perdure.schedule.firings", "{firing}", "Firings of schedules, by outcome.")
    for outcome in _OUTCOMES:  # Or Prometheus would not see the first ones as an increase.
        count.add(0, {names.OUTCOME: outcome})
    delay = meter.create_histogram(
        "perdure.schedule.delay",
        "s",
        "From a scheduled time to the start of its run.",
        explicit_bucket_boundaries_advisory=_DELAY_SECONDS,
    )

    def on_settled(schedule: Schedule, firing: Firing) -> None:
        count.add(1, {names.OUTCOME: firing.outcome})
        if firing.outcome == "started" and not firing.triggered_by:
            delay.record(schedule.now - firing.nominal_time)

    @contextlib.contextmanager
    def span(schedule: Schedule, firing: Firing) -> Iterator[str]:
        attributes: dict[str, str | int] = {
            "perdure.schedule": schedule.name,
            "perdure.schedule.nominal_time": int(firing.nominal_time),
            names.TENANT: schedule.tenant,
            names.AGENT: schedule.agent,
            names.CONVERSATION: firing.session,
        }
        parent = under(span_of(firing.traceparent))
        started = tracer.start_span(f"schedule {schedule.name}", parent, attributes=attributes)
        try:
            yield traceparent_of(started) or firing.traceparent
        except Exception as error:
            mark_failed(started, type(error).__name__)
            raise
        finally:
            started.end()

    firer.on_settled.append(on_settled)
    firer.span = span
