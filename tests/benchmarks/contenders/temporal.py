"""A Temporal workflow in which the model call and the tool are activities, as in its cookbook's agent loop.

The worker shares its process and its client with whatever starts the workflows, so they start eagerly.
Local activities would be quicker, but their results are not stored before the next one runs.
"""

import asyncio
from datetime import timedelta

from temporalio import activity, workflow

with workflow.unsafe.imports_passed_through():
    from temporalio.client import Client
    from temporalio.worker import Worker

    from tests.benchmarks.contenders.script import Contender, call_id, script

TASK_QUEUE = "bench"
TIMEOUT = timedelta(minutes=10)


@activity.defn
async def model(messages: list[dict]) -> dict:
    step = script.model(messages[0]["content"], messages[-1].get("step", 0))
    if step is None:
        return {"role": "assistant", "content": "done"}
    return {"role": "assistant", "call": call_id(step), "tool": "lookup", "step": step}


@activity.defn
async def lookup(call: dict) -> dict:
    return call | {"role": "tool", "content": await script.tool(call["step"])}


@workflow.defn
class AgentLoop:
    @workflow.run
    async def run(self, prompt: str) -> str:
        messages = [{"role": "user", "content": prompt}]
        while True:
            reply = await workflow.execute_activity(model, messages, start_to_close_timeout=TIMEOUT)
            if "call" not in reply:
                return reply["content"]
            result = await workflow.execute_activity(lookup, reply, start_to_close_timeout=TIMEOUT)
            messages += [reply, result]


class Temporal(Contender):
    async def open(self, address, variant):
        self.client = await Client.connect(address)
        worker = Worker(self.client, task_queue=TASK_QUEUE, workflows=[AgentLoop], activities=[model, lookup])
        self.working = asyncio.create_task(worker.run())

    async def run(self, session, steps):
        await self.client.execute_workflow(
            AgentLoop.run, f"{session} {steps}", id=session, task_queue=TASK_QUEUE, request_eager_start=True
        )

    async def results_stored(self, session):
        events = (await self.client.get_workflow_handle(session).fetch_history()).events
        completed = {event.activity_task_completed_event_attributes.scheduled_event_id for event in events}
        return sum(
            event.activity_task_scheduled_event_attributes.activity_type.name == "lookup"
            for event in events
            if event.event_id in completed
        )


contender = Temporal()
