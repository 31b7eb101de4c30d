"""What a customer is shown, what tools and rules know of them, and what a backend may do for them."""

import json

import httpx2
import pytest

from perdure.evals.driver import Driver
from perdure.evals.replay.capture import capture_session
from perdure.evals.trials import Trial
from perdure.kernel import RefusedError, User
from perdure.storage import Database, check_projections
from tests.support.daemon import eventually
from tests.support.model_server import Call, HttpError, Reply, Thinking
from tests.support.shop_fixtures import finished, of_type, pending

DETAILS = {
    "context": {"plan": "gold", "risk": "internal"},
    "labels": {"team": "internal"},
    "title": "My order",
}


async def test_a_customer_sees_the_conversation_at_the_same_seq_and_nothing_internal(storefront, people):
    child = storefront.script("An internal report.")
    name = storefront.script(
        Reply(Thinking("internal thought"), "One moment.", Call("orders", {"customer": "ann"})),
        Call("subagent", {"agent": "clerk", "prompt": child}),
        Call("refund", {"amount": 5, "token": "internal"}),
        "Refunded. " + "." * 300_000,
    )
    await people.backend.create_session(name, **DETAILS)
    live = []
    async for event in people.ann.run(name, session=name, whole=True):
        live.append(event)
        if getattr(event, "code", "") == "waiting":
            assert await people.ann.approvals(session=name) == []
            [request] = await pending(people.staff, name)
            with pytest.raises(RefusedError, match="needs the role 'approve'"):
                await people.ann.approve(request.id)
            await people.staff.approve(request.id)

    theirs, whole = await people.ann.log(name), await people.staff.log(name)
    assert [(it.seq, it.time) for it in theirs] == [(it.seq, it.time) for it in whole]
    assert [it for it in live if hasattr(it, "seq")] == theirs[1:]
    said = [it.message.text[:11] for it in of_type(theirs, "message") if it.message.text]
    assert said == [name[:11], "One moment.", "Refunded. ."] and len(theirs[-1].text) > 300_000
    listed = await people.ann.sessions()
    assert [(it.id, it.title, it.user) for it in listed] == [(name, "My order", User("ann"))]
    shown = repr(
        [live, theirs, listed, await people.ann.catalog(), [getattr(it, "body", "") for it in theirs]]
    )
    assert "internal" in repr(whole)
    assert not [word for word in ("internal", "gold", "scripted", "'orders'", "'staff'") if word in shown]
    with pytest.raises(RefusedError, match="there is no session"):
        await people.ann.log(of_type(whole, "subagent_started")[0].session)


async def test_a_customer_answers_questions_and_is_not_told_why_a_run_failed(storefront, people):
    name = storefront.script(Call("ask_user", {"question": "Which size?"}), HttpError(400, "internal cause"))
    session = (await people.ann.start(name, session="chat")).session
    [question] = await pending(people.ann, "chat")
    with pytest.raises(RefusedError, match="there is no request"):
        await people.bo.answer(question.id, "Small.")
    await people.ann.answer(question.id, "Large.")
    assert "internal cause" in (await finished(people.staff, session))[-1].error
    assert (await people.ann.log("chat"))[-1].error == "The agent could not finish. Staff can see why."


async def test_two_customers_can_use_one_id_and_neither_takes_it_from_the_backend(storefront, people):
    prompts = [storefront.script(words) for words in ("For Ann.", "For Bo.")]
    ids = [
        (await it.send(prompt, session="x")).session
        for it, prompt in zip((people.ann, people.bo), prompts, strict=True)
    ]
    assert len({"x", *ids, await people.staff.create_session("x")}) == 3
    assert [(await it.log("x"))[-1].text for it in (people.ann, people.bo)] == ["For Ann.", "For Bo."]
    assert (await people.ann.session(ids[0])).id == ids[0]

    await people.ann.steer("x", "More.", command_id="paid")
    assert await people.staff.signal(ids[0], "paid", command_id="paid")
    assert len(of_type(await finished(people.staff, ids[0]), "signal_received")) == 1


async def test_tools_rules_the_prompt_subagents_and_forks_have_the_user_and_context(storefront, people):
    child = storefront.script(Call("who"), Call("orders", {"customer": "bo"}), "Done.")
    name = storefront.script(
        Call("orders", {"customer": "ann"}),
        Call("orders", {"customer": "bo"}),
        Call("subagent", {"agent": "clerk", "prompt": child}),
        "Done.",
    )
    await people.backend.send(name, session=name, **DETAILS)
    log = await people.staff.log(name)
    assert [it.status for it in of_type(log, "tool_result")] == ["completed", "denied", "completed"]
    assert of_type(log, "run_start")[0].by == "ann (user) via web"
    who, refused = of_type(await people.staff.log(of_type(log, "subagent_started")[0].session), "tool_result")
    assert json.loads(who.content) == ["ann", DETAILS["context"], DETAILS["labels"]]
    assert refused.status == "denied"
    sent = storefront.requests(name)[-1]
    assert sent.system.endswith('{"context.plan":"gold"}') and b"risk" not in sent.raw

    await people.staff.fork(name, len(log), into="copy")
    assert (await people.ann.session("copy")).user == User("ann")
    await people.staff.create_session("unowned")
    assert len(await people.staff.sessions(user="ann", labels={"team": "internal"})) == 3
    assert await people.staff.sessions(user="bo") == await people.staff.sessions(labels={"team": "b"}) == []
    async with await Database.connect(storefront.database_url) as database:
        assert [it for it in await check_projections(database) if it.tenant == people.tenant] == []


async def test_bad_or_forbidden_details_are_refused_and_nothing_is_made(storefront, people):
    await people.backend.create_session("made", context={"plan": "gold"})
    for client, options, cause in [
        (people.ann, {"context": {"plan": "gold"}}, "may not set a context"),
        (people.ann, {"labels": {"a": "b"}}, "may not set a context"),
        (people.backend, {"context": {"x": "y" * 16_000}}, "over the limit of 16000 bytes"),
        (people.backend, {"labels": {"a b": "c"}}, "is no label's key"),
        (people.backend, {"title": "x" * 121}, "over the limit of 120"),
        (people.backend, {"session": "made", "context": {"plan": "free"}}, "its context cannot be changed"),
    ]:
        with pytest.raises(RefusedError, match=cause):
            await client.start("Hello.", **options)
    async with storefront.daemon.client(people.tokens["bo"], user="ann") as impostor:
        with pytest.raises(RefusedError, match="only a backend's token can act for a user"):
            await impostor.log("made")
    assert [(it.id, it.head) for it in await people.staff.sessions()] == [("made", 1)]


async def test_acting_for_a_user_makes_no_second_person(storefront, people):
    name = storefront.script(Call("refund", {"amount": 5}), "Done.")
    await people.backend.start(name, session=name, agent="guarded")
    [request] = await pending(people.staff, name)
    with pytest.raises(RefusedError, match="acts for a user does not have the role 'approve'"):
        await people.backend.approve(request.id)
    with pytest.raises(RefusedError, match="someone else must approve"):
        await people.web.approve(request.id)
    await people.staff.approve(request.id)


async def test_the_inbox_puts_last_what_a_backend_started_for_a_user(storefront, people):
    names = [storefront.script(Call("refund", {"amount": 5}), "Done.") for _ in range(2)]
    for starter, name in zip((people.backend, people.staff), names, strict=True):
        await starter.start(name, session=name, agent="guarded")
        await pending(people.staff, name)

    async def has_moved():
        page = await people.web.approvals_page(answerable_first=True)
        return [it.session for it in page.items] == names[::-1]

    await eventually(has_moved)


async def test_a_token_that_is_limited_to_agents_reaches_only_theirs(storefront, people):
    names = [storefront.script(Call("refund", {"amount": 5}), "Done.") for _ in range(2)]
    await people.staff.start(names[0], session=names[0])
    token = await people.staff.create_token("clerks", ["run", "approve"], agents=["clerk"])
    async with storefront.daemon.client(token.secret) as limited:
        await limited.start(names[1], session=names[1])
        await pending(people.staff, names[0]), await pending(limited, names[1])
        assert [(it.id, it.agent) for it in await limited.sessions()] == [(names[1], "clerk")]
        assert [it.session for it in await limited.approvals()] == names[1:]
        assert [it.name for it in await limited.agents()] == ["clerk"]
        for attempt in (
            limited.start("Hi.", agent="default"),
            limited.reconfigure(names[1], agent="default"),
        ):
            with pytest.raises(RefusedError, match="may use only the agents clerk"):
                await attempt
    for roles, agents, cause in [
        ("admin", ["clerk"], "an admin cannot be limited"),
        (["chat", "view"], [], "goes with no other"),
        ("run", ["clerck"], "clerck"),
    ]:
        with pytest.raises(RefusedError, match=cause):
            await people.staff.create_token("other", roles, agents=agents)


async def test_a_customers_web_chat_waits_for_staff_and_shows_no_call(storefront, people):
    name = storefront.script(Call("refund", {"amount": 5, "token": "internal"}), "Refunded.")
    body = {"threadId": "t", "runId": "r", "messages": [{"id": "m", "role": "user", "content": name}]}
    headers, seen = {"Authorization": f"Bearer {people.tokens['ann']}"}, []
    async with (
        httpx2.AsyncClient(trust_env=False, timeout=60) as http,
        http.stream("POST", f"{storefront.url}/agui", json=body, headers=headers) as response,
    ):
        async for line in response.aiter_lines():
            seen += [json.loads(line[5:])] if line.startswith("data:") else []
            if "perdure.waiting" in line:
                await people.staff.approve((await people.staff.approvals())[0].id)
    assert "".join(it.get("delta", "") for it in seen) == "Refunded."
    assert seen[-1]["type"] == "RUN_FINISHED" and "internal" not in repr(seen) and "TOOL" not in repr(seen)


@pytest.mark.system
async def test_the_command_line_makes_finds_and_erases_a_users_sessions(storefront):
    cli, name = storefront.daemon.cli, storefront.script(Call("who"), "Done.")
    flags = "--user", "zoë", "--context", '{"plan": 1}', "--label", "a=b=c", "--label", "d=e", "--title", "Hi"
    assert cli("run", name, "--session", name, *flags).stdout == "Done.\n"
    found = json.loads(cli("sessions", "--user", "zoë", "--label", "a=b=c", "--json").stdout)
    assert (found["id"], found["title"], found["labels"]) == (name, "Hi", {"a": "b=c", "d": "e"})
    assert "KEY=VALUE" in cli("run", name, "--label", "a", check=False).stderr
    assert "needs --yes" in cli("erase", "--user", "zoë", check=False).stderr
    assert "sessions 1" in cli("erase", "--user", "zoë", "--yes").stdout
    assert json.loads(cli("erasures", "--json").stdout)["sessions"] == 1


async def test_a_customer_withdraws_only_their_own_input_and_sees_no_signal(storefront, people):
    name = storefront.script(Call("refund", {"amount": 5}), "Done.")
    await people.backend.start(name, session=name)
    await pending(people.staff, name)
    kept = [await people.staff.signal(name, "hold"), await people.staff.steer(name, "Be careful.")]
    own = await people.ann.steer(name, "Hurry.")
    for seq in kept:
        with pytest.raises(RefusedError, match="is not queued input"):
            await people.ann.withdraw(name, seq)
    await people.ann.cancel(name, withdraw=True)
    assert [it.target_seq for it in of_type(await finished(people.staff, name), "hidden")] == [own]

    await people.backend.signal("woken", "internal", agent="default", wake=True)
    await finished(people.staff, "woken")
    assert "internal" not in repr([await people.ann.sessions(), await people.ann.log("woken")])


async def test_a_fork_of_a_subagent_stays_hidden_from_the_customer(storefront, people):
    name = storefront.script(
        Call("subagent", {"agent": "clerk", "prompt": storefront.script("Hi.")}), "Done."
    )
    await people.backend.send(name, session=name)
    [child] = await people.staff.sessions(parent=name)
    await people.staff.fork(child.id, child.head, into="debugging")
    assert [it.id for it in await people.ann.sessions()] == [name]
    with pytest.raises(RefusedError, match="there is no session"):
        await people.ann.log("debugging")


async def test_watching_an_id_before_another_user_gets_it_shows_nothing_of_theirs(storefront, people):
    name = storefront.script(Call("refund", {"amount": 5}), "Done.")
    async with storefront.daemon.client(people.tokens["web"], user="bo") as other:
        inbox = other.watch_approvals(session=name)
        assert not (await anext(inbox)).opened
        await people.backend.start(name, session=name)
        with pytest.raises(RefusedError, match="there is no session"):
            await anext(inbox)


async def test_a_replica_of_the_first_release_does_not_know_a_customers_token(storefront, people, postgres):
    sql = "select name from perdure.tokens where digest = sha256($1)"
    found = [
        postgres.query(sql, people.tokens[it].encode(), url=storefront.database_url) for it in ("ann", "web")
    ]
    assert [len(rows) for rows in found] == [0, 1]


async def test_a_capture_replays_for_the_same_user(storefront, people):
    name = storefront.script(Call("orders", {"customer": "ann"}), "Done.")
    await people.backend.send(name, session=name, context={"plan": "gold"})
    source = {}
    exec(await capture_session(people.staff, name), source)
    driver = Driver(people.staff, Trial(source["replay"], "default", "", "", 1, "", "", False, 60))
    driver.recording = {"steps": source["RECORDING"], "live": False, "ignore": []}
    await driver.send([name])
    assert (driver.state.user, driver.state.context) == (User("ann"), {"plan": "gold"})
    assert of_type(driver.history, "tool_result")[0].status == "completed"
    with pytest.raises(RefusedError, match="needs the role 'admin'"):
        await people.web.create_session(for_user=User("bo"))
