"""How a model's stream is read."""

import pytest

from perdure.kernel.types.messages import Usage
from tests.providers.helpers import ANTHROPIC, CHAT, ask, each_api
from tests.support.model_server import Call, Raw, Reply


def piece(name=None, arguments=None, **fields):
    call = {"function": {"name": name, "arguments": arguments}, **fields}
    return Raw({"choices": [{"delta": {"tool_calls": [call]}}]})


ONE, TWO = '{"n":1}', '{"n":2}'
TWO_CALLS = {
    "index always 0": [piece("f", ONE, index=0, id="a"), piece("f", TWO, index=0, id="b")],
    "no index": [piece("f", '{"n"', id="a"), piece(None, ":1}"), piece("f", TWO, id="b")],
    "no id": [piece("f", ONE, index=0), piece("f", TWO, index=1)],
    "neither": [piece("f", ONE), piece("f", '{"n"'), piece(None, ":2}")],
    "one id for both": [piece("f", ONE, index=0, id="a"), piece("f", TWO, index=1, id="a")],
    "one id and index for both": [piece("f", ONE, index=0, id="a"), piece("f", TWO, index=0, id="a")],
    "interleaved": [
        piece("f", '{"n"', index=0, id="a"),
        piece("f", '{"n"', index=1, id="b"),
        piece(None, ":1}", index=0),
        piece(None, ":2}", index=1),
    ],
    "id and name in every piece": [
        piece("f", '{"n"', index=0, id="a"),
        piece("f", ":1}", index=0, id="a"),
        piece("f", "", index=0, id="a"),
        piece("f", TWO, index=1, id="b"),
    ],
    "arguments as objects": [piece("f", {"n": 1}, index=0), piece("f", {"n": 2}, index=1)],
}


@pytest.mark.parametrize("pieces", TWO_CALLS.values(), ids=TWO_CALLS)
async def test_calls_without_a_usable_index_or_id_stay_apart(pieces, connect, model_server):
    model_server.script(pieces)
    reply = await ask(connect(CHAT))
    assert [(call.name, call.arguments) for call in reply.message.tool_calls] == [("f", ONE), ("f", TWO)]
    assert reply.finish_reason == "tool_calls"


@each_api
async def test_a_call_keeps_the_models_id_apart_and_its_arguments_as_written(model, connect, model_server):
    model_server.script([Call("f", "{'n': 1,}", id="theirs"), Call("g", "")])
    first, second = (await ask(connect(model))).message.tool_calls
    assert (first.id, first.provider_id, first.arguments) == ("", "theirs", "{'n': 1,}")
    assert second.arguments == "{}"


@each_api
@pytest.mark.parametrize("arguments", ['{"path":"a","text":"half', ""])
async def test_a_cut_off_call_is_not_completed(model, arguments, connect, model_server):
    model_server.script(Reply(Call("write", arguments), finish="length"))
    reply = await ask(connect(model))
    assert (reply.finish_reason, reply.message.tool_calls[0].arguments) == ("length", arguments)


@each_api
async def test_a_refusal_is_reported_as_one(model, connect, model_server):
    model_server.script(Reply("No.", finish="refusal"))
    assert (await ask(connect(model))).finish_reason == "refusal"


@each_api
async def test_a_character_split_between_deltas_is_joined(model, connect, model_server):
    model_server.script(["a\ud83d", "\ude00b"])
    assert (await ask(connect(model))).message.text == "a😀b"


async def test_cost_counts_cached_tokens_at_their_own_prices(connect, model_server):
    model_server.script(
        Reply("ok", input_tokens=7000, cache_read_tokens=4000, cache_write_tokens=2000, output_tokens=100)
    )
    usage = (await ask(connect(ANTHROPIC))).usage
    # Claude Haiku 4.5, in dollars a million: 1 for input, 0.10 to read, 1.25 to write, 5 for output.
    assert usage == Usage(7000, 100, 4000, 2000, pytest.approx((1000 + 400 + 2500 + 500) / 1e6))


@pytest.mark.parametrize(
    ("model", "counts"),
    [
        ("openai:nobody-knows-me", {}),
        ("ollama:gpt-5", {}),
        (CHAT, {"input_tokens": 0, "output_tokens": 0}),
        (CHAT, {"input_tokens": 5, "cache_read_tokens": 50}),
    ],
)
async def test_an_unknown_cost_is_absent_not_zero(model, counts, connect, model_server):
    model_server.script(Reply("ok", **counts))
    assert (await ask(connect(model))).usage.cost_usd is None
