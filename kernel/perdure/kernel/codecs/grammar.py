"""Builds the JSON codec's reply schema, from only what servers can turn into a sampling grammar.

llama.cpp refuses a whole request over one unanchored `pattern` or one large `maxLength`. So this keeps
the structure of each input and leaves finer limits to the tool's own validation.
"""

from collections.abc import Mapping
from typing import Any

from perdure.kernel.types.model import ModelRequest
from perdure.kernel.types.schemas import resolve_reference

_ANY_TYPE = ["string", "number", "boolean", "null", "array", "object"]  # llama.cpp reads `{}` as an object.
_KEPT = ("type", "enum", "const", "required")


def reply_schema(request: ModelRequest) -> dict[str, Any]:
    """The schema of a reply that calls the request's tools or gives a final answer."""
    definitions: dict[str, Any] = {}

    def embed(schema: Mapping[str, Any]) -> dict[str, Any]:
        return _Embedder(schema, definitions).simplify(schema)

    if request.output_schema is None:
        reply = _record(type={"const": "final"}, text={"type": "string"})
    else:
        reply = _record(type={"const": "final"}, value=embed(request.output_schema))
    if request.tools:
        calls = [
            _record(name={"const": tool.name}, input=embed({"type": "object", **tool.schema}))
            for tool in request.tools
        ]
        call_list = {"type": "array", "minItems": 1, "items": {"anyOf": calls}}
        reply = {"anyOf": [_record(type={"const": "tool_calls"}, calls=call_list), reply]}
    return {**reply, "$defs": definitions} if definitions else reply


def _record(**properties: object) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


class _Embedder:
    """Copies one schema into another, moving what it refers to into the shared `definitions`."""

    def __init__(self, root: Mapping[str, Any], definitions: dict[str, Any]) -> None:
        self._root = root
        self._definitions = definitions
        self._names: dict[str, str] = {}

    def simplify(self, schema: object) -> dict[str, Any]:
        if not isinstance(schema, Mapping):
            return {"type": _ANY_TYPE}
        if isinstance(reference := schema.get("$ref"), str):
            return self._hoist(reference)
        properties = schema.get("properties")
        if not isinstance(properties, Mapping):
            if options := schema.get("anyOf") or schema.get("oneOf"):
                return {"anyOf": [self.simplify(option) for option in options]}
            if len(parts := schema.get("allOf", ())) == 1:
                return self.simplify(parts[0])

        simple = {keyword: schema[keyword] for keyword in _KEPT if keyword in schema}
        if isinstance(properties, Mapping):
            simple.setdefault("type", "object")
            simple["properties"] = {name: self.simplify(inner) for name, inner in properties.items()}
        if "patternProperties" in schema or "allOf" in schema:
            simple["additionalProperties"] = True
        elif (extra := schema.get("additionalProperties")) is not None:
            simple["additionalProperties"] = self.simplify(extra) if isinstance(extra, Mapping) else extra
        if "prefixItems" in schema:
            simple["prefixItems"] = [self.simplify(item) for item in schema["prefixItems"]]
        elif "items" in schema:
            simple["items"] = self.simplify(schema["items"])
        return simple if simple.keys() & {"type", "enum", "const"} else {"type": _ANY_TYPE}

    def _hoist(self, reference: str) -> dict[str, Any]:
        if reference not in self._names:
            name = self._names[reference] = f"def{len(self._definitions)}"
            self._definitions[name] = {}  # Reserved first, because the target may refer to itself.
            self._definitions[name] = self.simplify(resolve_reference(self._root, reference))
        return {"$ref": f"#/$defs/{self._names[reference]}"}
