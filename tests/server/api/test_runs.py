"""Starting runs, and what input does to a session that is busy."""

import asyncio

import pytest

from perdure.kernel import ImageBlock, RefusedError
from tests.support.daemon import eventually
from tests.support.model_server import Call, Hold, HttpError, Reply
from tests.support.shop_fixtures import finished, logged, of_type, pending, with_and_without_a_crash


async def test_a_run_streams_its_deltas_and_events_and_the_session_carries_on(shop, client):
    name = shop.script(
        Call("write_file", {"path": "a.txt", "content": "hi"}), Reply("Wrote ", "it."), "Again."
    )

    events = [event async for event in client.run(name, session=name)]

    assert [event.text for event in of_type(events, "text_delta")] == ["Wrote ", "it."]
    assert [event for event in events if event.type != "text_delta"] == await client.log(name)
    assert (await client.send("more", session=name)).text == "Again."
    session = await client.session(name)
    assert (session.status, session.runs, session.title, session.agent) == ("idle", 2, name, "default")


@with_and_without_a_crash
async def test_a_steer_is_read_before_the_next_call_and_a_follow_up_at_the_end(shop, client, crash):
    gate = shop.new_gate()
    name = shop.script(Call("lookup", {"gate": gate}), "First answer.", "Second answer.")
    await client.start(name, session=name)
    await eventually(lambda: shop.journal(name))

    await client.start("afterwards", session=name, if_busy="follow_up")
    await client.steer(name, "now", command_id="once")
    with pytest.raises(RefusedError) as refused:
        await client.start("never", session=name, if_busy="reject")
    if crash:
        shop.daemon.restart()
    await client.steer(name, "now", command_id="once")
    shop.open_gate(gate)

    log = await finished(client, name)
    assert refused.value.code == "busy"
    assert [request.user_texts[1:] for request in shop.requests(name)] == [[], ["now"], ["now", "afterwards"]]
    assert [done.text for done in of_type(log, "done")] == ["Second answer."]


async def test_a_steer_during_the_last_model_call_gets_another_turn(shop, client):
    hold = Hold()
    name = shop.script(Reply("Done.", hold), "Seen.")
    await client.start(name, session=name)
    await hold.reached()

    await client.steer(name, "one more thing")
    hold.release()

    assert [done.text for done in of_type(await finished(client, name), "done")] == ["Seen."]


@with_and_without_a_crash
async def test_an_interrupt_stops_the_run_and_starts_another(shop, client, crash):
    hold = Hold()
    name = shop.script(Call("deploy", {"gate": shop.new_gate()}), Reply(hold, "Changed course."))
    await client.start(name, session=name)
    await eventually(lambda: shop.journal(name))

    await client.start("stop, do this", session=name, if_busy="interrupt")
    if crash:
        shop.daemon.restart()
    hold.release()

    log = await finished(client, name)
    assert [done.reason for done in of_type(log, "done")] == ["aborted", "stop"]
    assert shop.requests(name)[-1].last_user_text == "stop, do this"
    assert shop.journal(name) == ["deploy"]


async def test_cancel_keeps_the_partial_text_and_hangs_up_on_the_model(shop, client):
    words = [f"w{number} " for number in range(20)]
    name = shop.script(Reply(*words, Hold()), "Next.")
    text = ""
    async for event in client.run(name, session=name):
        text += event.text if event.type == "text_delta" else ""
        if event.type == "text_delta" and text == "".join(words):
            await client.cancel(name)

    log = await client.log(name)
    kept = of_type(log, "message")[-1]
    assert (kept.message.text, kept.interrupted, log[-1].reason) == (text, True, "aborted")
    assert of_type(log, "cancel_requested")[0].by == "admin"
    await eventually(lambda: shop.requests(name)[0].disconnected)
    assert await client.cancel(name) == 0


@with_and_without_a_crash
async def test_cancel_stops_tools_and_tasks_and_withdraws_requests(shop, client, crash):
    gate = shop.new_gate()
    calls = [Call("deploy", {"gate": gate}), Call("refund", {"amount": 1}), Call("build", {"gate": gate})]
    name = shop.script(calls, "Fresh start.")
    await client.start(name, session=name)
    [request] = await pending(client, name)
    await logged(client, name, "tool_result")
    await eventually(lambda: shop.journal(name))

    await client.cancel(name)
    if crash:
        shop.daemon.restart()

    log = await finished(client, name)
    statuses = {result.name: result.status for result in of_type(log, "tool_result")}
    assert statuses == {"deploy": "unknown", "refund": "cancelled", "build": "completed"}
    assert [task.status for task in await client.tasks(name)] == ["cancelled"]
    with pytest.raises(RefusedError, match="withdrawn"):
        await client.approve(request.id)
    assert (await client.send("go on", session=name)).text == "Fresh start."
    assert len(shop.requests(name)[-1].tool_results) == 3


@with_and_without_a_crash
async def test_one_stream_takes_input_answers_and_cancels(shop, client, crash):
    hold = Hold()
    name = shop.script(Call("refund", {"amount": 9}), Reply("So", hold))
    async with client.converse(name) as conversation:
        await conversation.send(name)
        async for event in conversation:
            if event.type == "approval_request":
                with pytest.raises(RefusedError, match="run is open"):
                    await conversation.send("no", if_busy="reject")
                if crash:
                    shop.daemon.restart()
                await conversation.approve(event.id)
            elif event.type == "text_delta":
                await conversation.cancel()
            elif event.type == "done":
                break

    assert (event.reason, shop.journal(name)) == ("aborted", ["refund 9 0"])


async def test_the_same_command_sent_many_times_at_once_starts_one_run(shop, client):
    name = shop.script("Once.")

    receipts = await asyncio.gather(*(client.start(name, session=name, command_id="c") for _ in range(10)))

    assert len(set(receipts)) == 1
    assert len(of_type(await finished(client, name), "run_start")) == len(shop.requests(name)) == 1


async def test_an_image_with_no_text_is_sent_with_no_empty_block(shop, client):
    name = shop.script("Ready.", "A dot.")
    await client.send(name, session=name)

    result = await client.send([ImageBlock("image/png", b"\x89PNG")], session=name)

    assert (result.text, shop.requests(name)[-1].messages[-1].images) == ("A dot.", 1)


async def test_a_refusal_by_the_provider_ends_the_run_without_a_retry(shop, client):
    name = shop.script(HttpError(400, "bad request"))

    result = await client.send(name, session=name)

    assert (result.stop_reason, len(shop.requests(name))) == ("error", 1)
    assert "bad request" in result.error


@with_and_without_a_crash
async def test_a_used_up_budget_pauses_the_run_until_it_is_raised(shop, client, crash):
    name = shop.script(Reply(Call("deploy"), input_tokens=1500), "Done.")
    await client.start(name, session=name, agent="frugal")
    [request] = await pending(client, name)
    assert (request.kind, len(shop.requests(name))) == ("budget", 1)
    if crash:
        shop.daemon.restart()

    await client.reconfigure(name, max_tokens=50_000)

    assert (await finished(client, name))[-1].text == "Done."
    assert (await client.session(name)).usage.input_tokens > 1500
    assert await client.approvals(session=name) == []


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ({"agent": "defualt"}, "not_found", "default"),
        ({"session": "../up"}, "invalid", "letters, digits"),
        ({"if_busy": "later"}, "invalid", "follow_up"),
        ({"input": "  "}, "invalid", "empty"),
    ],
)
async def test_bad_input_is_refused_by_its_cause_and_leaves_no_session(client, options, code, words):
    with pytest.raises(RefusedError, match=words) as refused:
        await client.start(**{"input": "hello", "session": "refused", **options})

    assert refused.value.code == code
    assert "refused" not in [session.id for session in await client.sessions()]
