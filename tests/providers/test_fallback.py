"""A fallback model takes over when the first one's provider is at fault."""

import pytest

from perdure.providers import with_fallback
from tests.providers.helpers import ANTHROPIC, CHAT, ask, failure
from tests.support.model_server import Close, HttpError, Overflow, StreamError


@pytest.fixture
def pair(connect):
    return with_fallback(connect(ANTHROPIC), connect(CHAT))


@pytest.mark.parametrize("fault", [HttpError(529), HttpError(429), HttpError(402), Close(), StreamError()])
async def test_the_fallback_answers_in_the_same_attempt_if_nothing_was_streamed(fault, pair, model_server):
    model_server.script(fault, "second")
    reply = await ask(pair)
    assert (reply.message.text, reply.model, pair.id) == ("second", CHAT, ANTHROPIC)


@pytest.mark.parametrize("mistake", [HttpError(400), HttpError(401), HttpError(404), Overflow()])
async def test_our_own_mistake_is_reported_not_hidden(mistake, pair, model_server):
    model_server.script(mistake, "first again")
    await failure(pair)
    assert (await ask(pair)).model == ANTHROPIC


async def test_one_attempt_never_mixes_two_models(pair, model_server):
    model_server.script(["Half", StreamError()], "whole")

    assert (await failure(pair)).status == 503
    assert len(model_server.requests) == 1
    assert (await ask(pair)).model == CHAT


async def test_the_first_model_is_tried_again_after_its_rest(connect, model_server):
    pair = with_fallback(connect(ANTHROPIC), connect(CHAT), rest_s=0)
    model_server.script(HttpError(529), "second", "first")
    assert [(await ask(pair)).model for _ in range(2)] == [CHAT, ANTHROPIC]


async def test_when_both_fail_the_error_names_both_and_the_first_is_tried_next(pair, model_server):
    model_server.script(HttpError(529, "Too busy"), HttpError(500, "Broken"), "first")

    message = str(await failure(pair))

    assert "Too busy" in message
    assert "Broken" in message
    assert (await ask(pair)).model == ANTHROPIC


async def test_a_wrong_key_for_the_fallback_does_not_stop_the_first_being_retried(pair, model_server):
    model_server.script(HttpError(529), HttpError(401))
    assert (await failure(pair)).status == 529


async def test_a_pair_takes_the_codec_and_window_that_suit_both(connect):
    pair = with_fallback(connect(CHAT, context_window=9000), connect("vllm:q", context_window=5000))
    await pair.prepare()
    assert (pair.codec, pair.context_window) == ("json", 5000)
