"""The conditions that a policy's rule can put on one field of a call's input."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import translate
from itertools import product
from typing import Any, TypeAlias

from perdure.kernel.permissions.session_values import is_value_path, session_value
from perdure.kernel.types.text import json_type, same_json

Condition: TypeAlias = Callable[[Any], list[bool | None]]
"""Tests a value, or each item of a list. `None` is the result for one that cannot be compared."""

_Test: TypeAlias = Callable[[Any, Any], bool | None]  # Takes an item, and the value that it is part of.

_COMPARISONS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
_OPERATORS = (
    "regex",
    "glob",
    "starts_with",
    "contains",
    "equals",
    "in",
    "same_as",
    "among",
    *_COMPARISONS,
    "not",
)


def compile_condition(operators: Any, path: str) -> Condition:
    """Make the test that all of `operators` hold for the field at `path`, or raise `ValueError`."""
    test = _compile_all(operators, path, negated=False)
    if _tests_whole_lists(operators):
        return lambda value: [test(value, value)]
    return lambda value: [test(item, value) for item in _items(value)]


def compile_globs(globs: Iterable[str]) -> re.Pattern[str]:
    """Make a pattern that matches any of `globs` whole. A `**/` also matches no folder at all."""
    patterns = []
    for glob in globs:
        first, *rest = glob.split("**/")
        for parts in product(*[(part, "*/" + part) for part in rest]):
            patterns.append(translate(first + "".join(parts)))
    return re.compile("|".join(patterns))


def _compile_all(operators: object, path: str, negated: bool) -> _Test:
    if not isinstance(operators, Mapping) or not operators:
        raise ValueError(f"{path!r} needs a condition such as {{'equals': ...}}, not {operators!r}")
    tests = [_compile_operator(name, operand, path, negated) for name, operand in operators.items()]

    def all_hold(item: object, whole: object) -> bool | None:
        results = [test(item, whole) for test in tests]
        return False if False in results else None if None in results else True

    return tests[0] if len(tests) == 1 else all_hold


def _compile_operator(name: str, operand: Any, path: str, negated: bool) -> _Test:
    def require(holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{name!r} on {path!r} needs {expected}, not {operand!r}")

    def otherwise(value: object) -> bool | None:
        """Null is not over 500, but neither is it known to be "not over 500"."""
        return False if value is None and not negated else None

    def on(kind: type, test: Callable[[Any], object]) -> _Test:
        return lambda item, _: bool(test(item)) if json_type(item) is kind else otherwise(item)

    match name:
        case "regex":
            require(isinstance(operand, str | re.Pattern), "text")
            try:
                return on(str, re.compile(operand).search)
            except re.error as error:
                raise ValueError(f"the regex {operand!r} on {path!r} is invalid: {error}") from None
        case "glob":
            require(isinstance(operand, str), "text")
            return on(str, compile_globs([operand]).match)
        case "starts_with":
            require(isinstance(operand, str), "text")
            return on(str, lambda text: text.startswith(operand))
        case "contains":
            require(json_type(operand) is not None, "a JSON value")
            return lambda _, whole: otherwise(whole) if whole is None else _contains(whole, operand, negated)
        case "equals":
            require(json_type(operand) is not None, "a JSON value")
            return _one_of([operand], otherwise)
        case "in":
            is_list = isinstance(operand, list | tuple | set | frozenset)
            require(is_list and None not in map(json_type, operand), "a list of JSON values")
            return _one_of(list(operand), otherwise)
        case "same_as" | "among":
            require(is_value_path(operand), "user.id, user.issuer, user.groups or context.KEY")

            def in_session(item: object, whole: object) -> bool | None:
                value = session_value(operand)
                options = value if name == "among" else [value]
                # With no such value nothing is known, so a rule that denies or asks applies.
                if value is None or not isinstance(options, list):
                    return None
                return _one_of(options, otherwise)(item, whole)

            return in_session
        case "gt" | "gte" | "lt" | "lte":
            require(json_type(operand) is float and abs(operand) < math.inf, "a number")
            compare = _COMPARISONS[name]
            return on(float, lambda number: compare(number, operand))
        case "not":
            inner = _compile_all(operand, path, negated=True)
            return lambda item, whole: None if (result := inner(item, whole)) is None else not result
    raise ValueError(f"unknown operator {name!r} on {path!r} (the operators are {', '.join(_OPERATORS)})")


def _one_of(options: list[object], otherwise: Callable[[object], bool | None]) -> _Test:
    kinds = {json_type(option) for option in options if option is not None}

    def test(item: object, whole: object) -> bool | None:
        value = whole if list in kinds else item
        if any(same_json(value, option) for option in options):
            return True
        return False if not kinds or json_type(value) in kinds else otherwise(value)

    return test


def _contains(value: object, part: object, negated: bool) -> bool | None:
    if not isinstance(value, list):
        return part in value if isinstance(value, str) and isinstance(part, str) else None
    if any(same_json(item, part) for item in value):
        return True
    # The rule may be about the list's items or about their text. Where that matters, it is in doubt.
    inside = [_contains(item, part, negated) for item in value if isinstance(item, str | list)]
    if inside and len(inside) == len(value) and all(inside) and not negated:
        return True
    return False if all(found is False for found in inside) else None


def _tests_whole_lists(operators: Mapping[str, Any]) -> bool:
    return all(
        name == "contains"
        or (name == "equals" and json_type(operand) is list)
        or (name == "in" and list in map(json_type, operand))
        or (name == "not" and _tests_whole_lists(operand))
        for name, operand in operators.items()
    )


def _items(value: object) -> Iterator[object]:
    if isinstance(value, list):
        for item in value:
            yield from _items(item)
    else:
        yield value
