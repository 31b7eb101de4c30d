"""pydantic-ai with DBOSDurability. That does not checkpoint a function tool, so the tool is a DBOS step."""

from dbos import DBOS
from pydantic_ai import Agent
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.usage import RequestUsage, UsageLimits

from tests.benchmarks.contenders.bare_dbos import OnDBOS
from tests.benchmarks.contenders.script import MODEL_URL, SERVER, call_id, script, step_of

NO_LIMIT = UsageLimits(request_limit=None)


async def reply(messages, info) -> ModelResponse:
    last = messages[-1].parts[-1]
    done = step_of(last.tool_call_id) if isinstance(last, ToolReturnPart) else 0
    step = script.model(messages[0].parts[0].content, done)
    part = TextPart("done") if step is None else ToolCallPart("lookup", {"step": step}, call_id(step))
    # Without a usage figure FunctionModel would estimate one from the whole history.
    return ModelResponse([part], usage=RequestUsage(input_tokens=1, output_tokens=1))


class PydanticDBOS(OnDBOS):
    def define(self):
        @DBOS.step(name="lookup")
        async def lookup(step: int) -> str:
            """Return about 1 kB of text."""
            return await script.tool(step)

        model = (
            OpenAIChatModel("scripted", provider=OpenAIProvider(**SERVER))
            if MODEL_URL
            else FunctionModel(reply)
        )
        agent = Agent(model, name="bench", tools=[lookup], capabilities=[DBOSDurability()])

        @DBOS.workflow()
        async def run_agent(prompt: str) -> str:
            return (await agent.run(prompt, usage_limits=NO_LIMIT)).output

        return run_agent

    async def results_stored(self, session):
        steps = await DBOS.list_workflow_steps_async(session)
        return sum(step["function_name"] == "lookup" for step in steps)


contender = PydanticDBOS()
