"""Frozen dataclasses that are quick to make, for the few dozen that each step makes."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

_T = TypeVar("_T")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(cls: type[_T]) -> type[_T]:
    """`@dataclass(frozen=True, slots=True)`, at half the cost of making or pickling an instance."""
    made: Any = dataclasses.dataclass(frozen=True, slots=True)(cls)
    fields = dataclasses.fields(made)
    if any(not field.init or field.default_factory is not dataclasses.MISSING for field in fields):
        raise TypeError(f"{cls.__name__}: each field must be a plain argument")
    # The usual `__init__` looks each slot up by name, through `object.__setattr__`. These hold the slots.
    scope = {f"set_{field.name}": getattr(made, field.name).__set__ for field in fields}
    sets = [f"set_{field.name}(self, {field.name})" for field in fields]
    in_order = [field.name for field in fields if not field.kw_only]
    by_name = [field.name for field in fields if field.kw_only]
    parameters = ", ".join(["self", *in_order, *(["*", *by_name] if by_name else [])])
    after = ["self.__post_init__()"] if hasattr(made, "__post_init__") else []
    init = _function(f"{cls.__name__}.__init__", parameters, sets + after, scope)
    for kept in ("__defaults__", "__kwdefaults__", "__annotations__", "__module__"):
        setattr(init, kept, getattr(made.__init__, kept))
    made.__init__ = init
    names = ", ".join(field.name for field in fields)
    values = ", ".join(f"self.{field.name}" for field in fields)
    made.__setstate__ = _function("__setstate__", "self, state", [f"[{names}] = state", *sets], scope)
    made.__getstate__ = _function("__getstate__", "self", [f"return [{values}]"], scope)
    result: type[_T] = made
    return result


def _function(name: str, parameters: str, lines: list[str], scope: dict[str, Any]) -> Callable[..., Any]:
    exec(compile("\n    ".join([f"def function({parameters}):", *lines]), f"<{name}>", "exec"), scope)
    function: Callable[..., Any] = scope.pop("function")
    function.__qualname__ = name
    return function
