"""Input that was taken back never reaches the model, and a rewind takes away only what was seen."""

import pytest

from perdure.evals.replay.recording import steps_of
from perdure.kernel import Message, RefusedError, SteerController, events as e, fold_events, tool_call
from perdure.kernel.core.commands import Send
from perdure.kernel.core.handle import handle
from perdure.kernel.core.state import State
from tests.support.kernel import forever, scripted, texts


async def cancelled_with_input_queued(*, withdraw=False):
    steer = SteerController()

    async def work():
        steer.steer("delete everything")
        steer.follow_up("then tidy up")
        steer.abort(withdraw=withdraw)
        await forever()

    agent = scripted(tool_call("work"), "Hello.", tools=[work])
    assert (await agent.send("go", steer=steer)).stop_reason == "aborted"
    return agent


async def test_an_abort_can_withdraw_what_is_queued():
    agent = await cancelled_with_input_queued(withdraw=True)
    await agent.send("hello")

    assert texts(agent.model.requests[-1]) == ["go", "hello"]
    assert not any("steer" in step for step in steps_of(await agent.history()))


async def test_one_queued_input_is_withdrawn_and_the_other_delivered():
    agent = await cancelled_with_input_queued()
    first, second = (await agent.state()).queued_input

    await agent.withdraw(first.seq)
    await agent.withdraw(first.seq)
    await agent.send("hello")

    assert [event.target_seq for event in await agent.logged("hidden")] == [first.seq]
    assert texts(agent.model.requests[-1]) == ["go", "then tidy up", "hello"]
    with pytest.raises(RefusedError, match="not queued input"):
        await agent.withdraw(second.seq)


async def test_a_rewind_to_when_it_was_queued_does_not_bring_withdrawn_input_back():
    agent = await cancelled_with_input_queued(withdraw=True)

    await agent.rewind((await agent.logged("steer"))[-1].seq)
    await agent.send("hello")

    assert texts(agent.model.requests[-1]) == ["go", "hello"]


async def test_a_rewind_that_names_an_old_head_is_refused():
    agent = scripted("one", "two")
    await agent.send("first")
    head = (await agent.state()).seq
    await agent.send("second")

    with pytest.raises(RefusedError, match=f"not {head}") as refusal:
        await agent.rewind(2, expected_head=head)
    assert not await agent.logged("rewound")

    await agent.rewind(2, expected_head=int(refusal.value.details["head"]))
    assert len(await agent.logged("rewound")) == 1


def test_a_subagents_prompt_is_its_parents_words_also_as_the_first_release_stored_it():
    created = e.SessionCreated("refunds", ("root",), ("triage",), "call00001")
    prompt = Message.user("I checked with finance")
    _, start, message = handle(State(), Send(prompt, id="delegate", by="ada", creates=created))
    assert (start.by, message.origin, message.by) == ("ada", "agent", "triage")

    stored = e.MessageEvent(prompt, "user", command_id="delegate", by="ada")
    for event in (message, stored):
        state = fold_events([created, start, event])
        assert (state.view.entries[0].origin, state.run.needs_reply) == ("agent", True)
    assert fold_events([e.SessionCreated("refunds"), start, stored]).view.entries[0].origin == "user"
