"""Structured output: a final answer that must fit a type or a JSON Schema."""

import functools
from collections.abc import Mapping
from typing import Any

from perdure.kernel.codecs.lenient import extract_json
from perdure.kernel.codecs.output_schema import checked_schema, schema_problems
from perdure.kernel.codecs.replies import rewrite
from perdure.kernel.types.errors import CodecError
from perdure.kernel.types.messages import Message
from perdure.kernel.types.text import dump_json, parse_json, parse_object


class OutputFormat:
    """With no type, any text is an answer."""

    def __init__(self, output_type: Any = None) -> None:
        self.schema: dict[str, Any] | None = None
        self._schema_text = ""  # Set if there is a schema and no type.
        if output_type is None:
            return
        if isinstance(output_type, Mapping):
            try:
                self._take(checked_schema(output_type))
            except ValueError as error:
                raise ValueError(f"the output schema is unusable: {error}") from None
            return
        from pydantic import TypeAdapter

        from perdure.kernel.tools.signatures import json_schema

        self._adapter: TypeAdapter[Any] = TypeAdapter(output_type)
        self.schema = json_schema(self._adapter)

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def of_logged(schema: str) -> "OutputFormat":
        """For a schema that was checked before it was logged."""
        output = OutputFormat()
        output._take(schema)
        return output

    @functools.cached_property
    def instructions(self) -> str:
        if self.schema is None:
            return ""
        return f"Your final answer must be JSON that fits this schema:\n{dump_json(self.schema)}"

    def checked(self, answer: Message) -> Message:
        """The final answer as plain JSON, with no fence or prose around it. Raises as `parse` does."""
        if self.schema is None:
            return answer
        self.parse(answer.text)
        try:
            parse_json(answer.text)
        except ValueError:
            return rewrite(answer, "", dump_json(extract_json(answer.text)))
        return answer

    def parse(self, text: str) -> Any:
        """Return the typed answer, or raise `CodecError`, which gets the model a repair prompt."""
        if self.schema is None:
            return None
        if self._schema_text:
            return self._parse_by_schema(text)
        from pydantic import ValidationError

        from perdure.kernel.tools.signatures import problems

        try:
            return self._adapter.validate_json(dump_json(extract_json(text)))
        except ValidationError as error:
            raise CodecError(f"the final answer does not fit its schema: {problems(error)}", text) from None

    def _take(self, schema: str) -> None:
        self.schema, self._schema_text = parse_object(schema), schema

    def _parse_by_schema(self, text: str) -> Any:
        try:
            value = parse_json(dump_json(extract_json(text)))
        except ValueError as error:
            raise CodecError(f"the final answer cannot be read: {error}", text) from None
        if problems := schema_problems(self._schema_text, value):
            raise CodecError(f"the final answer does not fit its schema: {problems}", text)
        return value
