"""A frontend's own tools."""

import asyncio
import json

import pytest

from perdure.client import SyncClient
from perdure.kernel import RefusedError, RemoteToolSpec, ToolContext, define_tool
from perdure.kernel.internal import remote_spec
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, logged, of_type
from tests.support.worker_fixtures import serving


def locate(ctx: ToolContext, precise: bool = False) -> str:
    """Find the user."""
    return f"Oslo {ctx.context}"


async def declare_and_leave(yard, session, *tools):
    """Start a run with tools that nobody then serves."""
    stream = yard.client.run(session, session=session, tools=tools)
    stream._events = stream._events.ag_frame.f_locals["events"]
    async with stream:
        return await anext(event async for event in stream if event.type == "call_offered")


async def test_a_customer_serves_their_own_tool_and_is_not_told_the_context(yard):
    session = yard.script(Call("locate"), "Done.")
    async with yard.daemon.client(yard.admin_token, user="ann") as backend:
        await backend.create_session(session, context={"risk": "high"})
    token = (await yard.client.create_token("ann", "chat")).secret

    def as_customer():
        with SyncClient(yard.daemon.address, token) as client:
            return client.send(session, session=session, tools=[locate])

    assert (await asyncio.to_thread(as_customer)).text == "Done."
    log = await yard.client.log(session)
    assert of_type(log, "tool_result")[0].content == "Oslo {}"
    assert [[tool.name for tool in it.tools] for it in of_type(log, "client_tools_declared")] == [["locate"]]


async def test_a_frontends_tool_that_demands_approval_is_refused(yard):
    tool = define_tool(locate)
    tool.needs_approval = True  # As another framework's tool may.
    with pytest.raises(RefusedError, match="locate needs approval"):
        await yard.client.send("Where am I?", tools=[tool])


async def test_a_set_is_logged_once_kept_by_other_input_and_replaced_by_the_next(yard):
    session = yard.script("Hello.")
    for tools in ([locate], [locate], None, []):
        await yard.client.send(session, session=session, tools=tools)

    assert ["locate" in request.tool_names for request in yard.requests(session)] == [True, True, True, False]
    assert len(of_type(await yard.client.log(session), "client_tools_declared")) == 2


async def test_a_frontend_cannot_take_a_servers_name_or_bring_tools_uninvited(yard):
    async with serving(yard, define_tool(locate, name="charge")):
        for name in ("ask_user", "charge", "github.search"):
            with pytest.raises(RefusedError, match="is kept for the agent's own tools"):
                await yard.client.send("Hi", tools=[define_tool(locate, name=name)])
    with pytest.raises(RefusedError, match="set client_tools = true"):
        await yard.client.send("Hi", agent="serial", tools=[locate])
    assert not list(await yard.client.sessions())


async def test_two_frontends_run_each_call_once_and_history_runs_nothing(yard):
    ran = []

    async def note(n: int) -> str:
        ran.append(n)
        return "ok"

    session = yard.script(*[[Call("note", {"n": n}), Call("note", {"n": -n})] for n in (1, 2, 3)], "Done.")
    await declare_and_leave(yard, session, note)

    async def tab():
        async with yard.daemon.client(yard.admin_token) as client:
            return [event async for event in client.watch(session, until_idle=True, tools=[note])]

    await asyncio.gather(tab(), tab())
    await tab()
    assert sorted(ran) == [-3, -2, -1, 1, 2, 3]


async def test_a_frontend_that_leaves_in_mid_call_leaves_it_unknown_at_once(yard):
    began = asyncio.Event()

    async def pay() -> None:
        began.set()
        await asyncio.Future()

    session = yard.script(Call("pay"), "Done.")
    async with yard.client.run(session, session=session, tools=[pay]) as stream:
        await anext(stream)
        await began.wait()
    (result,) = of_type(await finished(yard.client, session), "tool_result")

    assert result.status == "unknown" and "its frontend went away" in result.content


async def test_a_call_of_a_tool_that_the_next_frontend_lacks_does_not_hang(yard):
    session = yard.script(Call("locate"), "Done.")
    await declare_and_leave(yard, session, locate)
    await yard.client.send("And now?", session=session, tools=[])

    assert "no tool named 'locate'" in (await logged(yard.client, session, "tool_result")).content


async def test_calls_can_be_passed_on_one_at_a_time(yard):
    session, spec = yard.script(Call("locate"), "Done."), remote_spec(define_tool(locate))
    await declare_and_leave(yard, session, locate)
    assert [it.claim for it in await yard.client.client_calls(session)] == [""]

    (first,) = await yard.client.take_client_calls(session, [spec])
    assert await yard.client.client_calls(session) == [first] and first.arguments == '{"precise":false}'
    assert await yard.client.take_client_calls(session, [spec]) == []
    await yard.client.return_call(first, status="released")
    (second,) = await yard.client.take_client_calls(session, [spec], wait_s=20)
    await yard.client.return_call(second, "Bergen")

    assert second.idempotency_key == first.idempotency_key
    assert of_type(await finished(yard.client, session), "tool_result")[0].content == "Bergen"


def schema_of(value, **more):
    return json.dumps({"type": "object", "properties": {"a": value}, **more})


DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {}}


async def test_a_customers_schema_cannot_keep_the_daemon_busy(yard):
    token = (await yard.client.create_token("ann", "chat")).secret
    refused = {
        schema_of({"patternProperties": {"^(a+)+$": {}}}): "may not use patternProperties",
        schema_of({"$ref": "#"}): "recursive or too large",
        schema_of({"$ref": "#/$defs/d0"}, **{"$defs": DOUBLING}): "recursive or too large",
        "[": "no schema",
    }
    usual = schema_of({"$ref": "#/$defs/place"}, **{"$defs": {"place": {"enum": list(range(2_000))}}})
    async with yard.daemon.client(token) as customer:
        await customer.start("Hi", session=(session := yard.script("Hello.")))
        for parameters, problem in refused.items():
            with pytest.raises(RefusedError, match=problem):
                await customer.declare_client_tools(session, [RemoteToolSpec("t", "", parameters)])
            with pytest.raises(RefusedError, match=problem):
                await customer.start("Hi", client_tools=[RemoteToolSpec("t", "", parameters)])
        await customer.declare_client_tools(session, [RemoteToolSpec("t", "", usual)])


async def test_a_frontends_schema_that_takes_too_long_to_check_fails_the_call(yard):
    spec = RemoteToolSpec("t", "", schema_of({"$ref": "#/$defs/d0"}, **{"$defs": DOUBLING}))
    session = yard.script(Call("t", {"a": 1}), "Done.")
    await yard.client.start(session, session=session, client_tools=[spec])

    (result,) = of_type(await finished(yard.client, session), "tool_result")
    assert result.status == "failed" and "takes too long to check" in result.content


async def test_a_tool_that_demands_approval_is_refused_however_it_is_declared(yard):
    await yard.client.create_session("s")
    with pytest.raises(RefusedError, match="cannot demand"):
        await yard.client.declare_client_tools("s", [RemoteToolSpec("t", needs_approval=True)])


@pytest.mark.system
async def test_a_claim_that_is_used_again_on_another_replica_is_not_given_its_call_twice(yard, start_daemon):
    other = start_daemon(yard.config(), database_url=yard.database_url, **yard.daemon_options(lease_ttl_s=3))
    session, specs = yard.script(Call("locate"), "Done."), [remote_spec(define_tool(locate))]
    assert await yard.client.take_client_calls(session, specs) == []  # From now on it notes each offer.
    await yard.client.start(session, session=session, client_tools=specs)
    await logged(yard.client, session, "call_offered")
    async with other.client(yard.admin_token) as elsewhere:
        assert len(await elsewhere.take_client_calls(session, specs, claim="same")) == 1
    assert await yard.client.take_client_calls(session, specs, claim="same") == []
    assert other.stop() == 0
