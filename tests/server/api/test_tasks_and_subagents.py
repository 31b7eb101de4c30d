"""Work beside the turns: background tasks and child sessions."""

import pytest

from perdure.kernel import RefusedError
from tests.support.daemon import eventually
from tests.support.model_server import Call, Hold, Reply
from tests.support.shop_fixtures import finished, logged, of_type, pending, with_and_without_a_crash


def notices(request):
    return [text for text in request.user_texts if text.startswith("<background-task-completed")]


def delegate(prompt, **more):
    return Call("subagent", {"agent": "helper", "prompt": prompt, **more})


@with_and_without_a_crash
async def test_a_client_starts_and_follows_a_task_whose_end_wakes_the_session(shop, client, crash):
    name, gate = shop.script("Ready.", "I see it finished."), shop.new_gate()
    await client.send(name, session=name)
    task_id = (await client.start_task(name, "lookup", {"gate": gate}, label="search")).task_id

    output = ""
    async for update in client.watch_task(name, task_id):
        output += update.output
        if update.output == output == "looking\n":
            assert [(task.label, task.status) for task in await client.tasks(name)] == [("search", "running")]
            if crash:
                shop.daemon.restart()
        if output == "looking\n" * (1 + crash):
            shop.open_gate(gate)

    assert (update.task.status, update.task.content) == ("completed", "found it")
    assert output == "looking\n" * (1 + crash) + "found\n"
    assert (await logged(client, name, "done", 2)).text == "I see it finished."
    assert len(notices(shop.requests(name)[-1])) == 1


async def test_a_task_lost_to_a_restart_is_reported_as_failed(shop, client):
    name = shop.script(Call("build", {"gate": shop.new_gate()}), "Started.", "It failed.")
    assert (await client.send(name, session=name)).text == "Started."

    shop.daemon.restart()

    assert (await logged(client, name, "done", 2)).text == "It failed."
    [notice] = notices(shop.requests(name)[-1])
    assert 'status="error"' in notice
    assert "process stopped" in notice


@with_and_without_a_crash
async def test_one_task_can_be_cancelled(shop, client, crash):
    name = shop.script("Ready.")
    await client.send(name, session=name)
    started = [await client.start_task(name, "lookup", {"gate": shop.new_gate()}) for _ in range(2)]

    await client.cancel_task(name, started[0].task_id)
    if crash:
        shop.daemon.restart()

    await logged(client, name, "background_completed")
    assert [task.status for task in await client.tasks(name)] == ["cancelled", "running"]
    with pytest.raises(RefusedError, match="no task"):
        await client.cancel_task(name, started[0].task_id)
    await client.cancel(name)


async def test_a_clients_task_is_under_the_agents_policy(shop, client):
    name = shop.script("Ready.")
    await client.send(name, session=name)

    await client.start_task(name, "refund", {"amount": 5000})
    await client.start_task(name, "refund", {"amount": 5})
    await client.approve((await pending(client, name))[0].id)

    await logged(client, name, "background_completed", 2)
    assert [task.status for task in await client.tasks(name)] == ["failed", "completed"]
    assert shop.journal(name) == ["refund 5 0"]


@with_and_without_a_crash
async def test_a_grandchilds_request_shows_on_the_root_stream_and_in_the_inbox(shop, client, crash):
    grandchild = shop.script(Call("refund", {"amount": 7}), "Refunded.")
    child = shop.script(delegate(grandchild), "Passed on.")
    name = shop.script(delegate(child), "All done.")
    await client.start(name, session=name)
    [request] = await pending(client, name)
    if crash:
        shop.daemon.restart()

    shown = []
    async with client.converse(name, on_nested=shown.append) as root:
        await eventually(lambda: shown)
        await root.approve(request.id)
        await eventually(lambda: len(shown) == 2)

    log = await finished(client, name)
    assert shown == [(request,), ()]
    assert (request.agent, request.ancestors[0], len(request.ancestors)) == ("helper", name, 2)
    assert (shop.journal(request.session), log[-1].text) == (["refund 7 0"], "All done.")
    assert "Passed on." in shop.requests(name)[-1].tool_results[0].content
    own = sum(event.usage.total_tokens for event in of_type(log, "model_call_end"))
    assert log[-1].usage.total_tokens == own + (await client.session(request.ancestors[1])).usage.total_tokens


async def test_a_child_cannot_do_what_its_parents_policy_denies(shop, client):
    child = shop.script(Call("refund", {"amount": 5000}), "Not allowed.")
    name = shop.script(delegate(child), "Ok.")

    await client.send(name, session=name)

    [session] = await client.sessions(parent=name)
    assert [result.status for result in of_type(await client.log(session.id), "tool_result")] == ["denied"]


@with_and_without_a_crash
async def test_a_background_subagent_reports_once_its_own_task_has_ended(shop, client, crash):
    gate = shop.new_gate()
    child = shop.script(Call("build", {"gate": gate}), "Building.", "The build ended.")
    name = shop.script(delegate(child, background=True), "Delegated.", "The helper reported.")
    await client.start(name, session=name)
    session = (await logged(client, name, "subagent_started")).session
    await eventually(lambda: client.sessions(parent=name))
    await logged(client, session, "done")

    shop.daemon.restart() if crash else shop.open_gate(gate)

    await eventually(lambda: notices(shop.requests(name)[-1]))
    assert (await finished(client, name))[-1].text == "The helper reported."
    [notice] = notices(shop.requests(name)[-1])
    assert "The build ended." in notice
    assert ('status="error"' in notices(shop.requests(child)[-1])[0]) == crash


@with_and_without_a_crash
async def test_cancel_stops_a_running_subagent(shop, client, crash):
    hold = Hold()
    name = shop.script(delegate(shop.script(Reply("Working", hold))))
    await client.start(name, session=name)
    await hold.reached()

    await client.cancel(name)
    if crash:
        shop.daemon.restart()

    assert of_type(await finished(client, name), "done")[0].reason == "aborted"
    [child] = await client.sessions(parent=name)
    assert of_type(await finished(client, child.id), "done")[0].reason == "aborted"


async def test_subagents_stop_at_their_depth_limit(shop, client):
    name = shop.script(lambda request: delegate(request.user_texts[0]), "Done.")

    assert (await client.send(name, session=name)).text == "Done."

    results = [result.content for request in shop.requests(name) for result in request.tool_results]
    assert 1 < len(results) < 10
    assert "deep" in results[0] or "depth" in results[0]


async def test_deleting_a_subagent_does_not_leave_its_parent_waiting(shop, client):
    name = shop.script(delegate(shop.script(Call("refund", {"amount": 1}))), "It is gone.")
    await client.start(name, session=name)

    await client.delete((await pending(client, name))[0].session)

    assert (await finished(client, name))[-1].text == "It is gone."
    assert await client.approvals(session=name) == []
