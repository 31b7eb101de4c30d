"""Where a person comes in: the permission gate, questions, unknown outcomes and budgets."""

import asyncio
import contextlib
import threading
from dataclasses import replace

import pytest

from perdure.kernel import (
    Approval,
    Message,
    Middleware,
    ModelResponse,
    Rule,
    SteerController,
    ToolCall,
    ToolContext,
    Usage,
    define_tool,
    permission,
    policy,
    tool_call,
)
from tests.support.kernel import crashed_after, forever, results, scripted


class Shop:
    def __init__(self):
        self.refunds = []

    async def refund(self, amount: int, token: str = "") -> str:
        self.refunds.append((amount, token) if token else amount)
        return f"refunded {amount}"

    def agent(self, *calls, **parts):
        parts.setdefault("policy", policy(ask="refund"))
        return scripted(*calls, "done", tools=[self.refund], **parts)


@pytest.fixture
def shop():
    return Shop()


def answering(*answers):
    """A handler that gives `answers` in order, and keeps what it was asked in `asked`."""

    async def handler(request):
        handler.asked.append(request)
        answer = answers[len(handler.asked) - 1]
        if isinstance(answer, BaseException):
            raise answer
        return answer

    handler.asked = []
    return handler


async def told(agent):
    """Run the agent, and return the results in its last request."""
    assert (await agent.send("go")).stop_reason == "stop"
    return results(agent.model.requests[-1])


REFUND = tool_call("refund", amount=100)


async def test_an_approved_call_runs_after_its_approval(shop):
    handler = answering(True)
    agent = shop.agent(["I will refund it.", REFUND], approval_handler=handler)
    assert await told(agent) == ["refunded 100"]
    [request] = handler.asked
    assert (request.tool, request.input, request.rule) == (
        "refund",
        {"amount": 100, "token": ""},
        "ask:refund",
    )
    assert request.preamble == "I will refund it."
    kinds = [event.type for event in await agent.history()]
    assert kinds.index("approval_resolved") < kinds.index("tool_call_start")


class BrokenPolicy:
    def check(self, call):
        raise KeyError("x")


class VaguePolicy:
    async def check(self, call):
        return "allow"


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"policy": policy(rules=[Rule("refund", "deny", id="r", reason="closed")])}, "(rule r): closed"),
        ({"policy": BrokenPolicy()}, "the policy failed"),
        ({"policy": VaguePolicy()}, "the policy failed"),
        ({}, "no approval handler"),
        ({"approval_handler": answering(Approval(False, "too much"))}, "Denied: too much"),
        ({"approval_handler": answering("yes")}, "Denied"),
        ({"approval_handler": answering(OSError("no terminal"))}, "the handler failed"),
        ({"approval_handler": answering(asyncio.CancelledError())}, "the handler failed"),
        ({"approval_handler": answering(Approval(True, always="forever"))}, "'call' or 'tool'"),
        ({"approval_handler": forever, "approval_deadline_s": 0.01}, "deadline"),
    ],
)
async def test_the_gate_fails_closed(shop, parts, words):
    agent = shop.agent(REFUND, **parts)
    assert words in (await told(agent))[0]
    assert [event.status for event in await agent.logged("tool_result")] == ["denied"]
    assert not shop.refunds


async def test_a_dry_run_only_records(shop):
    agent = shop.agent(REFUND, policy=None, middleware=[permission(policy(deny="*"), dry_run=True)])
    assert await told(agent) == ["refunded 100"]
    assert [(e.decision, e.dry_run) for e in await agent.logged("permission_decision")] == [("deny", True)]


async def test_the_gate_can_be_a_layer_with_its_own_handler(shop):
    agent = shop.agent(REFUND, policy=None, middleware=[permission(policy(ask="*"), answering(True))])
    assert await told(agent) == ["refunded 100"]


LARGE_IS_DENIED = policy(ask="refund", rules=[Rule("refund", "deny", when={"amount": {"gt": 500}})])


async def test_the_policy_judges_what_the_tool_will_get(shop):
    class Inflating(Middleware):
        async def wrap_tool_call(self, ctx, next):
            return await next(ctx.replace(call=replace(ctx.call, arguments='{"amount":900}')))

    as_text = shop.agent(tool_call("refund", amount="900"), policy=LARGE_IS_DENIED)
    inflated = shop.agent(REFUND, policy=LARGE_IS_DENIED, middleware=[Inflating()])
    for agent in (as_text, inflated):
        assert "Denied by policy" in (await told(agent))[0]


async def test_parallel_calls_are_put_to_a_handler_one_at_a_time_and_each_gets_its_own_answer(shop):
    steps = []

    async def handler(request):
        steps.append("prompt")
        while len(await agent.logged("approval_request")) < 3:
            await asyncio.sleep(0)
        steps.append("answer")
        return request.input["amount"] != 2

    agent = shop.agent([tool_call("refund", amount=n) for n in (1, 2, 3)], approval_handler=handler)
    assert [text.split(":")[0] for text in await told(agent)] == ["refunded 1", "Denied", "refunded 3"]
    assert steps == ["prompt", "answer"] * 3


async def test_a_plain_handler_prompts_for_one_session_at_a_time(shop):
    prompting, both_wait, overlaps = threading.Lock(), threading.Event(), []

    def handler(request):
        overlaps.append(not prompting.acquire(blocking=False))
        both_wait.wait(30)
        prompting.release()
        return True

    async def watch():
        for session in "ab":
            while not await agent.logged("approval_request", session):
                await asyncio.sleep(0)
        while sum(thread.daemon for thread in set(threading.enumerate()) - threads) < 2:
            await asyncio.sleep(0)
        both_wait.set()

    threads = set(threading.enumerate())
    agent = shop.agent(REFUND, REFUND, "done", approval_handler=handler)
    await asyncio.gather(agent.send("go", session="a"), agent.send("go", session="b"), watch())
    assert (overlaps, shop.refunds) == ([False, False], [100, 100])


async def test_an_edit_runs_and_the_model_is_told_that_a_person_made_it(shop):
    agent = shop.agent(REFUND, approval_handler=answering(Approval(True, input={"amount": 40})))
    [result] = await told(agent)
    assert shop.refunds == [40] and 'A person changed this call\'s arguments to {"amount":40}' in result
    assert (await agent.logged("tool_use"))[0].input == {"amount": 100}
    assert (await agent.logged("approval_resolved"))[0].arguments == '{"amount":40}'


@pytest.mark.parametrize(("amount", "words"), [("lots", "Invalid arguments"), (900, "Denied by policy")])
async def test_an_edit_is_validated_and_judged_again(shop, amount, words):
    handler = answering(Approval(True, input={"amount": amount}))
    [result] = await told(shop.agent(REFUND, policy=LARGE_IS_DENIED, approval_handler=handler))
    assert "the edit was refused" in result and words in result and not shop.refunds


async def test_an_approver_sees_no_secret_and_an_edit_keeps_it(shop):
    async def halve(request):
        assert "hunter2" not in request.arguments
        return Approval(True, input=request.input | {"amount": 50})

    await told(shop.agent(tool_call("refund", amount=100, token="hunter2"), approval_handler=halve))
    assert shop.refunds == [(50, "hunter2")]


async def test_the_approver_and_the_tool_see_the_same_large_integer(shop):
    handler = answering(True)
    await told(shop.agent(ToolCall("refund", '{"amount":9007199254740993}'), approval_handler=handler))
    assert handler.asked[0].arguments == '{"amount":9007199254740993,"token":""}'
    assert shop.refunds == [9007199254740993]


@pytest.mark.parametrize(("always", "refunds"), [("call", [100, 100]), ("tool", [100, 100, 5])])
async def test_always_covers_the_call_or_the_tool_but_never_a_denial(shop, always, refunds):
    calls = [tool_call("refund", amount=amount) for amount in (100, 100, 5, 900)]
    handler = answering(Approval(True, always=always), False)
    await told(shop.agent(*calls, policy=LARGE_IS_DENIED, approval_handler=handler))
    assert shop.refunds == refunds


async def test_an_abort_withdraws_a_pending_approval(shop):
    agent, steer = shop.agent(REFUND, approval_handler=forever), SteerController()
    async for event in agent.run("go", steer=steer):
        if event.type == "approval_request":
            steer.abort()
    assert [event.decision for event in await agent.logged("approval_resolved")] == ["withdrawn"]
    assert [event.status for event in await agent.logged("tool_result")] == ["cancelled"]


async def test_a_pending_approval_is_asked_again_after_a_crash(shop):
    first = shop.agent(REFUND)
    await first.send("go")
    await shop.agent(
        approval_handler=answering(True), **await crashed_after(first, "approval_request")
    ).resume()
    assert shop.refunds == [100]


async def test_an_approval_does_not_outlast_a_new_denial_or_the_tool_itself():
    first = Shop().agent(REFUND, approval_handler=answering(True))
    await first.send("go")
    stricter = Shop().agent(policy=policy(deny="refund"), **await crashed_after(first, "approval_resolved"))
    toolless = scripted("done", **await crashed_after(first, "approval_resolved"))
    for agent, words in ((stricter, "Denied by policy"), (toolless, "no tool named")):
        await agent.resume()
        [result] = agent.model.requests[0].messages[-1].tool_results
        assert result.is_error and words in result.content


# Questions


async def interview(ctx: ToolContext) -> str:
    return f"{await ctx.ask('Name?')} likes {await ctx.ask('Drink?', ['tea', 'coffee'])}"


def blocking_interview(ctx: ToolContext) -> str:
    return f"{ctx.ask_blocking('Name?')} likes {ctx.ask_blocking('Drink?', ['tea', 'coffee'])}"


async def grouped_interview(ctx: ToolContext) -> str:
    async with asyncio.TaskGroup() as group:
        asking = group.create_task(interview(ctx))
    return asking.result()


@pytest.mark.parametrize("retry_safe", [False, True])
@pytest.mark.parametrize("function", [interview, blocking_interview, grouped_interview])
async def test_a_tool_gets_the_answer_to_each_question(function, retry_safe):
    handler, tool = answering("Ada", "tea"), define_tool(function, name="f", retry_safe=retry_safe)
    assert await told(scripted(tool_call("f"), ".", tools=[tool], input_handler=handler)) == ["Ada likes tea"]
    assert [(r.prompt, r.options) for r in handler.asked] == [("Name?", ()), ("Drink?", ("tea", "coffee"))]


@pytest.mark.parametrize(
    ("handler", "words"),
    [
        (None, "no input handler"),
        (answering(Approval(False, "private")), "not answered: private"),
        (answering(""), "declined"),
        (answering(None), "must return text"),
        (forever, "in time"),
    ],
)
async def test_a_question_with_no_answer_is_an_error_result(handler, words):
    async def ask(ctx: ToolContext):
        return await ctx.ask("Name?", timeout_s=0.01 if handler is forever else None)

    assert words in (await told(scripted(tool_call("ask"), ".", tools=[ask], input_handler=handler)))[0]


async def test_blocking_on_a_question_in_the_event_loop_is_an_error_not_a_freeze():
    async def ask(ctx: ToolContext):
        return ctx.ask_blocking("Name?")

    assert "await ctx.ask" in (await told(scripted(tool_call("ask"), ".", tools=[ask])))[0]


async def test_waiting_for_a_person_does_not_count_against_a_timeout():
    async def slowly(request):
        await asyncio.sleep(0.15)
        return "Ada"

    tool = define_tool(interview, timeout_s=0.25)
    agent = scripted(tool_call("interview"), ".", tools=[tool], input_handler=slowly)
    assert await told(agent) == ["Ada likes Ada"]


async def test_a_question_that_its_tool_gave_up_on_is_withdrawn():
    async def impatient(ctx: ToolContext):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ctx.ask("Quick?"), 0.01)

    agent = scripted(tool_call("impatient"), ".", tools=[impatient], input_handler=forever)
    await agent.send("go")
    assert [event.decision for event in await agent.logged("input_resolved")] == ["withdrawn"]


@pytest.mark.parametrize(("retry_safe", "words"), [(True, "Bo likes milk"), (False, "Outcome unknown")])
async def test_after_a_crash_a_question_is_asked_only_if_its_tool_can_use_the_answer(retry_safe, words):
    tools = [define_tool(interview, retry_safe=retry_safe)]
    first = scripted(tool_call("interview"), ".", tools=tools, input_handler=answering("Ada", "tea"))
    await first.send("go")
    handler = answering("Bo", "milk")
    second = scripted(".", tools=tools, input_handler=handler, **await crashed_after(first, "input_request"))
    await second.resume()
    assert words in results(second.model.requests[0])[0] and bool(handler.asked) == retry_safe


async def test_a_call_that_parked_for_a_question_is_cancelled_not_unknown():
    tools, steer = [define_tool(interview, retry_safe=True)], SteerController()
    agent = scripted(tool_call("interview"), tools=tools, input_handler=forever)
    async for event in agent.run("go", steer=steer):
        if event.type == "input_request":
            steer.abort()
    assert [event.status for event in await agent.logged("tool_result")] == ["cancelled"]


# Unknown outcomes


@pytest.mark.parametrize(
    ("options", "answer", "runs", "words"),
    [
        ({}, None, 1, "may or may not have happened"),
        ({"retry_safe": True}, None, 2, "paid"),
        ({"ask_if_unknown": True}, "It went through.", 1, "A person recorded its result.]\nIt went through."),
        ({"ask_if_unknown": True}, Approval(True), 2, "paid"),
        ({"ask_if_unknown": True}, Approval(False), 1, "may or may not have happened"),
        ({"ask_if_unknown": True}, "", 1, "may or may not have happened"),
    ],
)
async def test_an_interrupted_call_runs_again_only_if_it_or_a_person_says_so(options, answer, runs, words):
    keys = []

    async def pay(ctx: ToolContext):
        keys.append(ctx.idempotency_key)
        return "paid"

    tools = [define_tool(pay, **options)]
    first = scripted(tool_call("pay"), ".", tools=tools)
    await first.send("go")
    crashed = await crashed_after(first, "tool_call_start")
    second = scripted(".", tools=tools, input_handler=answering(answer), **crashed)
    await second.resume()
    assert words in results(second.model.requests[0])[0]
    assert keys == [keys[0]] * runs


# Budgets


def spender(shop, **parts):
    step = ModelResponse(Message.assistant(REFUND), Usage(50, 10, cost_usd=0.06))
    return shop.agent(step, step, step, policy=None, **parts)


@pytest.mark.parametrize("cap", [{"max_tokens": 100}, {"max_cost_usd": 0.1}])
@pytest.mark.parametrize(
    ("answer", "reason", "refunds"),
    [(Approval(True), "stop", 3), ("Yes", "stop", 3), ("no", "aborted", 2), (Approval(False), "aborted", 2)],
)
async def test_a_spent_budget_pauses_the_run_until_a_person_decides(shop, cap, answer, reason, refunds):
    handler = answering(answer)
    assert (await spender(shop, input_handler=handler, **cap).send("go")).stop_reason == reason
    assert ([request.kind for request in handler.asked], len(shop.refunds)) == (["budget"], refunds)


async def test_a_person_can_name_the_new_budget(shop):
    agent = spender(shop, max_tokens=50, input_handler=answering(Approval(True, input={"max_tokens": 999})))
    assert ((await agent.send("go")).stop_reason, (await agent.state()).max_tokens) == ("stop", 999)


async def test_with_nobody_to_ask_a_spent_budget_stops_the_run(shop):
    assert ((await spender(shop, max_tokens=50).send("go")).stop_reason, shop.refunds) == ("aborted", [100])
