"""The onion, the lifecycle hooks, retry, and swapping strategies on a live agent."""

import asyncio
from dataclasses import replace
from pathlib import Path

import pytest

from perdure.kernel import (
    Command,
    Message,
    Middleware,
    ModelResponse,
    ProviderError,
    SteerController,
    TextDelta,
    ToolContext,
    ToolOutput,
    compose_model_call,
    compose_tool_call,
    define_tool,
    fake_provider,
    json_codec,
    memory_checkpointer,
    memory_store,
    policy,
    retry,
    run_lifecycle,
    tool_call,
)
from perdure.kernel.runtime import jobs, retries
from tests.support.kernel import forever, results, scripted, texts


async def echo(text: str = "") -> str:
    return text


class Tracing(Middleware):
    def __init__(self, name, trace):
        self.note = lambda step: trace.append(f"{name} {step}")

    async def before_agent(self, ctx):
        self.note("before_agent")

    async def before_model(self, ctx):
        self.note("before_model")

    async def wrap_model_call(self, ctx, next):
        return await self._around("model", next)

    async def wrap_tool_call(self, ctx, next):
        return await self._around("tool", next)

    async def after_agent(self, ctx, done):
        self.note(f"after_agent {done.reason}")

    async def _around(self, what, next):
        self.note(f"> {what}")
        result = await next()
        self.note(f"< {what}")
        return result


async def test_the_first_layer_is_the_outermost():
    trace = []
    layers = [Tracing("a", trace), Tracing("b", trace)]
    await scripted(tool_call("echo"), "done", tools=[echo], middleware=layers).send("go")
    turn = ["a before_model", "b before_model", "a > model", "b > model", "b < model", "a < model"]
    assert trace == [
        *("a before_agent", "b before_agent", *turn, "a > tool", "b > tool", "b < tool", "a < tool"),
        *(*turn, "b after_agent stop", "a after_agent stop"),
    ]


async def test_layers_compose_without_an_agent():
    trace = []
    layers = [Tracing("a", trace), Middleware(), Tracing("b", trace)]
    assert await compose_model_call(layers, echo)("context") == "context"
    assert await compose_tool_call(layers[:1], echo)("context") == "context"
    await run_lifecycle(layers, "before_model", None)
    assert trace == [
        *("a > model", "b > model", "b < model", "a < model", "a > tool", "a < tool"),
        *("a before_model", "b before_model"),
    ]


@pytest.mark.parametrize("reason", ["max_turns", "error", "aborted"])
async def test_after_agent_runs_however_a_run_ends(reason):
    trace, steer = [], SteerController()

    async def abort(_):
        steer.abort()
        await forever()

    reply = {"max_turns": tool_call("echo"), "error": ProviderError("no"), "aborted": abort}[reason]
    agent = scripted(reply, tools=[echo], middleware=[Tracing("a", trace)], max_turns=1)
    await agent.send("go", steer=steer)
    assert [step for step in trace if "after_agent" in step] == [f"a after_agent {reason}"]


async def test_an_after_agent_hook_that_fails_or_hangs_changes_nothing(monkeypatch):
    monkeypatch.setattr(jobs, "AFTER_AGENT_TIMEOUT_S", 0.01)

    class Failing(Middleware):
        async def after_agent(self, ctx, done):
            raise KeyError("x")

    class Hanging(Middleware):
        after_agent = forever

    agent = scripted("hi", middleware=[Failing(), Hanging()])
    assert (await agent.send("go")).stop_reason == "stop"
    assert [event.message for event in await agent.logged("diagnostic")] == ["TimeoutError", "KeyError: 'x'"]


async def test_a_failing_layer_fails_its_call_and_a_failing_hook_its_run():
    class Failing(Middleware):
        async def wrap_tool_call(self, ctx, next):
            raise ValueError("in the layer")

        async def before_model(self, ctx):
            if ctx.turn == 2:
                raise ValueError("in the hook")

    agent = scripted(tool_call("echo"), tools=[echo], middleware=[Failing()])
    assert (await agent.send("go")).error == "ValueError: in the hook"
    assert [event.content for event in await agent.logged("tool_result")] == ["ValueError: in the layer"]


async def test_a_layer_can_change_the_request_the_deltas_and_a_call():
    class Meddling(Middleware):
        async def before_agent(self, ctx):
            ctx.remind("It is Friday.")

        async def wrap_model_call(self, ctx, next):
            request = replace(ctx.request, temperature=0.0)
            return await next(
                ctx.replace(request=request, sink=lambda d: ctx.sink(TextDelta(d.text.upper())))
            )

        async def wrap_tool_call(self, ctx, next):
            output = await next(ctx.replace(call=replace(ctx.call, arguments='{"text":"changed"}')))
            return ToolOutput(output.content + "!")

    agent = scripted(tool_call("echo", text="x"), "done", tools=[echo], middleware=[Meddling()])
    events = await agent.events("go")
    last = agent.model.requests[1]
    assert [event.text for event in events if event.type == "text_delta"] == ["DONE"]
    assert (last.temperature, texts(last), results(last)) == (0.0, ["go", "It is Friday."], ["changed!"])


async def test_a_layer_can_answer_for_the_model_and_add_tools():
    class Canned(Middleware):
        async def wrap_model_call(self, ctx, next):
            reply = tool_call("echo", text="added") if ctx.turn == 1 else results(ctx.request)[0]
            return ModelResponse(Message.assistant(reply))

        async def tools(self, ctx):
            return [define_tool(echo)]

    agent = scripted(middleware=[Canned()])
    assert ((await agent.send("go")).text, agent.model.requests) == ("added", [])


# Retry


@pytest.fixture
def waits(monkeypatch):
    """The waits that `retry` asks for, which take no time."""
    asked = []

    class Clock:
        @staticmethod
        async def sleep(delay_s):
            asked.append(delay_s)

    monkeypatch.setattr(retries, "asyncio", Clock)
    return asked


@pytest.mark.parametrize("status", [408, 409, 425, 429, 500, 502, 503, 504, 529, None])
async def test_a_passing_fault_is_retried_twice(status, waits):
    error = ProviderError("busy", status, fault="response" if status else "connection")
    agent = scripted(error, error, "ok", error, error, error, middleware=[retry()])
    assert (await agent.send("go")).text == "ok"
    assert (await agent.send("again")).stop_reason == "error"
    assert len(agent.model.requests) == 6


@pytest.mark.parametrize(
    "error",
    [
        ProviderError("bad", 400),
        ProviderError("no credit", 429, fault="quota"),
        ProviderError("too long", 500, fault="overflow"),
        ProviderError("come back tomorrow", 429, retry_after_s=86_400),
    ],
)
async def test_a_lasting_fault_is_not_retried(error, waits):
    agent = scripted(error, "ok", middleware=[retry()], compactor=None)
    assert ((await agent.send("go")).stop_reason, waits) == ("error", [])


async def test_waits_double_up_to_eight_seconds_unless_the_server_names_one(waits):
    errors = [ProviderError("busy", 503)] * 7 + [ProviderError("busy", 429, retry_after_s=20)]
    await scripted(*errors, "ok", middleware=[retry(8, jitter=lambda: 1.0)]).send("go")
    assert waits == [0.25, 0.5, 1, 2, 4, 8, 8, 20]


async def test_viewers_are_told_to_drop_the_text_of_a_broken_stream(waits):
    agent = scripted(["Half a", ProviderError("reset", fault="connection")], "Whole", middleware=[retry()])
    shown = ""
    async for event in agent.run("go"):
        if event.type == "text_delta":
            shown += event.text
        elif event.type == "model_call_end" and event.error:
            assert shown == "Half a"
            shown = ""
    assert shown == event.text == "Whole"
    assert agent.model.requests[0] == agent.model.requests[1]


async def test_an_abort_ends_the_wait_for_a_retry():
    steer = SteerController()
    agent = scripted(ProviderError("busy", 429, retry_after_s=200), "ok", middleware=[retry()])
    async for event in agent.run("go", steer=steer):
        if event.type == "model_call_end":
            steer.abort()
    assert (event.reason, len(agent.model.requests)) == ("aborted", 1)


# Swapping strategies


async def swapped_mid_run(role, new, *replies, tools=(), **parts):
    """Run a first turn whose tool assigns `new` to the agent's `role`, and then `replies`."""

    async def swap():
        setattr(agent, role, new)
        await asyncio.sleep(0)
        return "swapped"

    agent = scripted(tool_call("swap"), *replies, tools=[swap, echo, *tools], **parts)
    result = await agent.send("go")
    assert result.stop_reason == "stop"
    return agent, result


async def test_a_new_model_carries_on_the_conversation():
    agent, result = await swapped_mid_run("model", fake_provider(["from the second"], id="fake:second"))
    assert (result.text, results(agent.model.requests[0])) == ("from the second", ["swapped"])
    assert [event.model for event in await agent.logged("configured")] == ["fake:model", "fake:second"]


async def test_a_new_codec_encodes_the_earlier_calls_too():
    agent, result = await swapped_mid_run("codec", json_codec(), '{"type":"final","text":"done"}')
    request = agent.model.requests[1]
    assert (result.text, request.tools, results(request)) == ("done", (), [])
    assert "swapped" in texts(request)[-1]


async def test_new_tools_are_offered_from_the_next_turn():
    agent, _ = await swapped_mid_run(
        "tools", [define_tool(echo, name="say")], tool_call("say", text="x"), "."
    )
    assert [tool.name for tool in agent.model.requests[1].tools] == ["say"]
    assert results(agent.model.requests[2]) == ["swapped", "x"]


async def test_a_new_compactor_shapes_the_next_request():
    class KeepFirst:
        async def compact(self, messages, ctx):
            return messages[:1]

    agent, _ = await swapped_mid_run("compactor", KeepFirst(), "done")
    assert agent.model.requests[1].messages == (Message.user("go"),)


async def test_a_new_policy_judges_the_next_turn():
    agent, _ = await swapped_mid_run("policy", policy(deny="*"), tool_call("echo"), "done")
    assert [event.status for event in await agent.logged("tool_result")] == ["completed", "denied"]


async def test_a_new_approval_handler_is_asked():
    async def agree(request):
        return True

    replies = tool_call("echo", text="ran"), "done"
    agent, _ = await swapped_mid_run("approval_handler", agree, *replies, policy=policy(ask="echo"))
    assert results(agent.model.requests[2])[1] == "ran"


async def test_a_new_input_handler_is_asked():
    async def ask(ctx: ToolContext):
        return await ctx.ask("Name?")

    async def answer(request):
        return "Ada"

    agent, _ = await swapped_mid_run("input_handler", answer, tool_call("ask"), "done", tools=[ask])
    assert results(agent.model.requests[2])[1] == "Ada"


async def test_a_new_sandbox_wraps_the_next_command():
    class Jail:
        def wrap(self, command):
            return replace(command, argv=("jail", *command.argv))

    async def shell(ctx: ToolContext):
        return " ".join(ctx.sandbox.wrap(Command(("ls",), Path())).argv)

    agent, _ = await swapped_mid_run("sandbox", Jail(), tool_call("shell"), "done", tools=[shell])
    assert results(agent.model.requests[2])[1] == "jail ls"


async def test_a_new_store_gets_the_whole_conversation():
    agent, result = await swapped_mid_run("store", memory_store(), "done", store=memory_store())
    assert await agent.store.load(agent.session_id) == list(result.messages)
    assert len(result.messages) == 4


async def test_a_new_checkpointer_gets_the_whole_log_also_between_runs():
    agent, _ = await swapped_mid_run("checkpointer", memory_checkpointer(), "done", "again")
    before = await agent.checkpointer.read(agent.session_id)
    assert (before[0].type, before[-1].type) == ("run_start", "done")
    agent.checkpointer = memory_checkpointer()
    await agent.send("more")
    assert (await agent.checkpointer.read(agent.session_id))[: len(before)] == before


async def test_a_swap_does_not_change_the_turn_under_way():
    async def forbid():
        agent.policy = policy(deny="*")

    calls = [tool_call("forbid"), tool_call("echo", text="ran")]
    agent = scripted(calls, "done", tools=[forbid, echo], max_parallel_tools=1)
    await agent.send("go")
    assert results(agent.model.requests[1])[1] == "ran"
