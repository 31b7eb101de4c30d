"""Reading the type annotations of dataclasses."""

import dataclasses
import functools
import types
import typing
from typing import Any


@functools.cache
def field_hints(cls: type) -> dict[str, Any]:
    """The annotation of each field that the constructor takes."""
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


def choices(hint: Any) -> tuple[Any, ...]:
    """The members of a union other than `None`, or the hint alone if it is no union."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return tuple(member for member in typing.get_args(hint) if member is not types.NoneType)
    return (hint,)


def allows_none(hint: Any) -> bool:
    return types.NoneType in typing.get_args(hint)


def tag_of(cls: Any) -> str:
    """The `type` tag of a union's member, or "" if it has none."""
    tag = getattr(cls, "type", "")
    return tag if isinstance(tag, str) else ""
