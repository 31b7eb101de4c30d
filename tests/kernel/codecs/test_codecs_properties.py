import json
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings, strategies as st

from perdure.kernel.codecs.json_protocol import json_codec
from perdure.kernel.codecs.lenient import extract_json
from perdure.kernel.codecs.native import native_codec
from perdure.kernel.codecs.react import react_codec
from perdure.kernel.types.errors import CodecError
from perdure.kernel.types.messages import Message, ToolCall, ToolResultBlock
from perdure.kernel.types.model import ModelRequest, ModelResponse, ToolSpec

REQUEST = ModelRequest((), tools=(ToolSpec("ls", "List.", '{"type":"object","properties":{}}'),))
CODECS = [native_codec(), native_codec(text_calls=True), json_codec(), react_codec()]
FRAGMENTS = [
    *"{}[]\"',:\\`\n\t >.é😀",
    *["```", "    ", "**", "word", "1", "null", "\\n", "\\u00e9", "\\ud83d", "\\ude00", "\\u1"],
    *["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name":"ls","arguments":{}}'],
    *['{"type":"final","text":"', '"}', '{"type":"tool_calls","calls":[', "]}"],
    *["Thought: ", "\nAction: ls", "\nAction Input: ", "{}", "\nObservation: ", "\nFinal Answer: "],
]
FRAMES = ["%s", "%s", '{"type":"final","text":"%s"}', "Final Answer:%s", "Action: ls\nAction Input: %s"]

noise = st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join)
outputs = st.text() | st.builds(str.__mod__, st.sampled_from(FRAMES), noise)
cuts = st.just(list(range(300))) | st.lists(st.integers(0, 80), max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
inputs = st.dictionaries(st.text(), values, max_size=3)


def decode(codec, text):
    return codec.decode(ModelResponse(Message.assistant(text)), REQUEST)


def streamed(codec, text, cuts):
    show = codec.text_filter(REQUEST)
    return "".join(show(text[start:end]) for start, end in pairwise([0, *sorted(cuts), None]))


@settings(max_examples=300)
@given(outputs, cuts)
def test_any_text_gives_a_codec_error_or_a_message_that_extends_what_was_streamed(text, cuts):
    for codec in CODECS:
        shown = streamed(codec, text, cuts)
        try:
            message = decode(codec, text)
        except CodecError as error:
            assert str(error) in codec.repair_prompt(error)
        else:
            # Text that a later closing tag reveals as reasoning has been shown by then.
            is_reasoning_late = text.count("</think>") > text.lstrip().startswith("<think>")
            assert message.text.startswith(shown) or is_reasoning_late
            assert message.text.strip() or message.tool_calls
            assert all(isinstance(call.input, dict) for call in message.tool_calls)


@given(outputs)
def test_any_text_gives_a_codec_error_or_a_value_that_json_can_hold(text):
    try:
        value = extract_json(text)
    except CodecError:
        return
    assert json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode()) == value


@given(values, st.booleans())
def test_valid_json_reads_as_the_standard_library_reads_it(value, ascii_only):
    assert repr(extract_json(json.dumps(value, ensure_ascii=ascii_only))) == repr(value)


@given(st.text().filter(str.strip), cuts, st.booleans())
def test_a_json_answer_streams_whole_and_with_none_of_its_wrapping(answer, cuts, ascii_only):
    final = json.dumps({"type": "final", "text": answer}, ensure_ascii=ascii_only)
    assert streamed(json_codec(), f"<think>{{hm</think>Here:\n```json\n{final}\n```", cuts) == answer


@given(st.text("ab \n.é", min_size=1).filter(str.strip), cuts)
def test_a_plain_answer_streams_whole_and_with_none_of_the_protocol_around_it(answer, cuts):
    react = f"Thought: hm\n**Final Answer:** {answer}\nObservation: made up"
    assert streamed(react_codec(), react, cuts) == answer.strip()
    assert streamed(native_codec(), answer, cuts) == answer
    assert streamed(native_codec(), f'{answer}\n<tool_call>{{"name":"ls"}}', cuts) == f"{answer}\n"


@pytest.mark.parametrize("codec", CODECS[2:], ids=lambda codec: codec.name)
@settings(max_examples=30)
@given(inputs)
def test_an_encoded_call_decodes_to_itself_unseen_and_no_prefix_of_it_is_a_call(codec, input):
    call = Message.assistant(ToolCall("write", json.dumps(input)))
    text = codec.encode(replace(REQUEST, messages=(call,))).messages[0].text
    assert decode(codec, text).tool_calls[0].input == input
    assert streamed(codec, text, range(len(text))) == ""
    for end in range(len(text)):
        with pytest.raises(CodecError):
            decode(codec, text[:end])


@settings(max_examples=30)
@given(st.lists(st.tuples(noise, st.integers(0, 3)), max_size=4))
def test_a_longer_conversation_extends_the_encoding_of_a_shorter_one(turns):
    messages = []
    for text, call_count in turns:
        ids = [f"{len(messages)}.{index}" for index in range(call_count)]
        messages += [Message.user(text), Message.assistant(text, *(ToolCall("ls", id=id) for id in ids))]
        messages += [Message("tool", (ToolResultBlock(id, text),)) for id in ids]
    for codec in CODECS:
        whole = codec.encode(replace(REQUEST, messages=tuple(messages)))
        for size in range(len(messages)):
            part = codec.encode(replace(REQUEST, messages=tuple(messages[:size])))
            assert part == replace(whole, messages=whole.messages[:size])


@pytest.mark.parametrize("unit", ["{x ", "[", '{"a":', '"', "\\", " ", "`", "<tool_call> x ", "\nAction"])
def test_a_long_repetitive_reply_never_becomes_a_call(unit):
    """At this size, a reader that went back over its input would outlast the suite's time limit."""
    text = "Final Answer: " + unit * (200_000 // len(unit))
    for codec in CODECS:
        shown = streamed(codec, text, range(0, len(text), 50))
        try:
            message = decode(codec, text)
        except CodecError:
            continue
        assert message.text.startswith(shown) and not message.tool_calls
