"""Whatever waits for a person ends the run as an interrupt, and the next run answers it."""

import asyncio
import dataclasses
from datetime import datetime

import httpx2
import pytest

from perdure.client import PendingRequest
from perdure.kernel.events import ApprovalRequest
from perdure.web.agui.interrupts import to_interrupt
from tests.support.daemon import eventually
from tests.support.model_server import Call, Reply
from tests.support.shop_fixtures import finished, pending
from tests.web.agui.ui import Ui, cancelled, resolved

SUCCESS = {"type": "success"}


def refund(amount):
    return Call("refund", {"amount": amount})


async def test_an_edited_approval_runs_the_call_once(shop, client, chat):
    ui = chat(refund(40), "Refunded.")
    [interrupt] = await ui.interrupts()
    assert (interrupt["reason"], interrupt["metadata"]["input"]["amount"]) == ("tool_call", 40)
    assert interrupt["metadata"]["rules"] == [{"id": "ask:refund", "reason": ""}]
    assert interrupt["toolCallId"] == ui.messages[-1]["toolCalls"][0]["id"]
    assert interrupt["responseSchema"]["required"] == ["approved"]

    for payload in [
        {},
        {"approved": "no"},
        {"approved": True, "editedArguments": {"amount": 1}},
        {"approved": True, "editedArgs": {"amount": "much"}},
    ]:
        assert (await ui.post(resolved(interrupt, **payload))).status_code == 400
    runner = await client.create_token(f"runner-{ui.thread}", ["run"])
    answer = resolved(interrupt, approved=True, editedArgs={"amount": 30})
    assert (await ui.post(answer, headers={"Authorization": f"Bearer {runner.secret}"})).status_code == 403
    assert not shop.journal(ui.thread)

    assert (await ui.run(answer))["outcome"] == SUCCESS
    assert "TOOL_CALL_START" not in ui.types
    assert (await ui.run(answer))["outcome"] == SUCCESS
    assert ui.shown[2:] == [("tool", "refunded 30"), ("assistant", "Refunded.")]
    assert shop.journal(ui.thread) == ["refund 30 0"]
    assert '"amount":30' in ui.messages[1]["toolCalls"][0]["function"]["arguments"].replace(" ", "")


async def test_an_interrupt_that_is_left_out_stays_open(shop, client, chat):
    ui, stranger = chat([refund(1), refund(2)], "Done."), chat(refund(3), "Done.")
    await client.start(stranger.thread, session=stranger.thread)
    await ui.run()
    await pending(client, ui.thread, 2)
    first, second = await ui.interrupts()
    [foreign] = await pending(client, stranger.thread)
    unknown = [resolved({"id": id}, approved=True) for id in (f"{foreign.id}~1", "nonsense")]

    [again] = await ui.interrupts(resolved(first, approved=True), *unknown)

    assert again["toolCallId"] == second["toolCallId"]
    assert len(ui.custom("perdure.not_pending")) == 2
    assert (await ui.say("Never mind.").run(cancelled(again)))["outcome"] == SUCCESS
    assert shop.requests(ui.thread)[-1].last_user_text == "Never mind."
    assert [each["role"] for each in ui.messages].count("tool") == 2
    assert len(shop.journal(ui.thread)) == 1
    await client.deny(foreign.id)


async def test_an_answer_from_another_frontend_or_the_deadline_comes_first(shop, client, chat):
    ui, late = chat(refund(5), "Understood."), chat(refund(5), "Too late.", path="/agui/hasty")
    [interrupt] = await ui.interrupts()
    await client.deny(interrupt["metadata"]["requestId"])
    await finished(client, ui.thread)

    assert (await ui.run(resolved(interrupt, approved=True)))["outcome"] == SUCCESS
    assert [(each["decision"], each["by"]) for each in ui.custom("perdure.resolved")] == [("deny", "admin")]
    assert ui.shown[-1] == ("assistant", "Understood.")

    # A busy machine may reach the deadline before the endpoint interrupts, so the interrupt is made here.
    await client.start(late.thread, session=late.thread, agent="hasty")
    [asked] = [each for each in await finished(client, late.thread) if isinstance(each, ApprovalRequest)]
    request = PendingRequest(asked.id, late.thread, "hasty", (), asked)
    interrupt = to_interrupt(request, asked.seq, call_is_shown=True).model_dump(by_alias=True)
    assert abs(datetime.fromisoformat(interrupt["expiresAt"]).timestamp() - asked.deadline) < 0.001
    late.messages.clear()
    assert "has expired" in (await late.run(resolved(interrupt, approved=True)))["message"]
    assert (await late.run(cancelled(interrupt)))["outcome"] == SUCCESS
    assert not shop.journal(ui.thread) and not shop.journal(late.thread)

    disguised = dataclasses.replace(request, event=dataclasses.replace(asked, arguments='{"to": "a\u202eb"}'))
    assert "a⟨U+202E⟩b" in to_interrupt(disguised, 0, call_is_shown=True).message


@pytest.mark.parametrize("deadline", [1e12, 1e18, float("inf")])
def test_a_deadline_beyond_any_date_is_left_out(deadline):
    asked = ApprovalRequest("s.1", "c1", "refund", "{}", deadline=deadline)
    request = PendingRequest(asked.id, "s", "default", (), asked)
    assert to_interrupt(request, 0, call_is_shown=True).expires_at is None


async def test_a_question_a_subagents_approval_and_a_budget(shop, chat):
    child = shop.script(refund(9), "Child done.")
    ask = Call("ask_user", {"question": "Which order?", "options": ["7", "8"]})
    ui = chat(ask, Call("subagent", {"agent": "helper", "prompt": child}), "All done.")

    [question] = await ui.interrupts()
    assert (question["reason"], question["message"]) == ("input_required", "Which order?")
    assert question["metadata"]["options"] == ["7", "8"]
    assert (await ui.post(resolved(question, answer=" "))).status_code == 400
    [nested] = await ui.interrupts(resolved(question, answer="7"))
    assert (nested["reason"], nested["metadata"]["agent"]) == ("confirmation", "helper")
    assert "toolCallId" not in nested
    assert (await ui.run(resolved(nested, approved=True)))["outcome"] == SUCCESS
    assert [text for role, text in ui.shown if role == "tool"] == ["7", "Child done."]

    frugal = chat(Reply(Call("lookup"), input_tokens=1500), "Done.", path="/agui/frugal")
    [budget] = await frugal.interrupts()
    assert budget["metadata"]["kind"] == "budget"
    await frugal.run(resolved(budget, approved=True, editedArgs={"max_tokens": 50_000}))
    assert frugal.shown[-1] == ("assistant", "Done.")


async def test_a_stream_outlasts_a_killed_daemon_and_asks_what_became_of_the_call(shop, chat):
    ui = chat(Call("wire", {"gate": shop.new_gate()}), "Noted.")
    running = asyncio.create_task(ui.interrupts())
    await eventually(lambda: shop.journal(ui.thread) and len(ui.messages) == 2)

    await asyncio.to_thread(shop.daemon.restart)

    [interrupt] = await running
    assert (interrupt["reason"], interrupt["metadata"]["kind"]) == ("input_required", "unknown_outcome")
    for careless in ({}, {"approved": True}, {"result": ""}, {"result": "sent", "runAgain": True}):
        assert (await ui.post(resolved(interrupt, **careless))).status_code == 400
    assert (await ui.run(resolved(interrupt, result="transfer 77", failed=True)))["outcome"] == SUCCESS
    assert [it["metadata"] for it in ui.events if it["type"] == "TOOL_CALL_RESULT"] == [{"status": "failed"}]
    assert "transfer 77" in ui.shown[2][1]
    assert shop.journal(ui.thread) == ["wire"]


@pytest.mark.system
async def test_under_a_quorum_the_interrupt_comes_again_until_enough_people_have_answered(team):
    for name in ("ann", "bo"):
        await team.person(name, "finance")
    async with httpx2.AsyncClient(base_url=team.shop.console, timeout=60, trust_env=False) as http:
        ui = Ui(http, name := team.shop.script(refund(900), "Refunded.")).say(name)
        http.headers["Authorization"] = f"Bearer {team.secrets['ann']}"
        [first] = await ui.interrupts()
        [again] = await ui.interrupts(resolved(first, approved=True))
        assert (first["metadata"]["needs"], again["metadata"]["voters"]) == ("2 from finance", ["ann"])
        assert [it["value"]["by"] for it in ui.events if it.get("name") == "perdure.vote"] == ["ann"]
        assert (await ui.post(resolved(again, approved=True))).status_code == 403

        http.headers["Authorization"] = f"Bearer {team.secrets['bo']}"
        assert (await ui.run(resolved(again, approved=True)))["outcome"] == SUCCESS
    assert team.shop.journal(name) == ["refund 900 0"]
