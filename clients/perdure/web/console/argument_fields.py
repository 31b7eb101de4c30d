"""A call's arguments as form fields, made from its tool's schema, and the edit that the fields amount to."""

import copy
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from perdure.client import reveal
from perdure.kernel.internal import choices_in, dump_json

Kind: TypeAlias = Literal["text", "integer", "number", "choice", "json"]
Schema: TypeAlias = Mapping[str, Any]

FIELDS_MAX = 20
_DEPTH_MAX = 3
_LINE_CHARS_MAX = 80
_ABSENT: Any = object()
_KIND_OF_TYPE: dict[str, Kind] = {"string": "text", "integer": "integer", "number": "number"}
_BOUNDS = {
    "minimum": "at least",
    "exclusiveMinimum": "more than",
    "maximum": "at most",
    "exclusiveMaximum": "less than",
}


@dataclass(frozen=True, slots=True)
class ArgumentField:
    """One argument, or one field of an object. Left empty, a `nullable` one is null."""

    path: tuple[str, ...]
    kind: Kind
    text: str
    nullable: bool = False
    hint: str = ""
    options: tuple[tuple[str, str], ...] = ()  # Each value as JSON, and its label.

    @property
    def label(self) -> str:
        return ".".join(self.path)

    @property
    def rows(self) -> int:
        """Zero if one line will do."""
        is_long = "\n" in self.text or len(self.text) > _LINE_CHARS_MAX or self.kind == "json"
        return min(self.text.count("\n") + len(self.text) // _LINE_CHARS_MAX + 2, 12) if is_long else 0


def argument_fields(arguments: Mapping[str, Any], schema: Schema) -> tuple[ArgumentField, ...]:
    """None if there are too many for a form. An argument that the schema lacks goes by its value."""
    for depth in (_DEPTH_MAX, 1):
        if len(fields := tuple(_fields_of(arguments, schema, schema, (), depth))) <= FIELDS_MAX:
            return fields
    return ()


def layout_of(fields: tuple[ArgumentField, ...]) -> str:
    """What a form sends back beside the fields, so that they are read as they were drawn."""
    return json.dumps([[field.path, field.kind, field.nullable] for field in fields])


def edited_arguments(
    arguments: dict[str, Any], layout: str, form: Mapping[str, str]
) -> dict[str, Any] | None:
    """The arguments with each changed field put in, or `None` if none changed. Raise `ValueError`."""
    edited, is_changed = copy.deepcopy(arguments), False
    for index, (parent, field) in enumerate(_read_layout(edited, layout)):
        if (text := form[f"argument-{index}"]) != field.text:
            parent[field.path[-1]], is_changed = _value_of(field, text), True
    return edited if is_changed else None


def _fields_of(
    values: Mapping[str, Any], schema: Schema, root: Schema, path: tuple[str, ...], depth: int
) -> Iterator[ArgumentField]:
    properties: object = next((it["properties"] for it in choices_in(schema, root) if "properties" in it), {})
    properties = properties if isinstance(properties, Mapping) else {}
    for name in dict.fromkeys([*values, *properties]):
        value, own = values.get(name, _ABSENT), properties.get(name, {})
        if isinstance(value, dict) and value and depth > 1:
            yield from _fields_of(value, own, root, (*path, name), depth - 1)
        else:
            yield _field((*path, name), value, list(choices_in(own, root)))


def _listed(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]


def _field(path: tuple[str, ...], value: object, branches: list[Schema]) -> ArgumentField:
    nullable = value is None or any("null" in _listed(it, "type") for it in branches)
    is_empty = value is None or value is _ABSENT
    open_types = [
        str(name)
        for it in branches
        if not it.keys() & {"enum", "const"}
        for name in _listed(it, "type")
        if name not in ("null", "boolean")
    ]
    choices = [each for it in branches for key in ("enum", "const") for each in _listed(it, key)]
    if isinstance(value, bool) or any("boolean" in _listed(it, "type") for it in branches):
        choices += [True, False]
    kind = "choice" if choices and not open_types else _kind_of(value, open_types, is_empty=is_empty)
    options = {_text_of(each, kind): _label(each) for each in (value, *choices, *[None] * nullable)}
    bounds = [f"{words} {it[key]}" for it in branches for key, words in _BOUNDS.items() if key in it]
    hints = [
        next((str(it["description"]) for it in branches if it.get("description")), ""),
        f"{' and '.join(bounds).capitalize()}." if bounds else "",
        "As JSON." if kind == "json" else "",
        "May be left empty." if (nullable or is_empty) and kind != "choice" else "",
    ]
    shown = tuple(options.items()) if kind == "choice" else ()
    return ArgumentField(path, kind, _text_of(value, kind), nullable, " ".join(filter(None, hints)), shown)


def _kind_of(value: object, types: list[str], *, is_empty: bool) -> Kind:
    if is_empty:
        return _KIND_OF_TYPE.get(types[0], "json") if types else "json"
    if isinstance(value, str):  # A browser would drop or hide some characters, which JSON spells out.
        return "text" if reveal(value) == value and "\r" not in value else "json"
    if isinstance(value, int | float) and not isinstance(value, bool):
        return "integer" if types == ["integer"] else "number"
    return "json"


def _text_of(value: object, kind: Kind) -> str:
    if value is _ABSENT or (value is None and kind != "choice"):
        return ""
    if kind == "text":
        return str(value)
    text = json.dumps(value, ensure_ascii=False, indent=2 if kind == "json" else None)
    return text if reveal(text) == text else json.dumps(value, indent=2 if kind == "json" else None)


def _label(value: object) -> str:
    if value is _ABSENT or value is None:
        return "(none)"
    return reveal(value) if isinstance(value, str) else dump_json(value)


def _read_layout(arguments: dict[str, Any], layout: str) -> list[tuple[dict[str, Any], ArgumentField]]:
    """Each field as it was drawn, with the object that holds its value."""
    found = []
    try:
        for path, kind, nullable in json.loads(layout)[:FIELDS_MAX]:
            parent = arguments
            for name in path[:-1]:
                parent = parent[name]
            if kind not in get_args(Kind) or not all(isinstance(name, str) for name in path):
                raise TypeError
            text = _text_of(parent.get(path[-1], _ABSENT), kind)
            found.append((parent, ArgumentField(tuple(path), kind, text, bool(nullable))))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise ValueError("the form does not fit this call; reload the page") from None
    return found


def _value_of(field: ArgumentField, text: str) -> object:
    if field.nullable and not text.strip():
        return None
    if field.kind == "text":
        return text
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)  # Or 1e999 would be sent as infinity.
    except (RecursionError, ValueError):
        value = _ABSENT
    if field.kind == "integer" and type(value) is not int:
        raise ValueError(f"{field.label} must be a whole number, in digits alone")
    if field.kind == "number" and type(value) not in (int, float):
        raise ValueError(f"{field.label} must be a number such as 1250.50, with no commas or spaces")
    if value is _ABSENT:
        raise ValueError(f'{field.label} must be JSON, such as ["a", "b"]')
    return value
