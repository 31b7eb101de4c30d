"""Runs, turns, stop reasons, aborts and what a caller sees."""

import asyncio
import contextlib
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from perdure.kernel import (
    AbortError,
    AgentError,
    CheckpointConflictError,
    CodecError,
    Done,
    ImageBlock,
    MaxTurnsError,
    Message,
    ModelResponse,
    OpaqueBlock,
    ProviderError,
    RefusedError,
    SteerController,
    TextDelta,
    ThinkingBlock,
    ToolCall,
    ToolError,
    Usage,
    create_agent,
    fake_provider,
    memory_checkpointer,
    native_codec,
    policy,
    react_codec,
    text_block,
    tool_call,
)
from perdure.kernel.library import local_host as library
from tests.support.kernel import CheckedAgent, forever, results, scripted, texts


async def add(a: int, b: int) -> int:
    return a + b


class Stalling:
    """Says a few words, and then nothing."""

    id = "test:stalling"
    closed = False

    async def stream(self, request):
        try:
            yield TextDelta("Once upon ")
            await forever()
        finally:
            self.closed = True


async def test_a_run_yields_its_events_in_order():
    agent = scripted(["Let me add.", tool_call("add", a=1, b=2)], "It is 3.", tools=[add])
    events = await agent.events("1 + 2?")
    assert [event.type for event in events if event.type != "text_delta"] == [
        *("run_start", "message", "turn_start", "configured", "model_call_start", "model_call_end"),
        *("message", "tool_use", "tool_call_start", "tool_result", "turn_end"),
        *("turn_start", "model_call_start", "model_call_end", "message", "turn_end", "done"),
    ]
    assert [event.turn for event in events if event.type == "turn_start"] == [1, 2]
    assert [(e.text, e.offset) for e in events if e.type == "text_delta"][-3:] == [
        ("It ", 0),
        ("is ", 3),
        ("3.", 6),
    ]
    assert (events[-1].reason, events[-1].text) == ("stop", "It is 3.")


async def test_a_session_remembers_and_another_does_not():
    agent = scripted("a", "b", "c")
    await agent.send("one")
    result = await agent.send("two")
    await agent.send("three", session="other")
    assert [message.text for message in result.messages] == ["one", "a", "two", "b"]
    assert texts(agent.model.requests[2]) == ["three"]


async def test_a_step_takes_two_commits():
    class Counting(memory_checkpointer):
        commits = 0

        async def append(self, *arguments):
            self.commits += 1
            return await super().append(*arguments)

    async def commits_for(steps):
        calls = [tool_call("add", a=1, b=2)] * steps
        agent = scripted(*calls, "done", tools=[add], policy=policy(deny="rm*"), checkpointer=Counting())
        await agent.send("go")
        return agent.checkpointer.commits

    assert await commits_for(20) - await commits_for(10) == 2 * 10


async def test_a_step_reads_nothing_from_the_log():
    class Unreadable(memory_checkpointer):
        async def read(self, session, *arguments):
            assert not await self.head(session)
            return []

    model = fake_provider([tool_call("add", a=1, b=2)] * 5 + ["done"])
    assert (await create_agent(model, tools=[add], checkpointer=Unreadable()).send("go")).text == "done"


async def test_a_run_stops_after_fifty_turns():
    agent = CheckedAgent(fake_provider(lambda _: tool_call("add", a=1, b=1)), tools=[add])
    assert (await agent.send("go")).stop_reason == "max_turns"
    assert len(agent.model.requests) == 50
    agent.max_turns = 1
    with pytest.raises(MaxTurnsError):
        await agent.send("again", raises=True)


async def test_a_provider_error_ends_the_run_but_not_the_session():
    agent = scripted(ProviderError("no key", 401), ProviderError("still none", 401), "fine")
    result = await agent.send("go")
    assert (result.stop_reason, result.error) == ("error", "no key")
    assert [(event.kind, event.status) for event in await agent.logged("error")] == [("ProviderError", 401)]
    with pytest.raises(ProviderError, match="still none"):
        await agent.send("again", raises=True)
    assert (await agent.send("once more")).text == "fine"


async def test_a_stray_cancellation_in_the_model_is_an_error_of_the_run():
    async def reply(_):
        raise asyncio.CancelledError

    agent = scripted(reply, "fine")
    assert (await agent.send("go")).stop_reason == "error"
    assert (await agent.send("again")).text == "fine"


def test_every_error_is_an_agent_error():
    errors = (ProviderError, ToolError, CodecError, MaxTurnsError, AbortError, CheckpointConflictError)
    assert all(issubclass(error, AgentError) for error in errors)


async def test_usage_adds_up_over_a_run():
    first = ModelResponse(Message.assistant(tool_call("add", a=1, b=2)), Usage(10, 1, 2, 3))
    agent = scripted(first, ModelResponse(Message.assistant("3"), Usage(20, 2, 4, 6, 0.5)), tools=[add])
    assert (await agent.send("go")).usage == Usage(30, 3, 6, 9, 0.5)


async def test_blocks_keep_their_order_and_signatures():
    blocks = (ThinkingBlock("hm", "sig", "p"), text_block("a"), OpaqueBlock("p", "x"), text_block("b"))
    question = [text_block("What is this?"), ImageBlock("image/png", b"\x89")]
    agent = scripted(list(blocks), "ok")
    assert "thinking_delta" in [event.type for event in await agent.events(question)]
    await agent.send("more")
    assert [message.content for message in agent.model.requests[1].messages[:2]] == [tuple(question), blocks]


async def test_call_ids_are_unique_though_the_model_repeats_one():
    same = ToolCall("add", '{"a":1,"b":2}', "call_0")
    agent = scripted([same, same], same, "done", tools=[add])
    await agent.send("go")
    assert len({event.call_id for event in await agent.logged("tool_result")}) == 3


async def test_abort_stops_a_stream_at_once_and_keeps_its_text():
    agent, steer = CheckedAgent(Stalling()), SteerController()
    async for event in agent.run("A story", steer=steer):
        if isinstance(event, TextDelta):
            steer.abort()
    assert (event.reason, event.text, agent.model.closed) == ("aborted", "Once upon ", True)
    assert (await agent.logged("message"))[-1].interrupted


async def test_an_aborted_send_can_raise():
    steer = SteerController()
    steer.abort()
    with pytest.raises(AbortError):
        await CheckedAgent(Stalling()).send("go", steer=steer, raises=True)


async def test_leaving_the_iterator_aborts_the_run():
    agent = CheckedAgent(Stalling())
    async with contextlib.aclosing(agent.run("go")) as events:
        async for event in events:
            if isinstance(event, TextDelta):
                break
    assert [done.reason for done in await agent.logged("done")] == ["aborted"]


async def test_cancelling_the_caller_aborts_the_run():
    called = asyncio.Event()

    async def stall(_):
        called.set()
        await forever()

    agent = scripted(stall, "next")
    sending = asyncio.create_task(agent.send("go"))
    await called.wait()
    sending.cancel()
    await asyncio.wait([sending])
    assert (await agent.send("again")).text == "next"
    assert [done.reason for done in await agent.logged("done")] == ["aborted", "stop"]


async def test_callers_of_one_session_take_turns():
    agent = scripted("a", "b", "c")
    replies = await asyncio.gather(*(agent.send(text) for text in "123"))
    assert [reply.text for reply in replies] == ["a", "b", "c"]
    assert texts(agent.model.requests[-1]) == ["1", "a", "2", "b", "3"]


async def test_a_tool_that_sends_to_its_own_session_is_refused_rather_than_left_hanging():
    async def recurse() -> str:
        return (await agent.send("inner")).text

    agent = scripted(tool_call("recurse"), "done", tools=[recurse])
    await agent.send("go")
    assert "cannot wait for itself" in results(agent.model.requests[1])[0]


async def test_a_slow_caller_still_gets_every_stored_event(monkeypatch):
    monkeypatch.setattr(library, "_FEED_EVENTS_MAX", 8)
    agent = scripted(*[tool_call("add", a=1, b=2)] * 10, "done", tools=[add])
    seqs = []
    async for event in agent.run("go"):
        while not await agent.logged("done"):
            await asyncio.sleep(0)
        seqs += [event.seq] if hasattr(event, "seq") else []
    assert isinstance(event, Done) and seqs == list(range(1, event.seq + 1))


def test_an_agent_works_in_one_event_loop_after_another():
    agent = scripted("a", "b")
    assert [asyncio.run(agent.send(text)).text for text in "12"] == ["a", "b"]


@pytest.mark.parametrize("input", ["", " \n", Message.assistant("hi"), [tool_call("add")]])
async def test_bad_input_is_refused_and_not_logged(input):
    agent = scripted()
    with pytest.raises(RefusedError):
        await agent.send(input)
    assert not await agent.history()


def test_a_mistake_in_an_agent_shows_when_it_is_made():
    with pytest.raises(TypeError, match="ModelProvider"):
        create_agent("gpt-5")
    with pytest.raises(ValueError, match="two tools are named 'add'"):
        scripted(tools=[add, add])
    with pytest.raises(TypeError, match="is not a tool"):
        scripted(tools=["add"])


async def test_a_fake_provider_says_when_its_script_has_run_out():
    assert "no reply left" in (await scripted().send("go")).error


# Output that cannot be used


@pytest.mark.parametrize("finish_reason", ["length", "stop"])
async def test_a_cut_off_call_never_runs_and_repairs_are_bounded(finish_reason):
    cut = ModelResponse(Message.assistant(ToolCall("add", '{"a":1,"b":"half')), finish_reason=finish_reason)
    agent = CheckedAgent(fake_provider(lambda _: cut), tools=[add])
    assert (await agent.send("go")).stop_reason == "error"
    assert len(agent.model.requests) == 3
    assert "cut off" in texts(agent.model.requests[1])[-1]
    assert not await agent.logged("tool_call_start")


async def test_a_call_written_as_text_is_asked_for_again_and_never_shown_or_run():
    markup = '<tool_call>{"name":"add","arguments":{"a":1,"b":2}}</tool_call>'
    agent = CheckedAgent(fake_provider(lambda _: markup), tools=[add])
    events = await agent.events("go")
    assert [event.kind for event in events if event.type == "error"] == ["CodecError"]
    assert not [event for event in events if event.type in ("tool_call_start", "text_delta")]
    assert len(agent.model.requests) == 1 + agent.max_repairs
    assert "written as plain text" in texts(agent.model.requests[1])[-1]


async def test_a_call_written_as_text_runs_if_the_codec_says_so_but_a_quoted_one_does_not():
    markup = '<tool_call>{"name":"add","arguments":{"a":1,"b":2}}</tool_call>'
    agent = scripted(markup, f"I wrote `{markup}`", tools=[add], codec=native_codec(text_calls=True))
    assert (await agent.send("go")).text == f"I wrote `{markup}`"
    assert [result.content for result in await agent.logged("tool_result")] == ["3"]


async def test_a_react_model_cannot_invent_its_observation():
    agent = scripted(
        'Thought: add\nAction: add\nAction Input: {"a": 1, "b": 2}\nObservation: 99\nFinal Answer: 99',
        'Action: add\nAction Input: ```json\n{"a": 3, "b": 4}\n```',
        "Final Answer: 7",
        tools=[add],
        codec=react_codec(),
    )
    events = await agent.events("go")
    assert [event.content for event in events if event.type == "tool_result"] == ["3", "7"]
    assert "".join(event.text for event in events if event.type == "text_delta").strip() == "7"
    assert "99" not in " ".join(texts(agent.model.requests[-1]))


async def test_a_server_that_reads_only_part_of_the_prompt_raises_a_warning():
    agent = scripted(ModelResponse(Message.assistant("ok"), Usage(2_050, 1)))
    await agent.send("word " * 12_000)
    assert [(e.code, e.level) for e in await agent.logged("diagnostic")] == [("context_truncated", "warning")]


# Structured output


class City(BaseModel):
    name: str
    people: int


async def test_a_typed_answer_is_validated_and_repaired():
    agent = scripted('{"name": "Oslo"}', 'Here:\n```json\n{"name": "Oslo", "people": 7}\n```', output=City)
    assert (await agent.send("Which?")).output == City(name="Oslo", people=7)
    assert '"people"' in agent.model.requests[0].system
    assert "people: Field required" in texts(agent.model.requests[1])[-1]


async def test_one_run_can_have_an_output_type_of_its_own():
    @dataclass
    class Point:
        x: int

    agent = scripted('[{"x": 1}]', "plain")
    assert (await agent.send("Points?", output=list[Point])).output == [Point(1)]
    assert (await agent.send("And now?")).output is None


async def test_an_answer_that_never_fits_ends_the_run_with_an_error():
    result = await CheckedAgent(fake_provider(lambda _: "Oslo"), output=City).send("Which?")
    assert (result.stop_reason, result.output) == ("error", None)
