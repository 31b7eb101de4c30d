"""What an agent's lifespan gives its tools, and when it closes."""

import asyncio
import threading
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
import pytest

from perdure.kernel import Agent, RefusedError, ToolContext, define_tool, fake_provider, tool_call
from perdure.kernel.interfaces import lifespan as lifespans
from tests.support.daemon import eventually


@pytest.fixture
def story():
    return []


@pytest.fixture
def lifespan(story):
    @asynccontextmanager
    async def lifespan():
        async with anyio.create_task_group():  # It refuses to be left in another task than it was entered in.
            story.append("opened")
            yield story
            story.append("closed")

    return lifespan


@define_tool
def note(ctx: ToolContext[list[str]], word: str) -> None:
    ctx.deps.append(word)


def agent_with(lifespan, tool, **input):
    model = fake_provider([tool_call(tool.name, **input), "Done."])
    return Agent(model, tools=[tool], lifespan=lifespan)


async def test_it_opens_once_for_nested_blocks_and_copies_and_again_for_a_later_one(lifespan, story):
    agent = agent_with(lifespan, note, word="used")
    with pytest.raises(RefusedError, match="async with agent"):
        await agent.send("Go.")
    assert await agent.history() == []

    async with agent:
        async with agent:
            pass
        await replace(agent, system="A copy.").send("Go.")
    async with agent:
        pass

    assert story == ["opened", "used", "closed", "opened", "closed"]
    assert "ctx" not in agent.model.requests[0].tools[0].parameters


@pytest.mark.parametrize("user", ["thread", "task"])
async def test_it_stays_open_under_work_that_outlives_the_block(lifespan, story, user, monkeypatch, caplog):
    monkeypatch.setattr(lifespans, "_CLOSE_WAIT_S", 0.01)
    gate = threading.Event()

    @define_tool(timeout_s=0.01)
    def thread(ctx: ToolContext) -> None:
        gate.wait(60)
        ctx.deps.append("used")

    @define_tool
    async def task(ctx: ToolContext) -> None:
        ctx.background.spawn("work", lambda: asyncio.to_thread(thread, ctx), "detached")

    async with agent_with(lifespan, {"thread": thread, "task": task}[user]) as agent:
        await agent.send("Go.")
    assert story == ["opened"] and "still in use" in caplog.text

    gate.set()
    await eventually(lambda: "closed" in story)
    assert story == ["opened", "used", "closed"]


@pytest.mark.parametrize("when", ["opening", "closing"])
async def test_its_error_reaches_the_caller_and_it_can_be_tried_again(when):
    @asynccontextmanager
    async def failing():
        if when == "closing":
            yield
        raise OSError(when)

    agent = Agent(fake_provider([]), lifespan=failing)
    for _ in range(2):
        with pytest.raises(OSError, match=when):
            async with agent:
                assert when == "closing"


async def test_one_that_never_yields_is_given_up(monkeypatch):
    monkeypatch.setattr(lifespans, "_OPEN_TIMEOUT_S", 0.01)

    @asynccontextmanager
    async def stuck():
        yield await asyncio.Event().wait()

    with pytest.raises(TimeoutError, match="did not yield"):
        await Agent(fake_provider([]), lifespan=stuck).__aenter__()


async def test_the_usual_mistakes_are_named():
    async def undecorated():
        yield

    with pytest.raises(TypeError, match="@asynccontextmanager"):
        Agent(fake_provider([]), lifespan=undecorated)
    with pytest.raises(TypeError, match="no arguments"):
        Agent(fake_provider([]), lifespan=asynccontextmanager(lambda app: undecorated()))
    with pytest.raises(TypeError, match="must return an async context manager"):
        await Agent(fake_provider([]), lifespan=lambda: "a pool").__aenter__()


async def test_one_that_fails_while_open_says_so_at_once_and_gives_no_call_its_value(story, caplog):
    lost = asyncio.Event()

    async def listen():
        await lost.wait()
        raise OSError("the line is down")

    @asynccontextmanager
    async def lifespan():
        async with asyncio.TaskGroup() as group:
            group.create_task(listen())
            yield story

    with pytest.raises(ExceptionGroup):
        async with agent_with(lifespan, note, word="used") as agent:
            lost.set()
            await eventually(lambda: "the line is down" in caplog.text)
            await agent.send("Go.")

    [result] = agent.model.requests[-1].messages[-1].tool_results
    assert story == [] and result.is_error and "lifespan has failed" in result.content
