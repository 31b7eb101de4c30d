"""Previews of events that are too large to stream."""

import dataclasses
from typing import Any

from perdure.kernel import StoredEvent
from perdure.kernel.internal import dump_json, parse_object, shorten
from perdure.wire.events import encode_event

PREVIEW_BYTES_MAX = 64 * 1024

# Characters per text and items per list, tried in turn. The last still leaves ids whole.
_CUTS = ((8192, 256), (2048, 32), (512, 8), (512, 1))


def abridge(event: StoredEvent) -> StoredEvent:
    """A preview of at most `PREVIEW_BYTES_MAX`, with `full_bytes` set to the size of the whole event.

    Long text and lists are cut short and bytes are left out. Arguments remain a JSON object.
    """
    marked = dataclasses.replace(event, full_bytes=event.full_bytes or len(encode_event(event)))
    for chars_max, items_max in _CUTS:
        preview: StoredEvent = _cut(marked, chars_max, items_max)
        if len(encode_event(preview)) <= PREVIEW_BYTES_MAX:
            break
    return preview


def _cut(value: Any, chars_max: int, items_max: int) -> Any:
    if isinstance(value, str):
        return shorten(value, chars_max)
    if isinstance(value, bytes):
        return b""
    if isinstance(value, tuple | list):
        return tuple([_cut(item, chars_max, items_max) for item in value[:items_max]])
    if isinstance(value, dict):
        kept = list(value.items())[:items_max]
        return {shorten(key, chars_max): _cut(item, chars_max, items_max) for key, item in kept}
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    changes = {}
    for field in dataclasses.fields(value):
        cut = _cut_object if field.name in ("arguments", "parameters") else _cut
        changes[field.name] = cut(getattr(value, field.name), chars_max, items_max)
    return dataclasses.replace(value, **changes)


def _cut_object(text: str, chars_max: int, items_max: int) -> str:
    if len(text) <= chars_max:
        return text
    try:
        return dump_json(_cut(parse_object(text), chars_max, items_max))
    except ValueError:
        return shorten(text, chars_max)
