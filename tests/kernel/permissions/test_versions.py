"""An approval covers one version of a tool, and a stored answer belongs to its question."""

import asyncio
import itertools

import pytest

from perdure.kernel import Approval, ToolContext, define_tool, policy, tool_call
from perdure.kernel.interfaces.tool import fingerprint
from tests.support.kernel import crashed_after, scripted

REFUND = tool_call("refund", amount=500)


def refund(amount: int) -> str:
    """Refund an amount in cents."""
    return f"{amount} cents"


def in_dollars(amount: int) -> str:
    """Refund an amount in cents."""
    return f"{amount} dollars"


def with_a_currency(amount: int, currency: str = "USD") -> str:
    """Refund an amount in cents."""
    return f"{amount} dollars"


CHANGED = [
    define_tool(in_dollars, name="refund", version=2),
    define_tool(in_dollars, name="refund", description="Refund an amount in dollars."),
    define_tool(with_a_currency, name="refund"),
]


def noting(asked, answer):
    async def handler(request):
        asked.append(request)
        return answer(request) if callable(answer) else answer

    return handler


def test_a_fingerprint_covers_what_people_are_told_and_not_the_code():
    same = [define_tool(refund), define_tool(in_dollars, name="refund", retry_safe=True)]
    assert {fingerprint(tool) for tool in same} == {"e6c49d348f874195"}  # Stored requests rely on this value.
    assert len({fingerprint(tool) for tool in [*same, *CHANGED, define_tool(refund, name="pay")]}) == 5


@pytest.mark.parametrize("changed", CHANGED)
@pytest.mark.parametrize("moment", ["approval_request", "approval_resolved"])
@pytest.mark.parametrize("rules", [policy(ask="refund"), policy(), None])
async def test_an_old_approval_does_not_run_a_changed_tool(changed, moment, rules):
    first = scripted(
        REFUND, ".", tools=[refund], policy=policy(ask="refund"), approval_handler=lambda _: True
    )
    await first.send("go")
    asked = []
    parts = {"policy": rules, "approval_handler": noting(asked, lambda request: not request.note)}
    deployed = scripted(".", tools=[changed], **parts, **await crashed_after(first, moment))
    await deployed.resume()
    assert "refund has changed since this call was approved" in asked[-1].note
    assert asked[-1].fingerprint == fingerprint(changed)
    assert [result.status for result in await deployed.logged("tool_result")] == ["denied"]


@pytest.mark.parametrize("always", ["call", "tool"])
async def test_always_ends_when_the_tool_changes(always):
    asked = []
    handler = noting(asked, Approval(True, always=always))
    agent = scripted(
        *[REFUND, REFUND, "."] * 2, tools=[refund], policy=policy(ask="refund"), approval_handler=handler
    )
    await agent.send("go")
    agent.tools = CHANGED[:1]
    await agent.send("go")
    assert ["since it was always allowed" in request.note for request in asked] == [False, True]
    assert [result.content for result in await agent.logged("tool_result")][1:3] == [
        "500 cents",
        "500 dollars",
    ]


async def test_a_stored_answer_does_not_answer_a_question_that_the_tool_has_gained():
    async def old(ctx: ToolContext):
        return await ctx.ask("Send the receipt?")

    async def new(ctx: ToolContext):
        return f"delete: {await ctx.ask('Delete the account?')}, send: {await ctx.ask('Send the receipt?')}"

    tools = [[define_tool(function, name="close", retry_safe=True)] for function in (old, new)]
    first = scripted(tool_call("close"), ".", tools=tools[0], input_handler=lambda _: "yes")
    await first.send("go")
    asked, crashed = [], await crashed_after(first, "input_resolved")
    deployed = scripted(".", tools=tools[1], input_handler=noting(asked, "no"), **crashed)
    await deployed.resume()
    assert [(it.prompt, it.fingerprint) for it in asked] == [
        ("Delete the account?", fingerprint(tools[1][0]))
    ]
    assert (await deployed.logged("tool_result"))[0].content == "delete: no, send: yes"


async def answers_to(function, retry_safe=True):
    count = itertools.count(1)
    tool = define_tool(function, name="f", retry_safe=retry_safe)
    agent = scripted(tool_call("f"), ".", tools=[tool], input_handler=lambda _: str(next(count)))
    await agent.send("go")
    return (await agent.logged("tool_result"))[0].content


@pytest.mark.parametrize("retry_safe", [False, True])
async def test_a_question_that_is_asked_twice_or_beside_another_gets_an_answer_each_time(retry_safe):
    async def ask(ctx: ToolContext):
        return [await ctx.ask("Next?"), *await asyncio.gather(ctx.ask("Next?"), ctx.ask("Last?"))]

    assert await answers_to(ask, retry_safe) == '["1","2","3"]'


@pytest.mark.parametrize(("key", "words"), [("go", "1"), ("", "It must pass ask a key")])
async def test_a_question_whose_words_change_needs_a_key(key, words):
    minutes = itertools.count()

    async def ask(ctx: ToolContext):
        return await ctx.ask(f"It is 12:{next(minutes):02}. Go?", key=key)

    assert words in await answers_to(ask)


async def test_run_again_covers_the_version_that_the_person_was_asked_about():
    old = define_tool(refund, ask_if_unknown=True)
    new = define_tool(in_dollars, name="refund", version=2, ask_if_unknown=True)
    first = scripted(REFUND, ".", tools=[old])
    await first.send("go")
    crashed = await crashed_after(first, "tool_call_start")
    second = scripted(".", tools=[old], input_handler=lambda _: Approval(True), **crashed)
    await second.resume()
    assert (await second.logged("tool_result"))[0].content == "500 cents"
    asked, crashed = [], await crashed_after(second, "input_resolved")
    deployed = scripted(".", tools=[new], input_handler=noting(asked, Approval(True)), **crashed)
    await deployed.resume()
    assert ["refund has changed since" in request.prompt for request in asked] == [True]
    assert (await deployed.logged("tool_result"))[0].content == "500 dollars"


@pytest.mark.parametrize("rules", [policy(ask="refund"), None])
@pytest.mark.parametrize(("answer", "status"), [(True, "completed"), (False, "unknown")])
async def test_an_approved_call_is_not_retried_unasked_with_a_changed_tool(rules, answer, status):
    old = define_tool(refund, retry_safe=True)
    new = define_tool(in_dollars, name="refund", version=2, retry_safe=True)
    first = scripted(REFUND, ".", tools=[old], policy=policy(ask="refund"), approval_handler=lambda _: True)
    await first.send("go")
    asked, crashed = [], await crashed_after(first, "tool_call_start")
    deployed = scripted(".", tools=[new], policy=rules, approval_handler=noting(asked, answer), **crashed)
    await deployed.resume()
    assert ["refund has changed" in request.note for request in asked] == [True]
    assert [result.status for result in await deployed.logged("tool_result")] == [status]
