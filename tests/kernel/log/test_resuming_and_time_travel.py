"""The log under an agent: resuming, stores, snapshots and time travel."""

import asyncio
import pickle
from random import Random

import pytest

from perdure.kernel import (
    Approval,
    CheckpointConflictError,
    Custom,
    InvalidLogError,
    Message,
    Middleware,
    ProviderError,
    RefusedError,
    SteerController,
    ToolContext,
    UnknownEvent,
    define_tool,
    events as e,
    fake_provider,
    fold_events,
    legacy_store_adapter,
    memory_checkpointer,
    memory_store,
    policy,
    store_events,
    tool_call,
)
from perdure.kernel.log import journal
from perdure.kernel.log.snapshots import _fold_version, load_state
from tests.support.kernel import CheckedAgent, crashed_after, forever, results, scripted, texts


@define_tool(retry_safe=True)
async def lookup(n: int) -> str:
    for _ in range(n):  # So that parallel calls end out of order.
        await asyncio.sleep(0)
    return f"found {n} " * 20


@define_tool(retry_safe=True)
async def survey(n: int, ctx: ToolContext) -> str:
    return await ctx.ask(f"Question {n}?")


class Reminding(Middleware):
    async def before_model(self, ctx):
        if ctx.turn == 2 and ctx.messages[-1].text != "Hurry.":  # A hook may run again after a crash.
            ctx.remind("Hurry.")


def random_agent(seed, **parts):
    """An agent whose model, people and tools are functions of what they are given."""

    def reply(request):
        random = Random(f"{seed} {request.messages}")
        names = random.choices(["lookup", "lookup", "gated", "survey", "missing"], k=random.randint(0, 3))
        calls = [tool_call(name, n=random.randint(0, 5)) for name in names]
        return [random.choice(["", "Hm.", "Let me see."]), *calls]  # An empty reply needs a repair.

    async def approve(request):
        n = request.input["n"]
        return Approval(n > 1, "too small", {"n": 9} if n == 2 else None)

    async def answer(request):
        return request.prompt.upper()

    return CheckedAgent(
        fake_provider(reply, context_window=Random(seed).choice([900, None])),
        tools=[lookup, survey, _gated],
        middleware=[Reminding()],
        policy=policy(ask="gated"),
        approval_handler=approve,
        input_handler=answer,
        max_turns=3,
        session_id="s",
        **parts,
    )


_gated = define_tool(lookup.function, name="gated", retry_safe=True)


@pytest.mark.parametrize("seed", range(12))
async def test_a_run_resumed_from_any_prefix_sends_the_same_requests(seed):
    unbroken, steer = random_agent(seed), SteerController()
    await unbroken.send("first")
    steer.follow_up("and then")
    expected = await unbroken.send("second", steer=steer)
    log, requests = await unbroken.history(), unbroken.model.requests
    _, second = [e.seq for e in log if e.type == "message" and e.origin == "user"]
    for cut in range(2, len(log) + 1):
        if cut in (second - 1, second):
            continue  # The input and its follow-up share a commit with the start of their run.
        prefix = memory_checkpointer()
        await prefix.append("s", log[:cut])
        resumed = random_agent(seed, checkpointer=prefix)
        result = await resumed.resume()
        if cut < second:
            steer.follow_up("and then")
            result = await resumed.send("second", steer=steer)
        answered = sum(e.type == "repair" or getattr(e, "origin", "") == "model" for e in log[:cut])
        assert resumed.model.requests == requests[answered:], f"cut after {log[cut - 1]}"
        assert (result.messages, result.stop_reason) == (expected.messages, expected.stop_reason)


async def test_resume_returns_the_last_result_if_the_run_had_ended():
    agent = scripted("hi")
    with pytest.raises(RefusedError, match="no run to resume"):
        await agent.resume()
    assert await agent.send("go") == await agent.resume()


async def test_new_input_joins_an_interrupted_run():
    first = scripted(tool_call("lookup", n=1), ".", tools=[lookup])
    await first.send("go")
    second = scripted("both", tools=[lookup], **await crashed_after(first, "tool_use"))
    assert (await second.send("also")).text == "both"
    assert (texts(second.model.requests[0]), len(results(second.model.requests[0]))) == (["go", "also"], 1)


async def test_a_log_that_cannot_be_written_stops_the_run_before_its_tool():
    class Full(memory_checkpointer):
        async def append(self, session, events, expected_head=None):
            if any(event.type == "tool_call_start" for event in events):
                raise OSError("disk full")
            return await super().append(session, events, expected_head)

    ran = []
    tool = define_tool(lambda: ran.append(1), name="pay")
    with pytest.raises(OSError, match="disk full"):
        await scripted(tool_call("pay"), tools=[tool], checkpointer=Full()).send("go")
    assert not ran


async def test_of_two_processes_that_run_one_session_the_slower_is_stopped():
    async def overtaken(_):
        await scripted("theirs", checkpointer=slow.checkpointer, session_id=slow.session_id).resume()
        return "ours"

    slow = scripted(overtaken)
    with pytest.raises(CheckpointConflictError):
        await slow.send("go")
    assert [done.text for done in await slow.logged("done")] == ["theirs"]


@pytest.mark.parametrize("informational", [True, False])
async def test_an_event_from_a_newer_version_stops_a_session_only_if_it_matters(informational):
    agent = scripted("a", "b")
    await agent.send("one")
    await agent.checkpointer.append(agent.session_id, [UnknownEvent(informational)])
    if informational:
        assert (await agent.send("two")).text == "b"
    else:
        with pytest.raises(RefusedError, match="newer perdure"):
            await agent.send("two")
        assert len((await agent.state()).view.messages) == 2


def test_stored_events_are_numbered_and_dated_copies():
    events = [Custom("a"), Custom("b", time=5.0)]
    first, second = store_events(events, after_seq=7)
    assert (first.seq, second.seq, second.time, events[0].seq) == (8, 9, 5.0, 0) and first.time


# Stores


async def test_a_store_carries_a_conversation_to_another_agent():
    store = memory_store()
    first = scripted(tool_call("lookup", n=0), "a", tools=[lookup], store=store, session_id="s")
    said = (await first.send("one")).messages
    second = scripted("b", checkpointer=legacy_store_adapter(store), session_id="s")
    result = await second.send("two")
    assert second.model.requests[0].messages == (*said, Message.user("two"))
    assert (await store.load("s"), await store.load("other")) == (list(result.messages), None)


async def test_calls_after_a_loaded_conversation_get_ids_of_their_own():
    store = memory_store()
    for _ in range(2):
        agent = scripted(tool_call("lookup", n=0), ".", tools=[lookup], store=store, session_id="s")
        result = await agent.send("go")
    assert len({call.id for message in result.messages for call in message.tool_calls}) == 2


# Snapshots


async def long_session(monkeypatch):
    monkeypatch.setattr(journal, "_SNAPSHOT_EVENTS_MIN", 20)
    monkeypatch.setattr(journal, "_SNAPSHOT_BYTES_PER_EVENT", 10_000)
    agent = scripted(*[tool_call("lookup", n=0)] * 20, "done", tools=[lookup], session_id="s")
    await agent.send("go")
    return agent


async def test_a_long_session_opens_from_its_snapshot(monkeypatch):
    agent = await long_session(monkeypatch)
    log = await agent.history()
    state, folded = await load_state(agent.checkpointer, "s")
    assert state == fold_events(log) and folded < 30 < len(log)
    assert await agent.state(10) == fold_events(log, up_to=10)


async def test_a_compaction_is_followed_by_a_snapshot(monkeypatch):
    monkeypatch.setattr(journal, "_SNAPSHOT_EVENTS_MIN", 5)
    monkeypatch.setattr(journal, "_SNAPSHOT_BYTES_PER_EVENT", 1)  # No second one falls due.
    read = define_tool(lambda: "word " * 100, name="read")
    agent = scripted(*[tool_call("read")] * 20, "done", tools=[read], session_id="s")
    agent.model.context_window = 2_000
    await agent.send("go")
    log = await agent.history()
    state, folded = await load_state(agent.log, "s")
    assert state == fold_events(log)
    assert folded <= len(log) - max(event.seq for event in log if event.type == "compaction")


@pytest.mark.parametrize("data", [b"junk", pickle.dumps(print), pickle.dumps(Message.user("x"))])
async def test_a_snapshot_that_is_not_a_state_is_ignored(monkeypatch, data):
    agent = await long_session(monkeypatch)
    await agent.checkpointer.save_snapshot("s", _fold_version(), 1, data)
    assert await agent.state() == fold_events(await agent.history())


# Time travel


async def test_a_fork_starts_idle_repeats_nothing_and_outlives_its_source():
    runs = []
    pay = define_tool(lambda: runs.append(1), name="pay")
    agent = scripted(tool_call("pay"), "paid", "in the fork", tools=[pay])
    await agent.send("go")
    [start] = await agent.logged("tool_call_start")
    fork = await agent.fork(start.seq)
    await agent.checkpointer.delete(agent.session_id)
    assert (await agent.state(session=fork)).idle
    await agent.send("what happened?", session=fork)
    assert runs == [1] and results(agent.model.requests[-1])[0].startswith("Outcome unknown")


async def test_a_fork_or_a_rewind_at_any_event_leaves_a_sound_conversation():
    agent = random_agent(3)
    await agent.send("go")
    log, agent.model = list(await agent.history()), fake_provider(lambda _: "ok")
    for event in log:
        fork = await agent.fork(event.seq)
        await agent.rewind(event.seq)
        assert (await agent.state()).idle and (await agent.state(session=fork)).idle
        await agent.send("on", session=fork)
        await agent.send("on")
        forked, rewound = agent.model.requests[-2:]
        assert (texts(forked), len(results(forked))) == (texts(rewound), len(results(rewound)))
    assert (await agent.history())[: len(log)] == log


async def test_a_rewind_adds_an_event_and_can_itself_be_undone():
    agent = scripted("a", "b", "c", "d")
    await agent.send("one")
    await agent.send("two")
    first, second = await agent.logged("done")
    await agent.rewind(first.seq)
    await agent.send("three")
    await agent.rewind(second.seq)
    await agent.send("four")
    assert texts(agent.model.requests[2]) == ["one", "a", "three"]
    assert texts(agent.model.requests[3]) == ["one", "a", "two", "b", "four"]


async def test_time_travel_refuses_what_it_cannot_do():
    agent, steer = scripted("a", forever), SteerController()
    await agent.send("one")
    with pytest.raises(RefusedError, match="has events 1 to"):
        await agent.fork(999)
    with pytest.raises(RefusedError, match="already exists"):
        await agent.fork(1, into=agent.session_id)
    with pytest.raises(RefusedError, match="no session"):
        await agent.rewind(1, session="other")
    async for event in agent.run("two", steer=steer):
        if event.type == "model_call_start":
            with pytest.raises(RefusedError, match="wait or cancel"):
                await agent.rewind(1)
            steer.abort()


async def test_hiding_a_poisoned_event_lets_a_session_go_on():
    def picky(request):
        return ProviderError("rejected", 400) if "poison" in "".join(texts(request)) else "fine"

    agent = CheckedAgent(fake_provider(picky))
    await agent.send("poison")
    assert (await agent.send("hello")).stop_reason == "error"
    await agent.hide((await agent.logged("message"))[0].seq)
    assert (await agent.send("hello")).text == "fine"


def test_messages_put_together_by_hand_fold_and_an_event_out_of_place_is_named():
    messages = (Message.user("Hi."), Message.assistant("Hello."))
    state = fold_events(map(e.MessageEvent, messages))
    assert (state.view.messages, [entry.origin for entry in state.view.entries]) == (
        messages,
        ["user", "model"],
    )
    with pytest.raises(InvalidLogError, match="event 1 belongs in a run"):
        fold_events([e.TurnStart(1)])
    with pytest.raises(InvalidLogError, match=r"event 1 \(tool_result\) names 'c1', which is not open"):
        fold_events([e.ToolResult("c1", "read", "")])
    with pytest.raises(TypeError, match="takes events, such as MessageEvent"):
        fold_events(messages)


async def test_a_source_that_is_deleted_as_it_is_forked_leaves_no_fork(monkeypatch):
    log = memory_checkpointer()
    agent = scripted("hello", checkpointer=log)
    await agent.send("hi")
    read = log.read

    async def read_too_late(session, *arguments, **options):
        await log.delete(session)
        return await read(session, *arguments, **options)

    monkeypatch.setattr(log, "read", read_too_late)
    with pytest.raises(RefusedError, match="deleted as it was forked"):
        await agent.fork(2, into="fork")
    assert await log.head("fork") == 0
