"""Which events many sessions are likely to have in common: the files that they start from."""

from dataclasses import replace

from perdure.kernel import StoredEvent, WorkspaceChanged
from perdure.v1 import events_pb2
from perdure.wire import abridge, to_proto

SHARED_BYTES_MIN = 16 * 1024
_PREVIEW_FILES = 8


def split_shared(event: StoredEvent, whole: bytes) -> tuple[StoredEvent, tuple[int, int]] | None:
    """A preview of such an event, and where `whole` is cut: after its time, and before its files."""
    if len(whole) < SHARED_BYTES_MIN or not (isinstance(event, WorkspaceChanged) and event.baseline):
        return None
    files = to_proto(replace(event, command_id="", by=""), events_pb2.Event).workspace_changed
    header = events_pb2.Event(seq=event.seq, time=event.time).SerializeToString()
    if not (whole.startswith(header) and whole.endswith(common := files.SerializeToString())):
        return None
    preview = replace(event, changes=event.changes[:_PREVIEW_FILES], git=(), full_bytes=len(whole))
    return abridge(preview), (len(header), len(whole) - len(common))
