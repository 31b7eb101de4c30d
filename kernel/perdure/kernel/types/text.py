"""The one encoding rule for text and JSON that enter the log.

A lone surrogate becomes U+FFFD, NUL is kept, and NaN and the infinities become the strings
"NaN", "Infinity" and "-Infinity". JSON travels as text, so big integers and key order survive.
"""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

JSON_DEPTH_MAX = 64


def clean_text(text: str) -> str:
    """Return `text` with each lone surrogate replaced, so that it can be written as UTF-8."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text  # And not a copy, which for a large result would double the time and the memory.


def dump_json(value: object) -> str:
    """Write any Python value as compact JSON. What JSON cannot hold is written as its `str`."""
    try:
        return _to_json(value)
    except ValueError:  # Lone surrogates, or bytes that are not UTF-8.
        return _to_json(_cleaned(value, depth=0))


def parse_object(text: str) -> dict[str, Any]:
    """Parse a strict JSON object, such as a call's arguments. Raise `ValueError` with the cause."""
    if not isinstance(value := parse_json(text), dict):
        raise ValueError(f"expected a JSON object, got {type(value).__name__}")
    return value


def parse_json(text: str) -> Any:
    try:
        value = _from_json(text)
    except RecursionError:
        raise _too_deep() from None
    is_plain = "\\u" not in text and text.count("{") + text.count("[") <= JSON_DEPTH_MAX
    return value if is_plain else _cleaned(value, depth=0)


def shorten(text: str, chars_max: int) -> str:
    """Cut `text` to at most `chars_max` characters, ending in an ellipsis if it was longer."""
    return text if len(text) <= chars_max else text[: chars_max - 1] + "…"


def _to_json(value: object) -> str:
    return _json_writer()(value, inf_nan_mode="strings", fallback=str).decode()


@functools.cache
def _json_writer() -> Callable[..., bytes]:
    from pydantic_core import to_json  # Here, so that a client that only reads events starts sooner.

    return to_json


def _cleaned(value: Any, depth: int) -> Any:
    if depth > JSON_DEPTH_MAX:
        raise _too_deep()
    match value:
        case str():
            return clean_text(value)
        case bytes():
            return value.decode(errors="replace")
        case None | bool() | int() | float():
            return value
        case Mapping():
            return {clean_text(str(key)): _cleaned(item, depth + 1) for key, item in value.items()}
        case list() | tuple() | set() | frozenset():
            return [_cleaned(item, depth + 1) for item in value]
    return _cleaned(getattr(value, "__dict__", None) or str(value), depth + 1)


def _too_deep() -> ValueError:
    return ValueError(f"JSON is nested more than {JSON_DEPTH_MAX} levels deep")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not valid JSON")


def _from_json(text: str) -> Any:
    if text.startswith("{"):  # Half of `decode`'s time goes to looking for spaces around the value.
        value, end = _decoder.raw_decode(text)
        if end == len(text):
            return value
    return _decoder.decode(text)


_decoder = json.JSONDecoder(parse_constant=_refuse_constant)


def same_json(left: Any, right: Any) -> bool:
    """Compare as JSON does: 1 equals 1.0, but not `true`."""
    if json_type(left) is not json_type(right):
        return False
    if isinstance(left, Mapping):
        return left.keys() == right.keys() and all(same_json(left[key], right[key]) for key in left)
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(same_json, left, right))
    return bool(left == right)


def json_type(value: object) -> type | None:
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
