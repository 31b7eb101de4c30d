"""Shared by the providers' tests."""

from dataclasses import replace

import pytest

from perdure.kernel.types.errors import ProviderError
from perdure.kernel.types.messages import Message, ToolCall, ToolResultBlock
from perdure.kernel.types.model import ModelRequest, ToolSpec
from tests.support.model_server import Raw

CHAT, RESPONSES, ANTHROPIC = APIS = (
    "openai:gpt-5.2",
    "openai-responses:gpt-5.2",
    "anthropic:claude-haiku-4-5",
)
PRESETS = ("ollama:qwen3", "vllm:qwen3", "lmstudio:qwen3", "llamacpp:qwen3")
each_api = pytest.mark.parametrize("model", APIS)
HELLO = Message.user("Hello")


def spec(name):
    return ToolSpec(name, "Does a thing.", '{"type":"object","properties":{}}')


async def ask(provider, *messages, **fields):
    request = ModelRequest(messages or (HELLO,), **fields)
    return [item async for item in provider.stream(request)][-1]


async def failure(provider):
    with pytest.raises(ProviderError) as caught:
        await ask(provider)
    return caught.value


def chunk(finish=None, **delta):
    """One event of a Chat Completions stream."""
    return Raw({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})


async def warnings_of(agent, code):
    return [event.message for event in await agent.logged("diagnostic") if event.code == code]


def answered(message):
    """`message` with the ids that the kernel would give its calls, and a result for each."""
    blocks = [
        replace(block, id=f"call{number:05}") if isinstance(block, ToolCall) else block
        for number, block in enumerate(message.content)
    ]
    message = Message.assistant(*blocks)
    return message, *(Message("tool", (ToolResultBlock(call.id, "done"),)) for call in message.tool_calls)
