"""A JSON Schema for a final answer. Whoever wrote it, checking an answer fetches nothing and soon ends."""

import functools
import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from fractions import Fraction
from typing import Any

from perdure.kernel.types.errors import AgentError, needs_packages
from perdure.kernel.types.text import dump_json, parse_object, shorten

SCHEMA_BYTES_MAX = 64_000

_PARTS_MAX = 1_000
_CPU_S_MAX = 1.0
_COMPARED_ITEMS_MAX = 200
_PROBLEMS_MAX = 5
_DRAFTS = "draft-04, draft-06, draft-07, 2019-09 or 2020-12"
_REFUSED = {
    "patternProperties": "use propertyNames with a pattern",  # The library would run it on Python's `re`.
    "$dynamicRef": "use $ref",
    "$recursiveRef": "use $ref",
}
_deadline: ContextVar[float] = ContextVar("cpu_time_when_a_check_ends")


@needs_packages("A JSON Schema as output", "jsonschema google-re2")
def checked_schema(schema: Mapping[str, Any] | str) -> str:
    """The schema as compact JSON text. Raises `ValueError` with the cause if answers cannot be held to it."""
    text = dump_json(parse_object(schema if isinstance(schema, str) else _as_json(schema)))
    if len(text.encode()) > SCHEMA_BYTES_MAX:
        raise ValueError(f"it is over the limit of {SCHEMA_BYTES_MAX:,} bytes")
    root = parse_object(text)
    draft = _draft_of(root)
    if _count_parts(root) > _PARTS_MAX:
        raise ValueError(f"it has over {_PARTS_MAX:,} parts, which is the limit")
    _check_form(root, draft)
    if not root.keys() & {*draft.VALIDATORS} - {"format"}:
        raise ValueError('it has no keyword such as "type" or "properties", so any answer would fit')
    _check_parts(root, draft)
    try:
        for sample in ("null", "{}", "[]"):
            schema_problems(text, json.loads(sample))
    except AgentError as error:
        raise ValueError(str(error)) from None
    return text


def schema_problems(schema: str, value: object) -> str:
    """What keeps `value` from fitting a checked schema, if anything. `AgentError` if that cannot be told."""
    from jsonschema.exceptions import best_match

    validator = _validator(schema)
    _deadline.set(time.thread_time() + _CPU_S_MAX)
    try:
        errors = zip(range(_PROBLEMS_MAX), validator.iter_errors(value), strict=False)
        return "; ".join(_problem(best_match([error]), "the value") for _, error in errors)
    except RecursionError:
        raise AgentError("the output schema refers to itself without end") from None


def multiple_of(validator: Any, step: float, instance: object, schema: object) -> Iterator[Any]:
    """In decimal, as the numbers were written: in binary, 19.99 is no multiple of 0.01."""
    from jsonschema import ValidationError

    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(step)):
        yield ValidationError(f"{instance!r} is not a multiple of {step}")


def _as_json(schema: Mapping[str, Any]) -> str:
    try:
        return json.dumps(dict(schema), allow_nan=False)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"it cannot be written as JSON: {error}") from None


def _draft_of(root: Mapping[str, Any]) -> Any:
    from jsonschema import Draft3Validator, Draft202012Validator, validators

    if "$schema" not in root:
        return Draft202012Validator
    draft = validators.validator_for({"$schema": str(root["$schema"])}, default=Draft3Validator)
    if draft is Draft3Validator:
        raise ValueError(f"$schema must be the address of {_DRAFTS}, or be left out")
    return draft


def _count_parts(value: object) -> int:
    """All that could be a schema. Each takes the library about a millisecond to check."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, dict | bool) + sum(map(_count_parts, inner))


def _check_form(schema: object, draft: Any) -> None:
    from jsonschema.exceptions import SchemaError

    try:
        draft.check_schema(schema, format_checker=None)
    except SchemaError as error:
        raise ValueError(_problem(error, "the schema")) from None


def _check_parts(root: dict[str, Any], draft: Any) -> None:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import specification_with

    specification = specification_with(draft.META_SCHEMA["$schema"])
    resolver = Registry[Any]().resolver_with_root(specification.create_resource(root))
    waiting: list[Any] = [root]
    targets: list[Any] = []
    seen: set[int] = set()
    while waiting or targets:
        if not waiting:  # A `$ref` may lead where the draft expects no schema, as `$defs` is to draft-07.
            if id(target := targets.pop()) not in seen:
                _check_form(target, draft)
            waiting.append(target)
        if not isinstance(part := waiting.pop(), dict) or id(part) in seen:
            continue
        seen.add(id(part))
        waiting += specification.subresources_of(part)
        waiting += part.get("dependencies", {}).values()  # `referencing` judges them all by the first.
        if refused := part.keys() & _REFUSED.keys():
            raise ValueError(f"{min(refused)} is not supported: {_REFUSED[min(refused)]}")
        if part is not root and ("$schema" in part or specification.id_of(part)):
            raise ValueError("$schema and $id may stand only at the top")
        if "pattern" in part:
            _compiled(part["pattern"])
        if "$ref" not in part:
            continue
        if not (reference := str(part["$ref"])).startswith("#"):
            raise ValueError(f"the $ref {reference!r:.100} is not within the schema, and none is fetched")
        try:
            target = resolver.lookup(reference).contents
        except (Unresolvable, ValueError, TypeError, AttributeError):
            target = None
        if not isinstance(target, bool | dict):
            raise ValueError(f"the $ref {reference!r:.100} points to no schema")
        targets.append(target)


@functools.lru_cache(maxsize=64)
def _validator(schema: str) -> Any:
    from jsonschema import FormatChecker
    from referencing import Registry

    root = parse_object(schema)
    draft = _bounded(_draft_of(root))
    root.pop("$schema", None)  # Or a `$ref` to the root would bring the library's own keywords back.
    formats = FormatChecker(["date", "uuid"])
    formats.checks("date-time", ValueError)(_is_date_time)
    return draft(root, registry=Registry(), format_checker=formats)  # Empty, so that nothing is fetched.


@functools.cache
def _bounded(draft: Any) -> Any:
    from jsonschema import validators

    keywords = {**draft.VALIDATORS, "pattern": _pattern, "multipleOf": multiple_of}
    timed = {name: _timed(name, check) for name, check in keywords.items()}
    return validators.extend(draft, timed)  # type: ignore[no-untyped-call]


def _timed(name: str, check: Callable[..., Any]) -> Callable[..., Any]:
    """A few nested alternatives can take exponential time, and the event loop is every session's."""

    def keyword(validator: Any, value: Any, instance: Any, schema: Any) -> Any:
        if time.thread_time() > _deadline.get():
            raise AgentError("the output schema takes too long to check; give it fewer alternatives")
        if name == "uniqueItems" and isinstance(instance, list) and len(instance) > _COMPARED_ITEMS_MAX:
            # The library compares each pair of objects, but sorts texts.
            instance = [json.dumps(item, sort_keys=True) for item in instance]
        return check(validator, value, instance, schema)

    return keyword


@functools.lru_cache(maxsize=256)
def _compiled(pattern: str) -> Any:
    """On RE2, whose time no pattern can make exponential."""
    import re2  # type: ignore[import-untyped]

    options = re2.Options()
    options.log_errors, options.never_capture, options.max_mem = False, True, 1 << 20
    try:
        return re2.compile(pattern, options)
    except re2.error:
        problem = "is too large, or is not in RE2's syntax, which has no lookaround or backreference"
        raise ValueError(f"the pattern {pattern!r:.100} {problem}") from None


def _pattern(validator: Any, pattern: str, instance: object, schema: object) -> Iterator[Any]:
    from jsonschema import ValidationError

    if isinstance(instance, str) and not _compiled(pattern).search(instance):
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def _is_date_time(value: object) -> bool:
    return not isinstance(value, str) or bool("T" in value and datetime.fromisoformat(value))


def _problem(error: Any, whole: str) -> str:
    return f"{shorten('.'.join(map(str, error.absolute_path)), 100) or whole}: {shorten(error.message, 300)}"
