"""The agents that perdure is measured with. They have the default parts, and a policy to pass."""

import asyncio
import time
from dataclasses import replace

from perdure.kernel import (
    Agent,
    Message,
    Middleware,
    ModelResponse,
    ToolCall,
    ToolContext,
    define_tool,
    policy,
)
from perdure.providers import make_provider
from tests.benchmarks.contenders.script import MODEL_URL, SERVER, result_of


class ScriptedModel:
    id = "scripted:steps"
    context_window = 128_000

    def __init__(self, script, tool):
        self._script, self._tool = script, tool

    async def stream(self, request):
        results = request.messages[-1].tool_results
        done = int(results[0].call_id.removeprefix("call")) if results else 0
        step = self._script.model(request.messages[0].text, done)
        reply = "done" if step is None else ToolCall(self._tool, f'{{"step":{step}}}')
        yield ModelResponse(Message.assistant(reply))


def stepper(script, tool="lookup"):
    """An agent that takes as many steps with `tool` as its prompt says."""

    async def lookup(step: int) -> str:
        """Return about 1 kB of text."""
        return await script.tool(step)

    async def refund(step: int) -> str:
        """Return the time at which it started."""
        return str(time.monotonic())

    async def count_tasks(step: int) -> int:
        """Return the number of tasks on the event loop."""
        return len(asyncio.all_tasks())

    async def sleep(step: float, ctx: ToolContext) -> float:
        """Sleep until the Unix time `step`, and return the time at which it woke."""
        await ctx.sleep_until("sleep", step)
        return time.time()

    async def workflow(step: int, ctx: ToolContext) -> str:
        """Take that many durable steps, each of which returns about 1 kB of text."""
        for number in range(1, step + 1):
            await ctx.step(f"lookup {number}", script.tool, number)
        return "done"

    tools = {each.__name__: each for each in (lookup, refund, count_tasks, sleep, workflow)}
    # Over HTTP, the window is one in which a prompt of 128,000 tokens is not compacted.
    model = (
        make_provider("openai:scripted", context_window=400_000, **SERVER)
        if MODEL_URL
        else ScriptedModel(script, tool)
    )
    rules = policy(ask="refund*")  # A glob, as a name would warn in the agents that lack the tool.
    return Agent(
        model,
        tools=[define_tool(tools[tool], resumable=tool in ("sleep", "workflow"))],
        policy=rules,
        max_turns=100_000,
    )


class _Forgetful:
    """The script without its records, which would grow in a daemon whose memory is being watched."""

    def model(self, prompt, done):
        return done + 1 if done < int(prompt.split()[1]) else None

    async def tool(self, step):
        return result_of(step)


class _OneCall(_Forgetful):
    """It makes one call, whose argument is one word of the prompt."""

    def __init__(self, word):
        self._word = word

    def model(self, prompt, done):
        return None if done else prompt.split()[self._word]


class _Scripted(Middleware):
    """Gives the scripted model to an agent from the config. It calls `lookup`, or `crunch` if asked to."""

    async def wrap_model_call(self, ctx, next):
        tool = "crunch" if ctx.request.messages[0].text.startswith("crunch") else "lookup"
        return await next(replace(ctx, model=ScriptedModel(_Forgetful(), tool)))


scripted = _Scripted()
sleeps = stepper(_OneCall(0), "sleep")
workflows = stepper(_OneCall(1), "workflow")
steps = stepper(_Forgetful())
asks = stepper(_Forgetful(), "refund")
counts_tasks = stepper(_Forgetful(), "count_tasks")
