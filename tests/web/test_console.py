"""The console over plain HTTP: who gets in, what they may do, and what every response carries."""

import json
import re
import uuid
from dataclasses import replace

import pytest

from perdure.client import Client, Inputs
from perdure.web.console import running_console
from perdure.web.console.cards import _read_card
from perdure.web.guard import CONTENT_POLICY
from tests.support.daemon import TOKEN, free_port
from tests.support.model_server import Call, Reply
from tests.support.shop_fixtures import finished, of_type, pending

JSON = {"Accept": "application/json"}


async def waiting_refund(shop, client, **input):
    name = shop.script(Call("refund", {"amount": 30, **input}), "Settled.")
    await client.start(name, session=name)
    return name, (await pending(client, name))[0]


async def new_token(client, *roles, tenant=""):
    return await client.create_token(f"web-{uuid.uuid4().hex[:8]}", roles, tenant=tenant)


async def test_every_response_has_the_content_policy(shop, client, visit):
    name, _ = await waiting_refund(shop, client)
    http, stranger = await visit(), await visit(None)
    session = f"/sessions/{name}"
    statuses = {
        200: ["/", "/sessions", "/new", "/sign-in", "/static/live.js", session, f"{session}/events/1"],
        400: [f"{session}?at=-1", "/?show=many", "/sessions?after=junk", "/sessions?status=junk"],
        404: [
            "/nowhere",
            "/static/nowhere",
            "/sessions/nobody",
            f"{session}?view=x",
            f"{session}/events/999",
        ],
        405: ["/do/answer"],
        409: [f"{session}/eval"],
    }
    statuses[200] += [f"{session}?view=timing", f"{session}?view=log&at=3", f"{session}?at=99999"]
    responses = {path: await http.get(path) for paths in statuses.values() for path in paths}
    expected = {path: status for status, paths in statuses.items() for path in paths}
    assert {path: response.status_code for path, response in responses.items()} == expected

    refused = [
        await stranger.get("/"),
        await stranger.post("/agui"),
        await http.post("/do/send", headers={"Origin": "null"}),
        await http.get("/", headers={"Host": "other.example"}),
    ]
    assert [response.status_code for response in refused] == [303, 401, 403, 421]
    async with http.stream("GET", "/", headers={"Accept": "text/event-stream"}) as stream:
        for response in (*responses.values(), *refused, stream):
            assert response.headers["content-security-policy"] == CONTENT_POLICY
            assert response.headers["x-content-type-options"] == "nosniff"
            assert response.headers["cache-control"].startswith(("no-store", "no-cache"))
    assert "unsafe" not in CONTENT_POLICY and "default-src 'none'" in CONTENT_POLICY


async def test_signing_in_and_out(visit):
    http = await visit(None)
    asked = await http.get("/sessions?search=x", follow_redirects=True)
    assert 'name="next" value="/sessions?search=x"' in asked.text
    for wrong in ("", "wrong", "é", "x" * 5000):
        assert (await http.post("/sign-in", data={"token": wrong})).status_code == 401
    assert not http.cookies

    for then, lands in {
        "/new": "/new",
        "//other.example": "/",
        "/\\other.example": "/",
        "https://x": "/",
    }.items():
        response = await http.post("/sign-in", data={"token": f"\ufeff{TOKEN}\r\n", "next": then})
        assert response.headers["location"] == lands
    cookie = response.headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and TOKEN not in cookie
    assert (await http.get("/")).status_code == 200
    assert (await http.post("/agui", json={})).status_code == 401  # It takes no cookie.
    assert (await http.get("/", headers={"Cookie": cookie.replace("AAAA", "AAAB", 1)})).status_code == 303

    copy = {"Cookie": cookie.partition(";")[0]}
    assert (await http.get("/", headers=copy)).status_code == 200
    await http.post("/sign-out")
    assert (await http.get("/")).status_code == (await http.get("/", headers=copy)).status_code == 303


@pytest.mark.system
async def test_signing_out_while_the_daemon_is_offline_says_what_it_could_not_do(shop, visit):
    http = await visit()
    shop.daemon.kill()
    response = await http.post("/sign-out")
    assert response.status_code == 503 and "could not be told" in response.text and not http.cookies


async def test_a_form_from_another_origin_does_nothing(shop, client, visit):
    name, request = await waiting_refund(shop, client)
    http, form = await visit(), {"id": request.id, "choice": "approve"}
    own = http.headers.pop("Origin")
    foreign = [{}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}, {"Sec-Fetch-Site": "same-site"}]
    for headers in foreign:
        for path in ("/do/answer", "/sign-in", "/sign-out"):
            assert (await http.post(path, data=form, headers=headers)).status_code == 403
    assert await client.approvals(session=name) == [request]

    assert (await http.post("/do/answer", data=form, headers={"Origin": own})).status_code == 303
    await finished(client, name)
    assert shop.journal(name) == ["refund 30 0"]


async def test_people_act_with_their_own_token(shop, client, visit):
    name, request = await waiting_refund(shop, client)
    form = {"id": request.id, "choice": "deny", "text": "Trop cher.\r\nNon."}
    tokens = [await new_token(client, "view"), await new_token(client, "approve")]
    tokens.append(await new_token(client, "admin", tenant="elsewhere"))
    viewer, approver, outsider = [await visit(token.secret) for token in tokens]

    seen = (await viewer.get(f"/sessions/{name}")).text
    assert "needs the role approve" in seen and "/do/" not in seen
    refusal = await viewer.post("/do/answer", data=form, headers=JSON)
    assert refusal.status_code == 403 and "approve" in refusal.json()["error"]
    assert (await approver.post("/do/send", data={"session": name, "text": "hi"})).status_code == 403
    assert (await outsider.get(f"/sessions/{name}")).status_code == 404
    assert name not in (await outsider.get("/")).text + (await outsider.get("/sessions")).text

    await approver.post("/do/answer", data=form)
    [denial] = of_type(await finished(client, name), "approval_resolved")
    assert (denial.decision, denial.reason, denial.by) == ("deny", "Trop cher.\nNon.", tokens[1].token.name)

    async with viewer.stream("GET", "/", headers={"Accept": "text/event-stream"}) as stream:
        lines = stream.aiter_lines()
        assert "regions" in await anext(lines)
        await client.revoke_token(tokens[0].token.name)
        assert [line async for line in lines if line][-1] == 'data: {"reload":true}'
    assert (await viewer.get("/")).status_code == 303


async def test_an_edit_keeps_a_masked_secret_and_applies_once(shop, client, visit):
    secret = "sk-" + "a1B2" * 10
    name, request = await waiting_refund(shop, client, token=secret)
    http = await visit()
    assert secret not in (await http.get("/?show=200")).text
    form = {"id": request.id, "choice": "edit", "command_id": name}
    for arguments in ("", "[1]", '{"amount": ', '{"amount": "lots"}'):
        refusal = await http.post("/do/answer", data=form | {"arguments": arguments}, headers=JSON)
        assert refusal.status_code == 400, refusal.text

    form["arguments"] = json.dumps(request.input | {"amount": 5})
    for _ in range(2):
        assert (await http.post("/do/answer", data=form, headers=JSON)).json() == {"location": None}
    await finished(client, name)
    assert shop.journal(name) == [f"refund 5 0 {secret}"]

    download = await http.get(f"/sessions/{name}/eval")
    assert download.headers["content-disposition"] == f'attachment; filename="{name}.eval.py"'
    assert "Settled." in download.text and secret not in download.text
    compile(download.text, "download", "exec")


async def test_stepping_back_shows_the_totals_and_status_of_that_moment(shop, client, visit):
    asking = Reply(Call("refund", {"amount": 1}), input_tokens=100, output_tokens=10)
    name = shop.script(asking, Reply("Done.", input_tokens=200, output_tokens=20))
    await client.start(name, session=name)
    [request] = await pending(client, name)
    await client.approve(request.id)
    await finished(client, name)
    http = await visit()
    now, then = [(await http.get(f"/sessions/{name}?at={at}")).text for at in ("", request.event.seq)]
    status = re.compile(r'class="status">\s*<span[^>]*>(\w+)')
    assert "300 in · 30 out" in now and status.search(now)[1] == "idle"
    assert "100 in · 10 out" in then and status.search(then)[1] == "waiting"


async def test_sessions_are_searched_and_paged(client, visit, monkeypatch):
    monkeypatch.setattr("perdure.web.console.lists.SESSIONS_PER_PAGE", 2)
    prefix = uuid.uuid4().hex
    made = [await client.create_session(f"{prefix}-{number}") for number in range(3)]
    http, listed = await visit(), re.compile(r'<td class="lead"><a href="/sessions/([^"]+)"')
    first = (await http.get("/sessions", params={"search": prefix})).text
    older = re.search(r'rel="next" href="([^"]+)"', first)[1].replace("&amp;", "&")
    assert listed.findall(first) == [made[2], made[1]]
    assert listed.findall((await http.get(older)).text) == [made[0]]
    assert "No session matches" in (await http.get(f"/sessions?search={prefix}&status=running")).text


async def test_a_console_without_a_daemon_says_so(visit):
    nowhere, http = f"127.0.0.1:{free_port()}", await visit(None)
    async with running_console("127.0.0.1:0", lambda token: Client(nowhere, token)) as address:
        response = await http.post(f"{address}/sign-in", data={"token": TOKEN}, headers={"Origin": address})
    assert response.status_code == 503 and "The daemon is offline" in response.text


async def test_a_refusal_leaves_a_token_s_name_as_it_is_and_a_reason_has_a_limit(shop, client, visit):
    token = await new_token(client, "admin")
    http, name = await visit(token.secret), shop.script(Call("refund", {"amount": 1}), "Done.")
    async with Client(shop.daemon.address, token.secret) as starter:
        await starter.start(name, session=name, agent="guarded")
    [request] = await pending(client, name)

    async def answer(**form):
        return (await http.post("/do/answer", data={"id": request.id, **form}, headers=JSON)).json()

    assert (await answer(choice="approve"))["error"].startswith(f"{token.token.name} started this run")
    assert "4000" in (await answer(choice="deny", text="x" * 4001))["error"].replace(",", "")
    assert await answer(choice="deny", text="x" * 4000) == {"location": None}


async def test_only_the_shell_s_command_is_drawn_as_a_shell_line(shop, client):
    _, request = await waiting_refund(shop, client)
    for tool, command, fields in (("bash", "land", {}), ("drone", None, {"command": "land"})):
        asked = replace(request, event=replace(request.event, tool=tool, arguments='{"command": "land"}'))
        card = await _read_card(client, asked, Inputs((), (), False), {})
        assert (card.command, card.fields) == (command, fields)


async def test_a_cap_below_what_is_spent_is_refused(shop, client, visit):
    name = shop.script(Reply(Call("lookup"), input_tokens=1200), "Done.")
    await client.start(name, session=name, agent="frugal")
    [request] = await pending(client, name)
    form = {"id": request.id, "choice": "edit", "arguments": '{"max_tokens": 500}'}
    refusal = await (await visit()).post("/do/answer", data=form, headers=JSON)
    assert "max_tokens must be more" in refusal.json()["error"]
    await client.deny(request.id)


async def test_always_allow_closes_the_parallel_requests_too(shop, client, visit):
    name = shop.script([Call("refund", {"amount": amount}) for amount in (1, 2, 3)], "Done.")
    await client.start(name, session=name)
    first, *_ = await pending(client, name, 3)
    await (await visit()).post("/do/answer", data={"id": first.id, "choice": "always-tool"})
    assert [it.by for it in of_type(await finished(client, name), "approval_resolved")] == ["admin"] * 3
    assert len(shop.journal(name)) == 3 and not await client.approvals(session=name)
