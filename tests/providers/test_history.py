"""A session's older messages are encoded once, and that never changes what is sent."""

import asyncio
import contextvars
import gc
import json
import math

import pytest
from hypothesis import given, settings, strategies as st

from perdure import kernel
from perdure.kernel import Agent, Message, ModelRequest, ToolContext, define_tool, policy
from perdure.kernel.internal import provider_cache
from perdure.providers import history, make_provider
from tests.providers.helpers import ANTHROPIC, HELLO, answered, ask, each_api
from tests.support.model_server import Call

PNG = kernel.ImageBlock("image/png", b"\x89PNG....")


def conversations(model):
    """Rows of conversations. Each drops some of the last one's end, or of its start, and adds more."""
    number = st.integers(0, 3)
    messages = st.one_of(
        st.sampled_from([Message.user('Hé "you"'), Message.user(" "), Message.user("See", PNG)]),
        st.sampled_from([Message.assistant("Yes"), Message.assistant(" ")]),
        st.just(Message.assistant(kernel.ThinkingBlock("Hm", "reasoning", model), "So")),
        st.builds(
            lambda ours, own: Message.assistant(kernel.ToolCall("look", "{}", f"c{ours}", f"o{own}", model)),
            number,
            number,
        ),
        st.builds(
            lambda ours, images: Message("tool", (kernel.ToolResultBlock(f"c{ours}", "ok", False, images),)),
            number,
            st.sampled_from([(), (PNG,)]),
        ),
    )
    change = st.tuples(st.sampled_from([0] * 6 + [1]), st.integers(0, 4), st.lists(messages, max_size=9))
    return st.lists(change, min_size=3, max_size=8)


def sent(provider, messages, cache):
    provider_cache.set(cache)
    return history.encode_body(provider._exchange(ModelRequest(messages, "Be brief.")).body)


@each_api
@settings(max_examples=60, deadline=None)
@given(data=st.data())
def test_the_bytes_are_those_of_the_whole_conversation_encoded_at_once(model, data):
    thinks = {"thinking_tokens": 1024} if model.startswith("anthropic") else {}
    provider = make_provider(model, base_url="http://127.0.0.1:1/v1", **thinks)
    cache, messages = {}, ()
    for start, dropped, more in data.draw(conversations(model)):
        messages = (*messages[start : len(messages) - dropped], *more)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(history, "_RECENT_TURNS", math.inf)
            body = provider._exchange(ModelRequest(messages, "Be brief.")).body
        whole = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
        assert contextvars.copy_context().run(sent, provider, messages, cache) == whole


async def take_steps(provider, model_server, steps):
    """Return the session's cache, and its size at each step."""
    seen = []

    @define_tool
    async def look(ctx: ToolContext) -> str:
        """Look."""
        seen.append((cache := ctx.effect.session.provider_cache, len(cache)))
        return "x" * 100

    model_server.script(*[Call("look", {})] * steps, "Done.")
    await Agent(provider, tools=[look]).send("Go")
    return seen[0][0], [size for _, size in seen]


@each_api
async def test_a_step_converts_only_its_latest_messages_and_the_end_frees_the_rest(
    connect, model_server, monkeypatch, model
):
    converted, sendable = [], history.sendable
    monkeypatch.setattr(history, "sendable", lambda *given: converted.append(1) or sendable(*given))
    cache, sizes = await take_steps(connect(model), model_server, 20)

    assert len(converted) <= 6 * 20  # Whole conversations would make it 441.
    assert len(model_server.requests[-1].tool_results) == 20
    assert sizes == [1] * 20 and not cache


async def test_a_history_that_is_too_large_is_not_kept(connect, model_server, monkeypatch):
    monkeypatch.setattr(history, "_CACHED_BYTES_MAX", 500)
    _, sizes = await take_steps(connect("openai:gpt-5.2"), model_server, 8)
    assert (sizes[0], sizes[-1], len(model_server.requests[-1].tool_results)) == (1, 0, 8)


def test_all_sessions_together_keep_only_so_much_and_one_that_ends_makes_room(monkeypatch):
    provider = make_provider("openai:gpt-5.2", base_url="http://127.0.0.1:1/v1")
    messages = (Message.user("x" * 1000), *[Message.assistant("So"), HELLO] * 2)
    gc.collect()
    monkeypatch.setattr(history, "_ALL_CACHED_BYTES_MAX", history.History.bytes_of_all + 2500)

    def is_kept(cache):
        assert b"x" * 1000 in contextvars.copy_context().run(sent, provider, messages, cache)
        return bool(cache)

    caches = [{}, {}, {}]
    assert [is_kept(cache) for cache in caches * 2] == [True, True, False] * 2
    caches[0].clear()
    assert is_kept(caches[2])


async def test_a_session_that_parks_keeps_nothing(connect, model_server):
    sessions, sizes = [], []

    @define_tool
    async def look(ctx: ToolContext, at: str) -> str:
        """Look."""
        sessions.append(ctx.effect.session)
        sizes.append(len(ctx.effect.session.provider_cache))
        return "Nothing."

    @define_tool
    async def refund() -> str:
        """Refund."""

    model_server.script(*[Call("look", {"at": at}) for at in "abc"], Call("refund", {}))
    model = connect("openai:gpt-5.2")
    await Agent(model, tools=[look, refund], policy=policy(ask="refund"), until="waiting").send("Go")

    assert sizes == [1, 1, 1] and sessions[0].state.requests and not sessions[0].provider_cache


async def test_a_task_that_outlives_the_run_keeps_nothing(connect, model_server):
    sessions, sizes, release = [], [], asyncio.Event()

    @define_tool
    async def start(ctx: ToolContext) -> str:
        """Start a server."""
        sessions.append(ctx.effect.session)
        sizes.append(len(ctx.effect.session.provider_cache))
        ctx.background.spawn("server", release.wait, "detached")
        return "Started."

    model_server.script(Call("start", {}), "Done.")
    await Agent(connect("openai:gpt-5.2"), tools=[start]).send("Go")
    [session] = sessions

    assert sizes == [1] and session.state.tasks and not session.provider_cache
    release.set()
    await session.until(lambda: session.at_rest)


@pytest.mark.parametrize("turns_since", [0, 3], ids=["recent", "older"])
async def test_a_number_too_large_for_a_float_does_not_end_the_conversation(
    connect, model_server, turns_since
):
    call = answered(Message.assistant(kernel.ToolCall("look", '{"limit":1e999}')))
    model_server.script("Hi")
    reply = await ask(connect(ANTHROPIC), HELLO, *call, *[Message.assistant("So"), HELLO] * turns_since)

    assert reply.message.text == "Hi"
    assert model_server.requests[-1].body["messages"][1]["content"][0]["input"] == {"limit": "Infinity"}
