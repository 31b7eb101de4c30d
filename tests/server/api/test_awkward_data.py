"""Data that has broken other runtimes, from the model's socket to the client and back."""

import json
import re

import pytest

from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, of_type, pending


@pytest.mark.parametrize(
    ("kind", "stored"),
    [
        ("nul", "a\x00b"),
        ("nul_key", '{"k\\u0000":1}'),
        ("nan", '{"x":"NaN"}'),
        ("surrogate", "caf\ufffd.txt"),
    ],
)
async def test_awkward_tool_output_commits_and_reaches_the_model(shop, client, kind, stored):
    name = shop.script(Call("awkward", {"kind": kind}), "Fine.")

    await client.send(f"{name} with a \x00 in it", session=name)

    log = await client.log(name)
    assert [result.content for result in of_type(log, "tool_result")] == [stored]
    assert len(of_type(log, "tool_call_start")) == 1
    assert of_type(log, "message")[0].message.text.endswith("a \x00 in it")
    assert shop.model.requests[-1].tool_results[0].content == stored


async def test_half_an_emoji_in_the_models_arguments_does_not_poison_the_session(shop, client):
    name = shop.script(Call("refund", '{"amount":1,"token":"\\ud83d"}'), "Fine.")
    await client.start(name, session=name)
    await client.approve((await pending(client, name))[0].id)

    assert (await finished(client, name))[-1].text == "Fine."
    assert shop.journal(name) == ["refund 1 0 \ufffd"]
    assert json.loads(shop.requests(name)[-1].messages[1].calls[0].arguments)["token"] == "\ufffd"


async def test_the_approver_and_the_tool_see_the_same_big_integer(shop, client):
    name = shop.script(Call("refund", {"amount": 3, "order": 9007199254740993}), "Fine.")
    await client.start(name, session=name)

    [request] = await pending(client, name)
    await client.approve(request.id)
    await finished(client, name)

    assert request.event.arguments == '{"amount":3,"order":9007199254740993,"token":""}'
    assert shop.journal(name) == ["refund 3 9007199254740993"]


async def test_a_five_megabyte_result_streams_as_a_preview_and_can_be_fetched_whole(shop, client):
    name = shop.script(Call("awkward", {"kind": "big", "size": 5 * 2**20}), "Big.")
    assert (await client.send(name, session=name)).text == "Big."

    [preview] = of_type([event async for event in client.watch(name, until_idle=True)], "tool_result")

    assert len(preview.content) < 256_000 < preview.full_bytes
    assert (await client.event(name, preview.seq)).content == "0123456789" * (2**20 // 2)


async def test_a_spilled_result_is_paged_back_in_after_a_restart(shop, client):
    def read_it_back(request):
        reference = re.search(r"read_spilled ref (\d+)", request.tool_results[0].content)[1]
        return Call("read_spilled", {"ref": reference})

    name = shop.script(Call("awkward", {"kind": "big", "size": 80_000}), "Noted.", read_it_back, "Read.")
    await client.send(name, session=name, agent="cramped")
    shop.daemon.restart()

    assert (await client.send("read it", session=name)).text == "Read."

    requests = shop.requests(name)
    assert len(requests[1].raw) < 20_000
    assert requests[2].tool_results[0] == requests[1].tool_results[0]
    assert "0123456789" * 100 in requests[3].tool_results[1].content
