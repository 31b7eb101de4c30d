"""Matchers, for `t.check(value, matcher)`."""

import difflib
import inspect
import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from perdure.evals.results import Assertion
from perdure.kernel.internal import describe, dump_json, shorten

Text: TypeAlias = str | re.Pattern[str]
"""Text to find as it is, or a compiled regular expression."""

_SHOWN_CHARS_MAX = 1000
_GLANCE_CHARS = 200
_SEARCHED_CHARS_MAX = 50_000


@dataclass(frozen=True, slots=True)
class Matcher:
    """Scores a value from 0 to 1."""

    name: str
    score: Callable[[Any], float]
    severity: Literal["gate", "soft"] = "gate"
    threshold: float | None = None
    explain: Callable[[Any], str] = lambda value: ""  # What to add to the value when it misses.

    def assess(self, value: Any) -> Assertion:
        """A scorer that raises, or goes out of range, scores 0."""
        try:
            score = float(self.score(settled(value)))
            if not 0 <= score <= 1:
                raise ValueError(f"a score is from 0 to 1, not {score}")
            detail = f"got {shown(value)}{self.explain(value)}" if score < 1 else ""
        except Exception as error:
            score, detail = 0.0, shorten(describe(error), _SHOWN_CHARS_MAX)
        return Assertion(self.name, score, detail, self.severity, self.threshold)


def make_assertion(name: str, score: Callable[[Any], float]) -> Matcher:
    """A gate of your own. `score` returns true or false, or a number from 0 to 1."""
    return Matcher(name, score)


def includes(wanted: Text) -> Matcher:
    """The text contains `wanted`, or the collection has it."""
    return Matcher(
        f"includes({label(wanted)})",
        lambda value: contains(value, wanted),
        explain=lambda value: nearest_text(value, wanted),
    )


def excludes(unwanted: Text) -> Matcher:
    """The opposite of `includes`, except that `None` misses both."""
    return Matcher(f"excludes({label(unwanted)})", lambda value: not contains(value, unwanted))


def equals(expected: object) -> Matcher:
    in_full = f"\nExpected: {shown(expected)}" if label(expected).endswith("…") else ""
    return Matcher(f"equals({label(expected)})", lambda value: value == expected, explain=lambda _: in_full)


def matches(schema: Mapping[str, Any] | Any) -> Matcher:
    """The value fits a JSON Schema, or a type that pydantic can check."""

    def fits(value: Any) -> bool:
        import jsonschema
        import pydantic
        import referencing

        if not isinstance(schema, Mapping):
            pydantic.TypeAdapter(schema).validate_json(dump_json(value), strict=True)
            return True
        kind = jsonschema.validators.validator_for(dict(schema), jsonschema.Draft202012Validator)
        validator = kind(schema, registry=referencing.Registry())  # Empty, so that no `$ref` is fetched.
        if problem := jsonschema.exceptions.best_match(validator.iter_errors(value)):
            raise ValueError(f"{problem.json_path}: {problem.message}")
        return True

    return Matcher(f"matches({getattr(schema, '__name__', 'schema')})", fits)


def satisfies(predicate: Callable[[Any], object], name: str = "") -> Matcher:
    name = name or getattr(predicate, "__name__", "")
    return Matcher(f"satisfies({name})", lambda value: bool(settled(predicate(value))))


def is_defined() -> Matcher:
    return Matcher("is_defined", lambda value: value is not None)


def is_true() -> Matcher:
    return Matcher("is_true", lambda value: value is True)


def is_false() -> Matcher:
    return Matcher("is_false", lambda value: value is False)


def command_succeeded() -> Matcher:
    """For the result of `t.run_command`."""
    return Matcher("command_succeeded", lambda result: result.exit_code == 0 and not result.timed_out)


def similarity(expected: str) -> Matcher:
    """One minus the edit distance over the longer length. Soft, with a threshold of 0.6."""

    def score(text: str) -> float:
        return 1 - _edit_distance(text, expected) / max(len(text), len(expected), 1)

    return Matcher(f"similarity({label(expected)})", score, "soft", 0.6)


def settled(value: object) -> Any:
    """Refuse a coroutine, which would count as true without ever running."""
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError(f"{value.__name__}() is async. Await it, and check its result")
    return value


def contains(value: str | Collection[Any], wanted: Text) -> bool:
    if wanted == "" and isinstance(value, str):
        raise ValueError("the text to look for is empty, and any text holds that")
    if not isinstance(wanted, re.Pattern):
        return wanted in value
    return any(wanted.search(text) for text in ([value] if isinstance(value, str) else value))


def fits_partly(value: Any, wanted: Any, *, in_doubt: bool = False) -> bool:
    """Dicts may have more keys than `wanted`, whose leaves are values, patterns or matchers.

    `in_doubt` is the answer where only the type differs, as with 900 and "900", or a matcher raises.
    An assertion that rules something out must not pass on such a technicality.
    """
    match wanted:
        case Mapping():
            return isinstance(value, Mapping) and all(
                key in value and fits_partly(value[key], item, in_doubt=in_doubt)
                for key, item in wanted.items()
            )
        case list() | tuple():
            if not (isinstance(value, list) and len(value) == len(wanted)):
                return False
            return all(fits_partly(*pair, in_doubt=in_doubt) for pair in zip(value, wanted, strict=True))
        case re.Pattern() if isinstance(value, str) or in_doubt:
            return contains(value if isinstance(value, str) else dump_json(value), wanted)
        case Matcher():
            try:
                return Assertion("", float(wanted.score(value)), threshold=wanted.threshold).passed
            except Exception:
                return in_doubt and value is not None
    if in_doubt and isinstance(value, str) != isinstance(wanted, str):
        return bool(_as_json(value) == _as_json(wanted))
    return bool(value == wanted)


def _as_json(value: Any) -> Any:
    try:
        return json.loads(value.lower() if isinstance(value, str) else dump_json(value))
    except (ValueError, RecursionError):
        return value


def nearest_text(text: object, wanted: Text) -> str:
    """A line that shows where `text` comes closest to `wanted`, if it is too long to see at a glance."""
    if not (isinstance(text, str) and isinstance(wanted, str)) or len(text) < _GLANCE_CHARS or wanted in text:
        return ""
    searched, sought = text[:_SEARCHED_CHARS_MAX].lower(), wanted[:_GLANCE_CHARS].lower()
    at, offset, size = difflib.SequenceMatcher(None, searched, sought, autojunk=False).find_longest_match()
    start = max(at - offset - 20, 0)
    return f"\nNearest: {shown(text[start : at - offset + len(sought) + 20])}" if size > 2 else ""


def shown(value: object) -> str:
    return shorten(dump_json(value), _SHOWN_CHARS_MAX)


def label(value: object, chars_max: int = 80) -> str:
    """What an assertion looks for, in which there may be patterns and matchers."""
    return shorten(_written(value), chars_max)


def _written(value: object) -> str:
    match value:
        case re.Pattern():
            return f"/{value.pattern}/"
        case Matcher():
            return value.name
        case Mapping():
            return "{" + ",".join(f"{dump_json(key)}:{_written(item)}" for key, item in value.items()) + "}"
        case list() | tuple():
            return "[" + ",".join(map(_written, value)) + "]"
    return dump_json(value)


def _edit_distance(left: str, right: str) -> int:
    """Myers' bit-vector algorithm: a whole column of the usual table is one integer."""
    if not left:
        return len(right)
    places: dict[str, int] = {}
    for index, character in enumerate(left):
        places[character] = places.get(character, 0) | 1 << index
    every, last = (1 << len(left)) - 1, 1 << len(left) - 1
    rises, falls, distance = every, 0, len(left)
    for character in right:
        equal = places.get(character, 0) | falls
        level = ((equal & rises) + rises ^ rises) | equal
        grew, shrank = falls | ~(level | rises), rises & level
        distance += bool(grew & last) - bool(shrank & last)
        grew, shrank = grew << 1 | 1, shrank << 1
        rises, falls = (shrank | ~(level | grew)) & every, grew & level & every
    return distance
