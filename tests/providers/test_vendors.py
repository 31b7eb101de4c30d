"""Each prefix reaches its vendor's address with its vendor's key, and with the settings that users add."""

import asyncio
import json
import traceback

import pytest

from perdure.kernel import ImageBlock, Message, ToolCall, ToolOutput, ToolResultBlock, ToolSpec, define_tool
from perdure.providers import make_provider
from tests.providers.helpers import ANTHROPIC, CHAT, HELLO, RESPONSES, ask, each_api, failure, spec
from tests.support import model_refusals as refusals
from tests.support.kernel import CheckedAgent
from tests.support.model_refusals import refusing
from tests.support.model_server import Call, HttpError, Thinking, by_turn

AZURE = "https://mine.openai.azure.com"
BEDROCK = "https://bedrock-mantle.eu-west-1.api.aws"
KEYS = (
    "OPENAI_API_KEY",
    "AZURE_OPENAI_API_KEY",
    "OPENROUTER_API_KEY",
    "GEMINI_API_KEY",
    "AWS_BEARER_TOKEN_BEDROCK",
    "ANTHROPIC_API_KEY",
)


@define_tool
def look() -> str:
    """Look."""
    return "seen"


@pytest.mark.parametrize(
    ("model", "url", "header", "variable"),
    [
        ("openai:gpt-6.2-sol", "https://api.openai.com/v1/responses", "authorization", KEYS[0]),
        ("openai:gpt-5.2", "https://api.openai.com/v1/chat/completions", "authorization", KEYS[0]),
        ("azure:gpt-6-luna", f"{AZURE}/openai/v1/responses", "api-key", KEYS[1]),
        ("azure:my-deployment", f"{AZURE}/openai/v1/chat/completions", "api-key", KEYS[1]),
        (
            "openrouter:openai/gpt-6-luna",
            "https://openrouter.ai/api/v1/chat/completions",
            "authorization",
            KEYS[2],
        ),
        (
            "gemini:gemini-3.8-flash",
            "https://generativelanguage.googleapis.com/v1beta/openai/chat/completions",
            "authorization",
            KEYS[3],
        ),
        ("bedrock:anthropic.claude-haiku-5-5", f"{BEDROCK}/anthropic/v1/messages", "authorization", KEYS[4]),
        ("bedrock:openai.gpt-oss-120b", f"{BEDROCK}/openai/v1/chat/completions", "authorization", KEYS[4]),
    ],
)
async def test_a_prefix_calls_its_vendor_with_its_own_key_alone(
    model, url, header, variable, connect_as_hosted, model_server, monkeypatch
):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", f"{AZURE}/")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Gateway: secret-gateway")
    for name in KEYS:
        monkeypatch.setenv(name, f"secret-{name}")
    model_server.script(Call("look"), "ok")
    provider = connect_as_hosted(model, api_key=None)

    assert (await CheckedAgent(provider, tools=[look]).send("Look.")).text == "ok"

    seen = model_server.requests[-1]
    assert "/".join(provider.hosted_at.split("/")[:3]) + seen.target == url
    secrets = {
        name: value.split()[-1]
        for name, value in seen.headers.items()
        if "secret" in value or "no-key" in value
    }
    assert secrets == {header: f"secret-{variable}"}


@pytest.mark.parametrize(
    ("model", "remedy"),
    [
        ("azure:a", "Set AZURE_OPENAI_ENDPOINT or base_url"),
        ("bedrock:a", "Set AWS_REGION or base_url"),
        ("gemini:a", "Set GEMINI_API_KEY"),
        ("openrouter:a", "Set OPENROUTER_API_KEY"),
    ],
)
async def test_what_a_prefix_lacks_is_named_before_anything_is_sent(model, remedy):
    assert remedy in str(await failure(make_provider(model)))


@pytest.mark.parametrize("at_openai", [True, False], ids=["at OpenAI", "through a proxy"])
async def test_a_model_that_takes_tools_only_through_responses_just_works(
    at_openai, connect, connect_as_hosted, model_server
):
    script = by_turn([Thinking("Hm.", "encrypted"), Call("look")], "ok")
    model_server.script(refusing(refusals.tools_on_chat_completions, script))
    provider = (connect_as_hosted if at_openai else connect)("openai:gpt-6.2-sol")

    assert (await CheckedAgent(provider, tools=[look]).send("Look.")).text == "ok"

    assert [seen.api for seen in model_server.requests] == [
        *([] if at_openai else ["chat"]),
        "responses",
        "responses",
    ]
    assert model_server.requests[-1].messages[1].thinking == [Thinking("Hm.", "encrypted")]


async def test_calls_that_are_refused_together_all_change_to_responses(connect, model_server):
    async def once_both_have_come(request):
        await model_server.received(2)
        return refusals.tools_on_chat_completions(request) or "ok"

    model_server.script(once_both_have_come)
    provider = connect("openai:gpt-6.2-sol")
    replies = await asyncio.gather(*(ask(provider, tools=(spec("a"),)) for _ in range(2)))
    assert [reply.message.text for reply in replies] == ["ok", "ok"]


async def test_after_a_restart_chat_completions_is_not_sent_what_responses_made(connect, model_server):
    script = by_turn([Thinking("Hm.", "encrypted"), Call("look")], "ok", "ok")
    model_server.script(refusing(refusals.tools_on_chat_completions, script))
    agent = CheckedAgent(connect("openai:gpt-6.2-sol"), tools=[look])
    await agent.send("Look.")

    agent.model = connect("openai:gpt-6.2-sol")
    assert (await agent.send("Thanks.")).text == "ok"

    [call] = model_server.requests[-2].body["messages"][1]["tool_calls"]
    assert (call.keys(), call["type"]) == ({"id", "type", "function"}, "function")


@pytest.mark.parametrize(
    ("model", "given", "target"),
    [
        (CHAT, "/v1?api-version=2025-04-01", "/v1/chat/completions?api-version=2025-04-01"),
        (RESPONSES, "/v1/?a=1&b=x%26y", "/v1/responses?a=1&b=x%26y"),
        (ANTHROPIC, "/v1?a=1", "/v1/messages?a=1"),
        (ANTHROPIC, "/gateway/v1/messages", "/gateway/v1/messages"),
        (
            "azure:gpt-6-luna",
            "/openai/deployments/d/chat/completions?api-version=1",
            "/openai/deployments/d/chat/completions?api-version=1",
        ),
        ("azure:d", "/openai/v1/responses?api-version=preview", "/openai/v1/responses?api-version=preview"),
        ("llamacpp:q", "?a=1", "/v1/chat/completions?a=1"),
    ],
)
async def test_an_address_may_have_a_query_or_be_that_of_one_call(
    model, given, target, connect, model_server
):
    model_server.script("ok")
    await ask(connect(model, base_url=model_server.base_url.removesuffix("/v1") + given))
    assert model_server.requests[0].target == target


@each_api
async def test_headers_and_further_fields_are_sent_and_stay_out_of_errors(model, connect, model_server):
    model_server.script(HttpError(400, "Bad team: team-secret-1"))
    headers = {"X-Team": "team-secret-1", "authorization": "Token mine"}
    extra_body = {"provider": {"order": ["a"]}, "stream_options": {"extra": 1}, "temperature": None}

    error = await failure(
        connect(model, api_key="unused-key", temperature=1, headers=headers, extra_body=extra_body)
    )

    [seen] = model_server.requests
    assert (seen.headers["x-team"], seen.headers["authorization"]) == ("team-secret-1", "Token mine")
    assert seen.body["provider"] == {"order": ["a"]} and "temperature" not in seen.body
    assert seen.body["stream_options"] == {"extra": 1} | ({"include_usage": True} if model == CHAT else {})
    assert "team-secret-1" not in "".join(traceback.format_exception(error))


async def test_mistral_gets_a_seed_under_its_own_name(connect_as_hosted, model_server):
    model_server.script("ok")
    await ask(connect_as_hosted("openai:mistral-large", base_url="https://api.mistral.ai/v1", seed=7))
    assert model_server.requests[0].body.keys() & {"seed", "random_seed"} == {"random_seed"}


@pytest.mark.parametrize(
    ("model", "choice", "sent"),
    [
        (CHAT, "required", "required"),
        (CHAT, "look", {"type": "function", "function": {"name": "look"}}),
        (RESPONSES, "look", {"type": "function", "name": "look"}),
        (ANTHROPIC, "required", {"type": "any"}),
        (ANTHROPIC, "look", {"type": "tool", "name": "look"}),
    ],
)
async def test_a_call_is_forced_at_the_start_of_each_run_so_that_the_run_can_end(
    model, choice, sent, connect, model_server
):
    model_server.script(lambda request: Call("look") if "tool_choice" in request.body else "ok")
    agent = CheckedAgent(connect(model, tool_choice=choice), tools=[look])
    assert [(await agent.send("Look.")).text for _ in range(2)] == ["ok", "ok"]
    assert [seen.body.get("tool_choice") for seen in model_server.requests] == [sent, None, sent, None]


async def test_a_call_is_forced_after_a_run_that_ended_without_an_answer(connect, model_server):
    model_server.always(Call("look"))
    agent = CheckedAgent(connect(CHAT, tool_choice="required"), tools=[look], max_turns=1)
    for _ in range(2):
        await agent.send("Look.")
    assert [seen.body.get("tool_choice") for seen in model_server.requests] == ["required"] * 2


async def test_a_call_is_forced_again_after_an_unusable_reply_but_not_after_a_repair_of_roles(
    connect, model_server
):
    @define_tool
    def screenshot() -> ToolOutput:
        """Take a picture."""
        return ToolOutput("a page", images=(ImageBlock("image/png", b"\x89PNG"),))

    def obedient(request):
        return Call("screenshot") if "tool_choice" in request.body else "ok"

    model_server.script(" ", refusing(refusals.user_after_tool, obedient))
    agent = CheckedAgent(connect(CHAT, tool_choice="required"), tools=[screenshot], max_turns=4)
    assert (await agent.send("Look.")).text == "ok"
    assert len(await agent.logged("tool_result")) == 1


async def test_tool_choice_none_is_sent_only_with_tools_and_a_misspelt_tool_is_named(connect, model_server):
    model_server.always("ok")
    for tools in (), (spec("a"),):
        await ask(connect(ANTHROPIC, tool_choice="none"), tools=tools)
    assert [seen.body.get("tool_choice") for seen in model_server.requests] == [None, {"type": "none"}]

    result = await CheckedAgent(connect(CHAT, tool_choice="lok"), tools=[look]).send("Look.")
    assert "tool_choice names 'lok'" in result.error and "look" in result.error


async def test_anthropic_gets_an_error_and_its_image(connect, model_server):
    model_server.script("ok")
    result = ToolResultBlock("call00001", "No such button", True, (ImageBlock("image/png", b"\x89PNG"),))
    await ask(
        connect(ANTHROPIC),
        HELLO,
        Message.assistant(ToolCall("a", id="call00001")),
        Message("tool", (result,)),
    )
    seen = model_server.requests[0].messages[-1]
    assert (seen.text, seen.images) == ("The call failed: No such button", 1)


@each_api
async def test_alternatives_at_a_schemas_root_become_one_object_and_a_description(
    model, connect, model_server
):
    def kind(name, **more):
        return {"properties": {"kind": {"const": name}, **more}, "required": ["kind", *more]}

    schema = {
        "oneOf": [kind("file", path={"type": "string"}), {"$ref": "#/$defs/web"}],
        "allOf": [{"properties": {"limit": {"type": "integer"}}, "required": ["limit"]}],
        "$defs": {"web": kind("web", url={"type": "string"})},
    }
    model_server.script("ok")
    await ask(connect(model), tools=(ToolSpec("fetch", "Fetch.", json.dumps(schema)),))

    [tool] = model_server.requests[0].body["tools"]
    tool = tool.get("function", tool)
    sent = tool.get("input_schema") or tool["parameters"]
    assert sent["properties"].keys() == {"kind", "path", "url", "limit"}
    assert sent["properties"]["kind"] == {"anyOf": [{"const": "file"}, {"const": "web"}]}
    assert sent["required"] == ["limit", "kind"] and '"oneOf"' in tool["description"]
