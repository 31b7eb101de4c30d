"""Who may claim a call and end it, tried on the RPCs themselves."""

import asyncio

import grpc
import pytest

from perdure.kernel import RefusedError, define_tool
from perdure.kernel.internal import remote_spec
from tests.server.access.rpcs import METHODS, call, request_for
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, logged, of_type
from tests.support.worker_fixtures import serving

PING = define_tool(lambda: "pong", name="ping")


@pytest.fixture
async def rpc(yard):
    async with grpc.aio.insecure_channel(yard.daemon.address) as channel:
        yield lambda name, token, /, **values: call(channel, name, request_for(name, **values), token)


async def new_token(yard, role, tenant=None, **options):
    async with yard.daemon.client() as owner:
        name = f"{role}-{options.get('pool', '')}"
        return (await owner.create_token(name, role, tenant=tenant or yard.tenant, **options)).secret


async def test_one_of_many_wins_and_a_result_from_anyone_else_changes_nothing(yard, rpc):
    async with serving(yard, PING):
        pass
    session = yard.script(Call("ping"), "Done.")
    await yard.client.start(session, session=session)
    offer = await logged(yard.client, session, "call_offered")
    for n in range(5):
        await rpc("Heartbeat", yard.token, pool="billing", executor=f"w{n}", joining=True)
    take = {"pool": "billing", "count": 1, "digests": [remote_spec(PING).digest]}
    assert (
        "calls"
        not in (
            await rpc("TakeCalls", yard.token, **take | {"digests": ["other"]}, executor="w0", claim="x")
        ).text
    )
    takes = [rpc("TakeCalls", yard.token, **take, executor=f"w{n}", claim=f"c{n}") for n in range(5)]
    (winner,) = [f"c{n}" for n, it in enumerate(await asyncio.gather(*takes)) if "calls" in it.text]
    before = await yard.client.log(session)

    right = {"pool": "billing", "session": session, "id": offer.id, "claim": winner, "text": "pong"}
    other_pool = await new_token(yard, "work", pool="shipping")
    other_tenant = await new_token(yard, "work", f"{yard.tenant}x", pool="billing")
    for token, wrong, code in [
        (yard.token, {"claim": "c9"}, "FAILED_PRECONDITION"),
        (yard.token, {"id": "nothing"}, "NOT_FOUND"),
        (yard.token, {"text": "x" * 1_000_001}, "RESOURCE_EXHAUSTED"),
        (yard.token, {"status": "fine"}, "INVALID_ARGUMENT"),
        (yard.token, {"pool": ""}, "PERMISSION_DENIED"),
        (other_pool, {}, "PERMISSION_DENIED"),
        (other_pool, {"pool": "shipping"}, "NOT_FOUND"),
        (other_tenant, {}, "NOT_FOUND"),
        (run := await new_token(yard, "run"), {}, "PERMISSION_DENIED"),
        (run, {"pool": ""}, "NOT_FOUND"),
    ]:
        assert (await rpc("ReturnCall", token, **right | wrong)).code == code, wrong
    assert await yard.client.log(session) == before

    first = await rpc("ReturnCall", yard.token, **right)
    log = await finished(yard.client, session)
    assert await rpc("ReturnCall", yard.token, **right | {"text": "again"}) == first
    assert await yard.client.log(session) == log and of_type(log, "tool_result")[0].content == "pong"


async def test_a_workers_token_can_do_nothing_else(yard, rpc):
    for name in METHODS.keys() - {"Heartbeat", "TakeCalls", "ReturnCall"}:
        assert (await rpc(name, yard.token, pool="billing")).code == "PERMISSION_DENIED", name
    for roles, pool in [("work", ""), (["work", "view"], "billing"), ("run", "billing")]:
        with pytest.raises(RefusedError, match="a worker's token has a pool"):
            await yard.client.create_token("odd", roles, pool=pool)
    async with yard.daemon.client(yard.token) as client:
        with pytest.raises(RefusedError, match="serves only the pool 'billing'"):
            await client.worker([PING], pool="shipping").run()


async def test_tools_that_cannot_be_served_are_refused_by_name(yard):
    for tools, problem in [
        ([PING, PING], "two tools are named 'ping'"),
        ([define_tool(lambda: "", name="a b")], "'a b' is no tool's name"),
        ([define_tool(lambda: "", name="order", resumable=True)], "order is resumable"),
    ]:
        with pytest.raises(RefusedError, match=problem):
            yard.client.worker(tools, pool="billing")
