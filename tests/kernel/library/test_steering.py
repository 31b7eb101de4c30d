"""Input that arrives while a run is under way."""

import pytest

from perdure.kernel import Message, Middleware, RefusedError, State, SteerController, tool_call
from perdure.kernel.core.commands import Send
from perdure.kernel.core.fold import apply
from perdure.kernel.core.handle import handle
from tests.support.kernel import scripted, texts


@pytest.fixture
def steer():
    return SteerController()


async def test_a_steer_is_read_before_the_next_model_call_and_a_follow_up_at_the_end(steer):
    def work():  # In a thread of its own.
        steer.follow_up("afterwards")
        steer.steer("meanwhile")

    agent = scripted(tool_call("work"), "first", "second", tools=[work])
    assert (await agent.send("go", steer=steer)).text == "second"
    assert [texts(request) for request in agent.model.requests[1:]] == [
        ["go", "meanwhile"],
        ["go", "meanwhile", "first", "afterwards"],
    ]
    assert len(await agent.logged("done")) == 1


async def test_a_steer_during_the_last_model_call_earns_another_turn(steer):
    agent = scripted(lambda _: steer.steer("wait") or "first", "second")
    assert (await agent.send("go", steer=steer)).text == "second"
    assert texts(agent.model.requests[1]) == ["go", "first", "wait"]


async def test_a_steer_that_comes_as_the_run_ends_starts_another(steer):
    class LastMoment(Middleware):
        async def after_agent(self, ctx, done):
            if done.run == 1:
                steer.steer("wait")

    agent = scripted("first", "second", middleware=[LastMoment()])
    result = await agent.send("go", steer=steer)
    assert (result.text, result.usage) == ("second", (await agent.state()).usage)
    assert texts(agent.model.requests[1]) == ["go", "first", "wait"]


def test_a_command_that_is_sent_again_applies_once():
    state, late = State(), Send(Message.user("wait"), id="late")
    for command in (Send(Message.user("go")), late):
        for event in handle(state, command):
            apply(state, event)
    assert (handle(state, late), len(state.queue)) == ([], 1)


async def test_what_is_given_between_runs_is_kept_for_the_next(steer):
    agent = scripted("first", "second")
    await agent.send("one", steer=steer)
    steer.steer("kept")
    await agent.send("two", steer=steer)
    assert texts(agent.model.requests[1]) == ["one", "first", "two", "kept"]


async def test_an_abort_keeps_queued_input_for_the_next_run(steer):
    def stop():
        steer.steer("kept")
        steer.abort()

    agent = scripted(tool_call("stop"), "next", tools=[stop])
    assert (await agent.send("go", steer=steer)).stop_reason == "aborted"
    await agent.send("again")
    assert texts(agent.model.requests[1]) == ["go", "kept", "again"]


async def test_the_queue_of_input_is_bounded(steer):
    def flood(_):
        with pytest.raises(RefusedError, match="limit"):
            for _ in range(101):
                steer.steer("more")
        return "first"

    agent = scripted(flood, "second")
    await agent.send("go", steer=steer)
    assert texts(agent.model.requests[1]).count("more") == 100
    flood(None)
