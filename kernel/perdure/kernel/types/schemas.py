"""Reading a JSON Schema that someone else wrote."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote


def as_parameters(schema: Mapping[str, Any]) -> dict[str, Any]:
    """With the two keys that providers demand of a tool's schema, and that its author may leave out."""
    return {"type": "object", "properties": {}, **schema}


def resolve_reference(root: Mapping[str, Any], reference: str) -> object:
    """Follow a pointer into the schema. One to another document gives `None`, so nobody fetches it."""
    document, *steps = unquote(reference).split("/")
    target: object = root if document == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, Mapping) else None
    return target


def choices_in(schema: object, root: Mapping[str, Any], levels: int = 5) -> Iterator[Mapping[str, Any]]:
    """The schema, and those that it refers to or offers as alternatives. `levels` ends any cycle."""
    if not (levels and isinstance(schema, Mapping)):
        return
    yield schema
    if isinstance(reference := schema.get("$ref"), str):
        yield from choices_in(resolve_reference(root, reference), root, levels - 1)
    options = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(wrapped := schema.get("allOf"), list) and len(wrapped) == 1:  # A `$ref` with a description.
        options = options or wrapped
    for option in options if isinstance(options, list) else ():
        yield from choices_in(option, root, levels - 1)


def with_defaults(value: Any, schema: object, root: Mapping[str, Any] | None = None) -> Any:
    """`value` with the defaults that its schema gives. The tool is then sent them, so none is a guess.

    A default of null is left out: to many servers an explicit null means "clear this field".
    """
    if not isinstance(value, dict | list):
        return value
    root = root or (schema if isinstance(schema, Mapping) else {})
    choices = list(choices_in(schema, root))
    if isinstance(value, list):
        items = [choice["items"] for choice in choices if "items" in choice]
        return [
            with_defaults(item, items[0] if len(items) == 1 else {"anyOf": items}, root) for item in value
        ]
    records = [choice for choice in choices if "properties" in choice or "additionalProperties" in choice]
    if len(records) > 1:
        records = [record for record in records if _may_be(value, record)]
    record = records[0] if len(records) == 1 else {}  # Of several, only the tool knows which it will take.
    fields, others = _fields(record), record.get("additionalProperties")
    filled = {name: with_defaults(item, fields.get(name, others), root) for name, item in value.items()}
    defaults = {name: field.get("default") for name, field in fields.items() if name not in value}
    return filled | {name: default for name, default in defaults.items() if default is not None}


def _may_be(value: dict[str, Any], schema: Mapping[str, Any]) -> bool:
    """Whether this is the schema of such an object, going by its required fields and its tags."""
    fields, required = _fields(schema), schema.get("required")
    if isinstance(required, list) and not all(str(name) in value for name in required):
        return False
    return all(
        field.get("const", value[name]) == value[name] for name, field in fields.items() if name in value
    )


def _fields(schema: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    fields = schema.get("properties")
    return (
        {name: it for name, it in fields.items() if isinstance(it, dict)} if isinstance(fields, dict) else {}
    )
