"""Calls that return as soon as a run can only wait, and say for what."""

import asyncio
import json

import pytest

from perdure.client import RefusedError, SyncClient
from tests.support.daemon import eventually
from tests.support.model_server import Call, Reply
from tests.support.shop_fixtures import pending


async def test_send_returns_each_request_in_turn_and_then_the_answer(shop, client):
    name = shop.script(Call("refund", {"amount": 40}), Call("ask_user", {"question": "More?"}), "Done.")

    first = await client.send(name, session=name, until="waiting")
    [approval] = first.requests
    assert (first.stop_reason, first.text, first.waits) == ("waiting", "", ())
    assert (approval.tool, approval.input["amount"], first.usage.input_tokens > 0) == ("refund", 40, True)
    assert (await client.send("Hurry.", session=name, until="waiting")).requests == first.requests

    await client.approve(approval.id)
    [question] = (await client.result(name, until="waiting")).requests
    assert question.kind == "question"

    await client.answer(question.id, "No.")
    last = await client.result(name, until="waiting")
    assert (last.stop_reason, last.text, last.requests) == ("stop", "Done.", ())
    for _ in range(20):
        await client.feedback(name, 1)
    assert await client.result(name) == last


async def test_a_tool_that_runs_beside_a_request_is_waited_for(shop, client):
    gate = shop.new_gate()
    name = shop.script([Call("refund", {"amount": 1}), Call("deploy", {"gate": gate})], "Done.")

    async def follow():
        return [event.type async for event in stream]

    stream = client.run(name, session=name, until="waiting")
    following = asyncio.create_task(follow())
    await eventually(lambda: shop.journal(name))
    await pending(client, name)
    assert not (await asyncio.wait([following], timeout=0.3))[0]
    shop.open_gate(gate)

    assert "tool_result" in await following
    assert [request.tool for request in stream.waiting.requests] == ["refund"]


async def test_a_subagents_request_ends_its_parents_call(shop, client):
    child = shop.script(Call("refund", {"amount": 2}), "Refunded.")
    name = shop.script(Call("subagent", {"agent": "helper", "prompt": child}), "Done.")

    [request] = (await client.send(name, session=name, until="waiting")).requests
    assert request.ancestors == (name,)
    await client.approve(request.id)
    assert (await client.result(name, until="waiting")).text == "Done."


async def test_a_spent_budget_and_a_joined_tasks_request_hold_a_run_up_too(shop, client):
    name = shop.script(Reply(Call("deploy"), input_tokens=1500), "Done.")
    result = await client.send(name, session=name, agent="frugal", until="waiting")
    assert [request.kind for request in result.requests] == ["budget"]

    name = shop.script("Done.")
    await client.start_task(name, "refund", {"amount": 1}, kind="joinable")
    result = await client.send(name, session=name, until="waiting")
    assert [request.tool for request in result.requests] == ["refund"]


async def test_a_signal_is_listed_and_one_that_has_come_is_no_wait(courier):
    name = courier.script(Call("wait_for_signal", {"topic": "paid", "timeout_s": 3600}), "Paid.")
    async with courier.daemon.client() as client:
        result = await client.send(name, session=name, until="waiting")
        [wait] = result.waits
        assert (wait.kind, wait.topic, round(wait.deadline - wait.since)) == ("signal", "paid", 3600)
        await client.signal(name, "paid")
        assert (await client.result(name, until="waiting")).text == "Paid."


async def test_a_customer_learns_that_the_run_waits_and_not_for_which_call(shop, client):
    name = shop.script(Call("refund", {"amount": 3}), "Done.")
    token = await client.create_token(name, ["chat"])
    async with shop.daemon.client(token.secret) as customer:
        result = await customer.send(name, until="waiting")
    assert (result.stop_reason, result.requests, result.usage.input_tokens) == ("waiting", (), 0)


async def test_a_session_with_no_run_has_no_result_and_a_misspelt_until_sends_nothing(shop, client):
    session = await client.create_session()
    with pytest.raises(RefusedError, match="until is 'done' or 'waiting'"):
        await client.send("hi", session=session, until="wait")
    with pytest.raises(RefusedError, match="has had no run"):
        await client.result(session)


def test_the_sync_client_and_the_command_line_stop_at_a_wait(shop):
    name = shop.script(Call("refund", {"amount": 4}), "Done.")
    with SyncClient(shop.daemon.address, shop.daemon.token) as client:
        [request] = client.send(name, session=name, until="waiting").requests

    plain = shop.daemon.cli("run", "Well?", "--session", name, "--until", "waiting", check=False)
    assert (plain.returncode, plain.stdout) == (3, "")
    assert f"perdure approve {request.id}" in plain.stderr
    as_json = shop.daemon.cli("run", name, "--until", "waiting", "--json", check=False)
    last = json.loads(as_json.stdout.splitlines()[-1])
    assert (as_json.returncode, last["type"], last["requests"][0]["tool"]) == (3, "waiting", "refund")


async def test_a_run_that_was_rewound_away_is_no_result(shop, client):
    name = shop.script("Taken back.")
    await client.send(name, session=name)
    await client.rewind(name, 1)
    with pytest.raises(RefusedError, match="rewound"):
        await client.result(name)
