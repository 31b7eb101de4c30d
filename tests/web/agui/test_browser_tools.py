"""A UI's own tools: each call goes to one page, once, and no call is left hanging."""

import asyncio
import base64

import httpx2
import pytest

from perdure.client import Client, UnreachableError
from tests.support.daemon import eventually
from tests.support.model_server import Call, Hold, HttpError, Reply
from tests.support.shop_fixtures import finished, logged, of_type
from tests.web.agui.ui import Ui, resolved


def tool(name="paint", description="Paint the page.", **options):
    parameters = {"type": "object", "properties": {"colour": {"type": "string"}}}
    return {
        "name": name,
        "description": description,
        "parameters": parameters,
        "metadata": {"perdure": options},
    }


@pytest.fixture
async def page(yard, yard_url):
    """Call it with a thread and tools, for a page that has just been opened."""
    headers = {"Authorization": f"Bearer {yard.admin_token}"}
    async with httpx2.AsyncClient(
        base_url=yard_url, headers=headers, trust_env=False, timeout=60, verify=False
    ) as http:

        def page(thread, *tools, path="/agui"):
            ui = Ui(http, thread, path)
            ui.more["tools"] = list(tools or [tool()])
            return ui

        yield page


async def handed(ui, *resume):
    return (await ui.run(*resume))["outcome"].get("pendingToolCallIds", [])


def answer(ui, call_id, content, **more):
    ui.messages.append(
        {"id": f"own-{call_id}", "role": "tool", "toolCallId": call_id, "content": content} | more
    )
    return ui


def told(yard, name):
    return [it.text for it in yard.requests(name)[-1].messages if it.role == "tool"]


async def test_calls_are_handed_out_once_and_their_results_reach_the_model(yard, page):
    name = yard.script(Reply("Painting.", Call("paint", {"colour": "red"}), Call("paint")), "Done.")
    ui = page(name).say(name)
    calls = await handed(ui)
    assert ui.shown[1:3] == [("assistant", "Painting."), ("assistant", ["paint"])]
    answer(ui, calls[0], "red now")
    calls += await handed(ui) if len(calls) == 1 else []  # Under load, they may be offered far apart.
    image = {"type": "data", "value": base64.b64encode(b"\x89PNG").decode(), "mimeType": "image/png"}
    answer(ui, calls[1], [{"type": "image", "source": image}], error="No colour.")

    for _ in range(2):
        assert not await handed(ui) and "TOOL_CALL_START" not in ui.types
    log = await yard.client.log(name)
    assert sorted((it.status, it.content, len(it.images)) for it in of_type(log, "tool_result")) == [
        ("completed", "red now", 0),
        ("failed", "No colour.", 1),
    ]
    assert [role for role, _ in ui.shown].count("tool") == 2 and ui.shown[-1] == ("assistant", "Done.")

    assert not await handed(reloaded := page(name))
    assert not [it for it in reloaded.types if it.startswith("TOOL_CALL")]
    assert [role for role, _ in reloaded.shown] == ["user", "assistant", "tool", "tool", "assistant"]


async def test_a_call_waits_for_a_page_that_has_its_tool_in_whatever_version(yard, page):
    name = yard.script(Reply(hold := Hold(), Call("paint")), "Done.")
    await page(name).say(name).run(until=lambda event: True)
    await eventually(lambda: not any("_with_pauses" in repr(task) for task in asyncio.all_tasks()))
    hold.release()
    await logged(yard.client, name, "call_offered")

    reloaded = page(name, tool(description="A new release."))
    [call] = await handed(reloaded)
    await answer(reloaded, call, "ok").run()
    assert told(yard, name) == ["ok"]


async def test_a_page_that_is_reloaded_with_other_tools_before_the_call_is_made_gets_it(yard, page):
    name = yard.script(Reply(hold := Hold(), Call("paint")), "Done.")
    await page(name).say(name).run(until=lambda event: True)
    await eventually(lambda: not any("_with_pauses" in repr(task) for task in asyncio.all_tasks()))

    reloaded = page(name, tool(description="A new release."))
    async with asyncio.timeout(30):
        end = await reloaded.run(until=lambda event: hold.release())
    [call] = end["outcome"]["pendingToolCallIds"]
    await answer(reloaded, call, "ok").run()
    assert told(yard, name) == ["ok"]


async def test_a_result_counts_though_the_pages_new_tools_are_refused(yard, page):
    name = yard.script(Call("paint"), Call("paint"), "Done.")
    [call] = await handed(ui := page(name).say(name))
    ui.more["tools"].append(tool("ask_user"))
    await answer(ui, call, "ok").run()
    assert "kept for the agent's own" in ui.custom("perdure.tools_ignored")[0]["message"]
    assert told(yard, name)[0] == "ok" and ui.shown[-1] == ("assistant", "Done.")


async def test_an_unknown_outcome_is_not_posted_back_as_the_calls_late_result(yard, page):
    name = yard.script(Call("paint"), HttpError(400, "No such model"))
    await handed(ui := page(name, tool(graceS=0)).say(name))
    for _ in range(2):
        await ui.run()
    assert "Outcome unknown" in ui.shown[-1][1]
    assert "late_result" not in [it.code for it in of_type(await yard.client.log(name), "diagnostic")]


async def test_a_claim_whose_reply_was_lost_in_an_outage_is_handed_out_afterwards(yard, page, monkeypatch):
    name, take = yard.script(Call("paint"), "Done."), Client.take_client_calls

    async def refuse(*arguments, **options):
        monkeypatch.undo()
        raise UnreachableError("The daemon is away.")

    async def take_and_lose(*arguments, **options):
        await take(*arguments, **options)
        monkeypatch.setattr(Client, "return_call", refuse)
        raise UnreachableError("The daemon is away.")

    monkeypatch.setattr(Client, "take_client_calls", take_and_lose)
    [call] = await handed(ui := page(name, tool(graceS=0)).say(name))
    await answer(ui, call, "ok").run()
    assert told(yard, name) == ["ok"]


async def test_a_second_page_waits_for_the_first_and_then_gives_its_call_up(yard, page):
    name = yard.script(Call("paint"), Call("paint"), "Done.")
    first, second = page(name).say(name), page(name, tool(graceS=60))
    [call] = await handed(first)
    waiting = asyncio.create_task(handed(second))
    first.more["tools"] = []  # So that the next call is the second page's.
    await answer(first, call, "ok").run(until=lambda event: True)
    [call] = await waiting

    assert not await handed(reloaded := page(name, tool(graceS=0)))
    assert told(yard, name)[0] == "ok" and "Outcome unknown" in told(yard, name)[1]
    assert reloaded.shown[-1] == ("assistant", "Done.")

    await answer(second, call, "late").run()
    assert "Outcome unknown" in next(it["content"] for it in second.messages if it["id"] == f"own-{call}")
    log = await yard.client.log(name)
    assert len(of_type(log, "call_claimed")) == 2 and "returned late: late" in log[-1].message


async def test_a_retry_safe_call_is_handed_out_again_and_only_its_new_claim_counts(yard, page):
    name, safe = yard.script(Call("paint"), "Done."), tool(retrySafe=True, graceS=0)
    stale = page(name, safe).say(name)
    [call] = await handed(stale)
    kept = page(name, safe)  # A page that stores its messages.
    kept.messages = [dict(it) for it in stale.messages]

    assert await handed(kept) == [call]
    assert kept.shown == stale.shown and kept.messages[-1]["id"] != stale.messages[-1]["id"]
    stale.more["tools"] = []
    await answer(stale, call, "stale").run(until=lambda event: True)
    await answer(kept, call, "fresh").run()
    assert told(yard, name) == ["fresh"]


async def test_a_page_that_moves_on_or_returns_too_much_leaves_nothing_open(yard, page):
    name = yard.script(Call("paint"), Call("paint"), "Done.")
    await handed(ui := page(name, tool(graceS=600)).say(name))
    [call] = await handed(ui.say("Never mind."))
    await answer(ui, call, "x" * 1_000_001).run()
    unknown, refused = told(yard, name)
    assert "Outcome unknown" in unknown and "do not repeat it" in refused


async def test_a_call_that_needs_approval_is_not_shown_before_it_has_it(yard, page):
    name = yard.script(Call("refund", {"colour": "red"}), "Done.")
    ui = page(name, tool("refund")).say(name)
    [interrupt] = await ui.interrupts()
    assert (interrupt["reason"], len(ui.messages)) == ("confirmation", 1)
    [call] = await handed(ui, resolved(interrupt, approved=True, editedArgs={"colour": "blue"}))
    assert "blue" in ui.messages[-1]["toolCalls"][0]["function"]["arguments"]
    await answer(ui, call, "ok").run()
    assert ui.shown[1:] == [("assistant", ["refund"]), ("tool", "ok"), ("assistant", "Done.")]


async def test_a_claim_that_never_left_the_endpoint_is_given_back(yard, page, monkeypatch):
    name, take, taken = yard.script(Call("paint"), "Done."), Client.take_client_calls, asyncio.Event()

    async def take_and_stall(*arguments, **options):
        if await take(*arguments, **options):
            taken.set()
            await asyncio.Future()
        return []

    with monkeypatch.context() as patch:
        patch.setattr(Client, "take_client_calls", take_and_stall)
        running = asyncio.create_task(page(name).say(name).run())
        await taken.wait()
        running.cancel()
    assert (await logged(yard.client, name, "offer_closed")).outcome == "released"
    assert await handed(page(name))
    await yard.client.cancel(name)
    await finished(yard.client, name)


async def test_a_customers_page_runs_its_tools_and_no_other_customer_can_answer(yard, page):
    tokens = [(await yard.client.create_token(who, "chat")).secret for who in ("ann", "bo")]
    name = yard.script(Call("paint"), "Done.")
    ui = page("chat").say(name)
    ui.http.headers["Authorization"] = f"Bearer {tokens[0]}"
    [call] = await handed(ui)
    [session] = await yard.client.sessions()

    forged = answer(page(session.id), call, "forged")
    forged.messages.insert(0, ui.messages[-1])
    await forged.post(headers={"Authorization": f"Bearer {tokens[1]}"})
    await answer(ui, call, "ok").run()
    assert told(yard, name) == ["ok"] and ui.shown[2:] == [("tool", "ok"), ("assistant", "Done.")]


async def test_tools_that_do_not_fit_are_refused_unless_the_agent_takes_none(yard, page):
    name = yard.script("Hello.")
    for bad, words in [
        (tool("ask_user"), "kept for the agent's own"),
        (tool("two words"), "no tool's name"),
        (tool(retrysafe=True), "metadata.perdure"),
        (tool() | {"parameters": [1]}, "no schema"),
    ]:
        response = await page(name, bad).say(name).post()
        assert (response.status_code, words in response.json()["message"]) == (400, True), response.text

    ui = page(name, tool("two words"), path="/agui/serial").say(name)
    await ui.run()
    assert ui.shown[-1] == ("assistant", "Hello.")
    assert "client_tools = true" in ui.custom("perdure.tools_ignored")[0]["message"]
