"""Sessions in the middle of many different things, with and without a kill at that moment."""

import pytest

from perdure.kernel import RefusedError
from tests.server.sessions.scenarios import play
from tests.support.daemon import eventually
from tests.support.model_server import Call, Hold, Reply
from tests.support.shop_fixtures import finished, logged, of_type, pending, with_and_without_a_crash


@with_and_without_a_crash
async def test_work_under_way_carries_on(shop, crash):
    scenarios = [
        a_steer_after_the_last_token_is_read_once_though_it_is_sent_again,
        cancelled_text_is_kept_and_its_input_is_not_run_again,
        a_late_viewer_ends_with_the_whole_answer_once,
        the_inbox_streams_by_agent_with_subagents_included,
        a_second_person_is_still_needed,
        always_holds_for_its_session_and_not_for_a_fork,
        a_clients_task_waits_for_approval_and_starts_once,
        a_tasks_output_is_followed_from_a_cursor,
        an_approved_child_is_still_bound_by_its_parents_denials,
        an_interrupt_stops_a_waiting_child_whose_usage_still_counts,
        the_depth_limit_counts_from_the_root,
        changes_across_sessions_keep_coming_on_one_stream,
        a_viewer_that_is_not_reading_catches_up,
        a_prompt_that_the_server_cut_short_is_warned_of,
    ]
    await play(shop, scenarios, crash=crash)


def delegate(prompt):
    return Call("subagent", {"agent": "helper", "prompt": prompt})


async def a_steer_after_the_last_token_is_read_once_though_it_is_sent_again(shop, client):
    hold = Hold()
    name = shop.script(Reply("Done.", hold), "Seen.")
    await client.start(name, session=name)
    await hold.reached()
    seq = await client.steer(name, "one more thing", command_id="once")
    yield
    hold.release()
    await finished(client, name)
    assert await client.steer(name, "one more thing", command_id="once") == seq
    assert [done.text for done in of_type(await finished(client, name), "done")] == ["Seen."]
    assert shop.requests(name)[-1].user_texts == [name, "one more thing"]


async def cancelled_text_is_kept_and_its_input_is_not_run_again(shop, client):
    name = shop.script(Reply("Half", Hold()), "Next.")
    async for event in client.run(name, session=name, command_id="once"):
        if event.type == "text_delta":
            await client.cancel(name)
    yield
    await client.start(name, session=name, command_id="once")
    assert (await client.send("go on", session=name)).text == "Next."
    assert [message.text for message in shop.requests(name)[1].messages] == [name, "Half", "go on"]


async def a_late_viewer_ends_with_the_whole_answer_once(shop, client):
    hold = Hold()
    name = shop.script(Reply("One ", hold, "two."))
    await client.start(name, session=name)
    await hold.reached()
    yield
    text = ""
    async for event in client.watch(name, until_idle=True):
        if event.type == "text_delta":
            text += event.text
            hold.release()
    assert text == event.text == "One two."


async def the_inbox_streams_by_agent_with_subagents_included(shop, client):
    name = shop.script(delegate(shop.script(Call("refund", {"amount": 1}), "Denied.")), "Ok.")
    inboxes = [client.watch_approvals(agent=agent, session=name) for agent in ("default", "helper")]
    assert [(await anext(inbox)).opened for inbox in inboxes] == [(), ()]
    await client.start(name, session=name)
    [request] = await pending(client, name)
    assert [(await anext(inbox)).opened for inbox in inboxes] == [(request,), (request,)]
    yield
    assert (await anext(client.watch_approvals(agent="other", session=name))).opened == ()
    await client.deny(request.id)
    assert [(await anext(inbox)).closed[0].id for inbox in inboxes] == [request.id, request.id]
    await finished(client, name)


async def a_second_person_is_still_needed(shop, client):
    name = shop.script(Call("refund", {"amount": 1}), "Done.")
    await client.start(name, session=name, agent="guarded")
    [request] = await pending(client, name)
    yield
    with pytest.raises(RefusedError, match="someone else must approve"):
        await client.approve(request.id)
    await client.cancel(name)


async def always_holds_for_its_session_and_not_for_a_fork(shop, client):
    refund = Call("refund", {"amount": 1})
    name = shop.script(refund, lambda request: refund if request.messages[-1].text == "again" else "Done.")
    await client.start(name, session=name)
    await client.approve((await pending(client, name))[0].id, always="tool")
    fork = (await client.fork(name, len(await finished(client, name)))).session
    yield
    await client.send("again", session=name)
    await client.start("again", session=fork)
    await client.deny((await pending(client, fork))[0].id)
    await finished(client, fork)
    assert (len(shop.journal(name)), shop.journal(fork)) == (2, [])


async def a_clients_task_waits_for_approval_and_starts_once(shop, client):
    name = shop.script("Ready.")
    await client.send(name, session=name)
    started = await client.start_task(name, "refund", {"amount": 5}, command_id="once")
    [request] = await pending(client, name)
    yield
    assert await client.start_task(name, "refund", {"amount": 5}, command_id="once") == started
    await client.approve(request.id)
    await logged(client, name, "done", 2)
    assert [task.status for task in await client.tasks(name)] == ["completed"]
    assert shop.journal(name) == ["refund 5 0"]


async def a_tasks_output_is_followed_from_a_cursor(shop, client):
    name, gate = shop.script("Ready."), shop.new_gate()
    await client.send(name, session=name)
    task_id = (await client.start_task(name, "lookup", {"gate": gate})).task_id
    await eventually(lambda: shop.journal(name))
    yield
    first = await anext(update async for update in client.watch_task(name, task_id) if update.output)
    output = ""
    async for update in client.watch_task(name, task_id, cursor=first.cursor - len("ing\n")):
        if output := output + update.output:
            shop.open_gate(gate)
    assert (output, update.task.status) == ("ing\nfound\n", "completed")
    await logged(client, name, "done", 2)


async def an_approved_child_is_still_bound_by_its_parents_denials(shop, client):
    child = shop.script(Call("refund", {"amount": 1}), Call("refund", {"amount": 5000}), "Not allowed.")
    name = shop.script(delegate(child), "Ok.")
    await client.start(name, session=name)
    [request] = await pending(client, name)
    yield
    with pytest.raises(RefusedError, match="Denied by policy"):
        await client.approve(request.id, input={"amount": 5000})
    await client.approve(request.id, always="tool")
    await finished(client, name)
    results = of_type(await client.log(request.session), "tool_result")
    assert [result.status for result in results] == ["completed", "denied"]


async def an_interrupt_stops_a_waiting_child_whose_usage_still_counts(shop, client):
    child = shop.script(Reply(Call("refund", {"amount": 1}), input_tokens=70_000))
    name = shop.script(delegate(child), "Changed course.")
    await client.start(name, session=name)
    [request] = await pending(client, name)
    await client.start("stop", session=name, if_busy="interrupt")
    yield
    await logged(client, name, "subagent_completed")
    assert of_type(await finished(client, name), "done")[-1].text == "Changed course."
    assert (await client.approvals(session=name), shop.journal(request.session)) == ([], [])
    assert (await client.session(name)).usage.input_tokens > 70_000


async def the_depth_limit_counts_from_the_root(shop, client):
    name = shop.script(Call("refund", {"amount": 1}), delegate("one level too deep"), "Done.")
    for _ in range(3):
        name = shop.script(delegate(name), "Done.")
    await client.start(name, session=name)
    [request] = await pending(client, name)
    yield
    await client.deny(request.id)
    await finished(client, name)
    assert "max_subagent_depth" in of_type(await client.log(request.session), "tool_result")[-1].content


async def changes_across_sessions_keep_coming_on_one_stream(shop, client):
    name = shop.script(Call("refund", {"amount": 1}), "Done.")
    changes = client.watch_sessions()

    async def until(status):
        while (name, status) not in [(each.id, each.status) for each in (await anext(changes)).changed]:
            pass

    await anext(changes)
    await client.start(name, session=name)
    await until("waiting")
    yield
    await client.approve((await pending(client, name))[0].id)
    await until("idle")
    await changes.aclose()


async def a_viewer_that_is_not_reading_catches_up(shop, client):
    calls = [Call("awkward", {"kind": "big", "size": 100_000})] * 5
    name = shop.script(Call("refund", {"amount": 1}), calls, Call("refund", {"amount": 2}), "Done.")
    await client.start(name, session=name)
    async with client.watch(name, until_idle=True) as stalled:
        seen = [await anext(stalled)]
        await client.approve((await pending(client, name))[0].id)
        await logged(client, name, "approval_request", 2)
        yield
        await client.approve((await pending(client, name))[0].id)
        log = await finished(client, name)
        seen += [event async for event in stalled if hasattr(event, "seq")]
    assert [event.seq for event in seen] == [event.seq for event in log]


async def a_prompt_that_the_server_cut_short_is_warned_of(shop, client):
    name = shop.script(Reply("Ok.", input_tokens=2_050))
    await client.send(f"{name} " + "word " * 12_000, session=name)
    yield
    assert [warning.code for warning in of_type(await client.log(name), "diagnostic")] == [
        "context_truncated"
    ]
