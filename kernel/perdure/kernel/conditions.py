"""The conditions that a policy's rule can put on one field of a call's input."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import translate
from itertools import product
from typing import Any, TypeAlias

Condition: TypeAlias = Callable[[Any], bool | None]
"""Tests a value. `None` means that it has the wrong type, which `not` does not turn into a match."""

_COMPARISONS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
_OPERATORS = ("regex", "glob", "starts_with", "contains", "equals", "in", *_COMPARISONS, "not")


def compile_condition(operators: object, path: str) -> Condition:
    """Make the test that all of `operators` hold for the field at `path`, or raise `ValueError`."""
    if not isinstance(operators, Mapping) or not operators:
        raise ValueError(f"{path!r} needs a condition such as {{'equals': ...}}, not {operators!r}")
    tests = [_compile_operator(name, operand, path) for name, operand in operators.items()]

    def all_hold(value: object) -> bool | None:
        results = [test(value) for test in tests]
        return None if None in results else all(results)

    return tests[0] if len(tests) == 1 else all_hold


def compile_globs(globs: Iterable[str]) -> re.Pattern[str]:
    """Make a pattern that matches any of `globs` whole. A `**/` also matches no folder at all."""
    patterns = []
    for glob in globs:
        first, *rest = glob.split("**/")
        for parts in product(*[(part, "*/" + part) for part in rest]):
            patterns.append(translate(first + "".join(parts)))
    return re.compile("|".join(patterns))


def same_json(left: Any, right: Any) -> bool:
    """Compare as JSON does: 1 equals 1.0, but not `true`."""
    if _kind(left) is not _kind(right):
        return False
    if isinstance(left, Mapping):
        return left.keys() == right.keys() and all(same_json(left[key], right[key]) for key in left)
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(same_json, left, right))
    return bool(left == right)


def _compile_operator(name: str, operand: Any, path: str) -> Condition:
    def require(holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{name!r} on {path!r} needs {expected}, not {operand!r}")

    match name:
        case "regex":
            require(isinstance(operand, str | re.Pattern), "text")
            try:
                return _on_text(re.compile(operand).search)
            except re.error as error:
                raise ValueError(f"the regex {operand!r} on {path!r} is invalid: {error}") from None
        case "glob":
            require(isinstance(operand, str), "text")
            return _on_text(compile_globs([operand]).match)
        case "starts_with":
            require(isinstance(operand, str), "text")
            return _on_text(lambda text: text.startswith(operand))
        case "contains":
            require(_kind(operand) is not None, "a JSON value")
            return lambda value: _contains(value, operand)
        case "equals":
            require(_kind(operand) is not None, "a JSON value")
            return _one_of([operand])
        case "in":
            is_list = isinstance(operand, list | tuple | set | frozenset)
            require(is_list and None not in map(_kind, operand), "a list of JSON values")
            return _one_of(list(operand))
        case "gt" | "gte" | "lt" | "lte":
            require(_kind(operand) is float and abs(operand) < math.inf, "a number")
            compare = _COMPARISONS[name]
            return lambda value: bool(compare(value, operand)) if _kind(value) is float else None
        case "not":
            inner = compile_condition(operand, path)
            return lambda value: None if (result := inner(value)) is None else not result
    raise ValueError(f"unknown operator {name!r} on {path!r} (the operators are {', '.join(_OPERATORS)})")


def _on_text(test: Callable[[str], object]) -> Condition:
    return lambda value: bool(test(value)) if isinstance(value, str) else None


def _one_of(options: list[object]) -> Condition:
    kinds = {_kind(option) for option in options}

    def test(value: object) -> bool | None:
        if options and _kind(value) not in kinds:
            return None
        return any(same_json(value, option) for option in options)

    return test


def _contains(value: object, part: object) -> bool | None:
    if isinstance(value, list):
        return any(same_json(item, part) for item in value)
    return part in value if isinstance(value, str) and isinstance(part, str) else None


def _kind(value: object) -> type | None:
    """The JSON type of `value`, with `float` for any number, or `None` if it has none."""
    match value:
        case None | bool():
            return type(value)
        case int() | float():
            return float
        case str():
            return str
        case list() | tuple():
            return list
        case Mapping():
            return dict
    return None
