"""Sessions that begin with a conversation from elsewhere."""

import pytest

from perdure.client import RefusedError, Transcript
from perdure.client.transcript import Result
from perdure.evals import EvalError
from perdure.evals.replay.capture import capture_session
from perdure.kernel import Message
from tests.support.model_server import Call


def history_of(name):
    call = {"id": "a/1", "type": "function", "function": {"name": "deploy", "arguments": "{}"}}
    return [
        {"role": "user", "content": name},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a/1", "content": "deployed last week"},
        Message.assistant("It is out."),
    ]


async def test_the_model_reads_the_history_and_its_call_is_shown_but_never_run(shop, client):
    name = shop.script("unused", "unused", Call("lookup", {}), "Found.")
    for _ in range(2):
        await client.create_session(name, history=history_of(name), command_id=name)
    session = await client.session(name)
    assert (session.status, session.runs, session.title, shop.requests(name)) == ("idle", 0, name, [])

    assert (await client.send("And now?", session=name)).text == "Found."

    assert b"deployed last week" in shop.requests(name)[0].raw
    assert [line.split()[0] for line in shop.journal(name)] == ["lookup"]
    results = [it for it in Transcript(await client.log(name)) if isinstance(it, Result)]
    assert [(it.call.id, it.content) for it in results] == [
        ("call00001", "deployed last week"),
        ("call00002", "found it"),
    ]
    printed = shop.daemon.cli("log", name).stdout
    assert "tool: deployed last week" in printed and "4 messages so far were imported" in printed
    with pytest.raises(EvalError, match="imported history"):
        await capture_session(client, name)


async def test_a_history_that_is_refused_makes_no_session(shop, client):
    name = shop.script("unused")
    with pytest.raises(RefusedError, match=r"history\[1\]: its call 'a/1' has no result"):
        await client.create_session(name, history=history_of(name)[:2])
    with pytest.raises(RefusedError, match=r"history\[0\] has .* \(input_bytes\)"):
        await client.create_session(name, history=[Message.user("x" * 1_000_001)])
    token = await client.create_token(name, ["chat"])
    async with shop.daemon.client(token.secret) as customer:
        with pytest.raises(RefusedError, match="may not import"):
            await customer.create_session(name, history=history_of(name))
    assert await client.sessions(search=name) == []

    await client.create_session(name)
    with pytest.raises(RefusedError, match="already exists"):
        await client.create_session(name, history=history_of(name))
