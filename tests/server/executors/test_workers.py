"""Tools on a worker are judged, approved, timed and cancelled as local ones are."""

import asyncio
import threading
from typing import Annotated

import pytest
from pydantic import AfterValidator

from perdure.kernel import ImageBlock, RefusedError, ToolContext, ToolOutput, define_tool
from perdure.storage import Database, check_projections
from perdure.storage.search.indexing import UNINDEXED
from perdure.storage.usage.metering import UNMETERED
from tests.support.daemon import eventually
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, logged, of_type, pending
from tests.support.worker_fixtures import serving


async def results_of(yard, *calls, agent="default", client=None, **options):
    session = yard.script(*calls, "Done.")
    await (client or yard.client).send(session, session=session, agent=agent, **options)
    yard.session, yard.log = session, await yard.client.log(session)
    return [(it.status, it.content) for it in of_type(yard.log, "tool_result")]


async def test_a_call_runs_on_the_worker_with_its_user_context_and_defaults(yard):
    def whose(ctx: ToolContext, currency: str = "EUR") -> dict:
        return {
            "user": ctx.user.id,
            "context": ctx.context,
            "labels": ctx.labels,
            "tenant": ctx.tenant,
            "in": currency,
        }

    async with serving(yard, whose), yard.daemon.client(yard.admin_token, user="ann") as client:
        results = await results_of(
            yard, Call("whose"), client=client, context={"plan": "pro"}, labels={"a": "b"}
        )

    known = f'"user":"ann","context":{{"plan":"pro"}},"labels":{{"a":"b"}},"tenant":"{yard.tenant}"'
    assert results == [("completed", f'{{{known},"in":"EUR"}}')]
    kinds = [event.type for event in yard.log]
    first = kinds.index("call_offered")
    assert kinds[first : first + 4] == ["call_offered", "call_claimed", "offer_closed", "tool_result"]
    assert yard.log[first].arguments == '{"currency":"EUR"}' and yard.log[first + 1].by == "billing"


async def test_bad_and_denied_calls_are_never_offered_and_an_edit_is_what_runs(yard):
    ran = []

    def charge(amount: int) -> str:
        ran.append(amount)
        return "ok"

    async with serving(yard, charge, define_tool(charge, name="refund")):
        results = await results_of(
            yard, [Call("charge", {"amount": "lots"}), Call("charge", {"amount": 5000})]
        )
        assert [status for status, _ in results] == ["failed", "denied"] and not of_type(
            yard.log, "call_offered"
        )

        session = yard.script(Call("refund", {"amount": 9}), "Done.")
        await yard.client.start(session, session=session)
        (request,) = await pending(yard.client, session)
        assert not ran
        await yard.client.approve(request.id, input={"amount": 7})
        log = await finished(yard.client, session)

    assert ran == [7] and len(of_type(log, "approval_request")) == 1

    async def outcomes():
        return [it.outcome for it in await yard.client.decisions() if it.outcome == "completed"]

    assert await eventually(outcomes)


async def test_a_value_that_the_workers_validator_would_change_is_not_used_unjudged(yard):
    def close(account: Annotated[str, AfterValidator(str.lower)]) -> str:
        return f"closed {account}"

    async with serving(yard, close):
        results = await results_of(
            yard, Call("close", {"account": "ROOT"}), Call("close", {"account": "root"})
        )

    assert results[0][0] == "failed" and 'did not run: close would use {"account":"root"}' in results[0][1]
    assert results[1] == ("completed", "closed root")


async def test_errors_images_long_results_and_what_a_worker_cannot_do(yard):
    def broken() -> str:
        raise ValueError("no such order")

    def picture() -> ToolOutput:
        return ToolOutput("a chart", images=(ImageBlock("image/png", b"\x89PNG\r\n\x1a\n"),))

    def poster() -> ImageBlock:
        return ImageBlock("image/png", b"\x89PNG" * 3_000_000)

    async def curious(ctx: ToolContext) -> str:
        return await ctx.ask("Sure?")

    long = define_tool(lambda: "é" * 600_000, name="long")
    async with serving(yard, broken, picture, poster, curious, long):
        results = await results_of(
            yard, [Call(name) for name in ("broken", "picture", "poster", "curious", "long")]
        )

    by_name = {event.name: event for event in of_type(yard.log, "tool_result")}
    assert len(results) == 5 and by_name["broken"].is_error and "no such order" in by_name["broken"].content
    assert len(by_name["picture"].images) == 1
    assert by_name["poster"].status == "completed" and "do not repeat it" in by_name["poster"].content
    assert by_name["curious"].is_error and "cannot ask" in by_name["curious"].content
    whole = await yard.client.event(yard.session, by_name["long"].seq)
    assert whole.content.endswith("[200100 more bytes were cut]")


async def test_a_tool_stays_listed_and_an_unclaimed_call_is_a_plain_error(yard):
    async with serving(yard, define_tool(lambda: "ok", name="ping", timeout_s=0.3)):
        pass
    ((status, content),) = await results_of(yard, Call("ping"))

    assert (status, content) == (
        "failed",
        "No worker of the pool 'billing' took this call within 0.3 s, so it did not run.",
    )
    assert "No worker connected" in of_type(yard.log, "diagnostic")[0].message
    (pool,) = await yard.client.pools()
    assert ([(it.name, it.workers) for it in pool.tools], pool.workers) == ([("ping", 0)], ())

    await yard.client.forget_tool("billing", "ping")
    assert "no tool named 'ping'" in (await results_of(yard, Call("ping")))[0][1]


async def test_a_waiting_call_holds_no_lease_and_runs_when_a_worker_comes(yard):
    ping = define_tool(lambda: "pong", name="ping")
    async with serving(yard, ping):
        with pytest.raises(RefusedError, match="still offers it"):
            await yard.client.forget_tool("billing", "ping")
    session = yard.script(Call("ping"), "Done.")
    await yard.client.start(session, session=session)
    offer = await logged(yard.client, session, "call_offered")

    async with await Database.connect(yard.database_url) as database:
        unowned = "select from perdure.sessions where id = $1 and owner is null"
        await eventually(lambda: database.fetch(unowned, session))
        assert not [it for it in await check_projections(database) if it.what == "offers"]
    (pool,) = await yard.client.pools()
    assert (pool.waiting, pool.running, pool.oldest_waiting_at) == (1, 0, pytest.approx(offer.time, abs=1e-3))
    fork = await yard.client.fork(session, offer.seq)
    async with serving(yard, ping):
        log = await finished(yard.client, session)

    assert of_type(log, "tool_result")[0].content == "pong"
    assert not of_type(await yard.client.log(fork.session), "call_claimed")


async def test_a_timeout_is_an_unknown_outcome_and_a_late_result_is_logged(yard):
    go = threading.Event()
    async with serving(yard, define_tool(lambda: go.wait(60) and "at last", name="slow", timeout_s=1)):
        ((status, content),) = await results_of(yard, Call("slow"))
        async with await Database.connect(yard.database_url) as database:
            indexed = f"select from perdure.sessions where id = $1 and not ({UNINDEXED} or {UNMETERED})"
            await eventually(lambda: database.fetch(indexed, yard.session))
            go.set()
            late = await logged(yard.client, yard.session, "diagnostic")
            assert [it for it in await check_projections(database) if it.tenant == yard.tenant] == []

    assert status == "unknown" and "the limit of 1 s passed" in content
    assert late.code == "late_result" and late.message.endswith("at last")


async def test_a_cancel_reaches_the_tool(yard):
    began, stopped = asyncio.Event(), asyncio.Event()

    async def wait() -> None:
        began.set()
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    async with serving(yard, wait, concurrency=1):
        session = yard.script([Call("wait"), Call("wait")])
        await yard.client.start(session, session=session)
        await began.wait()
        await yard.client.cancel(session)
        await stopped.wait()
        log = await finished(yard.client, session)

    assert sorted(it.status for it in of_type(log, "tool_result")) == ["cancelled", "unknown"]


async def test_middleware_sees_the_result_and_may_try_again(yard):
    tries = []

    def flaky() -> str:
        tries.append(1)
        if len(tries) == 1:
            raise ValueError("not yet")
        return "fine"

    async with serving(yard, flaky):
        assert await results_of(yard, Call("flaky"), agent="layered") == [("completed", "FINE")]
    assert len(tries) == 2


async def test_max_parallel_tools_counts_calls_that_run_elsewhere(yard):
    async with serving(yard, define_tool(lambda: "ok", name="ping")):
        await results_of(yard, [Call("ping")] * 3, agent="serial")

    kinds = [event.type for event in yard.log if event.type in ("call_offered", "tool_result")]
    assert kinds == ["call_offered", "tool_result"] * 3


async def test_an_agent_gets_only_the_tools_that_it_names_and_a_misspelt_rule_is_shown(yard):
    async with serving(
        yard, define_tool(lambda: "1", name="balance"), define_tool(lambda: "2", name="charge")
    ):
        await results_of(yard, agent="narrow")
        (narrow,) = [it for it in await yard.client.agents() if it.name == "narrow"]

    assert [tool.name for tool in narrow.tools] == ["balance"]
    assert "charge" not in yard.requests(yard.session)[0].tool_names
    assert "'blance', which no worker has offered" in of_type(yard.log, "diagnostic")[0].message


async def test_two_versions_are_reported_and_calls_go_to_the_listed_one_until_it_has_gone(yard, caplog):
    def old(amount: int) -> str:
        return "old"

    def new(amount: int, currency: str = "EUR") -> str:
        return "new"

    calls = [Call("charge", {"amount": 1})] * 4
    first = serving(yard, define_tool(old, name="charge"), name="first")
    await first.__aenter__()
    async with serving(yard, define_tool(new, name="charge"), name="second"):
        assert await results_of(yard, calls) == [("completed", "old")] * 4
        (pool,) = await yard.client.pools()
        assert [(it.name, it.mismatched) for it in pool.workers] == [("first", ()), ("second", ("charge",))]
        assert "has a different charge" in caplog.text and yard.daemon.logged(
            "a worker's tools differ from its pool's"
        )
        await first.__aexit__(None, None, None)
        assert await results_of(yard, calls) == [("completed", "new")] * 4


async def test_a_call_that_waits_for_a_version_which_has_gone_is_judged_and_asked_about_again(yard):
    async with serving(yard, define_tool(lambda: "old", name="refund")):
        pass
    session = yard.script(Call("refund"), "Done.")
    await yard.client.start(session, session=session)
    await yard.client.approve((await pending(yard.client, session))[0].id)
    await logged(yard.client, session, "call_offered")

    async with serving(yard, define_tool(lambda: "new", name="refund", version=2)):
        again = await logged(yard.client, session, "approval_request", 2)
        await yard.client.approve(again.id)
        log = await finished(yard.client, session)

    assert "changed" in again.note and of_type(log, "tool_result")[0].content == "new"


async def test_a_result_outlasts_a_change_of_its_tool(yard):
    began, go = asyncio.Event(), asyncio.Event()

    async def refund(amount: int) -> str:
        began.set()
        await go.wait()
        return "paid"

    async with serving(yard, refund):
        session = yard.script(Call("refund", {"amount": 1}), "Done.")
        await yard.client.start(session, session=session)
        await yard.client.approve((await pending(yard.client, session))[0].id)
        await began.wait()
        async with await Database.connect(yard.database_url) as database:
            await database.fetch("delete from perdure.pool_tools where tenant = $1", yard.tenant)

        async def unlisted():
            return all(tool.name != "refund" for agent in await yard.client.agents() for tool in agent.tools)

        await eventually(unlisted)
        go.set()
        log = await finished(yard.client, session)

    assert [(it.status, it.content) for it in of_type(log, "tool_result")] == [("completed", "paid")]
