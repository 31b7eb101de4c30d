"""A step runs at most once, and gives every pass the same result."""

import asyncio
import dataclasses
import threading
from datetime import UTC, datetime, timedelta

import pytest

from perdure.kernel import (
    Approval,
    Middleware,
    SteerController,
    StepError,
    ToolContext,
    define_tool,
    memory_checkpointer,
    policy,
    tool_call,
)
from perdure.kernel.interfaces import stuck_threads
from tests.support.daemon import eventually
from tests.support.kernel import crashed_after, forever, scripted


def agent_with(body, *, options=(), **parts):
    async def order(ctx: ToolContext):
        return await body(ctx)

    tool = define_tool(order, **{"resumable": True, **dict(options)})
    replies = ["done"] if "checkpointer" in parts else [tool_call("order"), "done"]
    return scripted(*replies, tools=[tool], **parts)


async def outcome(agent, input="go"):
    await agent.send(input)
    (result,) = await agent.logged("tool_result")
    return result.status, result.content


def two_steps(effects, first="charge", **options):
    async def body(ctx):
        charge = await ctx.step(first, lambda: effects.append("charge") or 7, **options)
        await ctx.sleep("cool-off", 0)
        return await ctx.step("ship", lambda charge: effects.append("ship") or [charge], charge)

    return body


async def test_each_step_runs_once_though_the_tool_runs_again_from_its_top():
    effects = []
    agent = agent_with(two_steps(effects))
    assert await outcome(agent) == ("completed", "[7]")
    assert effects == ["charge", "ship"] and len(await agent.logged("tool_call_start")) == 2


async def test_a_step_costs_one_commit_and_its_start_is_in_it():
    log, commits = memory_checkpointer(), []
    append = log.append

    async def counted(session, events, head):
        commits.append([event.type for event in events])
        return await append(session, events, head)

    async def body(ctx):
        for number in range(5):
            await ctx.step(f"step {number}", check)

    async def check():
        assert commits[-1][-1] == "step_started"

    log.append = counted
    agent = agent_with(body)
    agent.checkpointer = log
    assert (await outcome(agent))[0] == "completed"
    assert commits.count(["step_ended", "step_started"]) == 4


async def test_a_crash_after_any_event_repeats_no_step():
    first = agent_with(two_steps([]))
    await first.send("go")
    log = await first.history()
    for last in range(log.index((await first.logged("tool_use"))[0]), len(log) - 6):
        copy, effects = memory_checkpointer(), []
        await copy.append("s", log[: last + 1])
        began = [event.name for event in log[: last + 1] if event.type == "step_started"]
        status, content = await outcome(
            agent_with(two_steps(effects), checkpointer=copy, session_id="s"), None
        )
        if log[last].type == "step_started":
            assert (status, effects) == (
                "unknown",
                [],
            ) and f"Step {began[-1]!r} began and did not end" in content
        else:
            assert (status, began + effects) == ("completed", ["charge", "ship"])


async def interrupted_in(step, effects, *, options=(), first="charge", **parts):
    ran = agent_with(two_steps([], retry_safe=parts.get("safe", False)))
    await ran.send("go")
    body = two_steps(effects, first, retry_safe=parts.pop("safe", False))
    return agent_with(body, options=options, **await crashed_after(ran, *step), **parts)


async def test_an_interrupted_step_runs_again_if_it_is_retry_safe():
    effects = []
    agent = await interrupted_in(("step_started", 1), effects, safe=True)
    assert (await outcome(agent, None), effects) == (("completed", "[7]"), ["charge", "ship"])


@pytest.mark.parametrize(
    ("answer", "status", "content", "ran"),
    [
        ('{"id": 3}', "completed", '[{"id":3}]', ["ship"]),
        ("charge 3", "completed", '["charge 3"]', ["ship"]),
        (Approval(True), "completed", "[7]", ["charge", "ship"]),
        (Approval(False), "unknown", "Step 'charge' began and did not end", []),
    ],
)
async def test_a_person_settles_the_one_step_and_the_tool_goes_on(answer, status, content, ran):
    effects, options = [], {"ask_if_unknown": True}
    agent = await interrupted_in(
        ("step_started", 1), effects, options=options, input_handler=lambda _: answer
    )
    found = await outcome(agent, None)
    (request,) = await agent.logged("input_request")
    assert (found[0], effects, request.key) == (status, ran, "charge") and content in found[1]


@pytest.mark.parametrize(
    ("answer", "status", "ran"), [("7", "completed", []), (Approval(False), "unknown", [])]
)
async def test_a_renamed_step_of_a_changed_tool_waits_for_a_person(answer, status, ran):
    effects = []
    agent = await interrupted_in(
        ("wait_started", 1), effects, options={"version": 2}, first="pay", input_handler=lambda _: answer
    )
    assert ((await outcome(agent, None))[0], effects) == (status, ran)
    request = (await agent.logged("input_request"))[0]
    assert request.key == "pay" and "has changed" in request.prompt and "'charge'" in request.prompt


async def test_a_person_can_let_a_changed_tool_take_its_next_step():
    effects = []
    agent = await interrupted_in(
        ("wait_started", 1), effects, options={"version": 2}, input_handler=lambda _: Approval(True)
    )
    assert (await outcome(agent, None), effects) == (("completed", "[7]"), ["ship"])
    assert [request.key for request in await agent.logged("input_request")] == ["ship"]


@dataclasses.dataclass
class Parcel:
    sizes: tuple
    sent: datetime


async def test_the_first_pass_gets_the_stored_value_too():
    seen = []

    async def body(ctx):
        seen.append(await ctx.step("pack", lambda: Parcel((1, 2), datetime(2030, 1, 1, tzinfo=UTC))))
        await ctx.sleep("nap", 0)

    await outcome(agent_with(body))
    assert seen == [{"sizes": [1, 2], "sent": "2030-01-01T00:00:00Z"}] * 2


@pytest.mark.parametrize(
    ("work", "kind", "words"),
    [
        (lambda: 1 / 0, "ZeroDivisionError", "division by zero"),
        (object, "UnstorableResult", "its result cannot be stored"),
        (lambda: 10**5000, "UnstorableResult", "its result cannot be stored"),
        (lambda: "x" * 1_000_000, "UnstorableResult", "there is room for 1000000"),
    ],
)
async def test_a_failure_is_stored_so_that_every_pass_takes_the_same_branch(work, kind, words):
    runs, errors = [], []

    async def body(ctx):
        try:
            await ctx.step("charge", lambda: runs.append(1) or work())
        except StepError as error:
            errors.append((error.step, error.kind, str(error)))
        await ctx.sleep("nap", 0)

    await outcome(agent_with(body))
    assert runs == [1] and errors == [errors[0]] * 2
    assert errors[0][:2] == ("charge", kind) and "'charge'" in errors[0][2] and words in errors[0][2]


async def twice(ctx):
    for _ in range(2):
        await ctx.step("email", int)


async def varying(ctx):
    await ctx.step("charge", str, ctx.state.seq)
    await ctx.sleep("nap", 0)


@dataclasses.dataclass
class Grant:
    effect: str  # A context has a field of this name too, and is not compared.


async def varying_effect(ctx):
    await ctx.step("grant", str, Grant(f"allow {ctx.state.seq}"))
    await ctx.sleep("nap", 0)


def inside(inner):
    return lambda ctx: ctx.step("outer", inner, ctx)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (twice, "'email' is used twice"),
        (varying_effect, "other arguments than when it first ran"),
        (lambda ctx: ctx.ask("Sure?", timeout_s=float("nan")), "a number of seconds"),
        (varying, "other arguments than when it first ran"),
        (inside(lambda ctx: ctx.step("inner", int)), "has a step inside it"),
        (inside(lambda ctx: ctx.sleep("inner", 1)), "has a sleep inside it"),
        (inside(lambda ctx: ctx.ask("Sure?")), "Wait between steps"),
        (lambda ctx: ctx.step("", int), "1 to 200 printable characters"),
        (lambda ctx: ctx.step("charge", 7), "leave out the parentheses"),
        (lambda ctx: ctx.sleep("nap", float("nan")), "a number of seconds"),
        (lambda ctx: ctx.sleep("nap", "60"), "a number of seconds"),
        (lambda ctx: ctx.sleep_until("nap", datetime(2030, 1, 1)), "needs a time with a time zone"),
        (lambda ctx: ctx.sleep_until("nap", "2030-01-01T09:00"), "needs a time with a time zone"),
        (lambda ctx: ctx.sleep_until("nap", "tomorrow"), "needs a time with a time zone"),
        (lambda ctx: ctx.sleep_until("nap", None), "needs a time with a time zone"),
        (lambda ctx: ctx.wait_for("a\nb"), "a topic is 1 to 200"),
        (lambda ctx: ctx.callback("shipped"), "Give the agent callback_url"),
    ],
)
async def test_a_misuse_fails_the_call_with_its_remedy(body, words):
    status, content = await outcome(agent_with(body))
    assert status == "failed" and words in content


@pytest.mark.parametrize("body", [twice, lambda ctx: ctx.sleep("nap", 1), lambda ctx: ctx.wait_for("paid")])
async def test_a_tool_that_cannot_run_again_is_told_what_to_declare(body):
    agent = agent_with(body, options={"resumable": False})
    assert "define_tool(resumable=True)" in (await outcome(agent))[1]
    assert not await agent.logged("step_started")


async def test_a_connection_or_a_set_is_the_same_argument_on_every_pass():
    async def body(ctx):
        await ctx.step("save", lambda *_: None, object(), {"b", "a"}, ctx, iter([1]), b"\xff")
        await ctx.sleep("nap", 0)

    assert (await outcome(agent_with(body)))[0] == "completed"


async def test_each_step_has_a_key_of_its_own():
    async def body(ctx):
        keys = [await ctx.step(name, lambda: ctx.idempotency_key) for name in "ab"]
        return len({*keys, ctx.idempotency_key})

    assert await outcome(agent_with(body)) == ("completed", "3")


async def test_a_park_waits_for_the_steps_beside_it_and_cannot_be_swallowed():
    effects = []

    async def slow(name):
        await asyncio.sleep(0.01)
        effects.append(name)
        return name

    async def branch(ctx, name):
        return [await ctx.step(f"{name} {number}", slow, f"{name} {number}") for number in range(2)]

    async def body(ctx):
        work = ctx.sleep("one", 0), branch(ctx, "a"), branch(ctx, "b"), ctx.sleep("two", 0)
        return await asyncio.gather(*work, return_exceptions=True)

    assert await outcome(agent_with(body)) == ("completed", '[true,["a 0","a 1"],["b 0","b 1"],true]')
    assert sorted(effects) == ["a 0", "a 1", "b 0", "b 1"]


async def test_a_step_that_its_tool_gave_up_on_makes_the_outcome_unknown():
    async def body(ctx):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.02):
                await ctx.step("charge", forever)
        return "All well."

    status, content = await outcome(agent_with(body))
    assert status == "unknown" and "Step 'charge' began" in content and "All well." in content


async def test_a_timeout_names_its_step_and_waiting_does_not_count():
    async def body(ctx):
        await ctx.sleep("nap", 0.15)
        await ctx.step("charge", forever)

    status, content = await outcome(agent_with(body, options={"timeout_s": 0.1}))
    assert status == "unknown" and "Step 'charge' began" in content


async def test_the_model_hears_of_the_steps_of_a_call_that_is_cancelled_or_fails():
    async def body(ctx):
        await ctx.step("charge", int)
        await ctx.sleep("nap", 3600)

    agent, steer = agent_with(body), SteerController()
    async for event in agent.run("go", steer=steer):
        if event.type == "wait_started":
            steer.abort()
    (result,) = await agent.logged("tool_result")
    assert result.status == "cancelled" and "These steps were done: 'charge'." in result.content
    assert [event.outcome for event in await agent.logged("wait_ended")] == ["withdrawn"]
    assert "These steps were done: 'email'." in (await outcome(agent_with(twice)))[1]


async def test_one_approval_covers_every_pass_but_a_later_denial_stops_the_tool():
    asked, effects = [], []
    agent = agent_with(
        two_steps(effects), policy=policy(ask="order"), approval_handler=lambda it: not asked.append(it)
    )
    assert ((await outcome(agent))[0], len(asked)) == ("completed", 1)
    later = agent_with(
        two_steps(effects), policy=policy(deny="order"), **await crashed_after(agent, "wait_ended")
    )
    status, content = await outcome(later, None)
    assert (status, effects) == ("denied", ["charge", "ship"]) and "'charge'" in content


async def test_a_layer_that_tries_again_repeats_no_step():
    class Twice(Middleware):
        async def wrap_tool_call(self, ctx, next):
            await next()
            return await next()

    effects = []
    assert await outcome(agent_with(two_steps(effects), middleware=[Twice()])) == ("completed", "[7]")
    assert effects == ["charge", "ship"]


async def test_a_plain_function_has_blocking_forms():
    effects = []

    @define_tool(resumable=True)
    def order(ctx: ToolContext):
        key = ctx.step_blocking("charge", lambda: effects.append(1) or ctx.idempotency_key)
        slept = ctx.sleep_blocking("nap", 0), ctx.sleep_until_blocking("doze", 0)
        return [key != ctx.idempotency_key, *slept, ctx.wait_for_blocking("paid"), ctx.ask_blocking("Sure?")]

    agent = scripted("hi", tool_call("order"), "done", tools=[order], input_handler=lambda _: "yes")
    await agent.send("hello")
    await agent.signal("paid", 3)
    assert (await outcome(agent), effects) == (("completed", '[true,true,true,3,"yes"]'), [1])


async def test_a_tool_that_trips_over_a_park_that_it_caught_still_waits():
    async def body(ctx):
        await ctx.step("charge", int)
        return sum(await asyncio.gather(ctx.sleep("one", 0), ctx.sleep("two", 0), return_exceptions=True))

    assert await outcome(agent_with(body)) == ("completed", "2")


async def test_waits_side_by_side_go_one_at_a_time_and_miss_no_signal():
    async def body(ctx):
        return await asyncio.gather(*(ctx.wait_for(topic, timeout_s=60) for topic in ("paid", "packed")))

    agent = agent_with(body, until="waiting")
    assert [wait.name for wait in (await agent.send("go")).waits] == ["paid"]
    await agent.signal("packed", 2)
    await agent.move_clock(30)
    await agent.signal("paid", 1)
    assert await outcome(agent, None) == ("completed", "[1,2]")


async def test_a_question_beside_a_sleep_holds_nothing_while_it_waits_its_turn():
    async def body(ctx):
        return await asyncio.gather(ctx.sleep("nap", 3600), ctx.ask("Sure?"), return_exceptions=True)

    agent = agent_with(body, options={"timeout_s": 1}, until="waiting", input_handler=lambda _: "yes")
    assert [wait.name for wait in (await agent.send("go")).waits] == ["nap"]
    await agent.move_clock(3600)
    assert await outcome(agent, None) == ("completed", '[true,"yes"]')


@pytest.mark.parametrize(("answer", "status", "ran"), [(False, "unknown", []), (True, "completed", [1])])
async def test_a_tool_that_has_lost_its_steps_runs_again_only_if_a_person_says_so(answer, status, ran):
    async def body(ctx):
        effects.append(1)

    effects, first = [], agent_with(two_steps([]))
    await first.send("go")
    agent = agent_with(body, options={"resumable": False}, **await crashed_after(first, "wait_started"))
    found, content = await outcome(agent, None)
    assert (found, effects) == ("unknown", []) and "no longer resumable" in content and "'charge'" in content

    options, parts = {"resumable": False, "ask_if_unknown": True}, await crashed_after(first, "wait_started")
    agent = agent_with(body, options=options, input_handler=lambda _: Approval(answer), **parts)
    assert ((await outcome(agent, None))[0], effects) == (status, ran)


async def test_what_a_plain_step_returns_after_its_timeout_is_logged_for_people():
    release = threading.Event()

    async def body(ctx):
        await ctx.step("charge", lambda: release.wait(30) and "charge-1")

    agent = agent_with(body, options={"timeout_s": 0.2})
    assert (await outcome(agent))[0] == "unknown"
    assert stuck_threads._stuck[stuck_threads.Work("default", "a step of order")] == 1
    release.set()
    (late,) = await eventually(lambda: agent.logged("diagnostic"))
    assert "step charge: " in late.message and "charge-1" in late.message


async def test_a_time_that_came_from_a_step_can_be_slept_until():
    async def body(ctx):
        return await ctx.sleep_until("nap", await ctx.step("when", datetime.now, UTC))

    assert await outcome(agent_with(body)) == ("completed", "true")


@pytest.mark.parametrize(
    ("timeout", "has_deadline"), [(timedelta(hours=1), True), (1e18, False), (float("inf"), False)]
)
async def test_a_question_has_no_deadline_that_a_database_cannot_hold(timeout, has_deadline):
    agent = agent_with(lambda ctx: ctx.ask("Sure?", timeout_s=timeout), input_handler=lambda _: "Yes.")
    assert (await outcome(agent))[1] == "Yes."
    [request] = await agent.logged("input_request")
    assert (request.deadline is not None) == has_deadline
