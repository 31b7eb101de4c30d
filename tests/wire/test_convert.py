"""The converter on messages other than events, as the API has them."""

from dataclasses import dataclass, field

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from perdure.kernel import events as e
from perdure.kernel.types.messages import Usage
from perdure.v1 import events_pb2
from perdure.wire import UnknownKindError, encode_event, from_proto, to_proto

SCHEMA = """
name: "convert_test.proto" package: "test" syntax: "proto3" dependency: "perdure/v1/events.proto"
message_type {
  name: "Page"
  field { name: "events" number: 1 label: LABEL_REPEATED type_name: ".perdure.v1.Event" }
  field { name: "usage" number: 2 type_name: ".perdure.v1.Usage" }
  field { name: "limit" number: 3 type: TYPE_UINT32 oneof_index: 1 proto3_optional: true }
  field { name: "labels" number: 4 label: LABEL_REPEATED type_name: ".test.Page.LabelsEntry" }
  field { name: "rest" number: 5 type_name: ".test.Page" }
  field { name: "approval" number: 6 type_name: ".perdure.v1.ApprovalRequest" oneof_index: 0 }
  field { name: "question" number: 7 type_name: ".perdure.v1.InputRequest" oneof_index: 0 }
  oneof_decl { name: "request" }
  oneof_decl { name: "_limit" }
  nested_type {
    name: "LabelsEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_STRING }
  }
}
"""
_pool = descriptor_pool.Default()
_pool.Add(text_format.Parse(SCHEMA, descriptor_pb2.FileDescriptorProto()))
PageMessage = message_factory.GetMessageClass(_pool.FindMessageTypeByName("test.Page"))


@dataclass
class Page:
    events: tuple[e.StoredEvent, ...] = ()
    usage: Usage | None = None
    limit: int | None = None
    labels: dict[str, str] = field(default_factory=dict)
    rest: "Page | None" = None
    request: e.Request | None = None


Page.__annotations__["rest"] = Page | None  # Test modules are not importable by name.


@pytest.mark.parametrize(
    "page",
    [
        Page(),
        Page(usage=Usage(), limit=0, rest=Page()),
        Page((e.TurnEnd(1, seq=4), e.ParentNotified(seq=5)), labels={"a": "b"}, rest=Page(limit=3)),
        Page(request=e.InputRequest("s.1", "Which?")),
        Page(request=e.ApprovalRequest("s.1", "c1", "refund", "{}")),
    ],
)
def test_nested_events_optionals_maps_and_unions_survive(page):
    assert from_proto(PageMessage.FromString(to_proto(page, PageMessage).SerializeToString()), Page) == page


def test_stored_bytes_can_stand_in_for_an_event():
    event = e.TurnEnd(1, seq=4)
    assert from_proto(to_proto(Page((encode_event(event),)), PageMessage), Page).events == (event,)


def test_an_event_of_another_kind_than_asked_for_is_refused():
    with pytest.raises(UnknownKindError):
        from_proto(to_proto(e.TurnEnd(1), events_pb2.Event), e.Request)
