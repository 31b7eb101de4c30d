"""The inbox: requests that outlive the daemon, and every kind of answer."""

import asyncio
import time

import pytest

from perdure.kernel import RefusedError
from tests.support.daemon import eventually
from tests.support.model_server import Call, Reply
from tests.support.shop_fixtures import finished, of_type, pending, with_and_without_a_crash


async def ask_for_refund(shop, client, *, agent="", **input):
    name = shop.script(["Refunding now.", Call("refund", input)], "Finished.")
    await client.start(name, session=name, agent=agent)
    return name, (await pending(client, name))[0]


async def test_a_request_survives_a_restart_and_the_first_of_two_answers_wins(shop, client):
    name, request = await ask_for_refund(shop, client, amount=10)
    tokens = [await client.create_token(f"{desk}-{name}", ["approve"]) for desk in ("desk1", "desk2")]
    shop.daemon.restart()

    async with shop.daemon.client(tokens[0].secret) as one, shop.daemon.client(tokens[1].secret) as other:
        inboxes = [ui.watch_approvals(session=name) for ui in (one, other)]
        assert [(await anext(inbox)).opened for inbox in inboxes] == [(request,), (request,)]
        answers = await asyncio.gather(
            one.approve(request.id), other.deny(request.id), return_exceptions=True
        )
        closed = [(await anext(inbox)).closed[0] for inbox in inboxes]

    [refusal] = [answer for answer in answers if isinstance(answer, RefusedError)]
    winner = 1 - answers.index(refusal)
    assert refusal.details == {"by": tokens[winner].token.name, "decision": ["allow", "deny"][winner]}
    assert {(each.by, each.decision) for each in closed} == {
        (refusal.details["by"], refusal.details["decision"])
    }
    await finished(client, name)
    assert shop.journal(name) == [["refund 10 0"], []][winner]


async def test_only_an_unknown_outcome_can_be_answered_as_failed(shop, client):
    name = shop.script(Call("ask_user", {"question": "Which?"}), "Done.")
    await client.start(name, session=name)
    [question] = await pending(client, name)
    refused = await asyncio.to_thread(
        shop.daemon.cli, "answer", question.id, "This one", "--failed", check=False
    )
    assert "only the real result of an unknown outcome" in refused.stderr
    await client.deny(question.id)


async def test_text_is_no_leave_to_run_a_call_or_to_spend_more(shop, client):
    refunding, approval = await ask_for_refund(shop, client, amount=10)
    spending = shop.script(Reply(Call("deploy"), input_tokens=1500), "Done.")
    await client.start(spending, session=spending, agent="frugal")
    [budget] = await pending(client, spending)

    for session, request in ((refunding, approval), (spending, budget)):
        with pytest.raises(RefusedError, match="not a question; approve it or deny it"):
            await client.answer(request.id, "no")
        assert await client.approvals(session=session) == [request]


@pytest.mark.parametrize("invented", ["nonsense", "nosuchsession.0123456789", "\0.x", "{name}.0123456789"])
async def test_an_invented_id_is_not_found(shop, client, invented):
    name, _ = await ask_for_refund(shop, client, amount=10)

    with pytest.raises(RefusedError) as refused:
        await client.approve(invented.format(name=name))

    assert refused.value.code == "not_found"
    await client.cancel(name)


async def test_a_request_shows_what_a_person_needs_and_hides_secrets(shop, client):
    name, request = await ask_for_refund(shop, client, amount=10, token="hunter2hunter2")

    assert (request.tool, request.input) == ("refund", {"amount": 10, "order": 0, "token": "[redacted]"})
    assert (request.event.rule, request.event.preamble, request.agent) == (
        "ask:refund",
        "Refunding now.",
        "default",
    )
    assert (await client.session(name)).status == "waiting"
    assert request not in await client.approvals(agent="other")
    await client.cancel(name)


@with_and_without_a_crash
async def test_parallel_calls_ask_together_and_each_answer_finds_its_call(shop, client, crash):
    name = shop.script([Call("refund", {"amount": 1}, id="x"), Call("refund", {"amount": 2}, id="x")], "Ok.")
    await client.start(name, session=name)
    first, second = await pending(client, name, 2)

    await client.deny(second.id, "not that one")
    if crash:
        shop.daemon.restart()
    await client.approve(first.id)

    await finished(client, name)
    assert shop.journal(name) == ["refund 1 0"]
    results = [result.content for result in shop.requests(name)[-1].tool_results]
    assert results[0] == "refunded 1"
    assert "not that one" in results[1]


@with_and_without_a_crash
async def test_an_edit_is_checked_logged_and_told_to_the_model(shop, client, crash):
    name, request = await ask_for_refund(shop, client, amount=100, token="hunter2hunter2")
    if crash:
        shop.daemon.restart()
    for edit, code in [
        ({"amount": "lots"}, "invalid"),
        ({"amount": 40}, "invalid"),  # It would drop the token.
        (request.input | {"amount": 5000}, "forbidden"),
        (request.input | {"amount": "5000"}, "forbidden"),
        ({"amount": 40, "token": "[redacted]x"}, "invalid"),
    ]:
        with pytest.raises(RefusedError) as refused:
            await client.approve(request.id, input=edit)
        assert refused.value.code == code

    await client.approve(request.id, input=request.input | {"amount": 40})

    log = await finished(client, name)
    assert shop.journal(name) == ["refund 40 0 hunter2hunter2"]
    assert of_type(log, "tool_use")[0].input["amount"] == 100
    assert '"amount":40' in of_type(log, "approval_resolved")[0].arguments
    assert "A person changed" in shop.requests(name)[-1].tool_results[0].content


@with_and_without_a_crash
async def test_always_covers_the_call_or_the_tool_but_never_a_denial(shop, client, crash):
    name = shop.script(*(Call("refund", {"amount": amount}) for amount in (1, 1, 2, 3, 5000)), "Ok.")
    await client.start(name, session=name)

    await client.approve((await pending(client, name))[0].id, always="call")
    [request] = await pending(client, name)
    if crash:
        shop.daemon.restart()
    await client.approve(request.id, always="tool")

    log = await finished(client, name)
    assert (request.input["amount"], len(of_type(log, "approval_request"))) == (2, 2)
    assert [line.split()[1] for line in shop.journal(name)] == ["1", "1", "2", "3"]
    assert of_type(log, "tool_result")[-1].status == "denied"


@with_and_without_a_crash
async def test_a_deadline_denies_even_if_it_passed_while_the_daemon_was_down(shop, client, crash):
    name = shop.script(Call("refund", {"amount": 1}), "Too late.")
    async with client.run(name, session=name, agent="hasty") as events:
        request = await anext(event async for event in events if event.type == "approval_request")
    if crash:
        shop.daemon.kill()
    await eventually(lambda: time.time() > request.deadline)
    if crash:
        shop.daemon.start()

    with pytest.raises(RefusedError, match="expired"):
        await client.approve(request.id)

    assert of_type(await finished(client, name), "approval_resolved")[0].decision == "expired"
    assert shop.journal(name) == []


@with_and_without_a_crash
async def test_a_question_waits_in_the_same_inbox(shop, client, crash):
    name = shop.script(Call("ask_user", {"question": "Which order?"}), "Thanks.")
    await client.start(name, session=name)
    [request] = await pending(client, name)
    if crash:
        shop.daemon.restart()

    await client.answer(request.id, "order 7")

    await finished(client, name)
    assert (request.kind, request.event.prompt) == ("question", "Which order?")
    assert shop.requests(name)[-1].tool_results[0].content == "order 7"


async def test_an_agent_can_require_a_second_person(shop, client):
    name, request = await ask_for_refund(shop, client, agent="guarded", amount=1)
    with pytest.raises(RefusedError, match="someone else must approve"):
        await client.approve(request.id)

    async with shop.daemon.client((await client.create_token(f"desk-{name}", ["approve"])).secret) as desk:
        await desk.approve(request.id)

    assert of_type(await finished(client, name), "approval_resolved")[0].by == f"desk-{name}"


async def test_a_call_whose_tool_was_removed_while_it_waited_ends_in_an_error_result(own_shop, start_daemon):
    daemon = start_daemon(own_shop.config(), **own_shop.daemon_options())
    async with daemon.client() as client:
        name, request = await ask_for_refund(own_shop, client, amount=1)
        daemon.configure(own_shop.config(tools=["shop_tools:deploy"]))
        daemon.restart()

        await client.approve(request.id)

        log = await finished(client, name)
    assert "no tool named 'refund'" in of_type(log, "tool_result")[0].content
    assert "refund" not in [tool.name for tool in of_type(log, "configured")[-1].tools]
    assert log[-1].reason == "stop"
