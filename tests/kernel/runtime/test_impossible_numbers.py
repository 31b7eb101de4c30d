"""A number that no clock or bill can have neither turns a cap off nor reaches the log."""

import math

import pytest

from perdure.kernel import Message, ModelResponse, Usage, create_agent, permission, policy, tool_call
from tests.support.kernel import scripted


def pay():
    return "paid"


class Billing:
    """Calls `pay` for ever, and reports the given usage for its first call."""

    id = "billing"

    def __init__(self, first):
        self.usage = first

    async def stream(self, request):
        usage, self.usage = self.usage, Usage(100, 0, cost_usd=1.0)
        yield ModelResponse(Message.assistant("", tool_call("pay")), usage)


@pytest.mark.parametrize(
    ("first", "cap"),
    [
        (Usage(cost_usd=math.nan), {"max_cost_usd": 2}),
        (Usage(cost_usd=-1000.0), {"max_cost_usd": 2}),
        (Usage(-(10**6), -5), {"max_tokens": 200}),
    ],
)
async def test_a_providers_nonsense_does_not_turn_a_cap_off(first, cap):
    result = await create_agent(Billing(first), tools=[pay], max_turns=10, **cap).send("go")
    assert result.usage == Usage(200, 0, cost_usd=2.0)


@pytest.mark.parametrize("deadline_s", [1e18, math.inf])
async def test_an_approval_that_may_wait_for_ever_has_no_deadline(deadline_s):
    parts = {"policy": policy(ask="pay"), "approval_handler": lambda _: True}
    agent = scripted(tool_call("pay"), "done", tools=[pay], approval_deadline_s=deadline_s, **parts)
    await agent.send("go", raises=True)
    assert [request.deadline for request in await agent.logged("approval_request")] == [None]


def test_a_gates_deadline_must_be_a_number():
    with pytest.raises(ValueError, match="deadline_s must be a number"):
        permission(policy(ask="pay"), deadline_s=math.nan)
