"""Cases in which a guard could do nothing, or the model could be told what is not so."""

from dataclasses import replace

import pytest

from perdure.kernel import (
    Approval,
    RefusedError,
    RunStart,
    define_tool,
    fold_events,
    permission,
    policy,
    tool_call,
)
from perdure.kernel.core.commands import Answer
from perdure.kernel.core.fold import apply
from perdure.kernel.core.handle import handle
from perdure.kernel.events import InputRequest, Reconfigured
from tests.support.kernel import forever, scripted


class Detached:
    def __str__(self):
        raise RuntimeError("its database session is closed")


async def paid():
    return "paid"


async def forgets_to_await():
    return paid()


async def lines():
    yield "paid"


def declined():
    yield "trying"
    raise RuntimeError("declined")


@pytest.mark.parametrize(
    ("function", "status", "words"),
    [
        (lambda: Detached(), "completed", "succeeded, so do not repeat it"),
        (forgets_to_await, "completed", "paid"),
        (lambda: lines(), "completed", '["paid"]'),
        (lambda: declined(), "failed", "declined"),
    ],
)
async def test_a_result_says_whether_the_work_was_done(function, status, words):
    agent = scripted(tool_call("pay"), "done", tools=[define_tool(function, name="pay")])
    await agent.send("go")
    [result] = await agent.logged("tool_result")
    assert result.status == status and words in result.content


def test_text_is_not_taken_for_a_switch():
    with pytest.raises(TypeError, match="retry_safe must be True or False"):
        define_tool(paid, retry_safe="false")
    with pytest.raises(TypeError, match="dry_run must be True or False"):
        permission(policy(), dry_run="false")


async def test_always_ends_with_a_rewind_or_another_agent():
    parts = {"policy": policy(ask="paid"), "approval_handler": lambda _: Approval(True, always="tool")}
    agent = scripted("hello", *[tool_call("paid"), "done"] * 2, tools=[paid], **parts)
    await agent.send("hi")
    before = len(await agent.history())
    await agent.send("go")
    await agent.rewind(before)
    await agent.send("go")
    assert len(await agent.logged("approval_request")) == 2

    state = fold_events(await agent.history())
    apply(state, Reconfigured(model="other"))
    assert list(state.always_allowed) == ["paid"]
    apply(state, Reconfigured(agent="production"))
    assert state.always_allowed == {}


@pytest.mark.parametrize(("max_tokens", "codes"), [(None, ["cost_unknown"]), (10**6, [])])
async def test_a_cost_cap_that_cannot_count_says_so_once_a_run(max_tokens, codes):
    agent = scripted(tool_call("paid"), "done", tools=[paid], max_cost_usd=1, max_tokens=max_tokens)
    await agent.send("go")
    assert [event.code for event in await agent.logged("diagnostic")] == codes


async def test_the_agents_deadline_binds_a_gate_in_its_middleware():
    gate = permission(policy(ask="paid"), forever)
    agent = scripted(tool_call("paid"), "done", tools=[paid], middleware=[gate], approval_deadline_s=0.01)
    await agent.send("go")
    assert [event.decision for event in await agent.logged("approval_resolved")] == ["expired"]


def test_it_takes_a_second_person_to_have_a_call_run_again():
    state = fold_events([RunStart(1, by="ann"), InputRequest("s.1", "Was it paid?", "unknown_outcome")])
    again = Answer("s.1", True, second_person=True, by="ann")
    with pytest.raises(RefusedError, match="someone else must approve"):
        handle(state, again)
    for answer in (replace(again, by="bob"), replace(again, text="Paid."), replace(again, allow=False)):
        assert handle(state, answer)
