"""A tool's schema as the model APIs take it: one plain object at the root."""

import functools
from collections.abc import Mapping
from typing import Any

from perdure.kernel import ToolSpec
from perdure.kernel.internal import dump_json, resolve_reference

_COMBINERS = ("allOf", "anyOf", "oneOf")
_REFUSED_AT_ROOT = (*_COMBINERS, "$ref", "enum", "const", "not")
_LEVELS_MAX = 5


@functools.lru_cache(maxsize=4096)
def described(tool: ToolSpec) -> tuple[str, Mapping[str, Any]]:
    """The tool's description and schema. What the root may not hold moves into the description.

    The call is still validated against the tool's own schema.
    """
    schema = tool.schema
    moved = {key: schema[key] for key in _REFUSED_AT_ROOT if key in schema}
    plain = {key: value for key, value in schema.items() if key not in moved}
    plain |= {"type": "object", "properties": plain.get("properties", {})}
    if not moved:
        return tool.description, plain
    properties, required = _fields(schema, schema, _LEVELS_MAX)
    description = f"{tool.description}\n\nThe arguments must also fit this schema: {dump_json(moved)}"
    return description.lstrip(), plain | {"properties": properties, "required": required}


def _fields(schema: object, root: Mapping[str, Any], levels: int) -> tuple[dict[str, Any], list[str]]:
    """Every property that any alternative has, and the names that all of them require."""
    if not (levels and isinstance(schema, Mapping)):
        return {}, []
    shapes = {name: [shape] for name, shape in _typed(schema.get("properties"), dict).items()}
    required = list(_typed(schema.get("required"), list))
    groups = {key: _typed(schema.get(key), list) for key in _COMBINERS}
    if isinstance(reference := schema.get("$ref"), str):
        groups["allOf"] = [*groups["allOf"], resolve_reference(root, reference)]
    for combiner, members in groups.items():
        found = [_fields(member, root, levels - 1) for member in members]
        for properties, names in found:
            required += [n for n in names if combiner == "allOf" or all(n in other for _, other in found)]
            for name, shape in properties.items():
                if shape not in shapes.setdefault(name, []):
                    shapes[name].append(shape)
    merged = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in shapes.items()}
    return merged, list(dict.fromkeys(map(str, required)))


def _typed(value: object, kind: type) -> Any:
    return value if isinstance(value, kind) else kind()
