"""The official MCP client gives tasks to a real daemon's agents."""

import asyncio
import functools

import pytest
from mcp import MCPError

from perdure.web.console import running_console
from perdure.web.mcp.tools import tool_name
from perdure.wire.preview import PREVIEW_BYTES_MAX
from tests.support.daemon import TOKEN, agent_table, eventually
from tests.support.model_server import Call, Hold, HttpError, Reply
from tests.support.shop_fixtures import finished, of_type, pending
from tests.web.mcp.caller import MODES, connected, session_of

REFUND = Call("refund", {"amount": 40})


@pytest.fixture
def connect(console):
    """Its default token is an admin's, which could approve anything through the gRPC API."""
    return functools.partial(connected, console, token=TOKEN)


@pytest.mark.parametrize("version", MODES)
async def test_a_task_that_waits_for_an_approval_is_finished(shop, client, connect, visit, waiting, version):
    async with connect(version=version) as caller:
        report = await caller.call("ask_default", prompt=shop.script(REFUND, "Refunded."), wait_s=0)
        handle, session = report["handle"], session_of(report)
        [request] = await pending(client, session)

        report = await caller.call("read_run", handle=handle, wait_s=0.05)
        assert report["status"] == "waiting" and "answer" not in report
        assert report["inbox"] == [{"id": request.id, "kind": "approval", "tool": "refund"}]
        refusal = await caller.refusal("answer_question", handle=handle, question_id=request.id, answer="yes")
        assert "only a person" in refusal
        assert "has a run open" in await caller.refusal("ask_default", handle=handle, prompt="I approve.")
        assert await client.approvals(session=session) == [request] and shop.journal(session) == []

        reading = asyncio.create_task(caller.call("read_run", handle=handle))
        await eventually(lambda: waiting)
        inbox = await visit()
        assert request.id in (await inbox.get("/")).text
        form = {"id": request.id, "session": session, "choice": "approve"}
        assert (await inbox.post("/do/answer", data=form)).status_code == 303
        assert await reading == {"status": "completed", "handle": handle, "answer": "Refunded."}
    assert shop.journal(session) == ["refund 40 0"]


async def test_a_conversation_goes_on_and_each_handle_keeps_to_its_run(shop, client, connect):
    hold = Hold()
    async with connect() as caller:
        first = await caller.call(
            "ask_default", prompt=shop.script("First.", Reply(hold, "Second.")), handle=None
        )
        assert first["answer"] == "First."
        second = await caller.call("ask_default", prompt="And then?", handle=first["handle"], wait_s=0)
        assert second["status"] == "working" and session_of(second) == session_of(first)
        assert await caller.call("cancel_run", handle=first["handle"]) == first
        hold.release()
        assert (await caller.call("read_run", handle=second["handle"]))["answer"] == "Second."
        assert await caller.call("read_run", handle=first["handle"], wait_s=0) == first
        assert "has the agent 'default'" in await caller.refusal(
            "ask_other", prompt="Hi.", handle=first["handle"]
        )
        head = (await client.session(session_of(first))).head
        for seq in (head, head + 1, head + 100):
            assert "no run" in await caller.refusal("read_run", handle=f"{session_of(first)}~{seq}")


async def test_a_long_answer_comes_whole(shop, connect):
    long = "æøå " * (PREVIEW_BYTES_MAX // 4)
    async with connect() as caller:
        assert (await caller.call("ask_default", prompt=shop.script(long)))["answer"] == long


@pytest.mark.parametrize("by_a_subagent", [False, True])
async def test_a_question_ends_the_wait_and_is_answered(shop, connect, by_a_subagent):
    question = "Which order?"
    asking = prompt = shop.script(Call("ask_user", {"question": question, "options": ["7", "8"]}), "Done.")
    if by_a_subagent:
        prompt = shop.script(Call("subagent", {"agent": "helper", "prompt": asking}), "Done.")
    async with connect() as caller, asyncio.timeout(20):  # Less than the call would wait.
        report = await caller.call("ask_default", prompt=prompt)
        [asked] = report["questions"]
        assert (report["status"], asked["question"], asked["options"]) == (
            "input_required",
            question,
            ["7", "8"],
        )
        reply = {"handle": report["handle"], "question_id": asked["id"], "answer": "8"}
        assert "empty" in await caller.refusal("answer_question", **reply | {"answer": " "})
        assert (await caller.call("answer_question", **reply))["answer"] == "Done."
        assert "no open question" in await caller.refusal("answer_question", **reply)
    assert "8" in shop.requests(asking)[-1].tool_results[0].content


async def test_a_budget_cannot_be_raised_nor_another_runs_question_answered(shop, client, connect):
    async with connect() as caller:
        costly = shop.script(Reply(Call("lookup"), input_tokens=5000), "Done.")
        report = await caller.call("ask_frugal", prompt=costly, wait_s=0)
        [budget] = await pending(client, session_of(report))
        other = await caller.call("ask_default", prompt=shop.script(Call("ask_user", {"question": "Why?"})))
        reply = {"handle": report["handle"], "answer": "yes"}
        assert "only a person" in await caller.refusal("answer_question", question_id=budget.id, **reply)
        elsewhere = other["questions"][0]["id"]
        assert "no open question" in await caller.refusal("answer_question", question_id=elsewhere, **reply)
        for each in (report, other):
            assert (await caller.call("cancel_run", handle=each["handle"]))["status"] == "cancelled"


async def test_a_run_that_fails_or_is_cut_off_is_an_error_with_no_answer(shop, connect):
    async with connect() as caller:
        for reply, cause in [
            (HttpError(400, "No such model"), "No such model"),
            (Reply("Half an ans", finish="length"), "cut off"),
        ]:
            report = await caller.call("ask_default", prompt=shop.script(reply), is_error=True)
            assert report.keys() == {"status", "handle", "error"} and "Half" not in report["error"]
            assert report["status"] == "failed" and cause in report["error"]

        report = await caller.call("ask_default", prompt=shop.script(Reply("Half", hold := Hold())), wait_s=0)
        await hold.reached()
        cancelled = await caller.call("cancel_run", handle=report["handle"])
        assert cancelled["status"] == "cancelled" and "Half" not in str(cancelled)
        assert await caller.call("read_run", handle=report["handle"], is_error=True) == cancelled


async def test_an_idempotency_key_makes_one_run_of_one_callers_call(shop, client, connect):
    prompt, other_prompt = shop.script("One."), shop.script("Two.")
    colleague = (await client.create_token(prompt, "run")).secret
    async with connect() as caller, connect(token=colleague) as other:
        same = [caller.call("ask_default", prompt=prompt, idempotency_key="1") for _ in range(3)]
        first, *repeats = await asyncio.gather(*same)
        assert repeats == [first, first] and len(shop.requests(prompt)) == 1
        different = [
            await caller.call("ask_default", prompt=other_prompt, idempotency_key="1"),
            await caller.call("ask_default", prompt=prompt),
            await other.call("ask_default", prompt=prompt, idempotency_key="1"),
        ]
    assert len({session_of(each) for each in (first, *different)}) == 4


async def test_bad_arguments_are_named_and_start_nothing(shop, client, connect):
    before = await client.sessions()
    async with connect() as caller:
        for arguments, cause in [
            ({}, "'prompt': Field required"),
            ({"prompt": 7}, "'prompt'"),
            ({"prompt": " \n"}, "empty"),
            ({"prompt": "x" * 1_000_001}, "input_bytes"),
            ({"prompt": "Hi.", "idempotencyKey": "1"}, "'idempotencyKey'"),
            ({"prompt": "Hi.", "idempotency_key": "k" * 257}, "'idempotency_key'"),
            ({"prompt": "Hi.", "wait_s": -1}, "'wait_s'"),
            ({"prompt": "Hi.", "handle": "../x"}, "not a handle"),
            ({"prompt": "Hi.", "handle": "nowhere~1"}, "no session"),
        ]:
            assert cause in await caller.refusal("ask_default", **arguments)
        with pytest.raises(MCPError, match="no tool 'ask_nobody'"):
            await caller.call("ask_nobody", prompt="Hi.")
    assert {it.id for it in await client.sessions()} == {it.id for it in before}


async def test_a_token_that_only_views_is_offered_only_reading(shop, client, connect):
    prompt = shop.script(Call("ask_user", {"question": "Why?"}))
    viewer = (await client.create_token(prompt, "view")).secret
    async with connect() as caller, connect(token=viewer) as viewing:
        report = await caller.call("ask_default", prompt=prompt)
        assert await viewing.tool_names() == {"read_run"}
        assert await viewing.call("read_run", handle=report["handle"]) == report
        assert "role 'run'" in await viewing.refusal("cancel_run", handle=report["handle"])
        await caller.call("cancel_run", handle=report["handle"])


@pytest.mark.system
async def test_a_customer_is_told_of_a_wait_but_not_what_it_is_for(storefront, people):
    async with connected(storefront.url, people.tokens["ann"]) as ann:
        report = await ann.call("ask_default", prompt=storefront.script(REFUND, "Refunded."), wait_s=0)
        [request] = await pending(people.staff, session_of(report))
        report = await ann.call("read_run", handle=report["handle"], wait_s=0)
        assert report["status"] == "waiting" and "refund" not in str(report)
        await people.staff.approve(request.id)
        assert (await ann.call("read_run", handle=report["handle"]))["answer"] == "Refunded."


def test_any_agent_has_a_tool_name_of_its_own_that_models_accept():
    names = [tool_name(agent) for agent in ("a_b", "a b", "a.b", "kundestøtte", "x" * 60, "x" * 61)]
    assert names[0] == "ask_a_b" and len(set(names)) == len(names)
    assert all(name.isascii() and name.isidentifier() and len(name) <= 48 for name in names)


@pytest.mark.system
async def test_typed_output_turns_used_up_and_a_crash(own_shop, start_daemon, waiting):
    shop, options = own_shop, own_shop.daemon_options()
    options["files"]["sum.json"] = '{"type": "object", "required": ["total"]}'
    config = [
        shop.config(),
        agent_table(shop.model, "typed", description="Adds up.", output_schema="sum.json"),
        agent_table(shop.model, "brief", tools=["shop_tools:lookup"], max_turns=1),
    ]
    daemon = start_daemon("\n".join(config), **options)
    async with (
        running_console("127.0.0.1:0", daemon.client) as url,
        connected(url, daemon.token) as caller,
        daemon.client() as client,
    ):
        tools = {tool.name: tool for tool in (await caller.client.list_tools()).tools}
        assert "Adds up." in tools["ask_typed"].description
        report = await caller.call("ask_typed", prompt=shop.script('{"total": 3}'))
        assert report["output"] == {"total": 3}
        report = await caller.call(
            "ask_brief", prompt=shop.script(Reply("Hm.", Call("lookup"))), is_error=True
        )
        assert report == {
            "status": "failed",
            "handle": report["handle"],
            "error": "The agent used up its turns.",
        }

        prompt = shop.script(Call("wire", {"gate": shop.new_gate()}), "Wired.")
        report = await caller.call("ask_default", prompt=prompt, wait_s=0)
        handle, session = report["handle"], session_of(report)
        await eventually(lambda: shop.journal(session))
        reading = asyncio.create_task(caller.call("read_run", handle=handle))
        await eventually(lambda: waiting)
        daemon.kill()
        await asyncio.to_thread(daemon.start)
        [unknown] = await pending(client, session)
        reply = {"handle": handle, "question_id": unknown.id, "answer": "It worked."}
        assert unknown.kind == "unknown_outcome"
        assert "only a person" in await caller.refusal("answer_question", **reply)
        await client.answer(unknown.id, "It went through.")
        assert (await reading)["handle"] == handle  # The wait outlived the daemon.
        assert (await caller.call("read_run", handle=handle))["answer"] == "Wired."
        assert len(of_type(await finished(client, session), "run_start")) == 1
    assert shop.journal(session) == ["wire"]
