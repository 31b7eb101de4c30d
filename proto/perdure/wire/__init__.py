"""The kernel's types as protobuf, the wire and storage format, and as JSON for people and scripts."""

from perdure.wire.convert import UnknownKindError, from_proto, to_proto
from perdure.wire.events import (
    decode_event,
    delta_from_proto,
    delta_to_proto,
    encode_event,
    event_from_proto,
    event_to_proto,
)
from perdure.wire.json_form import event_from_json, event_to_json
from perdure.wire.preview import abridge

__all__ = [
    "UnknownKindError",
    "abridge",
    "decode_event",
    "delta_from_proto",
    "delta_to_proto",
    "encode_event",
    "event_from_json",
    "event_from_proto",
    "event_to_json",
    "event_to_proto",
    "from_proto",
    "to_proto",
]
