"""What a model is sent."""

import json
import re

import pytest

from perdure.kernel.types.messages import ImageBlock, Message, ThinkingBlock, ToolCall, ToolResultBlock
from tests.providers.helpers import ANTHROPIC, APIS, CHAT, HELLO, RESPONSES, answered, ask, each_api, spec
from tests.support.model_server import Call, Raw, Reply, Thinking

PNG = ImageBlock("image/png", b"\x89PNG")


@each_api
async def test_a_conversation_with_parallel_calls_and_images_arrives_whole(model, connect, model_server):
    model_server.script("ok")
    await ask(
        connect(model),
        Message.user("Héllo 世界", PNG),
        Message.assistant("Looking.", ToolCall("a", '{"n":1}', "call00001"), ToolCall("b", id="call00002")),
        Message("tool", (ToolResultBlock("call00001", "a picture", images=(PNG,)),)),
        Message("tool", (ToolResultBlock("call00002", "it broke", is_error=True),)),
        Message.user("One thing."),
        Message.user("Another."),
        system="Be brief.",
        tools=(spec("a"), spec("b")),
    )

    [seen] = model_server.requests
    assert (seen.system, seen.tool_names) == ("Be brief.", ["a", "b"])
    assert [call for message in seen.messages for call in message.calls] == [
        Call("a", {"n": 1}, "call00001"),
        Call("b", {}, "call00002"),
    ]
    assert [result.content for result in seen.tool_results] == ["a picture", "it broke"]
    assert seen.user_texts[0] == "Héllo 世界"
    assert seen.user_texts[-2:] == ["One thing.", "Another."]
    assert sum(message.images for message in seen.messages) == seen.raw.count(b"iVBORw==") == 2


@each_api
async def test_empty_blocks_and_unusable_images_are_never_sent(model, connect, model_server):
    model_server.script("ok")
    await ask(
        connect(model),
        Message.assistant("A summary may come first."),
        Message.user("", PNG),
        Message.assistant(" \n"),
        Message.user(ImageBlock("image/tiff", b"II"), ImageBlock("image/png", b"")),
        Message.assistant("", ToolCall("a", id="call00001")),
        Message("tool", (ToolResultBlock("call00001", "", is_error=True),)),
        Message.assistant(ThinkingBlock("and then", "signed", model)),
        Message.user(" "),
        system=" ",
    )

    [seen] = model_server.requests
    assert not seen.rejected
    assert sum(message.images for message in seen.messages) == 1
    assert seen.tool_results[0].content == "(no output)"
    assert seen.last_user_text == "(empty message)"


@pytest.mark.parametrize("model", [ANTHROPIC, RESPONSES])
async def test_signed_reasoning_goes_back_unchanged_and_in_order(model, connect, model_server):
    reasoning = [Thinking("First.", "sig-1"), Thinking("", "redacted-2"), Thinking("Third.", "sig-3")]
    model_server.script([*reasoning, "Calling.", Call("a")], "ok")
    reply = await ask(connect(model))

    await ask(connect(model), HELLO, *answered(reply.message))  # A new provider, as after a restart.

    assert model_server.requests[1].messages[1].thinking == reasoning


@each_api
async def test_reasoning_never_goes_to_another_provider(model, connect, model_server):
    model_server.script([Thinking("private", "sig-1"), Thinking("", "sig-2"), Call("a")], lambda _: "ok")
    reply = await ask(connect(model))

    for other in {*APIS, model + "-other"} - {model}:
        await ask(connect(other), HELLO, *answered(reply.message))
        assert not re.search(b"private|sig-", model_server.requests[-1].raw)


@pytest.mark.parametrize("model", [ANTHROPIC, RESPONSES])
async def test_unfinished_reasoning_is_not_replayed(model, connect, model_server):
    model_server.script(Reply(Thinking("half a th", None), "Hm", finish="length"), "ok")
    provider = connect(model)
    reply = await ask(provider)

    await ask(provider, HELLO, reply.message, HELLO)

    assert b"half a th" not in model_server.requests[1].raw


async def test_responses_are_stateless_and_keep_a_messages_phase(connect, model_server):
    item = {"type": "message", "phase": "commentary", "content": [{"type": "output_text", "text": "Wait."}]}
    model_server.script(Raw({"type": "response.output_item.done", "item": item}), "ok")
    provider = connect(RESPONSES)

    await ask(provider, HELLO, (await ask(provider)).message, HELLO)

    body = model_server.requests[1].body
    assert body["store"] is False
    assert body["input"][1] == {"role": "assistant", "content": "Wait.", "phase": "commentary"}


async def test_a_model_that_cannot_reason_is_not_asked_for_its_reasoning(connect, model_server):
    model_server.script("ok")
    assert (await ask(connect("openai-responses:gpt-4.1"))).message.text == "ok"


async def test_a_chat_server_gets_back_its_own_reasoning_and_call_signatures(connect, model_server):
    extra = {"google": {"thought_signature": "sig"}}
    call = {"id": "x", "function": {"name": "a", "arguments": "{}"}, "extra_content": extra}
    model_server.script([Thinking("Hm."), Raw({"choices": [{"delta": {"tool_calls": [call]}}]})], "ok")
    provider = connect(CHAT)

    await ask(provider, HELLO, *answered((await ask(provider)).message))

    sent = model_server.requests[1].body["messages"][1]
    assert (sent["reasoning_content"], sent["tool_calls"][0]["extra_content"]) == ("Hm.", extra)


@each_api
async def test_awkward_tool_names_go_out_as_aliases_and_come_back_real(model, connect, model_server):
    names = ["a.b", "a_b", "a/b", "x" * 70, "x" * 71, "größe"]
    tools = tuple(map(spec, names))
    model_server.script(lambda request: [*map(Call, request.tool_names), Call("made up!"), Call("")])

    reply = await ask(connect(model), tools=tools)
    await ask(connect(model), HELLO, *answered(reply.message), tools=tools[::-1])

    assert [call.name for call in reply.message.tool_calls] == [*names, "made up!", ""]
    first, second = model_server.requests
    assert first.tool_names[:2] == ["a_b_2e7336dc", "a_b"]
    assert second.tool_names == first.tool_names[::-1]
    assert [call.name for call in second.messages[1].calls[:6]] == first.tool_names


async def test_anthropic_marks_the_preamble_and_the_last_two_requests_for_caching(connect, model_server):
    model_server.script("ok")
    turn = Message.assistant("Yes."), Message.user("Go on.")
    await ask(connect(ANTHROPIC), HELLO, *turn, *turn, system="Be brief.", tools=(spec("a"),))

    body = model_server.requests[0].body
    assert "cache_control" in body["system"][0]
    is_marked = ["cache_control" in message["content"][-1] for message in body["messages"]]
    assert is_marked == [False, False, True, False, True]


@pytest.mark.parametrize(
    ("model", "settings", "expected"),
    [
        (CHAT, {"max_output_tokens": 9}, {"max_completion_tokens": 9, "max_tokens": None}),
        ("openai:qwen3", {"max_output_tokens": 9, "temperature": 0}, {"max_tokens": 9, "temperature": 0}),
        (CHAT, {"reasoning_effort": "low"}, {"reasoning_effort": "low", "temperature": None}),
        (RESPONSES, {"reasoning_effort": "low"}, {"reasoning": {"effort": "low", "summary": "auto"}}),
        ("anthropic:claude-sonnet-5-5", {"reasoning_effort": "low"}, {"output_config": {"effort": "low"}}),
        (ANTHROPIC, {"reasoning_effort": "low"}, {"thinking": {"type": "enabled", "budget_tokens": 2048}}),
        (CHAT, {"top_p": 0.5, "seed": 0}, {"top_p": 0.5, "seed": 0}),
        (RESPONSES, {"top_p": 0.5}, {"top_p": 0.5}),
        (ANTHROPIC, {"top_p": 0.5}, {"top_p": 0.5}),
        (
            ANTHROPIC,
            {"thinking_tokens": 2000, "max_output_tokens": 9, "temperature": 0.5},
            {"thinking": {"type": "enabled", "budget_tokens": 2000}, "max_tokens": 2009, "temperature": None},
        ),
    ],
)
async def test_settings_go_out_in_each_apis_own_words(model, settings, expected, connect, model_server):
    model_server.script("ok")
    await ask(connect(model, **settings))
    assert {name: model_server.requests[0].body.get(name) for name in expected} == expected


@pytest.mark.parametrize("model", ["llamacpp:qwen3", RESPONSES])
async def test_a_response_schema_constrains_the_output(model, connect, model_server):
    model_server.script("{}")
    schema = {"anyOf": [{"type": "object"}]}
    await ask(connect(model), response_schema=schema)
    assert f'"schema": {json.dumps(schema)}' in json.dumps(model_server.requests[0].body)
