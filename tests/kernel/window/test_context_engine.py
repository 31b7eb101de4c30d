"""The context engine, as an agent's user meets it."""

import asyncio
import json
import threading
from itertools import pairwise

import pytest

from perdure.kernel import (
    ContextEngine,
    ContextOverflowError,
    ContextPlan,
    Message,
    Middleware,
    ProviderError,
    create_agent,
    create_context_engine,
    estimate_tokens,
    fake_provider,
    memory_checkpointer,
    project_context,
    tool_call,
)
from tests.support.conversations import GOAL, assert_paired, codes, events_of, request_tokens, worker, working


def stored_chars(events):
    return sum(len(repr(event)) for event in events)


async def test_two_thousand_tool_turns_fit_a_small_window_keep_the_goal_and_grow_the_log_linearly():
    agent = worker(2_000)
    result = await agent.send(GOAL, raises=True)

    requests = agent.model.requests
    assert (result.text, len(requests)) == ("done", 2_001)
    assert max(map(request_tokens, requests)) <= 8_000 * 0.65
    assert requests[-1].messages[0] == Message.user(GOAL)
    extending = sum(
        (new.system, new.tools, new.messages[: len(old.messages)]) == (old.system, old.tools, old.messages)
        for old, new in pairwise(requests)
    )
    assert extending >= 0.9 * 2_000
    log = await agent.history()
    quarter = len(log) // 4
    assert stored_chars(log[-quarter:]) < 1.05 * stored_chars(log[quarter : 2 * quarter])
    compactions = await events_of(agent, "compaction")
    assert extending == 2_000 - len(compactions)
    assert all(event.tokens_after <= 8_000 * 0.35 < event.tokens_before for event in compactions)
    assert GOAL not in repr(compactions)


async def test_a_long_history_is_neither_stored_nor_read_again_by_later_steps():
    class CountingLog(memory_checkpointer):
        events_read = 0

        async def read(self, *args):
            events = await super().read(*args)
            self.events_read += len(events)
            return events

    agent = create_agent(fake_provider(["noted"], context_window=400_000), checkpointer=CountingLog())
    await agent.send("word " * 160_000)
    before = len(await agent.history())
    agent.checkpointer.events_read = 0
    busy = worker(
        100, chars=5_000, window=400_000, checkpointer=agent.checkpointer, session_id=agent.session_id
    )
    await busy.send("Go on.", raises=True)

    assert agent.checkpointer.events_read <= before
    assert await events_of(busy, "compaction")
    assert stored_chars((await busy.history())[before:]) < 100 * 5_000 * 1.4


async def test_a_short_session_is_left_alone_and_is_offered_no_extra_tool():
    agent = worker(5)
    await agent.send(GOAL)
    assert not await events_of(agent, "compaction")
    assert {spec.name for request in agent.model.requests for spec in request.tools} == {"work"}


async def test_no_compactor_means_no_compaction():
    agent = worker(80, compactor=None)
    await agent.send(GOAL)
    assert len(agent.model.requests[-1].messages) == 161


async def test_read_results_go_first_and_the_event_says_what_changed():
    agent = worker(8, chars=3_000)
    await agent.send(GOAL)

    [status], [event] = await events_of(agent, "context_status"), await events_of(agent, "compaction")
    assert (status.level, status.window, status.tokens) == (1, 8_000, event.tokens_after)
    results = await events_of(agent, "tool_result")
    assert event.first_seq == results[0].seq < event.last_seq < results[-2].seq
    assert (await agent.state(event.seq - 1)).view.tokens == event.tokens_before
    assert (await agent.state(event.seq)).view.tokens == event.tokens_after
    assert "read_spilled ref 3]" in agent.model.requests[-1].messages[2].tool_results[0].content


async def test_repeated_notices_are_dropped_before_any_turn():
    class Nag(Middleware):
        async def before_model(self, ctx):
            ctx.remind("Mind the style guide. " * 50)

    agent = worker(20, chars=10, middleware=[Nag()])
    await agent.send(GOAL)
    assert [status.level for status in await events_of(agent, "context_status")] == [2]
    assert sum(message.role == "tool" for message in agent.model.requests[-1].messages) == 20


async def test_the_marks_are_settable_and_checked():
    agent = worker(60, compactor=create_context_engine(high_mark=0.3, low_mark=0.1))
    await agent.send(GOAL)
    assert max(map(request_tokens, agent.model.requests)) <= 2_400
    with pytest.raises(ValueError, match="low_mark < high_mark"):
        ContextEngine(high_mark=0.3)


async def test_a_constraint_outlives_hundreds_of_later_messages():
    agent = create_agent(fake_provider(lambda _: "Fine. " * 40, context_window=2_000))
    for text in [
        GOAL,
        "Never touch the staging database.",
        *(f"Question {n}: {'why ' * 20}" for n in range(200)),
    ]:
        await agent.send(text, raises=True)
    view = project_context(await agent.history())
    assert view.facts[:2] == (GOAL, "Never touch the staging database.")
    assert len(view.facts) < 30


async def test_a_large_goal_does_not_cause_a_compaction_on_every_turn():
    agent = worker(100)
    await agent.send("goal " * 4_400, raises=True)
    assert len(await events_of(agent, "compaction")) <= 15
    assert max(map(request_tokens, agent.model.requests)) <= 8_000


async def test_a_planner_keeps_summarises_and_archives_segments():
    asked = []

    def planner(request):
        asked.append(request)
        return ContextPlan(keep=[1], summaries={2: "Step 3 passed."}, working_state=f"Plan {len(asked)}.")

    agent = worker(130, compactor=ContextEngine(planner=planner))
    await agent.send(GOAL, raises=True)

    assert len(asked) >= 2
    assert (asked[0].facts, asked[0].working_state, asked[1].working_state) == ((GOAL,), "", "Plan 1.")
    assert len(asked[0].segments[-1].messages[1].tool_results[0].content) == 400
    status = next(s for s in await events_of(agent, "context_status") if s.level == 3)
    first = project_context((await agent.history())[: status.seq])
    assert first.messages[1:3] == asked[0].segments[1].messages
    assert first.messages[3].text.endswith("Step 3 passed.")
    last = project_context(await agent.history())
    assert last.working_state == f"Plan {len(asked)}."
    assert [m.text[-7:] for m in last.messages if "Plan " in m.text] == [last.working_state]


async def test_a_model_can_be_the_planner_and_its_cost_counts():
    answer = {"keep": [], "summaries": {"0": "Began."}, "decisions": ["use uv"], "next_step": "ship"}
    planner = fake_provider(lambda _: f"```json\n{json.dumps(answer)}\n```", context_window=2_000)
    agent = worker(90, compactor=ContextEngine(planner=planner))
    result = await agent.send(GOAL)

    assert (await agent.state()).view.working_state == "Decisions: use uv\nNext step: ship"
    assert max(map(request_tokens, planner.requests)) <= 2_000
    planned = sum(event.usage.total_tokens for event in await events_of(agent, "compaction"))
    called = sum(event.usage.total_tokens for event in await events_of(agent, "model_call_end"))
    assert planned > 0
    assert result.usage.total_tokens == planned + called


async def test_a_small_models_plan_is_read_as_leniently_as_its_calls():
    planner = fake_provider(lambda _: "Here is the {plan}: {'next_step': 'ship', 'keep': [],}")
    agent = worker(90, compactor=ContextEngine(planner=planner))
    await agent.send(GOAL, raises=True)
    assert (await agent.state()).view.working_state == "Next step: ship"


async def never_answers(request):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    "planner",
    [
        lambda request: 1 / 0,
        lambda request: "keep it all",
        lambda request: ContextPlan(keep=[9_999]),
        lambda request: ContextPlan(working_state="long " * 9_000),
        fake_provider(lambda request: "I would rather not."),
        fake_provider(lambda request: "[0, 1]"),
        never_answers,
    ],
)
async def test_a_failed_or_invalid_plan_falls_through(planner):
    timeout_s = 0.01 if planner is never_answers else 60
    agent = worker(90, compactor=ContextEngine(planner=planner, planner_timeout_s=timeout_s))
    await agent.send(GOAL, raises=True)
    assert await codes(agent) == ["planner_failed", "planner_stopped"]
    assert (await events_of(agent, "context_status"))[-1].level == 4


async def test_a_plain_planner_that_never_returned_could_not_hold_up_exit():
    def planner(request):
        is_daemon.add(threading.current_thread().daemon)
        return ContextPlan()

    is_daemon = set()
    await worker(90, compactor=ContextEngine(planner=planner)).send(GOAL, raises=True)
    assert is_daemon == {True}


async def test_a_useless_planner_is_paid_twice_and_asked_again_only_on_request_or_when_replaced():
    useless = fake_provider(lambda request: "I would rather not.")
    agent = worker(300, chars=100, window=4_000, compactor=ContextEngine(planner=useless))
    await agent.send(GOAL, raises=True)
    assert len(useless.requests) == 2 < len(await events_of(agent, "compaction"))
    await agent.compact()
    assert len(useless.requests) == 3

    agent.compactor = ContextEngine(planner=lambda request: ContextPlan(working_state="Planned."))
    agent.model = fake_provider(lambda request: "Thinking aloud. " * 100, context_window=4_000)
    for _ in range(8):
        await agent.send("Go on.", raises=True)
    assert (await agent.state()).view.working_state == "Planned."


async def test_a_plan_that_works_clears_the_count_of_failures():
    asked = []

    def every_other_time(request):
        asked.append(request)
        return "no plan" if len(asked) % 2 else ContextPlan()

    agent = worker(300, chars=100, window=4_000, compactor=ContextEngine(planner=every_other_time))
    await agent.send(GOAL, raises=True)
    assert len(asked) >= 4
    assert set(await codes(agent)) == {"planner_failed"}


async def test_compaction_on_request_with_instructions_has_the_model_summarise():
    agent = worker(10)
    await agent.send(GOAL)
    agent.model = fake_provider(["Steps 1 to 9 passed.", "ok"], context_window=8_000)
    await agent.compact("Keep the step numbers.")
    await agent.send("Next?")

    summary_request, next_request = agent.model.requests
    assert "Keep the step numbers." in summary_request.system
    assert "result 1 " in summary_request.messages[0].text
    assert any("Steps 1 to 9 passed." in message.text for message in next_request.messages)
    [event] = await events_of(agent, "compaction")
    assert event.reason == "requested"
    assert event.usage.output_tokens > 0
    assert event.tokens_after < event.tokens_before / 2


async def test_compaction_on_request_without_instructions_calls_no_model():
    agent = worker(10)
    await agent.compact()  # Nothing to do yet.
    await agent.send(GOAL)
    await agent.compact()
    empty, event = await events_of(agent, "compaction")
    assert not empty.splices
    assert event.tokens_after <= event.tokens_before * 0.6
    assert len(agent.model.requests) == 11


def with_real_window(script, tokens):
    def reply(request):
        if request_tokens(request) > tokens:
            raise ProviderError("prompt is too long", 400, fault="overflow")
        return script(request)

    return reply


async def test_an_overflow_gets_one_emergency_pass_and_the_retry_goes_through_every_layer():
    class Stamp(Middleware):
        async def wrap_model_call(self, ctx, next):
            request = ctx.request
            stamped = type(request)((*request.messages, Message.user("stamp")), tools=request.tools)
            return await next(ctx.replace(request=stamped))

    agent = worker(20, middleware=[Stamp()])
    agent.model = fake_provider(with_real_window(working(20), 2_000), context_window=100_000)
    await agent.send(GOAL, raises=True)

    assert [status.level for status in await events_of(agent, "context_status")] == [5]
    assert all(request.messages[-1].text == "stamp" for request in agent.model.requests)
    retried = next(r for r in agent.model.requests if "read_spilled" in [spec.name for spec in r.tools])
    assert [message.role for message in retried.messages] == ["user", "user", "assistant", "tool", "user"]
    assert retried.messages[0].text == GOAL


async def test_a_second_overflow_ends_the_run_with_a_named_error():
    agent = worker(5)
    await agent.send(GOAL)
    agent.model = fake_provider(with_real_window(None, 0))
    with pytest.raises(ContextOverflowError, match="prompt is too long"):
        await agent.send("More.", raises=True)
    assert len(agent.model.requests) == 2


@pytest.mark.parametrize("earlier", [[], [GOAL]])
async def test_an_input_that_cannot_fit_is_a_clear_error_and_the_session_carries_on(earlier):
    agent = create_agent(fake_provider(lambda _: "ok", context_window=8_000))
    for text in earlier:
        await agent.send(text)
    with pytest.raises(ContextOverflowError, match="window of 8000"):
        await agent.send("word " * 20_000, raises=True)
    assert len(agent.model.requests) == len(earlier)

    await agent.send("Sorry. Read it in pages.", raises=True)
    assert request_tokens(agent.model.requests[-1]) < 1_000


async def test_a_first_input_that_the_provider_refuses_does_not_spoil_the_session():
    agent = create_agent(fake_provider(with_real_window(lambda _: "ok", 8_000)))
    with pytest.raises(ContextOverflowError):
        await agent.send("word " * 20_000, raises=True)
    assert (await agent.send("Sorry. Read it in pages.")).text == "ok"


async def test_a_large_input_is_tried_when_the_window_is_only_a_guess():
    agent = worker(3, window=None)
    await agent.send("word " * 40_000, raises=True)
    assert not await events_of(agent, "compaction")


async def test_calls_too_large_for_the_window_are_archived_with_their_results():
    model = fake_provider([tool_call("missing", text="x" * 40_000), "done"], context_window=8_000)
    await create_agent(model).send(GOAL, raises=True)
    assert_paired(model.requests[-1].messages)
    assert estimate_tokens(model.requests[-1].messages) < 100


async def test_one_engine_serves_many_sessions_at_once():
    agent = worker(70)
    await asyncio.gather(*(agent.send(f"Goal {n}", session=f"s{n}", raises=True) for n in range(3)))
    for n in range(3):
        assert project_context(await agent.history(f"s{n}")).facts == (f"Goal {n}",)


async def test_the_projection_is_what_the_model_was_sent():
    agent = worker(90)
    await agent.send(GOAL)
    log = await agent.history()
    view = project_context(log[: (await events_of(agent, "model_call_start"))[-1].seq])

    assert view.messages == agent.model.requests[-1].messages
    assert tuple(message for segment in view.segments for message in segment.messages) == view.messages
    last = view.segments[-1]
    assert (log[last.first_seq - 1].type, log[last.last_seq - 1].type) == ("message", "tool_result")
    assert f"ref {view.archive_refs[0]}]" in view.messages[1].text
