"""The providers and the kernel together."""

import pytest

from perdure.kernel import create_agent, define_tool, retry
from perdure.providers import with_fallback
from tests.providers.helpers import ANTHROPIC, APIS, CHAT, ask, chunk, each_api
from tests.support.model_server import Call, Close, Raw, StreamError, Thinking


@define_tool(name="shop.look_up")
def look_up(order: int) -> str:
    """Find an order."""
    return f"order {order} is on its way"


async def test_a_conversation_changes_provider_half_way(connect, model_server):
    def script(request):
        if request.messages[-1].result:
            return request.tool_results[-1].content
        return [Thinking("Hm."), Call(request.tool_names[0], {"order": request.turn}, id="always-the-same")]

    model_server.script(script)
    agent = create_agent(model=connect(CHAT), tools=[look_up])

    for number, model in enumerate([*APIS, CHAT]):
        agent.model = connect(model)
        assert (await agent.send("And now?")).text == f"order {number * 2} is on its way"
    assert len({result.call_id for result in model_server.requests[-1].tool_results}) == 4


@each_api
async def test_broken_streams_are_retried_and_leave_no_trace_in_the_answer(model, connect, model_server):
    model_server.script(["Half", StreamError()], ["Half", Close()], "Whole.")
    agent = create_agent(model=connect(model), middleware=[retry()])

    assert (await agent.send("Hello")).text == "Whole."
    assert model_server.requests[2].raw == model_server.requests[0].raw


async def test_the_log_names_the_fallback_that_answered(connect, model_server):
    model_server.script(["Half", StreamError()], "Whole.")
    agent = create_agent(model=with_fallback(connect(ANTHROPIC), connect(CHAT)), middleware=[retry()])

    ends = [event async for event in agent.run("Hello") if event.type == "model_call_end"]

    assert [(bool(end.error), end.model) for end in ends] == [(True, ""), (False, CHAT)]


@pytest.mark.parametrize("count", [-1, 2**63])
async def test_a_count_of_tokens_that_cannot_be_true_is_left_out(connect, model_server, count):
    usage = {"prompt_tokens": count, "completion_tokens": 3}
    model_server.script([chunk("stop", content="Hi"), Raw({"choices": [], "usage": usage}), Close()])
    reply = await ask(connect(CHAT))
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (0, 3)
