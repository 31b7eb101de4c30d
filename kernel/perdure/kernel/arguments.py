"""A call's arguments as its tool will understand them. This is what a policy judges.

Otherwise a limit on `amount` could be passed by leaving it to its default, or by `"600"` for a `Decimal`.
"""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from perdure.kernel.messages import ToolCall
from perdure.kernel.schemas import choices_in
from perdure.kernel.strategies import Tool
from perdure.kernel.text import dump_json

_Schema = Mapping[str, Any]


def as_understood(tool: Tool, call: ToolCall) -> ToolCall:
    """The call with its defaults filled in, other than nulls, and its decimals as numbers.

    A tool with an `understand` method, as `define_tool` makes, adds what its schema cannot say.
    """
    if understand := getattr(tool, "understand", None):
        given = call.input
        if (normalised := understand(given)) != given:
            call = replace(call, arguments=dump_json(normalised))
    described = repr(dict(tool.parameters))
    if "'default'" not in described and "'decimal'" not in described:  # As for most tools, on every step.
        return call
    input = call.input
    understood = _understood(input, tool.parameters, tool.parameters)
    return call if understood == input else replace(call, arguments=dump_json(understood))


def reset_by(edit: Any, original: Any, understood: Any) -> Iterator[str]:
    """The paths of the arguments that an edit leaves out, and that so take another value unseen."""
    if all(isinstance(each, list) for each in (edit, original, understood)):
        for index, items in enumerate(zip(edit, original, understood, strict=False)):
            yield from (f"{index}.{path}" for path in reset_by(*items))
    elif all(isinstance(each, dict) for each in (edit, original, understood)):
        for key, value in original.items():
            if key in edit:
                yield from (f"{key}.{path}" for path in reset_by(edit[key], value, understood.get(key)))
            elif understood.get(key) not in (value, None, "", [], {}):
                yield key


def _understood(value: object, schema: object, root: _Schema, fill: bool = True) -> object:
    if not isinstance(value, str | dict | list):
        return value
    choices = list(choices_in(schema, root))
    if isinstance(value, str):
        return _number(value) if any(choice.get("format") == "decimal" for choice in choices) else value
    if isinstance(value, list):
        lists = [choice["items"] for choice in choices if "items" in choice]
        items = lists[0] if len(lists) == 1 else {"anyOf": lists}
        return [_understood(item, items, root, fill) for item in value]
    records = [choice for choice in choices if "properties" in choice or "additionalProperties" in choice]
    if len(records) > 1:
        records = [record for record in records if _may_be(value, record)]
    record = records[0] if len(records) == 1 else {}  # Of several, only the tool knows which it will take.
    fields, others = _fields(record), record.get("additionalProperties")
    understood = {
        name: _understood(item, fields.get(name, others), root, fill) for name, item in value.items()
    }
    for name, field in fields.items() if fill else ():
        if name not in value and field.get("default") is not None:
            understood[name] = _understood(field["default"], field, root, fill=False)
    return understood


def _may_be(value: dict[str, Any], schema: _Schema) -> bool:
    """Whether this is the schema of such an object, going by its required fields and its tags."""
    fields, required = _fields(schema), schema.get("required")
    if isinstance(required, list) and not all(str(name) in value for name in required):
        return False
    return all(
        field.get("const", value[name]) == value[name] for name, field in fields.items() if name in value
    )


def _fields(schema: _Schema) -> dict[str, _Schema]:
    fields = schema.get("properties")
    return (
        {name: it for name, it in fields.items() if isinstance(it, dict)} if isinstance(fields, dict) else {}
    )


def _number(text: str) -> float | str:
    try:
        return max(min(float(text), sys.float_info.max), -sys.float_info.max)
    except ValueError:
        return text
