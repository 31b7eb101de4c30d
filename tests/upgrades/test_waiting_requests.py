"""A request that release 0.1.0 left waiting, or had just answered, runs without being asked again."""

import json
from pathlib import Path

import pytest

from perdure.kernel import Approval, memory_checkpointer, tool_call
from perdure.wire import event_from_json
from tests.upgrades.till import new_agent

LOGS = json.loads(Path(__file__).with_name("waiting_in_0.1.0.json").read_text())


async def carried_on(name, *replies, **parts):
    log = memory_checkpointer()
    await log.append("s", list(map(event_from_json, LOGS[name])))
    return new_agent(*replies, "Done.", checkpointer=log, **parts)


async def assert_ran_unasked(agent, result):
    events = await agent.history()
    assert [event.fingerprint for event in events if event.type == "approval_request"] == [""]
    assert [event.content for event in events if event.type == "tool_result"][-1] == result


@pytest.mark.parametrize(
    ("name", "edit", "result"),
    [
        ("defaults", {}, "7 9000 0 test None False"),
        ("defaults", {"amount": "40"}, "7 40 0 test None False"),
        ("validators", {}, "7 12.50 200 prod a/b True hunter2hunter2"),
        ("validators", {"fee": 3}, "7 12.50 300 prod a/b True hunter2hunter2"),
        ("edited", {}, "7 12.50 100 prod a/b True hunter2hunter2"),
    ],
)
async def test_a_request_that_the_first_release_left_waiting_can_be_approved_and_runs(name, edit, result):
    agent = await carried_on(name, approval_handler=lambda it: Approval(True, input=it.input | edit))
    await agent.resume()
    await assert_ran_unasked(agent, result)


@pytest.mark.parametrize("name", ["always_call", "always_tool"])
async def test_what_the_first_release_always_allowed_stays_allowed(name):
    agent = await carried_on(name, tool_call("refund", order=7))
    await agent.send("Again.")
    await assert_ran_unasked(agent, "7 9000 0 test None False")
