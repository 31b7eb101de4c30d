"""Events as JSON objects, for the command line and eval artifacts."""

import base64
import dataclasses
import typing
from collections.abc import Mapping
from typing import Any

from perdure.kernel import AgentEvent, StoredEvent
from perdure.kernel.internal import clean_text
from perdure.wire.hints import allows_none, choices, field_hints, tag_of


def event_to_json(event: AgentEvent) -> dict[str, Any]:
    """The event's fields beside its `seq` and `type`. Blocks have a `type` too, and bytes are base64."""
    fields: dict[str, Any] = _dump(event)
    return {"seq": fields["seq"], **fields} if "seq" in fields else fields


def event_from_json(fields: Mapping[str, Any]) -> StoredEvent:
    """The stored event that `event_to_json` wrote. Extra keys are ignored; bad ones raise `ValueError`."""
    event: StoredEvent = _load(fields, StoredEvent, "event")
    return event


def _dump(value: Any) -> Any:
    if isinstance(value, str):
        return clean_text(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, tuple | list):
        return [_dump(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    fields = {field.name: _dump(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return {"type": tag, **fields} if (tag := tag_of(value)) else fields


def _load(value: Any, hint: Any, path: str) -> Any:
    if value is None and allows_none(hint):
        return None
    classes = choices(hint)
    first = classes[0]
    if dataclasses.is_dataclass(first):
        return _load_dataclass(_expect(value, Mapping, "an object", path), classes, path)
    if typing.get_origin(first) is tuple:
        items = enumerate(_expect(value, list, "a list", path))
        return tuple([_load(item, typing.get_args(first)[0], f"{path}[{index}]") for index, item in items])
    if first is bytes:
        try:
            return base64.b64decode(_expect(value, str, "base64 text", path), validate=True)
        except ValueError:
            raise ValueError(f"{path} should be base64 text") from None
    if first is bool:
        return _expect(value, bool, "true or false", path)
    if first is int:
        return _expect(value, int, "a whole number", path)
    if first is float:
        return float(_expect(value, int | float, "a number", path))
    return _expect(value, str, "text", path)


def _load_dataclass(fields: Mapping[str, Any], classes: tuple[type, ...], path: str) -> Any:
    cls = next((cls for cls in classes if len(classes) == 1 or tag_of(cls) == fields.get("type")), None)
    if cls is None:
        raise ValueError(f"{path} has the type {fields.get('type')!r}, which this version does not know")
    for field in dataclasses.fields(cls):
        if field.name not in fields and field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{path} lacks {field.name!r}")
    hints = {name: hint for name, hint in field_hints(cls).items() if name in fields}
    return cls(**{name: _load(fields[name], hint, f"{path}.{name}") for name, hint in hints.items()})


def _expect(value: Any, kind: Any, wanted: str, path: str) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{path} should be {wanted}, not {type(value).__name__}")
    return value
