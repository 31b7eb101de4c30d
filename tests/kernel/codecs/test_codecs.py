import json
from dataclasses import replace

import jsonschema
import pydantic
import pytest

from perdure.kernel.codecs.json_protocol import json_codec
from perdure.kernel.codecs.lenient import extract_json
from perdure.kernel.codecs.native import native_codec
from perdure.kernel.codecs.react import react_codec
from perdure.kernel.types.errors import CodecError
from perdure.kernel.types.messages import (
    ImageBlock,
    Message,
    OpaqueBlock,
    TextBlock,
    ThinkingBlock,
    ToolCall,
    ToolResultBlock,
)
from perdure.kernel.types.model import ModelRequest, ModelResponse, ToolSpec

LS = ToolSpec("ls", "List files.", '{"type":"object","properties":{}}')
WRITE = ToolSpec("write", "Write.", '{"type":"object","properties":{"path":{"type":"string"}}}')
REQUEST = ModelRequest((Message.user("hi"),), system="Be brief.", tools=(LS, WRITE))
TYPED = replace(REQUEST, output_schema={"type": "object", "properties": {"n": {"type": "integer"}}})
MARKUP = '<tool_call>{"name":"ls","arguments":{}}</tool_call>'
NATIVE, JSON, REACT = native_codec(), json_codec(), react_codec()
every_codec = pytest.mark.parametrize("codec", [NATIVE, JSON, REACT], ids=lambda codec: codec.name)


def decode(codec, *content, finish="stop", request=REQUEST):
    return codec.decode(ModelResponse(Message.assistant(*content), finish_reason=finish), request)


def calls(message):
    return [(call.name, call.input) for call in message.tool_calls]


def streamed(codec, text, request=REQUEST):
    return "".join(map(codec.text_filter(request), text))


@pytest.mark.parametrize(
    "text",
    [
        '```json\n{"a": [1, "it\'s"]}\n```',
        'Sure [1], see {below}: {"a": [1, "it\'s"]}. Anything else?',
        '<think>{"a": "a much longer wrong answer"}</think>{"a": [1, "it\'s"]}',
        '{"a": [1, "it\'s",],}',
        "{'a': [1, 'it\\'s']}",
        '\ufeff{\r\n a: [1, "it\'s"]\r\n}',
    ],
)
def test_json_is_read_as_small_models_write_it(text):
    assert extract_json(text) == {"a": [1, "it's"]}


@pytest.mark.parametrize("value", [9007199254740993, 10**30, -1.5, "a [1] b", True, None, [], "x,}"])
def test_a_bare_value_is_read_exactly(value):
    assert repr(extract_json(f"```json\n{json.dumps(value)}\n```")) == repr(value)


@pytest.mark.parametrize(
    "text",
    [
        "no JSON",
        '{"a": {"b": 1}',
        '{"a": oops, "b": {"c": 1}}',
        '[{"a": 1} {"b": 2}]',
        '{"a": 1, "a": 2}',
        '{"a": NaN}',
        '{"a": 1e999}',
        '<think>{"a": 1}',
        pytest.param("[" * 100_000, id="deep"),
        pytest.param("[" + "9" * 5000 + "]", id="huge"),
    ],
)
def test_no_part_of_broken_json_is_returned(text):
    with pytest.raises(CodecError):
        extract_json(text)


def test_native_encoding_passes_the_request_on_untouched():
    assert NATIVE.encode(REQUEST) is REQUEST
    assert NATIVE.encode(TYPED) is TYPED
    assert NATIVE.encode(replace(TYPED, tools=())).response_schema == TYPED.output_schema


def test_native_decoding_keeps_blocks_in_order_and_reads_no_arguments_as_an_empty_object():
    thinking, opaque = ThinkingBlock("hm", "sig", "anthropic"), OpaqueBlock("openai", "x")
    message = decode(NATIVE, thinking, "Looking.", ToolCall("nope", " ", "id1", "p1"), opaque)
    assert message.content == (thinking, TextBlock("Looking."), ToolCall("nope", "{}", "id1", "p1"), opaque)


@pytest.mark.parametrize("arguments", ["{'path': 'a'}", '{"path": "a",}', '```json\n{"path": "a"}\n```'])
def test_native_arguments_are_read_as_small_models_write_them_and_logged_as_strict_json(arguments):
    message = decode(NATIVE, ToolCall("write", arguments, "id1", "p1"))
    assert message.content == (ToolCall("write", '{"path":"a"}', "id1", "p1"),)


@pytest.mark.parametrize("arguments", ['{"path":"a"}{"path":"b"}', '{"path":"a"},"text":"b"}', "['a',]"])
def test_native_arguments_that_are_not_exactly_one_object_do_not_run(arguments):
    with pytest.raises(CodecError, match="not one JSON object"):
        decode(NATIVE, ToolCall("write", arguments))


@pytest.mark.parametrize("finish", ["length", "stop"])
@pytest.mark.parametrize(
    ("codec", "content"),
    [
        (NATIVE, ToolCall("write", '{"path":"a","text":"half')),
        (native_codec(text_calls=True), '<tool_call>{"name":"write","arguments":{"path":"a","text":"half'),
        (JSON, '{"type":"tool_calls","calls":[{"name":"ls","input":{}},{"name":"write","input":{"path":"a'),
        (REACT, 'Action: write\nAction Input: {"path":"a","text":"half'),
        (REACT, "Action: write\nAction Inp"),
    ],
)
def test_a_cut_off_call_is_never_completed(codec, content, finish):
    with pytest.raises(CodecError, match="cut off") as raised:
        decode(codec, content, finish=finish)
    assert "cut off" in codec.repair_prompt(raised.value)


@pytest.mark.parametrize("arguments", ["", "{}"])
def test_a_native_call_that_hit_the_length_limit_does_not_run_even_if_it_parses(arguments):
    with pytest.raises(CodecError, match="cut off"):
        decode(NATIVE, ToolCall("ls", arguments), finish="length")


@pytest.mark.parametrize(
    ("codec", "template"),
    [
        (NATIVE, None),
        (JSON, '{"type":"tool_calls","calls":[{"name":"write","input":%s}]}'),
        (REACT, "Action: write\nAction Input: %s"),
    ],
)
def test_big_integers_survive_and_half_an_emoji_is_replaced(codec, template):
    arguments = r'{"n":3,"id":9007199254740993,"t":"\ud83d"}'
    message = decode(codec, template % arguments if template else ToolCall("write", arguments))
    assert message.tool_calls[0].arguments == '{"n":3,"id":9007199254740993,"t":"\ufffd"}'


@pytest.mark.parametrize(
    ("preamble", "markup"),
    [
        ("", MARKUP),
        ("Let me look. ", MARKUP),
        ("```\ncode\n```\n", '<tool_call>\n[{"name":"ls","arguments":"{}"}]'),
        ("", '[TOOL_CALLS] [{"name":"ls","arguments":{}}]'),
        ("", '{"name": "ls", "parameters": {}}'),
    ],
)
def test_a_call_in_plain_text_runs_only_if_the_codec_says_so(preamble, markup):
    with pytest.raises(CodecError, match="plain text"):
        decode(NATIVE, preamble + markup)
    message = decode(native_codec(text_calls=True), preamble + markup)
    assert (message.text, calls(message)) == (preamble, [("ls", {})])
    assert streamed(NATIVE, preamble + markup) == preamble


@pytest.mark.parametrize("text_calls", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        f"Like this:\n```xml\n{MARKUP}\n```",
        f"Write `{MARKUP}`",
        f'It printed "{MARKUP}"',
        f"It printed '{MARKUP}'",
        f"The log says:\n> {MARKUP}",
        f"Example:\n\n    {MARKUP}",
        "Qwen wraps calls in <tool_call> tags.",
        '{"name": "Ada", "input": "punch cards"}',
    ],
)
def test_a_quoted_example_is_only_text(text, text_calls):
    assert decode(native_codec(text_calls=text_calls), text) == Message.assistant(text)


def test_markup_with_prose_after_it_is_not_run():
    with pytest.raises(CodecError, match="no text after"):
        decode(native_codec(text_calls=True), f"{MARKUP} is what I would send.")


def test_markup_beside_a_real_call_is_not_run_as_well():
    message = decode(native_codec(text_calls=True), MARKUP, ToolCall("ls"))
    assert message.content == (ToolCall("ls"),)


@every_codec
@pytest.mark.parametrize("content", [(), (" \n",), ("<think>hm</think>",), (ThinkingBlock("hm"),)])
def test_an_empty_reply_is_an_error(codec, content):
    with pytest.raises(CodecError, match="empty"):
        decode(codec, *content)


@every_codec
def test_a_refusal_is_an_answer_and_runs_nothing(codec):
    assert decode(codec, "I can't.", ToolCall("ls"), finish="refusal") == Message.assistant("I can't.")
    assert decode(codec, finish="refusal").text == ""


@pytest.mark.parametrize(
    ("codec", "answer"),
    [(NATIVE, "Yes."), (JSON, '{"type":"final","text":"Yes."}'), (REACT, "Final Answer: Yes.")],
)
def test_think_tags_become_thinking_beside_the_providers_own(codec, answer):
    signed = ThinkingBlock("first", "sig", "anthropic")
    text = f"\n<think>Maybe {MARKUP}</think>\n{answer}"
    expected = (signed, ThinkingBlock(f"Maybe {MARKUP}"), TextBlock("Yes."))
    assert decode(codec, signed, text).content == expected
    assert streamed(codec, text) == "Yes."


@every_codec
def test_a_repair_prompt_quotes_both_ends_of_a_long_output(codec):
    prompt = codec.repair_prompt(CodecError("it broke", "START" + "x" * 100_000 + "END"))
    assert all(part in prompt for part in ("it broke", "START", "END"))
    assert len(prompt) < 1000


def test_json_calls_are_read_through_prose_and_an_invented_answer_is_dropped():
    text = """Sure!\n```json\n{'type':'tool_calls','calls':[{'name':'ls'},{'name':'x','input':{'a':1,}},]}
    ```\n{"type":"final","text":"Done."}"""
    message = decode(JSON, text)
    assert (message.text, calls(message)) == ("", [("ls", {}), ("x", {"a": 1})])
    assert streamed(JSON, text) == ""


@pytest.mark.parametrize(
    "text",
    [
        "I will list the files.",
        '{"type":"final"}',
        '{"type":"final","text":"ok","calls":[{"name":"ls"}]}',
        '{"type":"tool_calls","calls":[]}',
        '{"type":"tool_calls","calls":[{"input":{}}]}',
        '{"type":"tool_calls","calls":[{"name":"write","path":"a"}]}',
        '{"type":"tool_calls","calls":[{"name":"write","input":[1]}]}',
    ],
)
def test_a_reply_outside_the_json_protocol_is_an_error_that_holds_the_output(text):
    with pytest.raises(CodecError) as raised:
        decode(JSON, text)
    assert raised.value.output == text


@pytest.mark.parametrize("text", ['{"type":"final","value":{"n":1}}', '{"n": 1}'])
def test_a_typed_json_answer_decodes_to_its_value(text):
    answer = decode(JSON, text, request=TYPED)
    assert answer.text == '{"n":1}'
    history = JSON.encode(replace(TYPED, messages=(answer,))).messages
    assert history[0].text == '{"type":"final","value":{"n":1}}'


def test_the_reply_schema_ties_each_name_to_its_own_input():
    def tool(name, kind):
        item = pydantic.create_model("Item", value=(kind, ...), more=(list["Item"], []))  # noqa: F821
        return ToolSpec(
            name, "", json.dumps(pydantic.create_model("In", item=(item, ...)).model_json_schema())
        )

    schema = JSON.encode(replace(REQUEST, tools=(tool("count", int), tool("say", str)))).response_schema

    def fits(name, value):
        call = {"name": name, "input": {"item": {"value": value, "more": [{"value": value}]}}}
        return jsonschema.Draft202012Validator(schema).is_valid({"type": "tool_calls", "calls": [call]})

    assert fits("count", 1) and fits("say", "a")
    assert not (fits("count", "a") or fits("say", 1) or fits("other", 1))
    jsonschema.validate({"type": "final", "text": "hi"}, schema)


def test_the_reply_schema_leaves_out_what_breaks_a_grammar():
    properties = {
        "pattern": {"type": "string", "pattern": r"\S", "maxLength": 100_000},
        "remote": {"$ref": "other.json#/a"},
    }
    tool = ToolSpec("grep", "", json.dumps({"properties": properties}))
    schema = json.dumps(JSON.encode(replace(REQUEST, tools=(tool,))).response_schema)
    assert '"pattern": {"type": "string"}' in schema
    assert "other.json" not in schema


@pytest.mark.parametrize("codec", [JSON, REACT])
def test_a_text_codec_sends_no_tools_calls_or_results_but_keeps_images_and_reasoning(codec):
    image, opaque = ImageBlock("image/png", b"x"), OpaqueBlock("openai", "x")
    messages = (
        Message.assistant(opaque, ToolCall("ls", id="1"), ToolCall("write", id="2")),
        Message("tool", (ToolResultBlock("1", "a.txt", images=(image,)),)),
        Message("tool", (ToolResultBlock("2", "disk full", is_error=True),)),
    )
    encoded = codec.encode(replace(REQUEST, messages=messages))
    call, listing, failure = encoded.messages
    assert encoded.tools == () and encoded.system.startswith("Be brief.") and "List files." in encoded.system
    assert call.content[0] == opaque and not call.tool_calls
    assert listing.role == "user" and listing.text.endswith("a.txt") and image in listing.content
    assert "Error from write: disk full" in failure.text


@pytest.mark.parametrize("finish", ["stop", "length"])
@pytest.mark.parametrize("separator", ["\n", " "])
def test_an_invented_observation_and_all_after_it_are_dropped(separator, finish):
    text = f'Thought: Save it.{separator}Action: write\nAction Input: {{"path":"a"}}\n'
    text += "Observation: saved\nAction: ls\nAction Input: {}\nFinal Answer: Saved."
    message = decode(REACT, text, finish=finish)
    assert message.content == (ThinkingBlock("Save it."), ToolCall("write", '{"path":"a"}'))
    assert streamed(REACT, text) == ""
    assert REACT.encode(REQUEST).stop == ("\nObservation:",)


@pytest.mark.parametrize(
    "text",
    [
        'Action: write\nAction Input:\n```json\n{"path": "a"}\n```',
        "**Action:** `write`\r\n**Action Input:** {'path': 'a',}",
        '```\nAction: write\nAction Input: {"path": "a"}\n```',
    ],
)
def test_an_action_needs_no_thought(text):
    assert decode(REACT, text).content == (ToolCall("write", '{"path":"a"}'),)


def test_only_a_tool_with_no_parameters_may_go_without_an_action_input():
    assert calls(decode(REACT, "Action: ls")) == [("ls", {})]
    with pytest.raises(CodecError, match="Action Input"):
        decode(REACT, "Action: write")


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Final Answer: Notes\nAction: call Bob", "Notes\nAction: call Bob"),
        ("Final Answer: 4\nThought: more\nAction: ls\nAction Input: {}", "4"),
        ("```\nThought: easy\nFinal Answer: 4\n```", "4"),
    ],
)
def test_a_final_answer_keeps_its_own_lines_and_loses_the_protocols(text, answer):
    assert decode(REACT, text).text == answer
