"""perdure as a library, on the Postgres Checkpointer. With OTEL_ variables, it sends spans where they say."""

import os
from dataclasses import replace

from perdure.storage import PostgresCheckpointer
from tests.benchmarks.agents import stepper, workflows
from tests.benchmarks.contenders.script import Contender, script


def tracing():
    if "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT" not in os.environ:
        return []
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    from perdure.telemetry import Tracing

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    return [Tracing()]


class Library(Contender):
    def __init__(self):
        self.agent = replace(stepper(script), middleware=tracing())

    async def open(self, url, variant):
        self.agent.checkpointer = await PostgresCheckpointer.connect(url)

    async def run(self, session, steps):
        await self.agent.send(f"{session} {steps}", session=session, raises=True)

    async def run_workflow(self, session, steps):
        workflows.checkpointer = self.agent.checkpointer
        events = workflows.run(f"{session} {steps}", session=session)
        assert sum([event.type == "step_ended" async for event in events]) == steps

    async def resume(self, session):
        await self.agent.resume(session)

    async def results_stored(self, session):
        events = await self.agent.history(session)
        return sum(event.type == "tool_result" and event.status == "completed" for event in events)


contender = Library()
