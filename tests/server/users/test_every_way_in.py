"""Every RPC in the descriptors and every route in the router, as the owner and as each kind of stranger."""

import re
from types import SimpleNamespace

import grpc
import httpx2
import pytest

from perdure.web.console.app import _app
from perdure.web.console.clients import Clients
from perdure.web.console.sign_in.token import SignIn
from tests.server.access.rpcs import METHODS, call, request_for
from tests.support.model_server import Call, Reply
from tests.support.shop_fixtures import pending
from tests.web.mcp.caller import connected

pytestmark = pytest.mark.system

SECRET = "planted words"
OPEN_TO_CUSTOMERS = """
    WhoAmI ListAgents ListSessions GetSession ReadLog ReadEvent ListQueued ListApprovals Watch Converse
    Heartbeat TakeCalls ReturnCall ListClientCalls DeclareClientTools
    ListFiles ReadFile CreateSession GiveFeedback Rewind Steer Withdraw Answer Send Run Cancel
""".split()  # noqa: SIM905 - In an order in which the owner's calls work.
CLOSED_TO_CUSTOMERS = """
    WatchApprovals ListDecisions ListInputs WatchSessions ReadState ReadPatch Signal CallBack
    Fork Hide Compact Reconfigure DeleteSession StartTask ListTasks WatchTask CancelTask
    ListSchedules GetSchedule ListFirings CreateSchedule PauseSchedule ResumeSchedule TriggerSchedule
    DeleteSchedule SignIn SignOut CreateToken ListTokens RevokeToken EraseUser ListErasures
    PutFiles RunCommand StartRecorded MoveClock AnswerCallback Complete RelayDeltas RelayOutput
    GetUsage ListFeedback ListIssuers BeginSignIn FinishSignIn ListPools ForgetTool
""".split()  # noqa: SIM905
PUBLIC_ROUTES = {"/sign-in", "/sign-out", "/static", "/callbacks/{secret}"}
PUBLIC_ROUTES |= {"/sign-in/{issuer}", "/sign-in/{issuer}/done"}
BEARER_ROUTES = {"/agui", "/agui/{agent}", "/mcp"}
STAFF_ROUTES = """
    / /several /several/confirm /several/done /decided /decided.{form} /requests/{id} /sessions /new
    /schedules /schedules/{name} /new-schedule /sessions/{session} /sessions/{session}/eval
    /sessions/{session}/events/{seq} /sessions/{session}/events/{seq}/outcome
    /sessions/{session}/events/{seq}/images/{index} /sessions/{session}/events/{seq}/documents/{index}
    /sessions/{session}/files /sessions/{session}/file /sessions/{session}/patch /usage /workers
""".split()  # noqa: SIM905


@pytest.fixture
async def theirs(storefront, people):
    """Ann's session, which holds a secret and waits on a question, and a token of another tenant."""
    writes = Reply("One moment.", Call("write_file", {"path": "own.txt", "content": SECRET}))
    session = storefront.script(writes, Call("ask_user", {"question": SECRET}), "Done.")
    receipt = await people.backend.start(session, session=session, title=SECRET)
    [request] = await pending(people.staff, session)
    head = (await people.staff.session(session)).head
    async with storefront.daemon.client() as owner:
        foreign = await owner.create_token("foreign", "admin", tenant=f"{people.tenant}-other")

    async def assert_untouched():
        assert [(it.id, it.head) for it in await people.staff.sessions(user="ann")] == [(session, head)]

    ids = {"session": session, "id": request.id}
    handle = f"{session}~{receipt.seq}"
    return SimpleNamespace(
        ids=ids, handle=handle, seq=request.event.seq, foreign=foreign.secret, untouched=assert_untouched
    )


async def test_each_rpc(storefront, people, theirs):
    assert {*OPEN_TO_CUSTOMERS, *CLOSED_TO_CUSTOMERS} == METHODS.keys(), "say here who may call a new RPC"
    prompt, tokens = storefront.script("Hello."), people.tokens
    values = {
        "text": prompt,
        "allow": True,
        "topic": "t",
        "tool": "who",
        "user": "ann",
        "name": "x",
        "score": 1,
        "executor": "tab",
        "claim": "c",
        "count": 1,
        "path": "own.txt",
    }
    values |= dict.fromkeys(("seq", "at_seq", "to_seq"), theirs.seq)
    limited = (await people.staff.create_token("clerks", ["run", "approve"], agents=["clerk"])).secret
    unused = {"session": "unused", "id": "unused.request"}

    async with grpc.aio.insecure_channel(
        storefront.daemon.address, [("grpc.enable_http_proxy", 0)]
    ) as channel:

        async def attempt(name, token, ids=theirs.ids, metadata=()):
            outcome = await call(channel, name, request_for(name, **values, **ids), token, metadata)
            for field in ("id", "session"):
                outcome.text = outcome.text.replace(ids[field], field)
            return outcome

        for name in METHODS:
            assert (await attempt(name, None)).code == "UNAUTHENTICATED", name
            strangers = [
                await attempt(name, tokens["web"], metadata=[("perdure-user", "bo")]),
                await attempt(name, limited),
                await attempt(name, theirs.foreign),
            ]
            probes = []
            for ids in (theirs.ids, unused):
                probes.append(await attempt(name, tokens["bo"], ids))
                for session in await people.staff.sessions(user="bo"):  # Some calls make one, their own.
                    await people.staff.delete(session.id)
            assert probes[0] == probes[1], f"{name} tells a customer whether a session exists"
            assert not [it for it in (*strangers, *probes) if SECRET in it.text or it.code == "INTERNAL"], (
                name
            )
            await theirs.untouched()

        for name in CLOSED_TO_CUSTOMERS:
            assert (await attempt(name, tokens["ann"])).code == "PERMISSION_DENIED", name
        await theirs.untouched()
        del values["tool"], values["at_seq"]  # They may not filter by a tool, and a question is no reply.
        outcomes = {name: await attempt(name, tokens["ann"]) for name in OPEN_TO_CUSTOMERS}
    refused = {name: it.code for name, it in outcomes.items() if it.code != "OK"}
    assert refused == {
        "CreateSession": "FAILED_PRECONDITION",
        "ReturnCall": "NOT_FOUND",  # No call is open.
        "Rewind": "PERMISSION_DENIED",  # Without `own_only`.
        "Withdraw": "FAILED_PRECONDITION",
    }
    assert all(
        SECRET in outcomes[name].text
        for name in ("GetSession", "ReadLog", "ReadEvent", "ReadFile", "ListApprovals")
    )


async def test_each_web_route(storefront, people, theirs):
    clients = Clients(storefront.daemon.client)
    routes = _app(clients, SignIn(clients, "", 0)).routes
    known = PUBLIC_ROUTES | BEARER_ROUTES | set(STAFF_ROUTES)
    assert {it.path for it in routes if not it.path.startswith("/do/")} == known, (
        "say here who may use a route"
    )
    fill = theirs.ids | {"seq": theirs.seq, "index": 0, "form": "csv", "name": "x", "agent": "default"}
    form = theirs.ids | {"text": "Hello.", "seq": theirs.seq, "at": theirs.seq, "decision": "allow"}
    body = {"threadId": theirs.ids["session"], "runId": "r", "messages": []}
    read_run = {"name": "read_run", "arguments": {"handle": theirs.handle}}
    mcp_body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": read_run}

    async def pages(token):
        """What each route gives to whoever has this token, and has tried to sign in with it."""
        headers = {"Origin": storefront.url} | ({"Authorization": f"Bearer {token}"} if token else {})
        async with httpx2.AsyncClient(
            base_url=storefront.url, headers=headers, trust_env=False, timeout=60
        ) as http:
            await http.post("/sign-in", data={"token": token})
            found = {}
            for route in (it for it in routes if it.path not in PUBLIC_ROUTES):
                path = re.sub(r"\{(\w+)(:\w+)?\}", lambda name: str(fill[name[1]]), route.path)
                if route.path in BEARER_ROUTES:
                    found[route.path] = await http.post(path, json=mcp_body if path == "/mcp" else body)
                elif "GET" in route.methods:
                    found[route.path] = await http.get(path, params={"path": "own.txt"})
                elif token != people.tokens["staff"]:
                    found[f"POST {route.path}"] = await http.post(path, data=form)
            return found

    seen = {who: await pages(token) for who, token in {**people.tokens, "nobody": ""}.items() if who != "web"}
    seen["foreign"] = await pages(theirs.foreign)
    await theirs.untouched()

    def showing_it(who):
        return {path for path, response in seen[who].items() if SECRET in response.text}

    assert showing_it("ann") == BEARER_ROUTES and showing_it("staff") > {"/", "/sessions/{session}"}
    assert showing_it("bo") == showing_it("foreign") == showing_it("nobody") == set()
    for who in ("ann", "bo", "nobody"):
        statuses = {it.status_code for path, it in seen[who].items() if path not in BEARER_ROUTES}
        assert statuses == {303, 401}, who
    assert {seen["nobody"][path].status_code for path in BEARER_ROUTES} == {401}


async def test_each_mcp_tool(storefront, people, theirs):
    """A handle is no credential: to a stranger, it is like one of a run that never was."""
    limited = (await people.staff.create_token("clerks", ["run", "approve"], agents=["clerk"])).secret
    session = theirs.ids["session"]
    calls = {
        "read_run": {},
        "answer_question": {"question_id": theirs.ids["id"], "answer": "Yes."},
        "cancel_run": {},
        **{f"ask_{agent}": {"prompt": "Hello."} for agent in ("default", "clerk", "guarded")},
    }
    for token in (people.tokens["bo"], limited, theirs.foreign):
        async with connected(storefront.url, token) as caller:
            offered = await caller.tool_names()
            assert offered == calls.keys() - ({"ask_default", "ask_guarded"} if token == limited else set())
            for name in offered:
                real = await caller.refusal(name, handle=theirs.handle, **calls[name])
                unused = await caller.refusal(name, handle="unused~1", **calls[name])
                assert real.replace(session, "unused") == unused and "no session" in unused, name
        await theirs.untouched()
    assert [it.id for it in await people.staff.sessions()] == [session]

    async with connected(storefront.url, people.tokens["ann"]) as ann:
        answered = await ann.call("answer_question", handle=theirs.handle, **calls["answer_question"])
    assert answered["answer"] == "Done."
