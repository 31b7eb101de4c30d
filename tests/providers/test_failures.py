"""Every failure is a ProviderError of one line, which says what kind it is."""

import socket
import time
import traceback
from email.utils import formatdate

import pytest

from perdure.providers import make_provider
from tests.providers.helpers import CHAT, ask, each_api, failure
from tests.support.model_server import Close, HttpError, Overflow, Raw, Reply, Silence, StreamError


@each_api
async def test_an_error_inside_a_200_stream_fails_the_attempt(model, connect, model_server):
    model_server.script(["Half ", "an ", StreamError(429, "Slow down")])
    error = await failure(connect(model))
    assert (error.status, error.fault) == (429, "response")
    assert "Slow down" in str(error)


@each_api
@pytest.mark.parametrize(
    "ending", [Close(), Close(abort=True), Raw(b"event: message_delta\ndata: {oops\n\n")]
)
async def test_a_stream_that_ends_early_or_in_garbage_fails_the_attempt(model, ending, connect, model_server):
    model_server.script(["Half ", "an ", ending])
    assert (await failure(connect(model))).fault == "connection"


@each_api
async def test_a_silent_stream_fails_the_attempt(model, connect, model_server):
    model_server.script(["Half ", "an ", Silence()])
    error = await failure(connect(model, idle_timeout_s=0.2))
    assert error.fault == "connection"
    assert "idle_timeout_s" in str(error)


async def test_keep_alive_comments_do_not_put_off_the_idle_timeout(connect, model_server):
    model_server.script(Reply(*[Raw(b": still here\n\n")] * 1000, pace_s=0.02))
    assert "sent nothing" in str(await failure(connect(CHAT, idle_timeout_s=0.2)))


async def test_a_chat_reply_that_finishes_with_error_fails_the_attempt(connect, model_server):
    model_server.script(["Half", Raw({"choices": [{"delta": {}, "finish_reason": "error"}]})])
    assert (await failure(connect(CHAT))).status == 500


@each_api
async def test_the_sdk_does_not_retry_and_passes_on_the_wait(model, connect, model_server):
    model_server.script(HttpError(429, retry_after_s=7), "not reached")
    error = await failure(connect(model))
    assert (error.status, error.retry_after_s, len(model_server.requests)) == (429, 7, 1)


async def test_retry_after_may_be_milliseconds_a_date_or_nonsense(connect, model_server):
    headers = [
        {"retry-after-ms": "250", "Retry-After": "1"},
        {"Retry-After": formatdate(time.time() + 3600, usegmt=True)},
        {"Retry-After": "nan"},
    ]
    model_server.script(*(HttpError(503, headers=each) for each in headers))
    provider = connect(CHAT)
    waits = [(await failure(provider)).retry_after_s for _ in headers]
    assert waits == [0.25, pytest.approx(3600, abs=120), None]


@each_api
async def test_an_overflow_is_told_apart(model, connect, model_server):
    model_server.script(Overflow())
    assert (await failure(connect(model))).fault == "overflow"


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        (
            HttpError(400, "request (6021 tokens) exceeds the available context size (4096 tokens)"),
            "overflow",
        ),
        (HttpError(400, body={"object": "error", "message": "maximum context length is 4096"}), "overflow"),
        (HttpError(413, body="<h1>Request Entity Too Large</h1>"), "overflow"),
        (StreamError(500, "Context size has been exceeded."), "overflow"),
        (HttpError(429, "You exceeded your current quota", "insufficient_quota"), "quota"),
        (HttpError(400, "Your credit balance is too low to access the API"), "quota"),
        (HttpError(429, "Rate limit reached for tokens per minute", "rate_limit_exceeded"), "response"),
        (HttpError(400, "Invalid image"), "response"),
    ],
)
async def test_other_servers_errors_get_the_right_fault(reply, fault, connect, model_server):
    model_server.script(reply)
    assert (await failure(connect(CHAT))).fault == fault


@each_api
async def test_an_unreachable_server_is_named_without_its_password(model, connect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}/v1"
        error = await failure(connect(model, base_url=f"http://me:hunter2@{address}"))
    assert error.fault == "connection"
    assert f"http://{address} could not be reached" in str(error)
    assert "hunter2" not in str(error)


@pytest.mark.parametrize(
    ("model", "reply", "remedy"),
    [
        (CHAT, HttpError(404, "no such model"), "Check the model's name"),
        (CHAT, HttpError(401, "no key"), "Set OPENAI_API_KEY"),
        ("ollama:qwen3", HttpError(404, body={"error": "model not found"}), "ollama pull qwen3"),
        ("ollama:gemma", HttpError(400, "gemma does not support tools"), 'codec = "json"'),
    ],
)
async def test_an_error_names_its_remedy(model, reply, remedy, connect, model_server):
    model_server.script(reply)
    assert remedy in str(await failure(connect(model)))


async def test_an_error_page_becomes_one_short_printable_line(connect, model_server):
    model_server.script(HttpError(502, body="<html>\n\x1b[2JBad gateway\r\n" + "x" * 9000))
    message = str(await failure(connect(CHAT)))
    assert "Bad gateway" in message
    assert message.isprintable()
    assert len(message) < 600


@each_api
async def test_a_key_that_the_server_echoes_stays_out_of_the_error(model, connect, model_server):
    key = "sk-very-secret"
    model_server.script(HttpError(401, f"Incorrect key: {key}"))
    error = await failure(connect(model, api_key=key))
    assert key not in "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    ("url", "headers"),
    [
        ("http://{server}", {"Authorization": "Bearer very/secret"}),
        ("http://{server}", {"X-Key": "very/secret\n"}),
        ("http://{server}?api-version=2025-04-01-preview&subscription-key=very%2Fsecret", {}),
        ("http://ada:very%2Fsecret@{server}", {}),
    ],
)
async def test_so_does_one_from_a_header_or_the_address(url, headers, connect, model_server):
    model_server.script(HttpError(401, "very/secret is no key for 2025-04-01-preview"))
    base_url = url.format(server=model_server.base_url.removeprefix("http://"))
    error = await failure(connect(CHAT, base_url=base_url, headers=headers))
    assert "[key] is no key for 2025-04-01-preview" in str(error)


@each_api
async def test_a_missing_key_names_its_variable_before_anything_is_sent(model):
    variable = "ANTHROPIC_API_KEY" if model.startswith("anthropic") else "OPENAI_API_KEY"
    assert f"Set {variable}" in str(await failure(make_provider(model)))


async def test_a_key_may_end_in_a_newline_but_not_hold_one(connect, model_server):
    model_server.script("ok")
    await ask(connect(CHAT, api_key="sk-very-secret\r\n"))
    assert model_server.requests[0].headers["authorization"] == "Bearer sk-very-secret"

    message = str(await failure(connect(CHAT, api_key="sk-very\nsecret")))
    assert "api_key" in message
    assert "secret" not in message


async def test_a_server_that_is_down_fails_the_call_and_not_its_preparation(connect, model_server):
    provider = connect("ollama:qwen3")
    model_server.stop()

    await provider.prepare()

    assert "ollama serve" in str(await failure(provider))
