import dataclasses
import json
import typing

import pytest
from hypothesis import given, settings, strategies as st

from perdure import wire
from perdure.kernel import events as e
from perdure.kernel.types.messages import ImageBlock, Message, ToolCall
from perdure.v1 import events_pb2
from perdure.wire.hints import allows_none, choices, field_hints
from perdure.wire.preview import PREVIEW_BYTES_MAX

KNOWN = [cls for cls in typing.get_args(e.StoredEvent) if cls is not e.UnknownEvent]
SCALARS = {
    str: st.text(max_size=8),
    bytes: st.binary(max_size=8),
    bool: st.booleans(),
    int: st.integers(0, 2**31 - 1),
    float: st.floats(allow_nan=False, allow_infinity=False),
}
NEWER_KIND = b"\xfa\x3e\x05\x0a\x03new"  # Field 1007, a message.


def values(hint):
    if hint in SCALARS:
        return SCALARS[hint]
    if dataclasses.is_dataclass(hint):
        return st.builds(hint, **{name: values(field) for name, field in field_hints(hint).items()})
    if typing.get_origin(hint) is typing.Literal:
        return st.sampled_from(typing.get_args(hint))
    if typing.get_origin(hint) is tuple:
        return st.lists(values(typing.get_args(hint)[0]), max_size=2).map(tuple)
    return st.one_of(*map(values, choices(hint)), *[st.none()] * allows_none(hint))


@pytest.mark.parametrize("cls", KNOWN)
@settings(max_examples=12)
@given(data=st.data())
def test_an_event_survives_protobuf_and_json(cls, data):
    event = data.draw(values(cls))
    assert wire.decode_event(wire.encode_event(event)) == event
    assert wire.event_from_proto(wire.event_to_proto(event)) == event
    assert wire.event_from_json(json.loads(json.dumps(wire.event_to_json(event)))) == event


@given(values(e.Delta))
def test_a_delta_survives_protobuf(delta):
    assert wire.delta_from_proto(wire.delta_to_proto(delta)) == delta


def assert_agree(hint, descriptor):
    if descriptor.oneofs_by_name.get("kind"):
        members = {field.name: field.message_type for field in descriptor.oneofs_by_name["kind"].fields}
        classes = {cls.type: cls for cls in choices(hint) if cls is not e.UnknownEvent}
        assert members.keys() == classes.keys()
        for tag, cls in classes.items():
            assert_agree(cls, members[tag])
        return
    hints = field_hints(hint)
    shared = field_hints(e.Event).keys() if issubclass(hint, e.Event) else set()
    assert descriptor.name == hint.__name__
    assert set(descriptor.fields_by_name) == hints.keys() - shared, hint
    for field in descriptor.fields:
        inner = hints[field.name]
        assert field.is_repeated == (typing.get_origin(inner) is tuple), field.full_name
        if field.message_type:
            assert_agree(
                typing.get_args(inner)[0] if field.is_repeated else choices(inner)[0], field.message_type
            )
        else:
            assert field.has_presence == allows_none(inner), field.full_name


def test_the_dataclasses_and_the_descriptors_have_the_same_fields():
    assert_agree(e.StoredEvent, events_pb2.Event.DESCRIPTOR)
    assert_agree(e.Delta, events_pb2.Delta.DESCRIPTOR)


def test_a_newer_kind_of_event_is_kept_byte_for_byte():
    data = events_pb2.Event(seq=7, time=1.5, informational=True).SerializeToString() + NEWER_KIND
    event = wire.decode_event(data)
    assert event == e.UnknownEvent(seq=7, time=1.5, informational=True, body=NEWER_KIND)
    assert wire.encode_event(event) == data
    assert wire.event_from_json(wire.event_to_json(event)) == event
    assert wire.decode_event(wire.encode_event(dataclasses.replace(event, seq=9))).seq == 9


def test_a_message_with_a_newer_kind_of_block_is_unknown_as_a_whole():
    message = wire.event_to_proto(e.MessageEvent(Message.user("hello"), seq=1))
    message.message.message.content.add().MergeFromString(NEWER_KIND)
    event = wire.event_from_proto(message)
    assert isinstance(event, e.UnknownEvent) and not event.informational
    assert wire.encode_event(event) == message.SerializeToString()


def test_a_newer_kind_of_delta_is_skipped():
    assert wire.delta_from_proto(events_pb2.Delta.FromString(NEWER_KIND)) is None


def test_a_lone_surrogate_is_replaced_wherever_it_is():
    event = e.InputRequest("s.1", "half \ud83d", options=("a\udcff", "😀"))
    back = wire.decode_event(wire.encode_event(event))
    assert (back.prompt, back.options) == ("half \ufffd", ("a\ufffd", "😀"))


def test_integers_in_arguments_stay_exact():
    event = e.ToolUse("c1", "refund", '{"n":3,"id":9007199254740993}')
    back = wire.decode_event(wire.encode_event(event))
    assert json.dumps(back.input) == '{"n": 3, "id": 9007199254740993}'


def test_a_fixed_value_that_was_left_out_is_its_default():
    assert wire.event_from_proto(events_pb2.Event(steer={})).mode == "steer"


def test_json_has_seq_and_type_at_the_top_and_bytes_as_base64():
    event = e.MessageEvent(Message.user("hi", ImageBlock("image/png", b"\x89PNG")), seq=3)
    fields = wire.event_to_json(event)
    assert list(fields.items())[:2] == [("seq", 3), ("type", "message")]
    assert fields["message"]["content"] == [
        {"type": "text", "text": "hi"},
        {"type": "image", "media_type": "image/png", "data": "iVBORw=="},
    ]


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"type": "dance"}, "type 'dance'"),
        ({"type": "turn_end"}, "lacks 'turn'"),
        ({"type": "steer", "message": {"role": "user", "content": [7]}}, r"message.content\[0\] should be"),
    ],
)
def test_bad_json_is_refused_with_the_place_named(fields, complaint):
    with pytest.raises(ValueError, match=complaint):
        wire.event_from_json(fields)


@pytest.mark.parametrize(
    "event",
    [
        e.ToolResult("c1", "read", "😀" * 2_000_000, images=(ImageBlock("image/png", b"x" * 10**6),)),
        e.WorkspaceChanged(tuple(e.FileChange("p" * 4000, b"x") for _ in range(3000))),
        e.MessageEvent(Message.assistant(*[ToolCall("t", json.dumps({"a": ["x" * 9000] * 9}))] * 40)),
    ],
    ids=lambda event: event.type,
)
def test_a_preview_is_small_and_gives_the_full_size(event):
    preview = wire.abridge(event)
    assert type(preview) is type(event)
    assert preview.full_bytes == len(wire.encode_event(event))
    assert len(wire.encode_event(preview)) <= PREVIEW_BYTES_MAX


def test_the_arguments_of_a_preview_can_still_be_parsed():
    arguments = json.dumps({"text": "x" * 10**6, "path": "a.txt"})
    shown = wire.abridge(e.ApprovalRequest("s.1", "c1", "write_file", arguments)).input
    assert shown["path"] == "a.txt" and shown["text"].endswith("x…")
