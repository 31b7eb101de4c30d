"""The client's methods, against a real daemon."""

import asyncio

import pytest
from opentelemetry.sdk.trace import TracerProvider

from perdure import kernel
from perdure.client import ClientError, RefusedError, SyncClient, UnauthenticatedError
from tests.support.model_server import Call, Hold, HttpError, Reply
from tests.support.shop_fixtures import finished, of_type, pending


async def test_a_run_yields_the_kernels_own_events_and_names_its_session(shop, client):
    stream = client.run(shop.script(Reply("Hel", "lo")))
    events = [event async for event in stream]

    assert isinstance(events[-1], kernel.Done) and events[-1].text == "Hello"
    stored = [event for event in events if isinstance(event, kernel.Event)]
    assert stored == await client.log(stream.session, stored[0].seq - 1)


async def test_send_returns_the_result_of_a_run_even_a_failed_one(shop, client):
    good = await client.send(shop.script("Hello"))
    bad = await client.send(shop.script(HttpError(400, "no such luck")))

    assert (good.text, good.stop_reason) == ("Hello", "stop") and good.usage.output_tokens
    assert bad.stop_reason == "error" and "no such luck" in bad.error


async def test_a_command_id_makes_one_session_and_one_run_however_often_it_is_sent(shop, client):
    name = shop.script("Hello")
    first, second = [await client.send(name, command_id=name) for _ in range(2)]

    assert first == second
    assert len(shop.requests(name)) == 1


async def test_images_and_broken_text_can_be_sent(shop, client):
    name = shop.script("Seen")
    await client.send(
        [f"{name} caf\udce9", kernel.ImageBlock("image/png", b"\x89PNG\r\n\x1a\n")], session=name
    )

    message = of_type(await client.log(name), "message")[0].message
    assert message.text == f"{name} caf\ufffd" and message.content[1].media_type == "image/png"


async def test_refusals_are_the_kernels_error_with_code_and_details(shop, client):
    name = shop.script(Call("refund", {"amount": 5}), "Done")
    await client.start(name, session=name)
    [request] = await pending(client, name)
    with pytest.raises(RefusedError) as busy:
        await client.start("more", session=name, if_busy="reject")
    await client.deny(request.id, "no")
    with pytest.raises(RefusedError) as late:
        await client.approve(request.id)
    with pytest.raises(RefusedError) as invented:
        await client.approve(f"{name}.999")
    with pytest.raises(RefusedError) as negative:
        await client.log(name, -1)

    codes = [error.value.code for error in (busy, late, invented, negative)]
    assert codes == ["busy", "answered", "not_found", "invalid"]
    assert late.value.details == {"decision": "deny", "by": (await client.whoami()).name}


async def test_large_integers_survive_being_shown_and_edited(shop, client):
    name = shop.script(Call("refund", {"amount": 3, "order": 9007199254740993}), "Done")
    await client.start(name, session=name)
    [request] = await pending(client, name)
    for slip in ({"input": ""}, {"always": True}):
        with pytest.raises(RefusedError):
            await client.approve(request.id, **slip)
    await client.approve(request.id, input=request.input | {"amount": 2})
    await finished(client, name)

    assert shop.journal(name) == ["refund 2 9007199254740993"]


async def test_a_large_event_is_a_preview_unless_the_whole_is_asked_for(shop, client):
    text = "0123456789" * 500_000
    name = shop.script(Reply(*[text[:100_000]] * 50))
    result = await client.send(name, session=name)

    assert result.text == text
    assert [event async for event in client.watch(name, until_idle=True)][-1].full_bytes > len(text)
    assert [event async for event in client.watch(name, until_idle=True, whole=True)][-1].text == text
    assert (await client.log(name))[-1].text == text


async def test_a_grandchilds_request_shows_on_the_root_stream(shop, client):
    grandchild = shop.script(Call("refund", {"amount": 5}), "Refunded")
    child = shop.script(Call("subagent", {"agent": "helper", "prompt": grandchild}), "Passed on")
    root = shop.script(Call("subagent", {"agent": "helper", "prompt": child}), "All done")
    changes = asyncio.Queue()
    stream = client.run(root, session=root, on_nested=changes.put_nowait)
    running = asyncio.create_task(drain(stream))

    [request] = await changes.get()
    assert stream.nested == (request,)
    assert (request.tool, request.ancestors[0], len(request.ancestors)) == ("refund", root, 2)
    await client.approve(request.id)
    assert (await running)[-1].text == "All done"


async def test_a_conversation_takes_commands_while_it_is_read_and_outlives_a_refusal(shop, client):
    hold = Hold()
    name = shop.script(Call("refund", {"amount": 5}), Reply("Well", hold))
    async with client.converse(name) as talk:
        await talk.send(name)
        async for event in talk:
            if event.type == "approval_request":
                with pytest.raises(RefusedError, match="a run is open"):
                    await talk.send("more", if_busy="reject")
                await talk.approve(event.id)
            elif event.type == "text_delta":
                assert await talk.cancel("enough")
            elif event.type == "done":
                break

    assert event.reason == "aborted" and shop.journal(name) == ["refund 5 0"]
    with pytest.raises(ClientError, match="not open"):
        await talk.send("too late")


async def test_sessions_can_be_found_inspected_forked_repaired_and_erased(shop, client):
    name = shop.script("One", "Two")
    changes = client.watch_sessions()
    await anext(changes)
    assert await client.create_session(name) == name
    await client.send(name, session=name)
    first_end = (await client.session(name)).head
    await client.steer(name, "again")
    await finished(client, name)

    async for change in changes:
        if name in [session.id for session in change.changed]:
            break
    await changes.aclose()
    assert [session.runs for session in await client.sessions(search=name, limit=1)] == [2]
    assert [entry.message.text for entry in (await client.state(name, first_end)).entries] == [name, "One"]
    fork = await client.fork(name, first_end)
    await client.rewind(name, first_end)
    entries = (await client.state(name)).entries
    assert entries == (await client.state(fork.session)).entries
    seqs = [await client.hide(name, entries[1].seq), await client.reconfigure(name, agent="other")]
    seqs.append(await client.compact(name, "keep names"))
    kinds = [(await client.event(name, seq)).type for seq in seqs]
    assert kinds == ["hidden", "reconfigured", "compaction_requested"]
    assert await client.delete(fork.session) == [fork.session]


async def test_tasks_can_be_started_followed_and_cancelled(shop, client):
    name, gate = shop.script("Noted"), shop.new_gate()
    await client.send(name, session=name)
    started = await client.start_task(name, "lookup", {"gate": gate})
    doomed = await client.start_task(name, "lookup", {"gate": "never"})

    output = ""
    async for update in client.watch_task(name, started.task_id):
        if output := output + update.output:
            shop.open_gate(gate)
    await client.cancel_task(name, doomed.task_id)
    async for _ in client.watch_task(name, doomed.task_id):
        pass

    assert output.startswith("looking\n") and update.task.content == "found it"
    assert [task.status for task in await client.tasks(name)] == ["completed", "cancelled"]


async def test_tokens_can_be_made_used_and_revoked(shop, client):
    made = await client.create_token("client-viewer", ["view"])
    assert "client-viewer" in [token.name for token in await client.tokens()]
    assert made.secret not in repr(made)
    async with shop.daemon.client(made.secret) as viewer:
        assert "default" in [agent.name for agent in await viewer.agents()]
        with pytest.raises(RefusedError) as refused:
            await viewer.start("hello")
        assert refused.value.code == "forbidden"
        await client.revoke_token("client-viewer")
        with pytest.raises(UnauthenticatedError, match="PERDURE_TOKEN"):
            await viewer.whoami()


async def test_an_eval_runner_can_put_files_and_ask_a_judge(shop, client):
    name = shop.script(Call("read_file", {"path": "a.txt"}), "Read")
    await client.create_session(name)
    await client.put_files(name, {"a.txt": "héllo"})
    await client.send(name, session=name)

    assert "héllo" in of_type(await client.log(name), "tool_result")[0].content
    assert (await client.complete(shop.script("Fine"))).text == "Fine"


@pytest.mark.parametrize("finish", ["length", "refusal"])
async def test_half_of_a_judges_answer_is_not_returned_as_whole(finish, shop, client):
    with pytest.raises(RefusedError, match=f"did not finish its answer: {finish}"):
        await client.complete(shop.script(Reply("It may be", finish=finish)))


async def test_the_callers_trace_context_reaches_the_log(shop, client):
    with TracerProvider().get_tracer("test").start_as_current_span("caller") as span:
        result = await client.send(shop.script("Hello"))

    [start] = of_type(await client.log(result.session), "run_start")
    assert f"{span.get_span_context().trace_id:032x}" in start.traceparent


def test_the_sync_client_has_the_same_methods_without_await(shop):
    name = shop.script(Call("refund", {"amount": 5}), "Done")
    with SyncClient(shop.daemon.address, shop.daemon.token) as client:
        stream = client.run(name)
        for event in stream:
            if event.type == "approval_request":
                client.approve(event.id)
        assert event == client.log(stream.session)[-1]
        with client.converse(stream.session, after_seq=event.seq) as talk:
            assert talk.send("again") == next(talk).seq
        with client.watch_approvals(session=stream.session) as inbox:
            assert not next(inbox).pending
        with pytest.raises(RefusedError):
            client.session("no-such-session")
    with pytest.raises(ClientError, match="closed"):
        client.whoami()


async def drain(stream):
    return [event async for event in stream]
