"""The real local model, behind llama.cpp, finishes a tool task through each wire API."""

import contextlib

import pytest

from perdure.kernel import create_agent, define_tool, json_codec, native_codec
from perdure.kernel.types.errors import ProviderError
from perdure.kernel.types.messages import Message
from perdure.providers import make_provider
from perdure.providers.local.server import LocalServer
from tests.providers.helpers import ask

pytestmark = [pytest.mark.live, pytest.mark.timeout(1800)]


@pytest.fixture
async def llama():
    server = LocalServer()
    try:
        yield {"base_url": await server.start(), "api_key": server.api_key}
    finally:
        await server.stop()


async def check_tool_task(provider, codec):
    cities = []

    @define_tool
    def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        cities.append(city)
        return "17 degrees"

    async with contextlib.aclosing(provider):
        agent = create_agent(model=provider, codec=codec, tools=[get_temperature], max_turns=4)
        result = await agent.send("What is the current temperature in Oslo?")

    assert result.stop_reason == "stop", result
    assert "Oslo" in cities[0]
    assert "17" in result.text
    assert result.usage.input_tokens > result.usage.output_tokens > 0
    assert result.usage.cost_usd is None


@pytest.mark.parametrize("prefix", ["openai", "anthropic", "openai-responses"])
async def test_a_real_model_finishes_a_tool_task_with_native_calls(prefix, llama):
    provider = make_provider(f"{prefix}:smollm2", temperature=0, max_output_tokens=100, **llama)
    await check_tool_task(provider, native_codec())


async def test_the_local_model_finishes_a_tool_task_with_constrained_json():
    await check_tool_task(make_provider("local"), json_codec())


async def test_llama_cpp_gives_its_window_and_its_overflow_is_recognised(llama):
    async with contextlib.aclosing(make_provider("llamacpp:smollm2", **llama)) as provider:
        await provider.prepare()
        assert provider.context_window == LocalServer().context_window
        with pytest.raises(ProviderError) as caught:
            await ask(provider, Message.user("word " * 10_000))
    assert caught.value.fault == "overflow"
