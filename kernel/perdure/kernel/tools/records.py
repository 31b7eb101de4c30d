"""Between the values that pydantic has parsed and their JSON, without running a validator again.

They are read from the values, not dumped: a serializer may hide, rename or rewrite what the tool gets.
"""

import copy
import dataclasses
import math
import operator
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from weakref import WeakKeyDictionary

import pydantic
from pydantic_core import to_jsonable_python

from perdure.kernel.tools.arguments import normal_path, same_but_for_spelling
from perdure.kernel.types.redaction import MASK
from perdure.kernel.types.text import dump_json, same_json

_MISSING: Any = object()  # Nothing was sent for this value: it is a default.
_UNTRACED: Any = object()  # It comes from what was sent, but validation has moved it.
_PLAIN = frozenset({str, int, float, bool, type(None)})
_SEQUENCES = (list, tuple, deque)
_SETS = (set, frozenset)
_DIGITS_MAX = 100
# Weak, so that a reload frees the classes.
_known_fields: WeakKeyDictionary[type, list[tuple[str, list[str]]]] = WeakKeyDictionary()


def is_record(hint: Any) -> bool:
    return isinstance(hint, type) and (dataclasses.is_dataclass(hint) or issubclass(hint, pydantic.BaseModel))


def keys_read_by(record: Any) -> set[str] | None:
    """The keys that a model or dataclass takes, or `None` if it has its own word on others."""
    config = getattr(record, "model_config", None) or getattr(record, "__pydantic_config__", {})
    if config.get("extra") or issubclass(record, pydantic.RootModel):
        return None
    by_name = config.get("populate_by_name") or config.get("validate_by_name")
    return {key for name, keys in _fields(record) for key in ([*keys, name] if by_name else keys)}


def json_of(parsed: Any, sent: Any = _MISSING) -> Any:
    """A parsed value as JSON, with each field under its name in the schema and each path in normal form.

    An object that has no JSON form, such as one that a validator looked up, stands as it was `sent`.
    """
    if type(parsed) in _PLAIN:
        return parsed
    match parsed:
        case Enum():
            return json_of(parsed.value, sent)
        case pydantic.RootModel():
            return json_of(parsed.root, sent)
        case pydantic.Secret() | pydantic.SecretStr() | pydantic.SecretBytes():
            return _secret_json(parsed.get_secret_value(), sent)
        case Decimal():
            return _exact_number(parsed)
        case timedelta() if isinstance(sent, int | float):
            return parsed.total_seconds()
        case PurePath():
            return normal_path(parsed.as_posix())
        case Mapping():
            return {_key(key): json_of(item, _part(sent, _key(key))) for key, item in parsed.items()}
    if isinstance(parsed, _SEQUENCES):
        return [json_of(item, _part(sent, index)) for index, item in enumerate(parsed)]
    if isinstance(parsed, _SETS):
        return sorted((json_of(item, _part(sent)) for item in parsed), key=dump_json)  # In any process.
    if is_record(type(parsed)):
        try:
            return dict(_record_json(parsed, sent))
        except RecursionError:  # It was looked up, and refers back to itself.
            if not isinstance(sent, str | int):
                raise
            return sent
    opaque = f"<{type(parsed).__name__}>" if sent in (_MISSING, _UNTRACED) else sent
    if isinstance(parsed, Iterator):  # Reading it would use it up.
        return opaque
    try:
        return to_jsonable_python(parsed)
    except ValueError:
        return opaque


def with_json(parsed: Any, wanted: Any, sent: Any = _MISSING) -> Any:
    """`parsed`, changed where its JSON is not `wanted`, as far as each part can keep its type.

    A part may be an object that every call shares, so none is changed in place, or copied without need.
    """
    if type(parsed) in _PLAIN:
        return wanted if type(wanted) is type(parsed) and wanted != parsed else parsed
    if isinstance(parsed, PurePath) and isinstance(wanted, str):
        return parsed if parsed.as_posix() == wanted else type(parsed)(wanted)
    if isinstance(parsed, pydantic.RootModel):
        return _with_fields(parsed, {"root": with_json(parsed.root, wanted, sent)})
    if is_record(type(parsed)) and isinstance(wanted, dict):
        fields = [(name, keys) for name, keys in _fields(type(parsed)) if hasattr(parsed, name)]
        return _with_fields(
            parsed,
            {
                name: with_json(getattr(parsed, name), wanted[keys[0]], _sent_for(parsed, name, keys, sent))
                for name, keys in fields
                if keys[0] in wanted
            },
        )
    if type(parsed) is dict and isinstance(wanted, dict):
        entries = {
            key: with_json(item, wanted[name], _part(sent, name)) if (name := _key(key)) in wanted else item
            for key, item in parsed.items()
        }
        return parsed if all(map(operator.is_, entries.values(), parsed.values())) else entries
    if type(parsed) in (*_SEQUENCES, *_SETS) and isinstance(wanted, list) and len(wanted) == len(parsed):
        items = sorted(parsed, key=lambda it: dump_json(json_of(it))) if isinstance(parsed, _SETS) else parsed
        sent = _part(sent) if isinstance(parsed, _SETS) else sent
        changed = [with_json(item, wanted[at], _part(sent, at)) for at, item in enumerate(items)]
        return parsed if all(map(operator.is_, changed, items)) else type(parsed)(changed)
    if same_json(json_of(parsed, sent), wanted):
        return parsed
    try:
        return pydantic.TypeAdapter(type(parsed)).validate_json(dump_json(wanted))
    except (ValueError, pydantic.PydanticUserError):
        return parsed


def differences(record: Any, written: dict[str, Any]) -> list[str]:
    """The keys at which a record is not what `written` spells, as `"10.50"` spells a `Decimal`."""
    shown = json_of(record, written)
    values = {keys[0]: getattr(record, name, None) for name, keys in _fields(type(record))}
    return [
        key
        for key, item in shown.items()
        if not same_json(item, written.get(key)) and not _spells(written.get(key), values.get(key, item))
    ]


def _spells(written: Any, parsed: Any) -> bool:
    if is_record(type(parsed)) and not isinstance(parsed, pydantic.RootModel):
        return isinstance(written, dict) and not differences(parsed, written)
    if isinstance(parsed, _SEQUENCES) and isinstance(written, list):
        return len(written) == len(parsed) and all(map(_spells, written, parsed))
    try:
        read = pydantic.TypeAdapter(type(parsed)).validate_json(dump_json(written))
    except (ValueError, pydantic.PydanticUserError):
        return False
    return same_json(json_of(read, written), json_of(parsed, written))


def _secret_json(secret: Any, sent: Any) -> Any:
    """A default secret, or one that a validator looked up, is the tool's own and stays private."""
    if sent is _MISSING:
        return MASK
    value = json_of(secret, sent)
    return value if sent is _UNTRACED or same_but_for_spelling(sent, value) else sent


def _record_json(record: Any, sent: Any) -> Iterator[tuple[str, Any]]:
    for name, keys in _fields(type(record)):
        given = _sent_for(record, name, keys, sent)
        if not _is_init_var(type(record), name) and hasattr(record, name):
            yield keys[0], json_of(getattr(record, name), given)
        elif given not in (_MISSING, _UNTRACED):
            yield keys[0], given
    taken = {keys[0] for _, keys in _fields(type(record))}
    for key, item in (getattr(record, "__pydantic_extra__", None) or {}).items():
        if key not in taken:
            yield key, json_of(item, _part(sent, key))


def _with_fields(record: Any, values: dict[str, Any]) -> Any:
    changes = {name: value for name, value in values.items() if value is not getattr(record, name)}
    changed = copy.copy(record) if changes else record
    for name, value in changes.items():
        object.__setattr__(changed, name, value)
    return changed


def _exact_number(value: Decimal) -> int | float | str:
    """Text where a JSON number would round it, so that no limit is passed by a digit too far out to see."""
    if not value.is_finite() or abs(value.adjusted()) > _DIGITS_MAX:
        return str(value)
    if value == value.to_integral_value():
        return int(value)
    number = float(value)
    return number if math.isfinite(number) and Decimal(repr(number)) == value else str(value)


def _key(key: object) -> str:
    name = json_of(key)
    return name if isinstance(name, str) else dump_json(name)


def _part(sent: Any, *steps: str | int) -> Any:
    for step in steps:
        if isinstance(sent, dict) and step in sent:
            return sent[step]
        if isinstance(sent, list) and isinstance(step, int) and step < len(sent):
            return sent[step]
    return _MISSING if sent is _MISSING else _UNTRACED


def _sent_for(record: Any, name: str, keys: list[str], sent: Any) -> Any:
    given = _part(sent, *keys, name)
    return _MISSING if given is _UNTRACED and name not in getattr(record, "model_fields_set", ()) else given


def _is_init_var(record: Any, name: str) -> bool:
    return dataclasses.is_dataclass(record) and all(name != it.name for it in dataclasses.fields(record))


def _fields(record: Any) -> list[tuple[str, list[str]]]:
    """Each field's name, and its keys in JSON, of which the schema has the first."""
    if record not in _known_fields:
        _known_fields[record] = _read_fields(record)
    return _known_fields[record]


def _read_fields(record: Any) -> list[tuple[str, list[str]]]:
    described = getattr(record, "model_fields", None) or getattr(record, "__pydantic_fields__", {})
    if not described:
        return [(name, [name]) for name in getattr(record, "__dataclass_fields__", ())]
    fields = []
    for name, field in described.items():
        alias = field.validation_alias or name
        choices = alias.choices if isinstance(alias, pydantic.AliasChoices) else [alias]
        paths = [it.path if isinstance(it, pydantic.AliasPath) else [it] for it in choices]
        whole = [str(path[0]) for path in paths if len(path) == 1] or [name]
        fields.append((name, [*whole, *(str(path[0]) for path in paths if len(path) > 1)]))
    return fields
