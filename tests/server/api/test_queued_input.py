"""Input that the model has not read: listing it, taking it back, and showing it to an approver."""

import pytest

from perdure.kernel import RefusedError
from tests.support.model_server import Call, Hold, Reply
from tests.support.shop_fixtures import finished, logged, of_type, pending, with_and_without_a_crash


def texts(inputs):
    return [each.text for each in inputs]


@with_and_without_a_crash
async def test_withdrawn_input_never_reaches_the_model(shop, client, crash):
    name = shop.script(Call("refund", {"amount": 5}), "Hello.")
    await client.start(name, session=name)
    await pending(client, name)
    first = await client.steer(name, "delete everything")
    await client.start("x" * 300_000, session=name, if_busy="follow_up")
    await client.steer(name, "keep this")
    await client.cancel(name)
    await finished(client, name)

    queued = await client.queued(name)
    assert [(each.by, each.mode, each.cut) for each in queued] == [
        ("admin", "steer", False),
        ("admin", "follow_up", True),
        ("admin", "steer", False),
    ]
    withdrawal = await client.withdraw(name, first, command_id="once")
    assert await client.withdraw(name, first, command_id="once") == withdrawal
    assert await client.withdraw(name, first) == 0
    await client.withdraw(name, queued[1].seq)
    if crash:
        shop.daemon.restart()
    await client.send("hello", session=name)

    assert shop.requests(name)[-1].user_texts == [name, "keep this", "hello"]
    for seq in (queued[2].seq, 0, 1):
        with pytest.raises(RefusedError, match="not queued input"):
            await client.withdraw(name, seq)


async def test_a_cancel_on_a_conversation_withdraws_in_the_same_commit(shop, client):
    name = shop.script(Call("refund", {"amount": 5}), "Hello.")
    async with client.converse(name) as talk:
        await talk.send(name)
        await pending(client, name)
        steer = await talk.send("delete everything")
        cancel = await talk.cancel(withdraw=True)
    hidden = (await finished(client, name))[cancel]

    assert (hidden.type, hidden.target_seq, hidden.withdrawn, hidden.by) == ("hidden", steer, True, "admin")
    assert await client.queued(name) == []


async def test_an_approver_is_told_what_the_agent_had_not_read_also_from_above(shop, client):
    hold = Hold()
    errand = shop.script(Reply("Checking.", hold, Call("refund", {"amount": 9})), "Done.")
    name = shop.script(Call("subagent", {"agent": "helper", "prompt": errand}), "All done.")
    await client.start(name, session=name)
    child = (await logged(client, name, "subagent_started")).session
    await client.start("Afterwards, write to them.", session=name, if_busy="follow_up")
    hold.release()
    [request] = await pending(client, name)
    await client.withdraw(name, await client.steer(name, "Never mind this."))
    await client.steer(name, "STOP, wrong order.")
    await client.steer(child, "You too.")

    inputs = await client.inputs(child, request.event.seq)
    assert texts(inputs.earlier) == [name] and not inputs.has_more
    assert texts(inputs.later) == ["Afterwards, write to them.", "STOP, wrong order.", "You too."]
    prompt = of_type(await client.log(child), "message")[0]
    assert (prompt.origin, prompt.by) == ("agent", "default")

    for number in range(20):
        await client.steer(name, f"And {number}.")
    inputs = await client.inputs(child, request.event.seq)
    assert inputs.has_more and texts(inputs.later)[-1] == "And 19."
    await client.cancel(name, withdraw=True)


async def test_an_approver_is_not_shown_what_was_rewound_before_the_call(shop, client):
    name = shop.script("Hello.", Call("refund", {"amount": 9}))
    await client.send(name, session=name)
    head = (await client.session(name)).head
    for text in ("Refund order 7.", "Refund order 8."):
        await client.cancel(name)
        await finished(client, name)
        await client.rewind(name, head)
        await client.start(text, session=name)
        [request] = await pending(client, name)
        assert texts((await client.inputs(name, request.event.seq)).earlier) == [name, text]
    await client.cancel(name)


async def test_a_message_that_starts_a_run_counts_for_a_task_that_still_waits(shop, client):
    name = shop.script("Hello.")
    await client.send(name, session=name)
    await client.start_task(name, "refund", {"amount": 5})
    [request] = await pending(client, name)
    await client.send("STOP that refund.", session=name)

    [later] = (await client.inputs(name, request.event.seq)).later
    assert (later.text, later.queued) == ("STOP that refund.", False)
    await client.cancel(name)


async def test_a_rewind_that_names_an_old_head_is_refused_and_a_retry_is_not(shop, client):
    name = shop.script("Hello.")
    await client.send(name, session=name)
    seen = (await client.session(name)).head
    await client.send("A colleague's turn.", session=name)

    with pytest.raises(RefusedError, match="read what is new") as refusal:
        await client.rewind(name, 1, expected_head=seen)
    head = int(refusal.value.details["head"])
    for _ in range(2):
        assert (await client.rewind(name, 1, expected_head=head, command_id="once")).seq == head + 1
