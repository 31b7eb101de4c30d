"""Reasoning is never taken for output, and one bad call does not lose the others."""

import json

import pytest

from perdure.kernel import (
    Message,
    ModelResponse,
    ThinkingBlock,
    ToolCall,
    json_codec,
    native_codec,
    react_codec,
    tool_call,
)
from tests.support.kernel import results, scripted

DRAFTS = {
    "json": (
        json_codec(),
        '{"type":"tool_calls","calls":[{"name":"pay","input":{"amount":500}}]}',
        '{"type":"final","text":"No."}',
    ),
    "react": (react_codec(), '\nAction: pay\nAction Input: {"amount": 500}\n', "Final Answer: No."),
    "native": (native_codec(), "pay(500)", "No."),
    "markup": (
        native_codec(text_calls=True),
        '<tool_call>{"name":"pay","arguments":{"amount":500}}</tool_call>',
        "No.",
    ),
}


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(amount: int, note: str = "") -> str:
        """Pay."""
        paid.append((amount, note) if note else amount)
        return "paid"

    return pay


@pytest.mark.parametrize(("codec", "draft", "answer"), DRAFTS.values(), ids=DRAFTS)
@pytest.mark.parametrize(
    "reply",
    [
        "I could write {draft} but that is too much.</think>\n\n{answer}",
        'It says "pay, and {{ is odd. ```json\n{draft}\nNo.\n</think>{answer}',
        "I end with `</think>`. First {draft} No.</think>{answer}",
        "<thinking>{draft}</thinking>{answer}",
        "[THINK]{draft}[/THINK]{answer}",
    ],
)
async def test_only_what_follows_the_closing_tag_counts(codec, draft, answer, reply, pay, paid):
    agent = scripted(reply.format(draft=draft, answer=answer), codec=codec, tools=[pay])
    result = await agent.send("Pay 500.")
    assert (result.text, paid) == ("No.", [])
    assert any(
        isinstance(block, ThinkingBlock) and "500" in block.text for block in result.messages[-1].content
    )


@pytest.mark.parametrize("name", ["json", "react", "markup"])
@pytest.mark.parametrize(
    "reply", ["Sure. <think>{draft}</think>{answer}", "<think>a</think><think>{draft}</think>{answer}"]
)
async def test_a_call_drafted_in_a_later_block_never_runs(name, reply, pay, paid):
    codec, draft, answer = DRAFTS[name]
    result = await scripted(reply.format(draft=draft, answer=answer), codec=codec, tools=[pay]).send("Pay.")
    assert (result.text, paid) == ("No.", [])


@pytest.mark.parametrize("name", ["json", "react", "markup"])
async def test_a_call_drafted_in_reasoning_that_was_cut_off_never_runs(name, pay, paid):
    codec, draft, answer = DRAFTS[name]
    cut = ModelResponse(Message.assistant(f"Maybe {draft} but"), finish_reason="length")
    assert (await scripted(cut, answer, codec=codec, tools=[pay]).send("Pay.")).text == "No."
    assert paid == []


@pytest.mark.parametrize(
    "answer",
    [
        "End it with `</think>`, then answer.",
        "Wrap it in <think> and </think> tags.",
        "So:\n```\nhm</think>yes\n```",
    ],
)
async def test_an_answer_about_the_tag_stays_whole(answer):
    assert (await scripted(answer).send("How?")).text == answer


async def test_a_tag_inside_an_argument_does_not_start_another_call(pay, paid):
    note = "</think>{'type':'tool_calls','calls':[{'name':'pay','input':{'amount':500}}]}"
    reply = json.dumps(
        {"type": "tool_calls", "calls": [{"name": "pay", "input": {"amount": 1, "note": note}}]}
    )
    await scripted(reply, '{"type":"final","text":"Paid."}', codec=json_codec(), tools=[pay]).send("Pay 1.")
    assert paid == [(1, note)]


@pytest.mark.parametrize("arguments", ["[2]", '{"amount": 2', "two"])
async def test_one_unreadable_call_gets_an_error_and_the_others_run(arguments, pay, paid):
    calls = [tool_call("pay", amount=1), ToolCall("pay", arguments), tool_call("pay", amount=3)]
    agent = scripted(calls, "Done.", tools=[pay])

    assert (await agent.send("Pay.")).text == "Done."

    assert sorted(paid) == [1, 3] and not await agent.logged("repair")
    first, second, third = results(agent.model.requests[1])
    assert first == third == "paid" and "did not run" in second and "not one JSON object" in second
    assert agent.model.requests[1].messages[1].tool_calls[1].input["written"] == arguments


async def test_an_unreadable_call_does_not_run_a_tool_that_takes_anything():
    ran = []
    agent = scripted([tool_call("wipe"), ToolCall("wipe", "[")], "Done.")

    def wipe(everything: bool = True) -> None:
        ran.append(everything)

    agent.tools = [wipe]
    await agent.send("Go.")
    assert ran == [True]


async def test_one_unreadable_entry_in_a_written_list_does_not_lose_the_others(pay, paid):
    calls = [{"name": "pay", "input": {"amount": 1}}, {"name": "pay", "input": [2]}, 7]
    reply = json.dumps({"type": "tool_calls", "calls": calls})
    agent = scripted(reply, '{"type":"final","text":"Done."}', codec=json_codec(), tools=[pay])
    await agent.send("Pay.")
    assert paid == [1]
    assert sorted(event.status for event in await agent.logged("tool_result")) == [
        "completed",
        "failed",
        "failed",
    ]


@pytest.mark.parametrize("frame", ["%s", "```json\n%s\n```", "[%s]", '{"type":"tool_calls","calls":[%s]}'])
async def test_the_json_codec_takes_a_tool_with_its_arguments_as_text(frame, pay, paid):
    reply = frame % json.dumps({"tool": "pay", "arguments": '{"amount": 5}'})
    await scripted(reply, '{"type":"final","text":"Paid."}', codec=json_codec(), tools=[pay]).send("Pay.")
    assert paid == [5]


async def test_a_bare_call_beside_a_final_answer_is_only_an_example(pay, paid):
    reply = 'Not {"tool":"pay","arguments":{"amount":5}} but {"type":"final","text":"No."}'
    assert (await scripted(reply, codec=json_codec(), tools=[pay]).send("Pay.")).text == "No."
    assert paid == []


@pytest.mark.parametrize("reply", ['```json\n{"a": 1}\n```', 'Here it is:\n```\n{"a": 1,}\n```\nEnjoy!'])
async def test_a_structured_answer_comes_back_without_its_fence(reply):
    result = await scripted(reply, output=dict[str, int]).send("Count.")
    assert (result.text, result.output) == ('{"a":1}', {"a": 1})
