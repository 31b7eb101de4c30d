"""Checking arguments against an MCP tool's schema.

The server must check them too, and knows its own dialect. So a part of a schema that cannot be read for
certain is left to it, and the rest still holds.
"""

from __future__ import annotations

import functools
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from perdure.kernel.internal import multiple_of, shorten

if TYPE_CHECKING:
    from jsonschema import ValidationError

_Keyword = Callable[[Any, Any, Any, Any], Iterable["ValidationError"] | None]
_DIFFERS_BEYOND_ASCII = re.compile(r"\\[wWsSdDbB]")
# These refuse a value because it fits a schema, which one that was not checked in full only seems to do.
_REFUSE_WHAT_FITS = ("not", "oneOf", "if")
_unchecked: ContextVar[int] = ContextVar("keywords_left_to_the_server")
_give_up_at: ContextVar[float] = ContextVar("cpu_time_at_which_to_give_up")


def first_problem(schema: Mapping[str, Any], arguments: Mapping[str, Any], cpu_s: float = math.inf) -> str:
    """The place and the fault of what is most clearly wrong with `arguments`. Empty if nothing is.

    Raise `TimeoutError` if that takes more than `cpu_s` to find.
    """
    from jsonschema import Draft202012Validator, validators
    from jsonschema.exceptions import best_match
    from referencing import Registry

    draft = validators.validator_for({"$schema": str(schema.get("$schema"))}, default=Draft202012Validator)
    # Without `$schema`, or a `$ref` to the root would bring the library's own keywords back.
    schema = {key: value for key, value in schema.items() if key != "$schema"}
    validator = _lenient(draft)(schema, registry=Registry())  # Empty, so that no `$ref` is ever fetched.
    _unchecked.set(0)
    _give_up_at.set(time.thread_time() + cpu_s)
    if not (problem := best_match(validator.iter_errors(arguments), key=lambda error: -len(error.path))):
        return ""
    return f"{'.'.join(map(str, problem.absolute_path)) or 'the value'}: {shorten(problem.message, 500)}"


@functools.cache
def _lenient(draft: Any) -> Any:
    from jsonschema import validators

    keywords = {**draft.VALIDATORS, "pattern": _pattern, "multipleOf": multiple_of}
    skippable = {name: _skippable(name, check) for name, check in keywords.items()}
    return validators.extend(draft, skippable)  # type: ignore[no-untyped-call]


def _skippable(name: str, check: _Keyword) -> _Keyword:
    def keyword(validator: Any, value: Any, instance: Any, schema: Any) -> list[ValidationError]:
        if time.thread_time() > _give_up_at.get():
            raise TimeoutError("it takes too long to check")
        if instance is None and schema.get("nullable") is True:  # OpenAPI's way to allow null.
            return []
        before = _unchecked.get()
        try:
            if _is_of_another_draft(name, value):
                raise TypeError(name)
            errors = list(check(validator, value, instance, schema) or ())
        except (RecursionError, TimeoutError):
            raise
        except Exception:
            _unchecked.set(before + 1)
            return []
        if name in _REFUSE_WHAT_FITS and _unchecked.get() > before:
            return [error for error in errors if name == "oneOf" and error.context]
        return errors

    return keyword


def _is_of_another_draft(name: str, value: object) -> bool:
    """Whether the library would misread this value, where it fails on others that it does not expect."""
    if name in ("exclusiveMinimum", "exclusiveMaximum"):
        return isinstance(value, bool)
    return name in ("required", "enum") and not isinstance(value, list)


def _pattern(validator: Any, pattern: str, instance: object, schema: object) -> Iterator[ValidationError]:
    """On RE2, which knows `\\p{L}`, and whose time no pattern can make exponential."""
    import re2  # type: ignore[import-untyped]
    from jsonschema import ValidationError

    if not isinstance(instance, str):
        return
    if not instance.isascii() and _DIFFERS_BEYOND_ASCII.search(pattern):
        raise ValueError("dialects differ on what these classes hold")
    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    if not re2.search(pattern, instance, options):
        yield ValidationError(f"{instance!r} does not match {pattern!r}")
