"""The log keeps what a person needs later: a task's last output, unknown costs, and answers that hold."""

from dataclasses import replace

import pytest

from perdure.kernel import (
    Message,
    ProviderError,
    RefusedError,
    ToolCall,
    ToolContext,
    Usage,
    events as e,
    fold_events,
    tool_call,
)
from perdure.kernel.core.commands import Answer
from perdure.kernel.core.handle import handle
from perdure.kernel.types.requirements import Requirement
from tests.support.kernel import CheckedAgent, forever, scripted, texts

TURN = e.RunStart(1, by="ann"), e.MessageEvent(Message.user("Go"), "user"), e.TurnStart(1)


@pytest.mark.parametrize(("always", "covered"), [("tool", "abc"), ("call", "ab"), ("", "a")])
def test_always_also_answers_the_calls_that_already_wait(always, covered):
    first = e.ApprovalRequest("a", "a", "refund", "{}", digest="one", fingerprint="v1")
    changes = {
        "a": {},
        "b": {},
        "c": {"digest": "two"},
        "another tool": {"tool": "deploy"},
        "another version": {"fingerprint": "v2"},
        "needs a second person": {"second_person": True},
        "needs a quorum": {"requirements": (Requirement(quorum=2),)},
    }
    requests = [replace(first, id=id, call_id=id, **change) for id, change in changes.items()]
    reply = e.MessageEvent(Message.assistant(*(ToolCall(it.tool, "{}", it.id) for it in requests)))
    state = fold_events([*TURN, reply, *requests])
    answers = handle(state, Answer("a", True, always=always, by="ann"))
    assert [(it.id, it.decision, it.by) for it in answers] == [(id, "allow", "ann") for id in covered]


def test_a_cap_must_be_above_what_is_spent():
    request = e.InputRequest("r", "Raise it?", "budget", arguments='{"max_tokens": 2400}')
    state = fold_events([*TURN, e.ModelCallStart(), e.ModelCallEnd(Usage(1200, cost_usd=0.5)), request])
    answer = Answer("r", True)
    for caps, problem in (
        ('{"max_tokens": 1200}', "spent 1,200"),
        ('{"max_cost_usd": 0.25}', "spent 0.5"),
        ('{"max_tokens": 9223372036854775808}', "too large"),
        ('{"max_cost_usd": 1e999}', "too large"),
    ):
        with pytest.raises(RefusedError, match=problem):
            handle(state, replace(answer, arguments=caps))
    assert handle(state, replace(answer, arguments='{"max_tokens": 1201}'))[-1].max_tokens == 1201


def test_model_calls_whose_usage_never_came_are_counted():
    refused, lost = [e.ModelCallStart(1), e.ModelCallEnd(error="429")], [e.ModelCallStart(2)]
    cancelled = [e.ModelCallStart(3), e.ModelCallEnd(finish_reason="interrupted")]
    log = [*TURN, *refused, *lost, *cancelled, e.ModelCallStart(4), e.TurnEnd(1), e.Forked("source", 10)]
    counts = [fold_events(log, seq).unmetered_calls for seq in range(4, len(log) + 1)]
    assert counts == [0, 0, 0, 1, 2, 2, 3, 0]


async def test_a_reply_that_breaks_off_is_one_of_them():
    class Breaking:
        id = "breaking"

        async def stream(self, request):
            yield e.TextDelta("So far")
            raise ProviderError("cut", status=400)

    agent = CheckedAgent(Breaking())
    await agent.events("Go")
    assert (await agent.state()).unmetered_calls == 1


async def test_a_cancelled_task_keeps_the_end_of_its_output_for_people_only():
    async def build(ctx: ToolContext) -> str:
        async def work(task):
            task.write("x" * 5000 + "linking\n")
            task.cancel()
            await forever()

        return ctx.background.spawn("build", work, "joinable").id

    agent = scripted(tool_call("build"), "Waiting.", "Done.", tools=[build])
    await agent.send("Go")
    [ended] = await agent.logged("background_completed")
    assert (ended.status, len(ended.output), ended.output[-8:]) == ("cancelled", 4000, "linking\n")
    assert "linking" not in "".join(texts((await agent.state()).view))
