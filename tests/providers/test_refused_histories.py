"""A history that a provider refuses is repaired, and one that no repair helps is left as it was."""

import struct

import pytest

from perdure.kernel import ImageBlock, Message, ToolOutput, define_tool, json_codec, reactive_compaction
from perdure.providers import with_fallback
from tests.providers.helpers import ANTHROPIC, CHAT, each_api, warnings_of
from tests.support import model_refusals as refusals
from tests.support.kernel import CheckedAgent, crashed_after
from tests.support.model_refusals import refusing
from tests.support.model_server import Call, HttpError, Reply, Thinking, by_turn

CLAUDE = "anthropic:claude-sonnet-5-5"


def png(width=10):
    return ImageBlock("image/png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, 10))


@define_tool
def look() -> str:
    """Look."""
    return "seen"


@define_tool
def screenshot() -> ToolOutput:
    """Take a picture."""
    return ToolOutput("a page", images=(png(),))


def images_in(request):
    return sum(message.images for message in request.messages)


async def repairs(agent):
    return await warnings_of(agent, "history_repaired")


async def test_a_message_straight_after_a_result_does_not_end_the_session(connect, model_server):
    model_server.script(Call("look"), refusing(refusals.user_after_tool, "ok"))
    agent = CheckedAgent(connect(CHAT), tools=[look], max_turns=1)
    assert (await agent.send("Look.")).stop_reason == "max_turns"

    assert [(await agent.send(text)).text for text in ("One.", "Two.")] == ["ok", "ok"]

    assert len(model_server.requests) == 4  # The second message is not refused first.
    assert model_server.requests[-1].user_texts == ["Look.", "One.", "Two."]
    [repair] = await repairs(agent)
    assert "alternate" in repair and "after role 'tool'" in repair


async def test_a_results_images_do_not_put_a_user_straight_after_a_tool(connect, model_server):
    model_server.script(Call("screenshot"), refusing(refusals.user_after_tool, "ok"))
    agent = CheckedAgent(connect(CHAT), tools=[screenshot])
    assert (await agent.send("Look.")).text == "ok"
    assert images_in(model_server.requests[-1]) == 1


async def test_results_that_a_codec_writes_as_the_users_messages_are_joined(connect, model_server):
    calls = '{"type":"tool_calls","calls":[{"name":"look","input":{}},{"name":"look","input":{}}]}'
    model_server.script(calls, refusing(refusals.two_of_a_role, '{"type":"final","text":"ok"}'))
    agent = CheckedAgent(connect(CHAT), tools=[look], codec=json_codec())
    assert (await agent.send("Look twice.")).text == "ok"
    assert model_server.requests[-1].last_user_text.count("Result of look: seen") == 2


@pytest.mark.parametrize(
    "rule",
    [
        refusals.longer_than(3000, "Your request exceeded model token limit: 3000"),
        refusals.longer_than(3000, "输入内容过长"),
        refusals.longer_than(3000, "Unprocessable", status=422),
    ],
)
@pytest.mark.parametrize("parts", [{}, {"compactor": None, "middleware": [reactive_compaction()]}])
async def test_a_request_that_is_too_long_in_any_words_is_compacted(rule, parts, connect, model_server):
    model_server.script(refusing(rule, "word " * 400))
    agent = CheckedAgent(connect(CHAT, context_window=128_000), **parts)

    for number in range(12):
        assert (await agent.send(f"Question {number}")).stop_reason == "stop"

    assert model_server.requests[-1].last_user_text.endswith("Question 11")
    assert "context_window" in (await repairs(agent))[0]


async def test_a_refusal_for_length_does_not_cost_the_latest_image(connect, model_server):
    rule = refusals.longer_than(3000, "Your request exceeded model token limit: 3000")
    model_server.script("word " * 2500, refusing(rule, "ok"))
    agent = CheckedAgent(connect(CHAT))
    await agent.send("Talk.")
    assert (await agent.send(["And this?", png()])).text == "ok"
    assert images_in(model_server.requests[-1]) == 1


@each_api
async def test_an_images_type_comes_from_its_bytes(model, connect, model_server):
    model_server.script("ok")
    await CheckedAgent(connect(model)).send([ImageBlock("image/jpeg", png().data)])
    [seen] = model_server.requests
    assert b"image/png" in seen.raw and b"image/jpeg" not in seen.raw


@each_api
@pytest.mark.parametrize(
    "rule",
    [
        refusals.any_image(),
        refusals.any_image(400, "Invalid request"),
        refusals.any_image(404, "No endpoints found that support image input"),
        refusals.any_image(500, "image input is not supported - hint: you may need to provide the mmproj"),
    ],
)
async def test_a_refused_image_is_replaced_by_a_note(model, rule, connect, model_server):
    model_server.script(Call("screenshot"), refusing(rule, "ok"))
    agent = CheckedAgent(connect(model), tools=[screenshot])

    assert [(await agent.send(text)).text for text in ("Look.", "And now?")] == ["ok", "ok"]

    assert "An image was left out" in model_server.requests[-1].tool_results[0].content
    assert len(await repairs(agent)) == 1


async def test_an_image_that_makes_the_request_too_large_is_left_out(connect, model_server):
    model_server.script(refusing(refusals.any_image(413, "Request Entity Too Large"), "ok"))
    assert (await CheckedAgent(connect(CHAT)).send(["Look.", png()])).text == "ok"
    assert "An image was left out" in model_server.requests[-1].last_user_text


async def test_an_oversized_image_is_left_out_and_sound_ones_stay(connect, model_server):
    model_server.script(refusing(refusals.oversized_image, "ok"))
    agent = CheckedAgent(connect(ANTHROPIC))
    for image in png(), png(9000), png():
        assert (await agent.send([image])).text == "ok"
    assert images_in(model_server.requests[-1]) == 2


async def test_another_model_is_sent_the_image_that_one_refused(connect, model_server):
    model_server.script(refusing(refusals.any_image(), "ok"))
    agent = CheckedAgent(connect(CHAT))
    await agent.send([png()])

    model_server.script("I see it.")
    agent.model = connect(ANTHROPIC)
    await agent.send("And you?")

    assert images_in(model_server.requests[-1]) == 1


async def test_a_history_that_the_fallback_refuses_is_repaired_too(connect, model_server):
    text_only = refusing(refusals.any_image(), "ok")
    model_server.script(lambda request: HttpError(503) if request.api == "anthropic" else text_only)
    agent = CheckedAgent(with_fallback(connect(ANTHROPIC), connect(CHAT)))
    assert (await agent.send([png()])).text == "ok"


async def test_two_faults_in_one_history_are_both_repaired(connect, model_server):
    model_server.script(Call("screenshot"), refusing(refusals.user_after_tool, refusals.any_image(), "ok"))
    agent = CheckedAgent(connect(CHAT), tools=[screenshot], max_turns=1)
    await agent.send("Look.")
    assert (await agent.send("Well?")).text == "ok"


def thinking_claude(request):
    thought = Thinking("Hm.", refusals.bound_signature(request))
    return refusals.stale_thinking(request) or [thought, "ok"]


@pytest.mark.parametrize("change", ["prompt", "tools", "compaction"])
@pytest.mark.parametrize("at_anthropic", [True, False], ids=["at Anthropic", "through a gateway"])
async def test_thinking_that_is_bound_to_an_older_prompt_is_dropped(
    change, at_anthropic, connect, connect_as_hosted, model_server
):
    model_server.script(thinking_claude)
    agent = CheckedAgent((connect_as_hosted if at_anthropic else connect)(CLAUDE))
    for text in "One.", "Two. " * 200, "Three.":
        await agent.send(text)
    assert len(model_server.requests) == 3
    if change == "prompt":
        agent.system = "Be brief."
    elif change == "tools":
        agent.tools = [look]
    else:
        await agent.hide((await agent.logged("message"))[2].seq)

    assert [(await agent.send(text)).text for text in ("Four.", "Five.")] == ["ok", "ok"]

    last = model_server.requests[-1]
    assert last.messages[-2].thinking  # What it thought after the change goes back.
    assert ("block_binding" in last.body.get("thinking", {})) == at_anthropic
    assert len(await repairs(agent)) == len(model_server.requests) - 5 == (0 if at_anthropic else 1)


async def test_a_thinking_budget_waits_for_the_end_of_calls_that_began_without_it(connect, model_server):
    model_server.script(refusing(refusals.thinking_that_starts_late, by_turn(Call("look"), "ok")))
    agent = CheckedAgent(connect(ANTHROPIC, thinking_tokens=1024), tools=[look])
    assert [(await agent.send(text)).text for text in ("Look.", "Thanks.")] == ["ok", "ok"]
    assert ["thinking" in seen.body for seen in model_server.requests] == [True, False, True]


async def test_when_no_repair_helps_the_error_stands_and_the_history_is_as_it_was(connect, model_server):
    model_server.script([Thinking("Hm."), "word " * 2000], Call("screenshot"), "ok", Call("screenshot"))
    agent = CheckedAgent(connect(CHAT), tools=[screenshot], max_turns=2)
    await agent.send("Talk.")
    await agent.send("Look.")
    agent.max_turns = 1
    await agent.send("Again.")
    model_server.always(HttpError(400, "Something else is wrong"))

    result = await agent.send("Well?")

    assert "Something else is wrong" in result.error and not await repairs(agent)
    first, *trials = model_server.requests[4:]
    assert len(trials) == 7
    model_server.always("ok")
    await agent.send("Now?")
    assert model_server.requests[-1].body["messages"][:-1] == first.body["messages"]
    assert model_server.requests[-1].tool_names == first.tool_names


@pytest.mark.parametrize(
    "error",
    [
        HttpError(400, body={"error": {"message": "Unsupported value", "param": "temperature"}}),
        HttpError(401, "Bad key"),
        HttpError(429, "Too many images a minute"),
        HttpError(500, "Internal error"),
    ],
)
async def test_an_error_that_is_not_about_the_history_is_not_tried_again(error, connect, model_server):
    model_server.always(error)
    assert (await CheckedAgent(connect(CHAT)).send([png()])).stop_reason == "error"
    assert len(model_server.requests) == 1


async def test_a_run_that_resumes_after_a_repair_sends_the_repaired_request(connect, model_server):
    model_server.script(refusing(refusals.any_image(), Reply("ok")))
    agent = CheckedAgent(connect(CHAT))
    await agent.send(Message.user("Look.", png()))

    resumed = CheckedAgent(connect(CHAT), **await crashed_after(agent, "model_call_start", 2))

    assert (await resumed.resume()).text == "ok"
    _, repaired, again = model_server.requests
    assert again.raw == repaired.raw


async def test_a_repair_that_a_resumed_run_finds_accepted_is_kept_and_logged(connect, model_server):
    model_server.script(refusing(refusals.any_image(), "ok"))
    agent = CheckedAgent(connect(CHAT))
    await agent.send([png()])

    resumed = CheckedAgent(connect(CHAT), **await crashed_after(agent, "model_call_start", 2))
    await resumed.resume()
    await resumed.send("And now?")

    assert await repairs(resumed) == await repairs(agent)
    assert [images_in(seen) for seen in model_server.requests] == [1, 0, 0, 0]


@pytest.mark.parametrize("goes_on", ["resumed", "forked"])
async def test_a_repair_that_was_only_being_tried_is_not_kept(goes_on, connect, model_server):
    model_server.always(HttpError(400, "Something else is wrong"))
    agent = CheckedAgent(connect(CHAT))
    await agent.send([png()])
    if goes_on == "resumed":
        agent = CheckedAgent(connect(CHAT), **await crashed_after(agent, "model_call_start", 2))
        assert "Something else is wrong" in (await agent.resume()).error
        session = agent.session_id
    else:
        session = await agent.fork((await agent.logged("model_call_start"))[1].seq)

    model_server.always("ok")
    await agent.send("Now?", session=session)

    assert images_in(model_server.requests[-1]) == 1


async def test_an_image_that_the_fallback_refused_is_sent_once_the_first_model_is_back(connect, model_server):
    text_only = refusing(refusals.any_image(), "ok")
    model_server.script(lambda request: HttpError(503) if request.api == "anthropic" else text_only)
    agent = CheckedAgent(with_fallback(connect(ANTHROPIC), connect(CHAT), rest_s=0))
    assert [(await agent.send(input)).text for input in ([png()], "Well?")] == ["ok", "ok"]

    model_server.always("I see it.")
    await agent.send("And now?")

    assert images_in(model_server.requests[-1]) == 1


@pytest.mark.parametrize(
    ("model", "outage"),
    [
        (CHAT, "No provisioned capacity is left"),
        (CHAT, "The revision is not ready"),
        ("openai:llama3.2-vision:11b", "llama3.2-vision:11b: the runner has stopped"),
    ],
)
async def test_an_outage_that_only_seems_to_name_images_does_not_cost_them(
    model, outage, connect, model_server
):
    model_server.script(HttpError(500, outage), lambda _: "ok")
    agent = CheckedAgent(connect(model))
    await agent.send([png()])
    await agent.send("Again.")
    assert images_in(model_server.requests[-1]) == 1


async def test_one_result_that_is_too_long_in_other_words_is_cut_to_a_preview(connect, model_server):
    @define_tool
    def read() -> str:
        """Read."""
        return "word " * 4000

    rule = refusals.longer_than(3000, "Your request exceeded model token limit: 3000")
    model_server.script(Call("read"), refusing(rule, "ok"))
    agent = CheckedAgent(connect(CHAT, context_window=128_000), tools=[read])
    assert (await agent.send("Read.")).text == "ok"
