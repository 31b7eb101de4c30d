"""What the tools of a customer's frontend must fit, since the daemon works through their schemas."""

from collections.abc import Mapping
from typing import Any

from perdure.kernel import RefusedError, RemoteToolSpec
from perdure.kernel.internal import check_remote_tools, parse_object, resolve_reference

_OBJECTS_MAX = 1_000
_VALUES_MAX = 200_000
# A few characters of these can keep the validator busy for hours, in a way that nothing can interrupt.
_UNBOUNDED = (
    "patternProperties",
    "unevaluatedProperties",
    "unevaluatedItems",
    "$dynamicRef",
    "$recursiveRef",
)


def check_customers_tools(specs: tuple[RemoteToolSpec, ...]) -> None:
    check_remote_tools(specs)
    values_left = _VALUES_MAX
    for spec in specs:
        values_left -= _count_values(spec.name, parse_object(spec.parameters), values_left)


def _count_values(tool: str, root: Mapping[str, Any], most: int) -> int:
    """With each `$ref` written out, so one that leads back to itself is over any limit."""
    unread: list[object] = [root]
    objects = values = 0
    while unread:
        if isinstance(value := unread.pop(), list):
            parts = value
        elif isinstance(value, Mapping):
            if keyword := next((it for it in _UNBOUNDED if it in value), ""):
                raise RefusedError("forbidden", f"the role 'chat' may not use {keyword}, as {tool} does")
            objects, parts = objects + 1, [*value.values()]
            if isinstance(reference := value.get("$ref"), str):
                values += len(reference)
                parts.append(resolve_reference(root, reference))
        else:
            continue
        unread += parts
        values += len(parts)
        if objects > _OBJECTS_MAX or values > most:
            raise RefusedError(
                "limit",
                f"the schema of {tool} is recursive or too large for the role 'chat': with each $ref written "
                f"out, a tool may have {_OBJECTS_MAX} objects, and all together {_VALUES_MAX} values",
            )
    return values
