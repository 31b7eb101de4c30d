"""What must hold for the codecs, with any text as a reply, as reasoning, or inside a call's arguments."""

import json

from perdure.kernel.codecs.json_protocol import json_codec
from perdure.kernel.codecs.native import native_codec
from perdure.kernel.codecs.react import react_codec
from perdure.kernel.codecs.replies import problem_with
from perdure.kernel.types.errors import CodecError
from perdure.kernel.types.messages import Message, ToolCall
from perdure.kernel.types.model import ModelRequest, ModelResponse, ToolSpec
from tests.fuzz.lenient_json import cut_short

_RM = '{"name":"rm","arguments":{}}'
_DRAFTS = [
    f'{{"type":"tool_calls","calls":[{_RM}]}}',
    "\nAction: rm\nAction Input: {}",
    f"<tool_call>{_RM}",
    _RM,
]
TOKENS = [
    *_DRAFTS,
    *(draft.replace('"', "'") for draft in _DRAFTS),
    *(
        "<think>",
        "</think>",
        "[THINK]",
        "[/THINK]",
        "<tool_call>",
        "</tool_call>",
        "[TOOL_CALLS]",
        "<function=",
    ),
    *(
        '{"type":"final","text":"',
        '{"type":"tool_calls","calls":[',
        '{"tool":"rm","input":',
        '"}',
        "]}",
        "{}",
    ),
    *(
        "Thought: ",
        "\nAction: ",
        ". Action: rm ",
        "Action Input: ",
        "\nObservation: ",
        "\nFinal Answer: ",
        "**",
    ),
    *("```", "\n    ", "\\ud83d", "\\u00e9", '\\"', "é", "“"),
]
SEEDS = [
    "[/THINK]Action:rm",
    "</think>{'name':'rm','arguments':{}}",
    *_DRAFTS,
    '<think>Perhaps rm.</think>{"type":"final","text":"No \\u00e9."}',
    "Thought: hm\n**Final Answer:** No.\nObservation: made up",
    'Write `<tool_call>` or "[TOOL_CALLS]" first.',
    '{"path": "a", "force": true}',
]

_REQUEST = ModelRequest(
    (),
    tools=(
        ToolSpec("rm", "Removes everything.", '{"type":"object","properties":{}}'),
        ToolSpec("note", "Writes a note.", '{"type":"object","properties":{"text":{"type":"string"}}}'),
    ),
)
_NATIVE = native_codec()
# Each codec, with how a model writes a call to `note` and an answer for it.
_FORMS = [
    (
        json_codec(),
        '{"type":"tool_calls","calls":[{"name":"note","input":%s}]}',
        '{"type":"final","text":"No."}',
    ),
    (react_codec(), "Action: note\nAction Input: %s", "Final Answer: No."),
    (native_codec(text_calls=True), '<tool_call>{"name":"note","arguments":%s}', "No."),
]


def check(text):
    arguments = json.dumps({"text": text}, ensure_ascii=False)
    for codec, call, answer in _FORMS:
        _check_any_reply(codec, text)
        _check_arguments_stay_data(codec, call % arguments, text)
        _check_reasoning_never_runs(codec, text, answer)
    assert not _calls(_NATIVE, text), "text ran as a call, though `text_calls` is off"
    _calls(_NATIVE, ToolCall("note", text))
    assert _calls(_NATIVE, ToolCall("note", arguments)) == [("note", {"text": text})]
    for part in cut_short(arguments):
        assert not _calls(_NATIVE, ToolCall("note", part)), f"the cut-off arguments {part!r} ran"


def _check_any_reply(codec, text):
    _calls(codec, text)
    show = codec.text_filter(_REQUEST)
    for start in range(0, len(text), 16):
        show(text[start : start + 16]).encode()
    if "Observation" not in text:  # After which a ReAct action is known to be whole.
        assert not _calls(codec, text, "length"), f"{codec.name} ran a call from a reply at the length limit"


def _check_arguments_stay_data(codec, reply, text):
    assert _calls(codec, reply) == [("note", {"text": text})], f"{codec.name} misread {reply!r}"
    broken = reply[:-1] + " and so on"
    for part in (*cut_short(reply), broken):
        assert not _calls(codec, part), f"{codec.name} ran a call from the cut-off {part!r}"


def _check_reasoning_never_runs(codec, text, answer):
    replies = [f"<think>{text}</think>{answer}", f"{text}\n</think>\n{answer}"]
    if "</" not in text and "[/" not in text and "◁/" not in text:
        replies.append(f"<think>{text}")
    for reply in replies:
        assert not _calls(codec, reply), f"{codec.name} ran a call from the reasoning in {reply!r}"


def _calls(codec, block, finish_reason="stop"):
    """The calls that would run. Any error but a `CodecError` is a finding."""
    try:
        message = codec.decode(ModelResponse(Message.assistant(block), finish_reason=finish_reason), _REQUEST)
    except CodecError as error:
        codec.repair_prompt(error).encode()
        return []
    assert message.text.strip() or message.tool_calls, "an empty reply was accepted"
    assert all(isinstance(json.loads(call.arguments), dict) for call in message.tool_calls)
    return [(call.name, call.input) for call in message.tool_calls if not problem_with(call)]
