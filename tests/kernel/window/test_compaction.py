"""Compactors in a running agent."""

import asyncio

import pytest

from perdure.kernel import (
    ContextEngine,
    ContextOverflowError,
    Message,
    ProviderError,
    SteerController,
    compaction,
    default_compactor,
    estimate_tokens,
    fake_provider,
    llm_compactor,
    reactive_compaction,
    token_budget_compactor,
)
from tests.support.conversations import GOAL, assert_paired, codes, events_of, request_tokens, worker, working


class Compactor:
    def __init__(self, function):
        self.function = function

    async def compact(self, messages, ctx):
        return self.function(messages) if len(messages) > 4 else messages


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda messages: messages[:-1], "kept call call00002 without its result"),
        (lambda messages: messages[-1:], "kept the result of call00002 without its call"),
        (lambda messages: [*messages[:-1], Message.user("hi"), messages[-1]], "without its result"),
        (lambda messages: [], "left no message"),
        (lambda messages: None, "must return a sequence of Message"),
        (lambda messages: ["summary"], "must return a sequence of Message"),
    ],
)
async def test_a_compactor_that_breaks_the_conversation_gets_an_error_and_changes_nothing(function, words):
    agent = worker(3, compactor=Compactor(function))
    assert words in (await agent.send(GOAL)).error
    assert not await events_of(agent, "compaction")

    agent.compactor = None
    assert (await agent.send("Go on.")).text == "done"


async def test_only_the_change_is_logged():
    keep_ends = Compactor(lambda messages: [messages[0], Message.user("(gap)"), *messages[-2:]])
    agent = worker(2, compactor=None, middleware=[compaction(keep_ends)])
    await agent.send(GOAL)
    [event] = await events_of(agent, "compaction")
    [splice] = event.splices
    assert (splice.start, splice.end, [entry.message.text for entry in splice.entries]) == (1, 3, ["(gap)"])


async def test_the_engine_works_inside_a_compactor_of_your_own():
    class Wrapper:
        async def compact(self, messages, ctx):
            return await ContextEngine().compact(messages, ctx)

    agent = worker(90, compactor=Wrapper())
    await agent.send(GOAL, raises=True)
    assert max(map(request_tokens, agent.model.requests)) <= 8_000 * 0.65
    assert [spec.name for spec in agent.model.requests[-1].tools] == ["work", "read_spilled"]


async def test_the_default_compactor_bounds_a_long_tool_loop():
    agent = worker(100, compactor=default_compactor())
    await agent.send(GOAL, raises=True)
    last = agent.model.requests[-1].messages
    assert max(len(request.messages) for request in agent.model.requests) <= 50
    assert last[0].text == GOAL
    assert sum("xxx" in result.content for message in last for result in message.tool_results) == 3


@pytest.mark.parametrize("budget", range(500, 900, 100))
async def test_a_budget_that_falls_inside_a_batch_of_calls_cuts_between_batches(budget):
    agent = worker(6, batch=3, compactor=token_budget_compactor(budget))
    await agent.send(GOAL, raises=True)
    for request in agent.model.requests:
        assert_paired(request.messages)
        assert estimate_tokens(request.messages) <= budget


async def test_a_steer_sent_while_the_summary_is_written_stays_and_so_do_the_original_events():
    steer = SteerController()

    async def summarise(request):
        steer.steer("Also back it up.")
        await asyncio.sleep(0)
        return "Two batches passed."

    compactor = llm_compactor(fake_provider([summarise]), threshold_tokens=1_000, keep_turns=1)
    agent = worker(3, batch=3, compactor=compactor)
    await agent.send(GOAL, steer=steer, raises=True)

    last = agent.model.requests[-1].messages
    assert_paired(last)
    assert [message.role for message in last] == ["user", "user", "assistant", "tool", "tool", "tool", "user"]
    assert last[1].text.endswith("Two batches passed.")
    assert last[-1].text == "Also back it up."
    [event], results = await events_of(agent, "compaction"), await events_of(agent, "tool_result")
    assert (event.first_seq, event.last_seq) == ((await events_of(agent, "message"))[1].seq, results[5].seq)
    assert [len(result.content) for result in results] == [400] * 9


async def test_the_llm_compactor_keeps_three_turns_and_passes_on_instructions():
    summariser = fake_provider(["Seven steps passed."])
    agent = worker(9, compactor=llm_compactor(summariser, instructions="Name each table."))
    await agent.send(GOAL)
    await agent.compact("Be brief.")

    assert "Name each table.\nBe brief." in summariser.requests[0].system
    roles = [message.role for message in (await agent.state()).view.messages]
    assert roles == ["user", "user", "assistant", "tool", "assistant", "tool", "assistant"]


async def test_an_event_hidden_while_a_summary_is_written_is_not_in_the_summary():
    async def first_summary(request):
        await agent.hide((await events_of(agent, "tool_result"))[0].seq)
        return "It said: result 1"

    summariser = fake_provider([first_summary, "Steps passed."])
    agent = worker(9, compactor=llm_compactor(summariser))
    await agent.send(GOAL)
    await agent.compact()

    assert "result 1" not in repr((await agent.state()).view.messages) + repr(summariser.requests[1])
    assert [bool(event.usage.output_tokens) for event in await events_of(agent, "compaction")] == [True, True]


async def test_a_huge_result_is_spilled_first_and_useless_summaries_stop_after_two_and_are_counted():
    echo = fake_provider(lambda request: request.messages[0].text * 2, context_window=8_000)
    compactor = llm_compactor(echo)
    agent = worker(120, chars=80_000, compactor=compactor)
    result = await agent.send(GOAL, raises=True)

    assert max(map(request_tokens, agent.model.requests + echo.requests)) <= 8_000
    assert len(echo.requests) == 2
    assert await codes(agent) == ["summary_failed", "summaries_stopped"]
    called = sum(event.usage.total_tokens for event in await events_of(agent, "model_call_end"))
    assert result.usage.total_tokens - called > sum(map(request_tokens, echo.requests))

    restarted = worker(200, compactor=compactor, checkpointer=agent.checkpointer, session_id=agent.session_id)
    await restarted.send("Go on.", raises=True)
    assert len(echo.requests) == 2
    await restarted.send(GOAL, session="another", raises=True)
    assert len(echo.requests) == 4
    with pytest.raises(ContextOverflowError):
        await restarted.send("word " * 20_000, raises=True)
    assert len(echo.requests) == 4


async def test_summaries_count_against_the_budget():
    agent = worker(45, compactor=llm_compactor(fake_provider(lambda _: "Steps passed.")))
    await agent.send(GOAL)
    [event] = await events_of(agent, "compaction")
    before, after = await agent.state(event.seq - 1), await agent.state(event.seq)
    assert after.usage.total_tokens - before.usage.total_tokens == event.usage.total_tokens > 4_000


async def test_a_summary_that_works_clears_the_count_of_failures():
    down = ProviderError("down", 500)
    summariser = fake_provider([down, "One.", down, "Two.", "Three.", "Four."])
    agent = worker(125, compactor=llm_compactor(summariser))
    await agent.send(GOAL, raises=True)
    assert await codes(agent) == ["summary_failed", "summary_failed"]
    assert len(summariser.requests) == 5


async def test_reactive_compaction_trims_after_an_overflow_and_retries_once():
    overflow = ProviderError("too long", 400, fault="overflow")
    agent = worker(0, compactor=None, middleware=[reactive_compaction()])
    agent.model = fake_provider([*[working(9)] * 8, overflow, "done", overflow, overflow, "unused"])
    assert (await agent.send(GOAL)).text == "done"
    assert [len(request.messages) for request in agent.model.requests[-2:]] == [17, 6]
    assert [event.reason for event in await events_of(agent, "compaction")] == ["overflow"]

    with pytest.raises(ContextOverflowError):
        await agent.send("More.", raises=True)
    assert len(agent.model.requests) == 12


async def test_a_request_with_no_compactor_says_so():
    agent = worker(1, compactor=None)
    await agent.send(GOAL)
    await agent.compact()
    assert await codes(agent) == ["compaction_failed"]
