"""What gateways and other vendors add to Chat Completions is read, and sent back where they need it."""

import json

import pytest

from perdure.kernel import define_tool, native_codec
from tests.providers.helpers import CHAT, ask, chunk, failure
from tests.support import model_refusals as refusals
from tests.support.kernel import CheckedAgent
from tests.support.model_refusals import refusing
from tests.support.model_server import Call, HttpError, Raw, by_turn


@define_tool
def look() -> str:
    """Look."""
    return "seen"


async def sent_back(provider, model_server, *steps):
    """The reply made of these steps and a call, as the next request holds it."""
    model_server.script([*steps, Call("look")], "ok")
    assert (await CheckedAgent(provider, tools=[look]).send("Look.")).text == "ok"
    return model_server.requests[1].body["messages"][1]


async def test_openrouters_reasoning_details_go_back_joined_and_in_order(connect, model_server):
    text = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    encrypted = [{"type": "reasoning.encrypted", "data": data, "index": 0} for data in ("one", "two")]
    pieces = [text | {"text": "Let me "}, text | {"text": "look."}, text | {"signature": "sig"}, *encrypted]
    steps = [chunk(reasoning=piece.get("text"), reasoning_details=[piece]) for piece in pieces]

    sent = await sent_back(connect("openrouter:anthropic/claude-haiku-4.5"), model_server, *steps)

    assert sent["reasoning_details"] == [text | {"text": "Let me look.", "signature": "sig"}, *encrypted]


async def test_litellms_thinking_blocks_go_back_once_they_are_signed(connect, model_server):
    def thinking(text, **rest):
        return chunk(
            reasoning_content=text,
            thinking_blocks=[{"type": "thinking", "thinking": text, "index": 0, **rest}],
        )

    redacted = {"type": "redacted_thinking", "data": "opaque"}
    steps = [
        thinking("Let me "),
        thinking("look."),
        thinking("", signature="sig"),
        chunk(thinking_blocks=[redacted]),
    ]

    sent = await sent_back(connect(CHAT), model_server, *steps, thinking("Unfinished"))

    assert sent["thinking_blocks"] == [
        {"type": "thinking", "thinking": "Let me look.", "signature": "sig"},
        redacted,
    ]


async def test_deepseeks_empty_reasoning_goes_back(connect, model_server):
    script = by_turn([chunk(reasoning_content=""), Call("look")], "ok")
    model_server.script(refusing(refusals.reply_without_reasoning, script))
    assert (await CheckedAgent(connect("openai:deepseek-v4"), tools=[look]).send("Look.")).text == "ok"
    assert model_server.requests[1].body["messages"][1]["reasoning_content"] == ""


@pytest.mark.parametrize(
    ("model", "settings", "rule"),
    [
        ("openai:deepseek-v4", {"base_url": "https://api.deepseek.com/v1"}, refusals.reply_without_reasoning),
        ("gemini:gemini-3.8-flash", {}, refusals.unsigned_call),
    ],
)
async def test_a_vendor_that_wants_its_own_reasoning_takes_another_models_calls(
    model, settings, rule, connect, connect_as_hosted, model_server
):
    model_server.script(Call("look"), "ok", refusing(rule, "Still here."))
    agent = CheckedAgent(connect(CHAT), tools=[look])
    await agent.send("Look.")
    agent.model = connect_as_hosted(model, **settings)
    assert (await agent.send("And you?")).text == "Still here."


@pytest.mark.parametrize("own_id", ["functions.look:0", "call_1__thought__" + "c2ln" * 40])
async def test_a_provider_gets_back_its_own_call_ids_and_no_other_does(own_id, connect, model_server):
    model_server.script(Call("look", id=own_id), Call("look", id=own_id), lambda _: "ok")
    agent = CheckedAgent(connect("openai:kimi-k2"), tools=[look], codec=native_codec())
    await agent.send("Look twice.")
    agent.model = connect(CHAT)
    await agent.send("And you?")

    own, other = ([result.call_id for result in seen.tool_results] for seen in model_server.requests[2:])
    assert (own, other) == ([own_id, "call00002"], ["call00001", "call00002"])


async def test_mistrals_list_of_parts_is_read_as_thinking_and_text(connect, model_server):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    text = {"type": "text", "text": "Looking."}
    steps = [chunk(content=[thinking]), chunk(content=[text, {"type": "reference", "reference_ids": [1]}])]
    sent = await sent_back(connect("openai:magistral-medium"), model_server, *steps)
    assert sent["content"] == [thinking, text] and "reasoning_content" not in sent


GROQ = {
    "message": "Tool call validation failed: missing properties: 'name'",
    "type": "invalid_request_error",
    "code": "tool_use_failed",
    "failed_generation": '{"name": "look", "arguments": {"foo": 1}}',
}


@pytest.mark.parametrize(
    "failed",
    [
        HttpError(400, body={"error": GROQ}),
        Raw(f"event: error\ndata: {json.dumps({'error': GROQ | {'status_code': 400}})}\n\n".encode()),
        chunk("function_call_filter: MALFORMED_FUNCTION_CALL"),
    ],
)
async def test_a_call_that_the_server_could_not_read_is_asked_for_again(failed, connect, model_server):
    model_server.script(failed, Call("look"), "ok")
    agent = CheckedAgent(connect(CHAT), tools=[look])
    assert (await agent.send("Look.")).text == "ok"
    assert "could not be used" in model_server.requests[1].last_user_text
    assert len(await agent.logged("tool_result")) == 1


async def test_geminis_thinking_tokens_count_as_output(connect, model_server):
    usage = {"prompt_tokens": 20, "completion_tokens": 198, "total_tokens": 623}
    done = Raw(b"data: [DONE]\n\n")
    model_server.script(["ok", chunk("stop"), Raw({"choices": [], "usage": usage}), done])
    counted = (await ask(connect("gemini:gemini-3.8-flash"))).usage
    assert (counted.input_tokens, counted.output_tokens) == (20, 603) and counted.cost_usd


@pytest.mark.parametrize(
    ("raw", "words", "fault"),
    [
        ("The model is rate-limited upstream", "rate-limited upstream", "response"),
        ('{"error": {"message": "Too big", "code": "context_length_exceeded"}}', "Too big", "overflow"),
    ],
)
async def test_the_error_behind_a_gateways_error_is_shown_and_understood(
    raw, words, fault, connect, model_server
):
    error = {"message": "Provider returned error", "code": 400, "metadata": {"raw": raw}}
    model_server.script(HttpError(400, body={"error": error}))
    found = await failure(connect(CHAT))
    assert words in str(found) and found.fault == fault


async def test_geminis_error_in_a_list_is_read(connect, model_server):
    model_server.script(HttpError(400, body=[{"error": {"code": 400, "message": "API key not valid"}}]))
    assert str(await failure(connect(CHAT))).endswith("answered 400: API key not valid.")
