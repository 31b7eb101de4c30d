"""Reading a JSON Schema that someone else wrote."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote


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
    for option in options if isinstance(options, list) else ():
        yield from choices_in(option, root, levels - 1)
