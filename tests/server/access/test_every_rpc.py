"""Every RPC in the descriptors, with no token, each role, another tenant's ids, and odd values."""

import asyncio
import math
import secrets
from types import SimpleNamespace

import pytest
from google.protobuf.descriptor import FieldDescriptor

from perdure.kernel import RefusedError
from tests.server.access.rpcs import METHODS, request_for, request_type
from tests.support.model_server import Call
from tests.support.shop_fixtures import pending

ANYONE = {"view", "run", "approve", "admin"}
ROLES_THAT_MAY = {
    name: roles
    for roles, names in (
        (ANYONE, "ListAgents WhoAmI ListApprovals WatchApprovals Watch Converse ListTasks WatchTask"),
        (ANYONE, "ListDecisions"),
        (ANYONE, "SignIn SignOut ListIssuers BeginSignIn FinishSignIn"),
        (ANYONE, "ListFiles ReadFile ReadPatch"),
        (ANYONE, "ListSessions GetSession WatchSessions ReadLog ReadEvent ReadState ListQueued ListInputs"),
        ({"run", "admin"}, "Run Send Steer Cancel Withdraw Signal StartTask CancelTask"),
        ({"run", "admin"}, "CreateSession Fork Rewind Hide Compact Reconfigure"),
        ({"approve", "admin"}, "Answer"),
        ({"admin"}, "DeleteSession CreateToken ListTokens RevokeToken EraseUser ListErasures"),
        ({"admin"}, "PutFiles RunCommand StartRecorded MoveClock AnswerCallback Complete"),
        (ANYONE, "ListSchedules GetSchedule ListFirings"),
        ({"run", "admin"}, "PauseSchedule ResumeSchedule TriggerSchedule"),
        ({"admin"}, "CreateSchedule DeleteSchedule"),
        (ANYONE, "GetUsage ListFeedback"),
        ({"run", "admin"}, "GiveFeedback"),
        ({"run", "admin"}, "Heartbeat TakeCalls ReturnCall ListClientCalls DeclareClientTools"),
        (ANYONE, "ListPools"),
        ({"admin"}, "ForgetTool"),
        (set(), "RelayDeltas RelayOutput CallBack"),
    )
    for name in names.split()
}
ODD_VALUES = {
    FieldDescriptor.TYPE_STRING: ["a\0b", "../'\"%s{0}\\\n", "😀" * 128],
    FieldDescriptor.TYPE_UINT32: [2**32 - 1],
    FieldDescriptor.TYPE_UINT64: [2**64 - 1],
    FieldDescriptor.TYPE_DOUBLE: [math.nan, -1.0, 1e300],
}


@pytest.fixture
async def owner(shop, new_token):
    """A tenant with a session that has a file, a large body, a running task and a pending approval.

    It has a schedule too, with the name that every call is given.
    """
    tenant, gate = f"t{secrets.token_hex(4)}", shop.new_gate()
    token = await new_token("admin", tenant=tenant)
    session = shop.script(Call("refund", {"amount": 5}), "Done.")
    async with shop.daemon.client(token) as client:
        await client.create_session(session)
        await client.put_files(session, {"plans.txt": "secret plans " * 30_000})
        await client.start(session, session=session)
        (request,) = await pending(client, session)
        await client.start_task(session, "lookup", {"gate": gate})
        (task,) = await client.tasks(session)
        await client.create_schedule("x", "secret plans", cron="0 0 29 2 *")
        ids = {"session": session, "id": request.id, "task_id": task.id, "tenant": tenant}
        yield SimpleNamespace(client=client, token=token, ids=ids, **ids)
        shop.open_gate(gate)


def usual_values(shop, **ids):
    """Values with which each call would work."""
    prompt = shop.script("Hello.")
    places = {"seq": 2, "at_seq": 2, "to_seq": 2, "active_after": 1.0, "score": 1.0}
    words = {
        "text": prompt,
        "prompt": prompt,
        "tool": "lookup",
        "topic": "news",
        "path": "plans.txt",
        "command": "cat plans.txt",
        "recording": '{"steps": []}',
    }
    return {**places, **words, "agent": "default", "allow": True, "name": "x", "roles": ["view"], **ids}


async def assert_untouched(owner):
    assert [(it.status, it.last_firing) for it in await owner.client.schedules()] == [("active", None)]
    by = {getattr(event, "by", "") for event in await owner.client.log(owner.session)}
    assert by == {"", (await owner.client.whoami()).name}
    assert [request.id for request in await owner.client.approvals()] == [owner.id]
    assert [session.id for session in await owner.client.sessions()] == [owner.session]


async def test_each_rpc_refuses_no_token_an_unknown_token_and_each_wrong_role(shop, rpc, owner, new_token):
    assert ROLES_THAT_MAY.keys() == METHODS.keys(), "say here which roles may call a new RPC"
    values = usual_values(shop, **owner.ids)
    colleagues = {role: await new_token(role, tenant=owner.tenant) for role in ANYONE}
    strangers = {role: await new_token(role) for role in ANYONE}

    for name, roles in ROLES_THAT_MAY.items():
        request = request_for(name, **values)
        for token in (None, "pd_" + "0" * 48, owner.token[:-1]):
            assert (await rpc(name, request, token)).code == "UNAUTHENTICATED", name
        for role in ANYONE - roles:
            assert (await rpc(name, request, colleagues[role])).code == "PERMISSION_DENIED", (name, role)
        for role in roles:  # Elsewhere, where it can do no harm.
            outcome = await rpc(name, request_for(name, **values | {"tenant": ""}), strangers[role])
            assert outcome.code not in ("UNAUTHENTICATED", "PERMISSION_DENIED"), (name, role)
    await assert_untouched(owner)


async def test_roles_hold_inside_a_conversation_and_for_budgets(shop, owner, new_token):
    async def refusals(role):
        async with (
            shop.daemon.client(await new_token(role, tenant=owner.tenant)) as client,
            client.converse(owner.session) as talk,
        ):
            attempts = {
                "view": [talk.send, talk.cancel, lambda _: talk.approve(owner.id)],
                "run": [
                    lambda _: talk.approve(owner.id),
                    lambda _: talk.deny(owner.id),
                    lambda _: client.reconfigure(owner.session, max_tokens=10**9),
                ],
                "approve": [talk.send, talk.cancel],
            }
            for attempt in attempts[role]:
                with pytest.raises(RefusedError, match="this needs the role"):
                    await attempt("Hello.")

    await asyncio.gather(*map(refusals, ("view", "run", "approve")))
    await assert_untouched(owner)


async def test_to_another_tenant_each_id_is_like_one_that_does_not_exist(shop, rpc, owner, new_token):
    unused = {"session": "nosession", "id": "nosession.norequest", "task_id": "notask", "tenant": "notenant"}
    values, token = usual_values(shop, command_id="same"), await new_token("admin")

    async with shop.daemon.client(token) as stranger:

        async def seen(name, ids):
            outcome = await rpc(name, request_for(name, **values, **ids), token)
            for session in await stranger.sessions():  # Some calls make one of that name, its own.
                await stranger.delete(session.id)
            for field in ("id", "session", "task_id", "tenant"):
                outcome.text = outcome.text.replace(ids[field], field)
            return outcome

        for name in METHODS.keys() - {"SignIn"}:  # It takes no id, and its reply is random.
            theirs = await seen(name, owner.ids)
            assert theirs == await seen(name, unused), name
            assert ("secret plans" not in theirs.text and "refund" not in theirs.text) or name == "ListAgents"
        assert await stranger.approvals() == [] and await stranger.sessions(search=owner.session) == []
    await assert_untouched(owner)


async def test_tenants_can_use_one_id_and_their_streams_and_files_stay_apart(shop, owner, new_token):
    mine = shop.script(Call("read_file", {"path": "plans.txt"}), Call("refund", {"amount": 9}))
    async with shop.daemon.client(await new_token("admin")) as stranger:
        inbox, listing = stranger.watch_approvals(), stranger.watch_sessions(active_after=1.0)
        assert not (await anext(inbox)).opened
        next_listed = asyncio.ensure_future(anext(listing))

        await owner.client.approve(owner.id)
        await owner.client.create_session("only-theirs")
        await stranger.start(mine, session=owner.session)

        change = await anext(inbox)
        assert [request.event.input["amount"] for request in change.opened] == [9] and not change.closed
        assert "only-theirs" not in repr(await next_listed)
        assert "No such file" in shop.requests(mine)[-1].tool_results[0].content
        assert await stranger.tasks(owner.session) == []
        await asyncio.gather(inbox.aclose(), listing.aclose())
        await stranger.delete(owner.session)
    assert b"secret plans" in (await owner.client.event(owner.session, 2)).changes[0].content


async def test_no_odd_value_in_any_field_makes_a_call_fail_inside(shop, rpc, new_token):
    token = await new_token("admin")
    async with shop.daemon.client(token) as client:
        for name in METHODS:
            values = usual_values(shop, session=await client.create_session(), id="a.b", task_id="t")
            for field in request_type(name).DESCRIPTOR.fields:
                for value in ODD_VALUES.get(field.type, ()):
                    odd = values | {field.name: [value] if field.is_repeated else value}
                    outcome = await rpc(name, request_for(name, **odd), token)
                    assert outcome.code not in ("INTERNAL", "UNKNOWN", "UNAVAILABLE"), (
                        name,
                        field.name,
                        value,
                    )
        assert all(not session.problem for session in await client.sessions())
