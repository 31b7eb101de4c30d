"""OpenAI Agents SDK with SQLAlchemySession on asyncpg. It stores history, not run state."""

import json

from agents import (
    Agent,
    Model,
    ModelResponse,
    OpenAIChatCompletionsModel,
    RunConfig,
    Runner,
    Usage,
    function_tool,
)
from agents.extensions.memory import SQLAlchemySession
from openai import AsyncOpenAI
from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
)
from sqlalchemy.ext.asyncio import create_async_engine

from tests.benchmarks.contenders.script import (
    MODEL_URL,
    POOL_SIZE,
    SERVER,
    Contender,
    call_id,
    script,
    step_of,
)


@function_tool
async def lookup(step: int) -> str:
    """Return about 1 kB of text."""
    return await script.tool(step)


def is_result(item) -> bool:
    return item.get("type") == "function_call_output"


class ScriptedModel(Model):
    async def get_response(self, system_instructions, input, *args, **kwargs):
        done = next((step_of(item["call_id"]) for item in reversed(input) if is_result(item)), 0)
        step = script.model(input[0]["content"], done)
        if step is None:
            text = ResponseOutputText(type="output_text", text="done", annotations=[])
            item = ResponseOutputMessage(
                type="message", id=call_id(0), role="assistant", status="completed", content=[text]
            )
        else:
            item = ResponseFunctionToolCall(
                type="function_call",
                call_id=call_id(step),
                name="lookup",
                arguments=json.dumps({"step": step}),
            )
        return ModelResponse(output=[item], usage=Usage(), response_id=None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


class OpenAIAgents(Contender):
    async def open(self, url, variant):
        url = url.replace("postgresql://", "postgresql+asyncpg://", 1)
        self.engine = create_async_engine(url, pool_size=POOL_SIZE, max_overflow=0)
        await SQLAlchemySession("setup", engine=self.engine, create_tables=True).get_items()
        model = (
            OpenAIChatCompletionsModel("scripted", AsyncOpenAI(**SERVER)) if MODEL_URL else ScriptedModel()
        )
        self.agent = Agent(name="bench", model=model, tools=[lookup])

    async def say(self, session, text):
        store = SQLAlchemySession(session, engine=self.engine)
        config = RunConfig(tracing_disabled=True)
        await Runner.run(self.agent, text, session=store, max_turns=5000, run_config=config)

    async def run(self, session, steps):
        await self.say(session, f"{session} {steps}")

    async def resume(self, session):
        await self.say(session, "continue")  # a new run on the stored history

    async def results_stored(self, session):
        return sum(map(is_result, await SQLAlchemySession(session, engine=self.engine).get_items()))


contender = OpenAIAgents()
