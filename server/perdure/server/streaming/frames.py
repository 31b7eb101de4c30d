"""Stream frames, put together from bytes, so that a stored event is never encoded a second time."""

import functools
from collections.abc import Iterable

from perdure.kernel import Delta
from perdure.v1 import runs_pb2
from perdure.wire import delta_to_proto

_Frame = runs_pb2.Frame


def field(number: int, payload: bytes) -> bytes:
    """One length-delimited protobuf field. A message is its fields, joined."""
    return _header(number, len(payload)) + payload


@functools.lru_cache(maxsize=4096)
def _header(number: int, size: int) -> bytes:
    header = bytearray([number << 3 | 2])
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    header.append(size)
    return bytes(header)


def events_part(rows: Iterable[bytes]) -> bytes:
    return b"".join([field(_Frame.EVENTS_FIELD_NUMBER, row) for row in rows])


def delta_part(delta: Delta) -> bytes:
    return field(_Frame.DELTA_FIELD_NUMBER, delta_to_proto(delta).SerializeToString())


def nested_part(nested: runs_pb2.NestedRequests) -> bytes:
    return field(_Frame.NESTED_FIELD_NUMBER, nested.SerializeToString())


def session_part(session: str) -> bytes:
    return field(_Frame.SESSION_FIELD_NUMBER, session.encode())


def response(frame: bytes) -> bytes:
    """A RunResponse, WatchResponse or ConverseResponse: each has its frame as field 1."""
    return _header(1, len(frame)) + frame
