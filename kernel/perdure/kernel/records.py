"""Arguments that pydantic has parsed, back in the shape of their JSON.

They are read from the values, not dumped: a serializer may hide, rename or rewrite what the tool gets.
"""

import dataclasses
from collections.abc import Iterator
from decimal import Decimal
from enum import Enum
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, RootModel

_MISSING: Any = object()


def is_record(hint: Any) -> bool:
    return isinstance(hint, type) and (dataclasses.is_dataclass(hint) or issubclass(hint, BaseModel))


def keys_read_by(record: Any) -> set[str] | None:
    """The keys that a model or dataclass takes, or `None` if it has its own word on others."""
    config = getattr(record, "model_config", None) or getattr(record, "__pydantic_config__", {})
    if config.get("extra") or issubclass(record, RootModel):
        return None
    by_name = config.get("populate_by_name") or config.get("validate_by_name")
    return {key for name, keys in _fields(record) for key in ([*keys, name] if by_name else keys)}


def as_parsed(parsed: Any, given: Any) -> Any:
    """`given`, with what validation made of its text and numbers, and with the fields that it left out."""
    if isinstance(parsed, Enum):
        parsed = parsed.value
    if isinstance(parsed, RootModel):
        return as_parsed(parsed.root, given)
    absent = given is _MISSING
    if isinstance(parsed, str):
        return parsed if absent or isinstance(given, str) else given
    if isinstance(parsed, int | float):
        return given if isinstance(given, dict | list) else parsed
    if isinstance(parsed, list | tuple | set | frozenset) and (absent or isinstance(given, list)):
        in_step = not absent and isinstance(parsed, list | tuple) and len(given) == len(parsed)
        items = list(map(as_parsed, parsed, given if in_step else [_MISSING] * len(parsed)))
        return given if any(item is _MISSING for item in items) else items
    if absent or isinstance(given, dict):
        if isinstance(parsed, dict):
            return _object([([key], item) for key, item in parsed.items() if isinstance(key, str)], given)
        if is_record(type(parsed)):
            fields = _fields(type(parsed))
            return _object([([*keys, name], getattr(parsed, name, None)) for name, keys in fields], given)
    return str(parsed) if absent and isinstance(parsed, Decimal) else given


def _object(fields: list[tuple[list[str], Any]], given: Any) -> dict[str, Any]:
    found = {} if given is _MISSING else dict(given)
    for keys, parsed in fields:
        value = as_parsed(parsed, next((found[key] for key in keys if key in found), _MISSING))
        if value is not _MISSING:
            found[keys[0]] = value
    return found


def _fields(record: Any) -> Iterator[tuple[str, list[str]]]:
    """Each field's name, and its keys in JSON, of which the schema has the first."""
    described = getattr(record, "model_fields", None) or getattr(record, "__pydantic_fields__", {})
    for name, field in described.items():
        alias = field.validation_alias or name
        choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
        yield name, [str(it.path[0]) if isinstance(it, AliasPath) else it for it in choices]
    if not described and dataclasses.is_dataclass(record):
        yield from ((field.name, [field.name]) for field in dataclasses.fields(record))
