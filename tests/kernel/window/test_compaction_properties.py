"""What holds for every pass and compactor, over random conversations."""

import asyncio

import pytest
from hypothesis import Phase, given, settings, strategies as st

from perdure.kernel import (
    ContextEngine,
    ContextPlan,
    Message,
    ProviderError,
    ToolCall,
    ToolResultBlock,
    create_agent,
    default_compactor,
    fake_provider,
    llm_compactor,
    memory_checkpointer,
    memory_spill_store,
    micro_pass,
    reactive_trim,
    run_pipeline,
    snip_pass,
    split_turns,
    token_budget_compactor,
    tool_call,
    tool_result_budget_pass,
)
from tests.support.conversations import GOAL, assert_paired, request_tokens, work

SIZES = st.sampled_from([0, 30, 400, 1_500, 12_000])
BATCHES = st.lists(SIZES, min_size=1, max_size=4)
WINDOW = 2_000


@st.composite
def conversations(draw):
    messages = [Message.user(GOAL)]
    for turn, step in enumerate(
        draw(st.lists(st.sampled_from(["user", "assistant"]) | BATCHES, max_size=30))
    ):
        if isinstance(step, str):
            messages.append(Message(step, "text " * (turn + 1)))
            continue
        results = [ToolResultBlock(f"{turn}.{n}", "x" * chars) for n, chars in enumerate(step)]
        messages.append(Message.assistant(*(ToolCall("work", id=result.call_id) for result in results)))
        messages += [Message("tool", (result,)) for result in results]
    return messages


@given(conversations(), st.integers(0, 12), st.randoms(use_true_random=False))
def test_every_pass_leaves_each_call_with_its_result(messages, limit, random):
    passes = [
        snip_pass(2 * limit, limit),
        micro_pass(limit),
        tool_result_budget_pass(memory_spill_store(), 500 * limit),
        lambda messages: reactive_trim(messages, limit),
    ]
    random.shuffle(passes)
    for kept in [*(step(messages) for step in passes), run_pipeline(passes, messages)]:
        assert_paired(kept)
        assert kept[0].text == GOAL
    turns = split_turns(messages)
    assert [message for turn in turns for message in turn] == messages
    for turn in turns:
        assert_paired(turn)


async def plan(request):
    ids = [segment.id for segment in request.segments]
    return ContextPlan(ids[1::4], dict.fromkeys(ids[2::5], "A step."), f"{len(ids)} segments")


def summariser():
    return fake_provider(lambda request: f"{len(request.messages[0].text)} characters of work.")


COMPACTORS = {
    "engine": ContextEngine,
    "engine with a planner": lambda: ContextEngine(planner=plan),
    "engine with a failing planner": lambda: ContextEngine(planner=fake_provider([])),
    "engine with an archiver": lambda: ContextEngine(archiver=memory_spill_store()),
    "passes": lambda: default_compactor(
        [tool_result_budget_pass(None, 2_000), snip_pass(8, 4), micro_pass()]
    ),
    "token budget": lambda: token_budget_compactor(1_000),
    "summaries": lambda: llm_compactor(summariser()),
    "failing summaries": lambda: llm_compactor(fake_provider([])),
}


def scripted_agent(compactor, script, log, real_window=None):
    """The model's replies depend on the log alone, so that a resumed agent gets the same ones."""

    async def reply(request):
        events = await log.read("s")
        step = sum(event.type == "message" and event.origin == "model" for event in events)
        sent.append((step, request))
        if real_window and request_tokens(request) > real_window:
            raise ProviderError("too long", 400, fault="overflow")
        sizes = script[step] if step < len(script) else []
        return [tool_call("work", step=step, chars=chars) for chars in sizes] or "done"

    sent = []
    model = fake_provider(reply, context_window=WINDOW)
    return create_agent(model, tools=[work], compactor=compactor, checkpointer=log, session_id="s"), sent


@pytest.mark.parametrize("name", COMPACTORS)
@settings(max_examples=10)
@given(st.lists(BATCHES | st.just([]), min_size=10, max_size=30))
def test_every_compactor_sends_each_call_with_its_result_within_the_window(name, script):
    async def run():
        agent, sent = scripted_agent(COMPACTORS[name](), script, memory_checkpointer())
        for number in range(script.count([]) + 1):
            await agent.send(f"Request {number}", raises=True)
            if number % 3 == 2:
                await agent.compact()
        return sent

    for _, request in asyncio.run(run()):
        assert_paired(request.messages)
        assert request.messages[0].role == "user"
        assert request_tokens(request) <= WINDOW
        assert name == "token budget" or request.messages[0].text == "Request 0"


@pytest.mark.parametrize(("name", "real_window"), [*((name, None) for name in COMPACTORS), ("engine", 1_000)])
@settings(max_examples=2, phases=[Phase.generate])  # Shrinking would take minutes.
@given(st.lists(st.lists(SIZES, max_size=2), min_size=7, max_size=9))
def test_a_run_resumed_from_any_prefix_sends_the_same_requests(name, real_window, extras):
    script = [[500, *extra] for extra in [*extras, [12_000], [1_500]]]

    async def run():
        compactor = COMPACTORS[name]()
        unbroken, expected = scripted_agent(compactor, script, memory_checkpointer(), real_window)
        await unbroken.send(GOAL, raises=True)
        events = await unbroken.history()
        assert any(event.type == "compaction" for event in events)
        for length in range(2, len(events)):
            log = memory_checkpointer()
            await log.append("s", events[:length])
            resumed, sent = scripted_agent(compactor, script, log, real_window)
            assert (await resumed.resume()).text == "done"
            assert sent == expected[len(expected) - len(sent) :], f"resumed after {events[length - 1]}"
            assert (await resumed.state()).view.entries[-1].message.text == "done"

    asyncio.run(run())


async def test_a_logged_summary_is_not_paid_for_again():
    script = [[1_500]] * 12
    unbroken, _ = scripted_agent(llm_compactor(summariser()), script, memory_checkpointer())
    await unbroken.send(GOAL)
    events = await unbroken.history()
    paid = [event for event in events if event.type == "compaction" and event.usage.output_tokens]
    assert len(paid) > 1
    for done, event in enumerate(paid, 1):
        log, model = memory_checkpointer(), summariser()
        await log.append("s", events[: event.seq])
        await scripted_agent(llm_compactor(model), script, log)[0].resume()
        assert len(model.requests) == len(paid) - done
