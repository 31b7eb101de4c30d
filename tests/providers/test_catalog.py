"""Names, settings, keys, context windows and the concurrency limit."""

import asyncio
import re
import subprocess
import sys
from base64 import b64encode

import pytest

from perdure.kernel.types.errors import ProviderError
from perdure.providers import make_provider
from tests.providers.helpers import ANTHROPIC, APIS, CHAT, PRESETS, RESPONSES, ask, each_api
from tests.support.model_server import Hold, Silence


@pytest.mark.parametrize(
    ("model", "settings", "complaint"),
    [
        ("antropic:claude", {}, "Did you mean 'anthropic:claude'? The choices are openai:MODEL"),
        ("gpt-5", {}, "Did you mean 'openai:gpt-5'?"),
        ("ollama/qwen3", {}, "Did you mean 'ollama:qwen3'?"),
        ("", {}, "local:FILE_OR_REPO"),
        ("openai", {}, "Write openai:MODEL"),
        (CHAT, {"base_url": "localhost:8080"}, "http or https"),
        (CHAT, {"base_url": "http://localhost:port"}, "http or https"),
        ("local", {"base_url": "http://localhost"}, "llamacpp:MODEL"),
        (CHAT, {"max_concurrent": 0}, "max_concurrent must be more than 0"),
        (CHAT, {"idle_timeout_s": float("nan")}, "idle_timeout_s must be more than 0"),
        (CHAT, {"temperature": -1}, "from 0 to 2"),
        (CHAT, {"thinking_tokens": 2000}, "reasoning_effort"),
        (ANTHROPIC, {"thinking_tokens": 5}, "at least 1024"),
        (CHAT, {"top_p": 2}, "from 0 to 1"),
        (ANTHROPIC, {"seed": 1}, "takes no seed"),
        ("openai:gpt-6.2-sol", {"seed": 1}, "takes no seed"),
        (ANTHROPIC, {"top_p": 0.5, "temperature": 1}, "not both"),
        (ANTHROPIC, {"reasoning_effort": "lots"}, "must be one of"),
        (ANTHROPIC, {"reasoning_effort": "low", "tool_choice": "required"}, "while it thinks"),
        (CHAT, {"headers": {"X-A": "one\r\nX-B: two"}}, "one line"),
        (CHAT, {"headers": {"X-A: one": ""}}, "not one word"),
        (CHAT, {"headers": {"Host": "elsewhere"}}, "cannot set Host"),
        (CHAT, {"extra_body": {"messages": []}}, "cannot set messages"),
        (CHAT, {"extra_body": {"when": object()}}, "only what JSON can"),
    ],
)
def test_a_bad_name_or_setting_is_refused_with_the_remedy(model, settings, complaint):
    with pytest.raises(ValueError, match=re.escape(complaint)):
        make_provider(model, **settings)


def test_a_provider_keeps_its_name_and_picks_a_codec():
    codecs = {"ollama:qwen3:8b": "native", "vllm:a/b": "json", "local": "json", "local:a.gguf": "json"}
    assert {provider.id: provider.codec for provider in map(make_provider, codecs)} == codecs


def test_making_a_provider_imports_no_sdk():
    program = f"""
import sys
from perdure.providers import make_provider
for model in {[*APIS, *PRESETS, "local"]}:
    make_provider(model)
assert not sys.modules.keys() & {{"openai", "anthropic", "genai_prices", "huggingface_hub"}}
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("model", [*APIS, *PRESETS])
async def test_a_provider_sends_its_own_key_and_no_other(model, connect, model_server, monkeypatch):
    for variable in "OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN":
        monkeypatch.setenv(variable, f"secret-{variable}")
    if model in PRESETS:
        monkeypatch.setenv("OPENAI_ORG_ID", "secret-org")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: secret-gateway")
    model_server.script("ok")

    await ask(connect(model))

    own = {CHAT: "OPENAI_API_KEY", RESPONSES: "OPENAI_API_KEY", ANTHROPIC: "ANTHROPIC_API_KEY"}
    sent = re.findall(r"secret-(\w+)", str(model_server.requests[0].headers))
    assert sent == ([own[model]] if model in own else [])
    headers = model_server.requests[0].headers
    credentials = [headers[name] for name in ("authorization", "x-api-key") if name in headers]
    assert credentials == [f"Bearer secret-{variable}" for variable in sent]


@pytest.mark.parametrize("model", APIS)
async def test_a_server_of_ones_own_needs_no_key(model, connect, model_server):
    model_server.script("ok")
    await ask(connect(model))
    assert not model_server.requests[0].headers.keys() & {"authorization", "x-api-key"}


OLLAMA_PAGES = {
    "/api/generate": {"done": True, "done_reason": "load"},
    "/api/ps": {
        "models": [{"name": "other", "context_length": 9}, {"name": "q:latest", "context_length": 4096}]
    },
    "/api/show": {"model_info": {"qwen3.context_length": 262144}},
}


@pytest.mark.parametrize(
    ("model", "pages", "setting", "window"),
    [
        ("ollama:q", OLLAMA_PAGES, None, 4096),
        ("ollama:q", OLLAMA_PAGES, 128_000, 4096),
        ("ollama:q", OLLAMA_PAGES, 3000, 3000),
        ("ollama:q:cloud", OLLAMA_PAGES, None, 262144),
        ("ollama:q", {"/api/show": {"parameters": "top_k 4\nnum_ctx    16384"}}, None, 16384),
        ("ollama:q", {"/api/show": OLLAMA_PAGES["/api/show"]}, None, 2048),
        ("ollama:q", {}, 9000, 9000),
        ("vllm:q", {"/v1/models": {"data": [{"id": "q", "max_model_len": 5000}]}}, None, 5000),
        (
            "lmstudio:q",
            {"/api/v0/models": {"data": [{"id": "q", "loaded_context_length": 6000}]}},
            None,
            6000,
        ),
        ("llamacpp:q", {"/props": {"default_generation_settings": {"n_ctx": 7000}}}, None, 7000),
        ("anthropic:q", {"/v1/models/q": {"max_input_tokens": 8000}}, None, 8000),
        (ANTHROPIC, {}, None, 200_000),
        ("openai:nobody-knows-me", {}, None, None),
    ],
)
async def test_the_window_is_the_one_that_the_server_really_has(
    model, pages, setting, window, connect, model_server
):
    model_server.pages = pages
    provider = connect(model, context_window=setting, base_url=model_server.base_url.removesuffix("/v1"))
    await provider.prepare()
    assert provider.context_window == window


async def test_a_guessed_window_is_corrected_once_the_model_is_loaded(connect, model_server):
    provider = connect("ollama:q")
    await provider.prepare()
    assert provider.context_window == 2048

    model_server.pages = OLLAMA_PAGES
    await provider.prepare()
    assert provider.context_window == 4096


async def test_a_local_model_that_cannot_be_had_says_why(tmp_path):
    provider = make_provider(f"local:{tmp_path}/missing.gguf")
    with pytest.raises(ProviderError, match=r"missing\.gguf"):
        await provider.prepare()
    await provider.aclose()


async def test_providers_that_share_a_limit_queue_the_calls_beyond_it(connect, model_server):
    hold, slots = Hold(), asyncio.Semaphore(2)
    model_server.always([hold, "ok"])
    providers = [connect(model, max_concurrent=slots) for model in APIS]
    for provider in providers:
        await provider.prepare()

    calls = asyncio.gather(*map(ask, providers * 2))
    await hold.reached(2)
    model_server.always("ok")
    await ask(connect(CHAT))  # Time enough for a call that ignored the limit to arrive.
    assert len(model_server.requests) == 3

    hold.release()
    assert [reply.message.text for reply in await calls] == ["ok"] * 6


async def test_a_provider_serves_one_event_loop_after_another(connect, model_server):
    model_server.always("ok")
    provider = connect(CHAT, max_concurrent=1)

    async def ask_at_once():
        return [reply.message.text for reply in await asyncio.gather(*(ask(provider) for _ in range(3)))]

    for _ in range(2):
        assert await asyncio.to_thread(asyncio.run, ask_at_once()) == ["ok"] * 3


@pytest.mark.parametrize("model", APIS)
async def test_a_cancelled_call_hangs_up_and_frees_its_slot(model, connect, model_server):
    silence = Silence()
    model_server.script(["Hm", silence], "ok")
    provider = connect(model, max_concurrent=1)
    call = asyncio.create_task(ask(provider))
    await silence.reached()

    call.cancel()

    assert (await ask(provider)).message.text == "ok"
    async with asyncio.timeout(30):
        while not model_server.requests[0].disconnected:
            await asyncio.sleep(0.01)


@each_api
async def test_a_login_in_the_url_is_sent_as_basic_authentication(model, connect, model_server):
    model_server.script("Hello.")
    await ask(connect(model, base_url=model_server.base_url.replace("//", "//me:p%40ss@")))
    assert model_server.requests[0].headers["authorization"] == f"Basic {b64encode(b'me:p@ss').decode()}"


@each_api
def test_a_provider_serves_one_event_loop_after_another_and_is_closed_with_each(model, model_server):
    provider, clients = make_provider(model, base_url=model_server.base_url), []
    model_server.script("One.", "Two.")
    for _ in range(2):
        with asyncio.Runner() as runner:
            runner.run(ask(provider))
            clients.append(provider._client)
    assert [client.is_closed() for client in clients] == [True, True]
