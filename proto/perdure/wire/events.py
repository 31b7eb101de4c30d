"""Events and deltas as protobuf."""

from collections.abc import Callable

from perdure.kernel import Delta, StoredEvent
from perdure.v1 import events_pb2
from perdure.wire.convert import UnknownKindError, reader, to_proto, writer

_write_event: Callable[[StoredEvent], events_pb2.Event] = writer(events_pb2.Event)
_read_event: Callable[[events_pb2.Event], StoredEvent] = reader(events_pb2.Event.DESCRIPTOR, StoredEvent)
_read_delta: Callable[[events_pb2.Delta], Delta] = reader(events_pb2.Delta.DESCRIPTOR, Delta)


def encode_event(event: StoredEvent) -> bytes:
    """The bytes that the log stores and that viewers receive: an encoded `perdure.v1.Event`."""
    return _write_event(event).SerializeToString()


def decode_event(data: bytes) -> StoredEvent:
    """The inverse of `encode_event`. An event from a newer version becomes an `UnknownEvent`."""
    return _read_event(events_pb2.Event.FromString(data))


def event_to_proto(event: StoredEvent) -> events_pb2.Event:
    """The event as a message. An `UnknownEvent` gives back the message that it was read from."""
    return _write_event(event)


def event_from_proto(message: events_pb2.Event) -> StoredEvent:
    """The event in a message. One with a kind or a block from a newer version is an `UnknownEvent`."""
    return _read_event(message)


def delta_to_proto(delta: Delta) -> events_pb2.Delta:
    """The delta as a message."""
    return to_proto(delta, events_pb2.Delta)


def delta_from_proto(message: events_pb2.Delta) -> Delta | None:
    """The delta in a message, or `None` for a kind from a newer version, which is safe to skip."""
    try:
        return _read_delta(message)
    except UnknownKindError:
        return None
