"""perdure as a library, on the Postgres Checkpointer. The variant `traced` sends spans as OTEL_* says."""

from dataclasses import replace

from perdure.storage import PostgresCheckpointer
from tests.benchmarks.agents import stepper
from tests.benchmarks.contenders.script import Contender, script


class Library(Contender):
    async def open(self, url, variant):
        self.agent = replace(stepper(script), checkpointer=await PostgresCheckpointer.connect(url))

    async def run(self, session, steps):
        await self.agent.send(f"{session} {steps}", session=session, raises=True)

    async def resume(self, session):
        await self.agent.resume(session)

    async def results_stored(self, session):
        events = await self.agent.history(session)
        return sum(event.type == "tool_result" and event.status == "completed" for event in events)


contender = Library()
