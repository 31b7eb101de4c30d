"""Structured output: a final answer that must fit a type."""

import json
from typing import Any

from perdure.kernel.codecs.lenient import extract_json
from perdure.kernel.codecs.replies import rewrite
from perdure.kernel.types.errors import CodecError
from perdure.kernel.types.messages import Message
from perdure.kernel.types.text import dump_json


class OutputFormat:
    """With no type, any text is an answer."""

    def __init__(self, output_type: Any = None) -> None:
        self.schema: dict[str, Any] | None = None
        self.instructions = ""
        if output_type is None:
            return
        from pydantic import TypeAdapter

        from perdure.kernel.tools.signatures import json_schema

        self._adapter: TypeAdapter[Any] = TypeAdapter(output_type)
        self.schema = json_schema(self._adapter)
        self.instructions = f"Your final answer must be JSON that fits this schema:\n{dump_json(self.schema)}"

    def checked(self, answer: Message) -> Message:
        """The final answer as plain JSON, with no fence or prose around it. Raises as `parse` does."""
        if self.schema is None:
            return answer
        self.parse(answer.text)
        try:
            json.loads(answer.text)
        except ValueError:
            return rewrite(answer, "", dump_json(extract_json(answer.text)))
        return answer

    def parse(self, text: str) -> Any:
        """Return the typed answer, or raise `CodecError`, which gets the model a repair prompt."""
        if self.schema is None:
            return None
        from pydantic import ValidationError

        from perdure.kernel.tools.signatures import problems

        try:
            return self._adapter.validate_json(dump_json(extract_json(text)))
        except ValidationError as error:
            raise CodecError(f"the final answer does not fit its schema: {problems(error)}", text) from None
