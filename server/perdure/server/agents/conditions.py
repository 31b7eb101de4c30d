"""Finds a rule's condition that no call of its tool could meet, from the tool's JSON Schema."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from perdure.kernel.internal import compile_condition, dump_json, resolve_reference, same_json
from perdure.server.config import did_you_mean

_TYPES: dict[str, tuple[str, object]] = {  # How to name each, and one of its values.
    "string": ("text", ""),
    "integer": ("a number", 0),
    "number": ("a number", 0),
    "boolean": ("true or false", True),
    "array": ("a list", []),
    "object": ("a table", {}),
}
_DEPTH_MAX = 16


class _Shape(NamedTuple):
    """One of the forms that a value may take. With no `type`, nothing is known of it."""

    type: str
    schema: Mapping[str, Any]
    root: Mapping[str, Any]


def never_met(
    tool: str, schemas: Sequence[Mapping[str, Any]], path: str, condition: Mapping[str, Any]
) -> str:
    """Say why `condition` on the argument at `path` is a mistake, or nothing if it may be right."""
    shapes = [_Shape("object", {"properties": {}, **schema}, schema) for schema in schemas]
    steps = path.split(".")
    for depth, step in enumerate(steps):
        inner = [found for shape in shapes for found in _inside(shape, step)]
        if not inner:
            above = "".join(f"{it}." for it in steps[:depth])
            known = [above + name for shape in shapes for name in shape.schema.get("properties", ())]
            known += [f"{above}0" for shape in shapes if shape.type == "array"]
            hint = did_you_mean(above + step, known)
            return f"{tool} has no argument {above + step!r}.{hint} It has: {', '.join(known) or 'none'}"
        if not all(shape.type for shape in inner):
            return ""
        shapes = inner
    for operator, operand in _tests(condition):
        if takes := _misfit(shapes, operator, operand):
            return f"{operator} {dump_json(operand)} does not fit {tool}'s {path!r}, which is {takes}"
    return ""


def _inside(shape: _Shape, step: str) -> Iterator[_Shape]:
    schema = shape.schema
    if shape.type == "array" and step.isdecimal():
        yield from _shapes(None if "prefixItems" in schema else schema.get("items"), shape.root)
    elif shape.type == "array":  # The step is taken into each item.
        for item in _shapes(None if "prefixItems" in schema else schema.get("items"), shape.root):
            yield from (
                _inside(item, step) if item.type and item.type != "array" else [_Shape("", {}, item.root)]
            )
    elif shape.type == "object" and step in schema.get("properties", ()):
        yield from _shapes(schema["properties"][step], shape.root)
    elif shape.type == "object" and (schema.get("additionalProperties") or "properties" not in schema):
        yield from _shapes(None, shape.root)


def _shapes(schema: object, root: Mapping[str, Any], depth: int = 0) -> Iterator[_Shape]:
    if not isinstance(schema, Mapping) or depth > _DEPTH_MAX:
        yield _Shape("", {}, root)
    elif "$ref" in schema:
        yield from _shapes(resolve_reference(root, str(schema["$ref"])), root, depth + 1)
    elif schema.get("format") == "decimal":  # A policy sees one as a number, however it was sent.
        yield _Shape("number", schema, root)
    elif options := schema.get("anyOf") or schema.get("oneOf"):
        found = [shape for option in options for shape in _shapes(option, root, depth + 1)]
        yield from [shape for shape in found if shape.type != "null"] or found
    else:
        kinds = schema.get("type")
        for kind in kinds if isinstance(kinds, list) else [kinds]:
            yield _Shape(kind if kind in (*_TYPES, "null") else "", schema, root)


def _tests(condition: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for operator, operand in condition.items():
        if operator == "not":
            yield from _tests(operand)
        elif operator == "in":
            yield from (("equals", option) for option in operand)
        elif operator not in ("same_as", "among"):  # What these compare with is known only in a session.
            yield operator, operand


def _misfit(shapes: Sequence[_Shape], operator: str, operand: object) -> str:
    """What the argument is, if the test cannot apply to that."""
    if not _takes_a_whole_list(operator, operand):
        shapes = [item for it in shapes for item in (_inside(it, "0") if it.type == "array" else [it])]
        if any(it.type in ("", "array") for it in shapes):
            return ""
    choices = [it.schema.get("enum", [it.schema["const"]] if "const" in it.schema else []) for it in shapes]
    if operator == "equals" and all(choices):
        values = [value for choice in choices for value in choice]
        fits = any(same_json(value, operand) for value in values)
        return "" if fits else f"one of {', '.join(map(dump_json, values))}"
    test = compile_condition({operator: operand}, "")
    kinds = dict(_TYPES[shape.type] for shape in shapes if shape.type in _TYPES)
    return "" if any(None not in test(value) for value in kinds.values()) else " or ".join(kinds)


def _takes_a_whole_list(operator: str, operand: object) -> bool:
    return operator == "contains" or isinstance(operand, list)
