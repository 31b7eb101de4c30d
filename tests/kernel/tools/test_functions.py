"""Tools: their schemas, results, order, timeouts and cancellation."""

import asyncio
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest
from pydantic import BaseModel

from perdure.kernel import (
    Command,
    ImageBlock,
    SteerController,
    Tool,
    ToolCall,
    ToolContext,
    ToolError,
    ToolOutput,
    define_tool,
    noop_sandbox,
    to_tool_spec,
    tool_call,
)
from perdure.kernel.runtime import session as session_module
from tests.support.kernel import forever, results, scripted


async def result_of(tool, call):
    agent = scripted(call, "done", tools=[tool])
    assert (await agent.send("go")).stop_reason == "stop"
    [result] = await agent.logged("tool_result")
    assert results(agent.model.requests[1]) == [result.content]
    return result


def test_a_spec_comes_from_the_signature_and_docstring():
    @define_tool
    def weather(city: str, ctx: ToolContext, days: int = 1) -> str:
        """Get the forecast.

        Args:
            city: Where.
        """
        return city

    spec = to_tool_spec(weather)
    assert (spec.name, spec.description) == ("weather", "Get the forecast.")
    assert spec.schema == {
        "type": "object",
        "additionalProperties": False,
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "days": {"type": "integer", "default": 1},
        },
        "required": ["city"],
    }
    assert weather("Oslo", None) == "Oslo"
    assert (weather.timeout_s, weather.retry_safe) == (600, False)


class Order(BaseModel):
    count: int


@dataclass
class PlainOrder:
    count: int


@pytest.mark.parametrize("record", [Order, PlainOrder])
async def test_arguments_can_be_a_model_or_a_dataclass(record):
    def place(order: record):
        return isinstance(order, record) and order.count

    assert (await result_of(place, tool_call("place", count="2"))).content == "2"


async def test_a_class_can_be_a_tool():
    class Echo(Tool):
        name, description = "echo", "Say it back."
        parameters = {"type": "object"}  # noqa: RUF012

        async def execute(self, input, ctx):
            return input

    assert (await result_of(Echo(), tool_call("echo", x=1))).content == '{"x":1}'


def test_a_function_that_a_model_cannot_call_is_refused():
    with pytest.raises(TypeError, match="pass name="):
        define_tool(lambda: 1)
    with pytest.raises(TypeError, match="only pass named arguments"):
        define_tool(lambda *words: 1, name="f")


@pytest.mark.parametrize(
    ("value", "content"),
    [
        (None, "Done."),
        ({"x": float("nan"), "n": 2**63}, '{"x":"NaN","n":9223372036854775808}'),
        (Order(count=1), '{"count":1}'),
        ("a\x00b", "a\x00b"),
        ("caf\udce9.txt", "caf\ufffd.txt"),
    ],
    ids=ascii,
)
async def test_any_return_value_becomes_text(value, content):
    assert (await result_of(define_tool(lambda: value, name="f"), tool_call("f"))).content == content


async def test_a_tool_can_return_an_image():
    image = ImageBlock("image/png", b"\x89")
    assert (await result_of(define_tool(lambda: image, name="f"), tool_call("f"))).images == (image,)


async def test_half_an_emoji_in_arguments_is_replaced_before_it_reaches_a_tool_or_a_request():
    def echo(t: str):
        return t

    agent = scripted(ToolCall("echo", '{"t":"\\ud83d"}'), "done", tools=[echo])
    await agent.send("go \ud83d")
    asked, called, told = agent.model.requests[1].messages
    assert (asked.text, told.tool_results[0].content) == ("go \ufffd", "\ufffd")
    assert called.tool_calls[0].arguments == '{"t":"\ufffd"}'


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (tool_call("nope"), "There is no tool named 'nope'. The tools are: fail."),
        (tool_call("fail"), "Invalid arguments for fail: how: Field required"),
        (tool_call("fail", how="raise", extra=1), "extra: Extra inputs are not permitted"),
        (tool_call("fail", how="raise"), "KeyError: 'x'"),
        (tool_call("fail", how="say"), "In these words."),
        (tool_call("fail", how="exit"), "SystemExit: 2"),
        (tool_call("fail", how="cancel"), "was cancelled"),
        (tool_call("fail", how="output"), "a ToolOutput is text"),
    ],
)
async def test_a_fault_becomes_an_error_result_that_says_what_was_wrong(call, words):
    async def fail(how: str):
        if how == "output":
            return ToolOutput(3)
        errors = {"raise": KeyError("x"), "say": ToolError("In these words."), "exit": SystemExit(2)}
        raise errors.get(how, asyncio.CancelledError())

    result = await result_of(fail, call)
    assert result.status == "failed" and words in result.content


async def test_results_keep_the_order_of_calls_and_their_events_the_order_of_completion():
    ended = {name: asyncio.Event() for name in "abc"}

    async def step(name: str, after: str = ""):
        if after:
            await ended[after].wait()
        ended[name].set()
        return name

    calls = [tool_call("step", name="a", after="b"), tool_call("step", name="b", after="c")]
    agent = scripted([*calls, tool_call("step", name="c")], "done", tools=[step])
    await agent.send("go")
    assert [event.content for event in await agent.logged("tool_result")] == ["c", "b", "a"]
    assert results(agent.model.requests[1]) == ["a", "b", "c"]


async def test_ten_tools_run_at_once():
    running, counts, full = set(), [], asyncio.Event()

    async def work(ctx: ToolContext):
        running.add(ctx.call_id)
        counts.append(len(running))
        if len(running) == 10:
            asyncio.get_running_loop().call_later(0.01, full.set)
        await full.wait()
        running.remove(ctx.call_id)

    await scripted([tool_call("work")] * 25, "done", tools=[work]).send("go")
    assert (len(counts), max(counts)) == (25, 10)


async def test_plain_functions_run_off_the_event_loop():
    both = threading.Barrier(2, timeout=30)

    def meet():
        both.wait()
        return "met"

    agent = scripted([tool_call("meet")] * 2, "done", tools=[meet])
    await agent.send("go")
    assert results(agent.model.requests[1]) == ["met", "met"]


async def test_a_tool_that_times_out_has_an_unknown_outcome():
    async def slow():
        await forever()

    result = await result_of(define_tool(slow, timeout_s=0.01), tool_call("slow"))
    assert result.status == "unknown" and "0.01 s" in result.content


async def test_a_tool_starts_only_after_its_start_is_committed():
    async def look(ctx: ToolContext):
        return (await ctx.read_log())[-1].type

    assert (await result_of(look, tool_call("look"))).content == "tool_call_start"


async def test_the_context_names_the_call_and_logs_what_is_emitted():
    seen = []

    def note(ctx: ToolContext):
        seen.append((ctx.session_id, ctx.call_id, ctx.idempotency_key))
        ctx.emit("progress", {"done": len(seen)})

    agent = scripted(tool_call("note"), tool_call("note"), "done", tools=[note], session_id="s")
    await agent.send("go")
    assert [call[:2] for call in seen] == [("s", event.call_id) for event in await agent.logged("tool_use")]
    assert seen[0][2] != seen[1][2]
    assert (await agent.state()).custom == {"progress": '{"done":2}'}


def test_the_noop_sandbox_changes_nothing():
    command = Command(("ls",), Path("."))
    assert noop_sandbox().wrap(command) == command


async def test_an_abort_gives_each_call_one_result_and_a_late_one_is_only_logged():
    steer, running, release = SteerController(), threading.Semaphore(0), threading.Event()

    async def quick():
        return "quick"

    async def hang():
        await asyncio.to_thread(running.acquire)
        steer.abort()
        await forever()

    def late():
        running.release()
        release.wait(30)
        return "at last"

    calls = [tool_call(name) for name in ("quick", "hang", "late")]
    agent = scripted(calls, "next", tools=[quick, hang, late])
    assert (await agent.send("go", steer=steer)).stop_reason == "aborted"
    release.set()
    while not (diagnostics := await agent.logged("diagnostic")):
        await asyncio.sleep(0.001)
    await agent.send("again")
    assert "at last" in diagnostics[0].message
    assert [text.split(":")[0] for text in results(agent.model.requests[1])] == [
        "quick",
        "Outcome unknown",
        "Outcome unknown",
    ]


async def test_a_call_that_had_not_started_is_cancelled_not_unknown():
    steer = SteerController()

    async def hang():
        steer.abort()
        await forever()

    agent = scripted([tool_call("hang")] * 2, tools=[hang], max_parallel_tools=1)
    await agent.send("go", steer=steer)
    assert [event.status for event in await agent.logged("tool_result")] == ["unknown", "cancelled"]


async def test_a_tool_that_ignores_an_abort_is_left_behind(monkeypatch):
    monkeypatch.setattr(session_module, "CANCEL_GRACE_S", 0.01)
    steer, release = SteerController(), asyncio.Event()

    async def stubborn():
        steer.abort()
        try:
            await forever()
        except asyncio.CancelledError:
            await release.wait()

    agent = scripted(tool_call("stubborn"), tools=[stubborn])
    assert (await agent.send("go", steer=steer)).stop_reason == "aborted"
    release.set()
    while not await agent.logged("diagnostic"):
        await asyncio.sleep(0.001)
    assert [event.status for event in await agent.logged("tool_result")] == ["unknown"]
