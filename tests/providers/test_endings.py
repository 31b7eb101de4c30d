"""However a reply ends, half an answer is never reported as whole, and a whole one is not paid for twice."""

import pytest

from perdure.kernel import IncompleteAnswerError, define_tool, json_codec, native_codec, react_codec, retry
from tests.providers.helpers import ANTHROPIC, CHAT, RESPONSES, ask, chunk, each_api, failure, warnings_of
from tests.support.kernel import CheckedAgent
from tests.support.model_server import Call, Close, HttpError, Pause, Raw, Reply, Silence, Thinking

HALF = "You may delete the folder"
DONE = [Raw(b"data: [DONE]\n\n"), Close()]
AT_ONCE = retry(base_delay_s=0)


@define_tool
def look() -> str:
    """Look."""
    return "seen"


@pytest.mark.parametrize(
    ("model", "finish"), [(CHAT, "network_error"), (CHAT, "nobody_knows"), (ANTHROPIC, "pause_turn")]
)
async def test_a_finish_reason_that_is_no_finish_is_retried(model, finish, connect, model_server):
    model_server.script(Reply(HALF, Call("look"), finish=finish), "Whole.")
    agent = CheckedAgent(connect(model), tools=[look], middleware=[AT_ONCE])
    assert (await agent.send("Well?")).text == "Whole."
    assert not await agent.logged("tool_result")


@pytest.mark.parametrize("model", [CHAT, ANTHROPIC])
async def test_a_reply_that_fills_the_window_is_compacted_and_asked_for_again(model, connect, model_server):
    model_server.script("word " * 900, Reply(HALF, finish="model_context_window_exceeded"), "Whole.")
    agent = CheckedAgent(connect(model))
    await agent.send("Talk.")
    assert (await agent.send("Well?")).text == "Whole."
    assert [event.reason for event in await agent.logged("compaction")] == ["overflow"]


@pytest.mark.parametrize(
    ("model", "finish"),
    [
        (CHAT, "sensitive"),
        (CHAT, "SAFETY"),
        (CHAT, "refusal"),
        (RESPONSES, "refusal"),
        (ANTHROPIC, "refusal"),
    ],
)
async def test_an_answer_that_a_filter_stopped_fails_the_run(model, finish, connect, model_server):
    model_server.script(Reply(HALF, finish=finish))
    result = await CheckedAgent(connect(model), middleware=[AT_ONCE]).send("Well?")
    assert (result.stop_reason, result.text) == ("error", HALF)
    assert "refused" in result.error


@each_api
async def test_an_answer_cut_off_at_its_limit_says_so_and_can_be_continued(model, connect, model_server):
    model_server.script(Reply(HALF, finish="length"), "once it is backed up.")
    agent = CheckedAgent(connect(model))
    with pytest.raises(IncompleteAnswerError, match=r"cut off.*max_output_tokens"):
        await agent.send("Well?", raises=True)
    assert (await agent.logged("message"))[-1].interrupted

    assert (await agent.send("Continue.")).stop_reason == "stop"
    assert model_server.requests[1].messages[1].text == HALF


@pytest.mark.parametrize(
    ("codec", "text", "reason"),
    [
        (react_codec(), f"Final Answer: {HALF}", "error"),
        (json_codec(), '{"type":"final","text":"Yes."} \n', "stop"),
        (json_codec(), 'Hm.</think>```json\n{"type":"final","text":"Yes."}', "stop"),
        (json_codec(), 'I could say {"type":"final","text":"Yes."} but no, the', "error"),
    ],
)
async def test_a_text_codecs_answer_is_whole_only_if_it_marks_its_end(
    codec, text, reason, connect, model_server
):
    model_server.script(Reply(text, finish="length"))
    assert (await CheckedAgent(connect(CHAT), codec=codec).send("Well?")).stop_reason == reason


@pytest.mark.parametrize("codec", [native_codec(), json_codec()])
async def test_a_typed_answer_that_was_cut_off_is_asked_for_again_even_if_it_parses(
    codec, connect, model_server
):
    model_server.script(Reply("12", finish="length"), "1234")
    assert (await CheckedAgent(connect(CHAT), codec=codec, output=int).send("How many?")).output == 1234


@pytest.mark.parametrize(
    ("native", "answer"),
    [("network_error", "Whole."), ("MALFORMED_FUNCTION_CALL", "Whole."), ("some_word_for_stop", HALF)],
)
async def test_a_failure_that_a_gateway_calls_a_stop_is_retried(native, answer, connect, model_server):
    end = {"delta": {}, "finish_reason": "stop", "native_finish_reason": native}
    model_server.script([HALF, Raw({"choices": [end]}), *DONE], "Whole.")
    assert (await CheckedAgent(connect(CHAT), middleware=[AT_ONCE]).send("Well?")).text == answer


@pytest.mark.parametrize("model", [CHAT, ANTHROPIC])
async def test_words_before_a_call_that_never_arrived_are_no_answer(model, connect, model_server):
    model_server.script(Reply("Let me look.", finish="tool_calls"), Call("look"), "Whole.")
    assert (await CheckedAgent(connect(model), tools=[look]).send("Well?")).text == "Whole."


async def test_a_gateways_own_stop_does_not_undo_the_models_reason(connect, model_server):
    model_server.script([HALF, chunk("length")])
    assert (await ask(connect(CHAT))).finish_reason == "length"


@pytest.mark.parametrize(
    ("model", "steps"),
    [
        (
            CHAT,
            ["Whole.", Raw({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}), *DONE],
        ),
        (ANTHROPIC, ["Whole.", Raw({"type": "message_stop"}), Close()]),
        (RESPONSES, ["Whole.", Thinking("Ends the text."), *DONE]),
    ],
)
async def test_a_clean_end_with_no_finish_reason_is_accepted_with_a_warning(
    model, steps, connect, model_server
):
    model_server.script(steps)
    agent = CheckedAgent(connect(model), middleware=[AT_ONCE])
    assert (await agent.send("Well?")).text == "Whole."
    assert len(model_server.requests) == 1
    assert "no finish reason" in (await warnings_of(agent, "odd_reply"))[0]


@pytest.mark.parametrize(("model", "steps"), [(CHAT, DONE), (RESPONSES, [HALF, *DONE])])
async def test_an_end_mark_after_nothing_or_after_half_an_item_is_a_fault(
    model, steps, connect, model_server
):
    model_server.script(steps)
    assert (await failure(connect(model))).fault == "connection"


async def test_a_reply_is_whole_at_its_end_mark_even_if_the_server_stays_on(connect, model_server):
    model_server.script(["Whole.", chunk("stop"), DONE[0], Silence()])
    assert (await ask(connect(CHAT))).message.text == "Whole."


@pytest.mark.parametrize(
    ("status", "advice", "calls"),
    [
        *((status, None, 2) for status in (520, 522, 524, 530, 598, 498)),
        (501, None, 1),
        (503, "false", 1),
        (400, "true", 2),
    ],
)
async def test_a_gateways_own_status_or_advice_decides_on_a_retry(
    status, advice, calls, connect, model_server
):
    headers = {"x-should-retry": advice} if advice else {}
    model_server.script(HttpError(status, body="<html>Gateway</html>", headers=headers), "Whole.")
    await CheckedAgent(connect(CHAT), middleware=[AT_ONCE]).send("Well?")
    assert len(model_server.requests) == calls


@pytest.mark.parametrize("model", [RESPONSES, ANTHROPIC])
async def test_a_reply_that_holds_only_an_opaque_block_is_asked_for_again(model, connect, model_server):
    model_server.script(Thinking("", "opaque"), "Whole.")
    assert (await CheckedAgent(connect(model)).send("Well?")).text == "Whole."


@pytest.mark.parametrize("model", [RESPONSES, ANTHROPIC])
@pytest.mark.parametrize("finish", ["stop", "length", "refusal"])
async def test_replies_that_never_hold_more_fail_the_run_and_not_the_session(
    model, finish, connect, model_server
):
    model_server.always(Reply(Thinking("", "opaque"), finish=finish))
    agent = CheckedAgent(connect(model))
    assert (await agent.send("Well?")).stop_reason == "error"
    model_server.always("Whole.")
    assert (await agent.send("Now?")).text == "Whole."


@pytest.mark.parametrize(
    ("model", "before"),
    [(CHAT, []), (RESPONSES, [Thinking("", "opaque")]), (ANTHROPIC, [Thinking("", "opaque")])],
)
async def test_hidden_reasoning_may_outlast_the_idle_timeout_but_not_for_ever(
    model, before, connect, model_server
):
    model_server.script([*before, Pause(1.2), "Whole."], [*before, Silence()])
    assert (await ask(connect(model, idle_timeout_s=1))).message.text == "Whole."
    assert "sent nothing for 0.6 s" in str(await failure(connect(model, idle_timeout_s=0.1)))
