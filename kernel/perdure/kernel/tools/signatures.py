"""A function's signature and docstring as a JSON Schema, and arguments checked against it."""

import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from perdure.kernel.interfaces.tool import ToolContext
from perdure.kernel.tools.records import is_record, json_of, keys_read_by, with_json
from perdure.kernel.types.errors import ToolError
from perdure.kernel.types.text import dump_json

_NO_EXTRAS = ConfigDict(extra="forbid")
_SCALARS = (str, int, float, bool, type(None))
_OTHER_CONTEXTS = {
    ("agents", "RunContextWrapper"),
    ("pydantic_ai", "RunContext"),
    ("langchain_core", "InjectedToolArg"),
    ("langchain_core", "RunnableConfig"),
    ("langgraph", "ToolRuntime"),
}


class Signature:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._name = name
        doc = docstring_parser.parse(inspect.getdoc(function) or "")
        self.description = (doc.description or "").strip()
        parameters = inspect.signature(function).parameters
        hints = _type_hints(function, name)
        for parameter in parameters.values():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"tool {name}: a model can only pass named arguments, not {parameter}")
            if _is_another_frameworks_context(hints.get(parameter.name)):  # The model would fill it in.
                raise TypeError(
                    f"tool {name}: only another framework can supply {parameter.name!r}. Take a ToolContext"
                )
        self._context = next((key for key in parameters if _is_tool_context(hints.get(key))), None)
        self._names = [key for key in parameters if key != self._context]
        self._whole = len(self._names) == 1 and is_record(hints.get(self._names[0]))
        described = {param.arg_name: param.description for param in doc.params}
        # Fields go by alias, so that a parameter may be called `json`, `schema` or `_id`.
        fields: dict[str, Any] = {
            f"field{index}": _field(parameters[key], hints.get(key, Any), described.get(key))
            for index, key in enumerate(self._names)
        }
        try:
            model = (
                hints[self._names[0]] if self._whole else create_model(name, __config__=_NO_EXTRAS, **fields)
            )
            self._adapter: TypeAdapter[Any] = TypeAdapter(model)
            self.schema = json_schema(self._adapter)
        except PydanticUserError as error:
            cause = error.message.split(". ")[0]
            raise TypeError(f"tool {name}: a model can only pass types that JSON holds. {cause}") from None
        self._keys = keys_read_by(model) if self._whole else None
        self._plain = all(  # Then the parsed values are JSON already.
            hints.get(key) in (str, int, float, bool) and not isinstance(parameters[key].default, FieldInfo)
            for key in self._names
        ) and all(type(it.default) in _SCALARS or it.default is it.empty for it in parameters.values())

    def parse(self, input: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Run the validators. Return what they made, and the same as JSON."""
        refuse_unknown_keys(self._name, input, self._keys, self.schema)
        try:
            value = self._adapter.validate_json(dump_json(input))
        except ValidationError as error:
            raise ToolError(f"Invalid arguments for {self._name}: {problems(error)}") from None
        if self._plain:
            return value, dict(zip(self._names, vars(value).values(), strict=True))
        # The JSON has each path in normal form, and the function must get just that.
        return self.with_input(value, json_of(value, input), input)

    def with_input(
        self, value: Any, wanted: dict[str, Any], sent: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """What `parse` made of `sent`, changed to `wanted` as far as its types allow, and that as JSON."""
        changed = with_json(value, wanted, sent)
        return changed, json_of(changed, sent)

    def bind(self, value: Any, ctx: ToolContext) -> dict[str, Any]:
        """The function's arguments, from what `parse` made."""
        bound = dict(zip(self._names, [value] if self._whole else vars(value).values(), strict=True))
        return bound | {self._context: ctx} if self._context else bound


def refuse_unknown_keys(
    tool: str, input: dict[str, Any], keys: set[str] | None, schema: dict[str, Any]
) -> None:
    """Pydantic would drop a misspelt `dry_run` in silence."""
    if keys is not None and (extra := input.keys() - keys - schema.get("properties", {}).keys()):
        known = ", ".join(schema.get("properties") or sorted(keys)) or "none"
        raise ToolError(f"Invalid arguments for {tool}: it has no {min(extra)!r}. It takes {known}")


def _is_tool_context(hint: Any) -> bool:
    return (typing.get_origin(hint) or hint) is ToolContext


def json_schema(adapter: TypeAdapter[Any]) -> dict[str, Any]:
    """A schema without the titles that pydantic makes up, which cost tokens and say nothing."""
    schema = adapter.json_schema(schema_generator=_Generator)
    schema.pop("title", None)
    return schema


def problems(error: ValidationError) -> str:
    return "; ".join(
        f"{'.'.join(map(str, problem['loc'])) or 'the value'}: {problem['msg']}"
        for problem in error.errors()[:10]
    )


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        return super().decimal_schema(schema) | {"format": "decimal"}  # Rules see one as a number.


def _type_hints(function: Callable[..., Any], name: str) -> dict[str, Any]:
    while hasattr(function, "func"):  # functools.partial
        function = function.func
    target = function if inspect.isroutine(function) else type(function).__call__
    try:
        return typing.get_type_hints(target, localns={"ToolContext": ToolContext}, include_extras=True)
    except NameError as error:
        raise TypeError(
            f"tool {name}: a type in its signature must be importable at run time: {error}"
        ) from None


def _is_another_frameworks_context(hint: Any) -> bool:
    kind = typing.get_origin(hint) or hint
    bases = (kind if isinstance(kind, type) else type(kind)).__mro__
    is_one = any((base.__module__.partition(".")[0], base.__name__) in _OTHER_CONTEXTS for base in bases)
    return is_one or (
        not _is_tool_context(hint) and any(map(_is_another_frameworks_context, typing.get_args(hint)))
    )


def _field(parameter: inspect.Parameter, hint: Any, description: str | None) -> tuple[Any, Any]:
    field = (
        Field(alias=parameter.name, description=description) if description else Field(alias=parameter.name)
    )
    return Annotated[hint, field], ... if parameter.default is parameter.empty else parameter.default
