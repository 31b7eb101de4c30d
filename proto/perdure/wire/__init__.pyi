"""Every name that `perdure.wire` exports."""

from .convert import UnknownKindError as UnknownKindError, from_proto as from_proto, to_proto as to_proto
from .events import (
    decode_event as decode_event,
    delta_from_proto as delta_from_proto,
    delta_to_proto as delta_to_proto,
    encode_event as encode_event,
    event_from_proto as event_from_proto,
    event_to_proto as event_to_proto,
)
from .json_form import event_from_json as event_from_json, event_to_json as event_to_json
from .preview import abridge as abridge
