"""The scripted server is only of use if it refuses what the real APIs refuse."""

import json
import subprocess
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from perdure.kernel.types.errors import ProviderError
from perdure.kernel.types.messages import Message, ToolCall, ToolResultBlock
from tests.providers.helpers import CHAT, HELLO, ask, each_api
from tests.support.model_server import by_turn


def calls(*ids):
    return Message.assistant(*(ToolCall("f", id=call_id) for call_id in ids))


def result(call_id):
    return Message("tool", (ToolResultBlock(call_id, "done"),))


@each_api
@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([calls("a", "b"), result("a")], "without a result"),
        ([calls("a"), HELLO, result("a")], "without a result"),
        ([calls("a"), result("a"), result("a")], "no open call"),
        ([calls("a"), result("a"), calls("a"), result("a")], "unique"),
        ([calls("a:1"), result("a:1")], "invalid call id"),
    ],
)
async def test_a_broken_conversation_is_refused(model, messages, problem, connect, model_server):
    with pytest.raises(ProviderError, match=problem):
        await ask(connect(model), HELLO, *messages)
    assert problem in model_server.problems.pop()


@pytest.mark.parametrize(
    ("text", "name", "problem"), [(" ", "f", "must not be empty"), ("Hi", "a.b", "invalid tool name")]
)
def test_an_empty_block_or_a_bad_name_is_refused(text, name, problem, model_server):
    messages = [{"role": "user", "content": [{"type": "text", "text": text}]}]
    body = {
        "stream": True,
        "max_tokens": 9,
        "messages": messages,
        "tools": [{"name": name, "input_schema": {"type": "object"}}],
    }
    with pytest.raises(HTTPError, match="400"):
        urlopen(Request(f"{model_server.base_url}/messages", json.dumps(body).encode()))
    assert problem in model_server.problems.pop()


async def test_a_script_by_turn_gives_a_repeated_request_the_same_reply(connect, model_server):
    model_server.script(by_turn("one", "two"))
    provider = connect(CHAT)
    replies = [
        await ask(provider),
        await ask(provider),
        await ask(provider, HELLO, Message.assistant("x"), HELLO),
    ]
    assert [reply.message.text for reply in replies] == ["one", "one", "two"]


async def test_it_runs_as_a_program(connect):
    command = [sys.executable, "-m", "tests.support.model_server"]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            reply = await ask(connect(CHAT, base_url=server.stdout.readline()))
        finally:
            server.terminate()
    assert reply.message.text == "You said: Hello"
