"""A bare DBOS workflow on Postgres with two steps per loop and no agent framework."""

import json

from dbos import DBOS, SetWorkflowID
from openai import AsyncOpenAI

from tests.benchmarks.contenders.script import MODEL_URL, POOL_SIZE, SERVER, Contender, call_id, script

LOOKUP = {
    "name": "lookup",
    "description": "Return about 1 kB of text.",
    "parameters": {"type": "object", "properties": {"step": {"type": "integer"}}, "required": ["step"]},
}


class OnDBOS(Contender):
    """Launching and resuming, which pydantic-ai shares."""

    async def open(self, url, variant):
        DBOS(
            config={
                "name": "bench",
                "system_database_url": url,
                "sys_db_pool_size": POOL_SIZE,
                "application_version": "1",
                "enable_otlp": False,
                "log_level": "ERROR",
            }
        )
        self.workflow = self.define()
        DBOS.launch()

    def define(self):
        raise NotImplementedError

    async def run(self, session, steps):
        with SetWorkflowID(session):
            await self.workflow(f"{session} {steps}")

    async def result(self, session):
        handle = await DBOS.retrieve_workflow_async(session)
        return await handle.get_result()

    async def resume(self, session):
        await self.result(session)  # launch() has already recovered it


class BareDBOS(OnDBOS):
    def define(self):
        @DBOS.step()
        async def model(messages: list[dict]) -> dict:
            step = script.model(messages[0]["content"], messages[-1].get("step", 0))
            if step is None:
                return {"role": "assistant", "content": "done"}
            return {"role": "assistant", "call": call_id(step), "tool": "lookup", "step": step}

        @DBOS.step()
        async def lookup(call: dict) -> dict:
            return call | {"role": "tool", "content": await script.tool(call["step"])}

        @DBOS.workflow()
        async def agent(prompt: str) -> str:
            messages = [{"role": "user", "content": prompt}]
            while "call" in (reply := await model(messages)):
                messages += [reply, await lookup(reply)]
            return reply["content"]

        @DBOS.step()
        async def fetch(step: int) -> str:
            return await script.tool(step)

        @DBOS.workflow()
        async def only_steps(steps: int) -> int:
            return len([await fetch(step) for step in range(1, steps + 1)])

        self.only_steps = only_steps
        return agent

    async def run_workflow(self, session, steps):
        with SetWorkflowID(session):
            assert await self.only_steps(steps) == steps

    async def results_stored(self, session):
        steps = await DBOS.list_workflow_steps_async(session)
        return sum(step["output"]["role"] == "tool" for step in steps)


class OverHttp(BareDBOS):
    def define(self):
        completions, tools = (
            AsyncOpenAI(**SERVER).chat.completions,
            [{"type": "function", "function": LOOKUP}],
        )

        @DBOS.step()
        async def model(messages: list[dict]) -> dict:
            completion = await completions.create(model="scripted", messages=messages, tools=tools)
            return completion.choices[0].message.to_dict()

        @DBOS.step()
        async def lookup(call: dict) -> dict:
            result = await script.tool(**json.loads(call["function"]["arguments"]))
            return {"role": "tool", "tool_call_id": call["id"], "content": result}

        @DBOS.workflow()
        async def agent(prompt: str) -> str:
            messages = [{"role": "user", "content": prompt}]
            while "tool_calls" in (reply := await model(messages)):
                messages += [reply, *[await lookup(call) for call in reply["tool_calls"]]]
            return reply["content"]

        return agent


contender = OverHttp() if MODEL_URL else BareDBOS()
