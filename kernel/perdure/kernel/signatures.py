"""A function's signature and docstring as a JSON Schema, and arguments checked against it."""

import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

import docstring_parser
from pydantic import (
    ConfigDict,
    Field,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
    create_model,
)
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from perdure.kernel.contexts import ToolContext
from perdure.kernel.errors import ToolError
from perdure.kernel.records import as_parsed, is_record, keys_read_by
from perdure.kernel.text import dump_json

_NO_EXTRAS = ConfigDict(extra="forbid")
_BOOLEAN: TypeAdapter[bool] = TypeAdapter(bool, config=ConfigDict(defer_build=True))
_NUMBER: TypeAdapter[float] = TypeAdapter(int | float, config=ConfigDict(defer_build=True))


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
        self._context = next((key for key in parameters if hints.get(key) is ToolContext), None)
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
        self._plain = all(  # Then nothing can normalise an argument, or make up a default.
            hints.get(key) in (str, int, float, bool) and not isinstance(parameters[key].default, FieldInfo)
            for key in self._names
        )

    def coerce(self, input: dict[str, Any]) -> dict[str, Any]:
        if self._keys is not None and (
            extra := input.keys() - self._keys - self.schema.get("properties", {}).keys()
        ):
            # Pydantic would drop a misspelt `dry_run`, which an approver would still be shown.
            known = ", ".join(self.schema.get("properties") or sorted(self._keys))
            raise ToolError(f"Invalid arguments for {self._name}: it has no {min(extra)!r}. It takes {known}")
        try:
            self._adapter.validate_python(input, strict=True)
        except ValidationError:
            return dict(_with_numbers_from(as_parsed(self._parse(input), input), input))
        return input

    def understand(self, input: dict[str, Any]) -> dict[str, Any]:
        return input if self._plain else dict(as_parsed(self._parse(input), input))

    def bind(self, input: dict[str, Any], ctx: ToolContext) -> dict[str, Any]:
        parsed = self._parse(input)
        values = [parsed] if self._whole else vars(parsed).values()
        bound = dict(zip(self._names, values, strict=True))
        return bound | {self._context: ctx} if self._context else bound

    def _parse(self, input: dict[str, Any]) -> Any:
        try:
            return self._adapter.validate_json(dump_json(input))
        except ValidationError as error:
            raise ToolError(f"Invalid arguments for {self._name}: {problems(error)}") from None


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
        return super().decimal_schema(schema) | {"format": "decimal"}  # For `as_understood`.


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


def _field(parameter: inspect.Parameter, hint: Any, description: str | None) -> tuple[Any, Any]:
    field = (
        Field(alias=parameter.name, description=description) if description else Field(alias=parameter.name)
    )
    return Annotated[hint, field], ... if parameter.default is parameter.empty else parameter.default


def _with_numbers_from(understood: Any, given: Any) -> Any:
    """`given`, except where validation read a value as a number or a boolean.

    What a validator computed is left out, as the result is validated again on its way to the tool.
    """
    if isinstance(given, dict) and isinstance(understood, dict):
        return {key: _with_numbers_from(understood.get(key), value) for key, value in given.items()}
    if isinstance(given, list) and isinstance(understood, list) and len(given) == len(understood):
        return [_with_numbers_from(*pair) for pair in zip(understood, given, strict=True)]
    if isinstance(understood, bool):
        return understood if _reads_as(_BOOLEAN, given, understood) else given
    is_number = isinstance(understood, int | float) and _reads_as(_NUMBER, given, understood)
    return understood if is_number else given


def _reads_as(kind: TypeAdapter[Any], given: Any, value: float) -> bool:
    try:
        read = kind.validate_python(given)
        return bool(read == value or (isinstance(value, float) and float(read) == value))
    except (ValidationError, OverflowError):
        return False
