"""What goes to a model and what comes back."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from perdure.kernel.types.frozen import frozen
from perdure.kernel.types.messages import NO_USAGE, Message, Usage
from perdure.kernel.types.text import parse_object

FinishReason: TypeAlias = Literal["stop", "tool_calls", "length", "refusal"]


@frozen
class ToolSpec:
    """A tool as the model sees it. `parameters` is a JSON Schema, as JSON text."""

    name: str
    description: str
    parameters: str

    @property
    def schema(self) -> dict[str, Any]:
        return parse_object(self.parameters)


@frozen
class ModelRequest:
    """One request to a model.

    `output_schema` is what the final answer must fit, and is for the codec to read.
    `response_schema` is what the codec asks of the whole reply; a provider that can constrain its
    output to a schema does so, and any other ignores it. `opens_run` says that the run has had no
    usable reply yet.
    """

    messages: tuple[Message, ...]
    system: str = ""
    tools: tuple[ToolSpec, ...] = ()
    stop: tuple[str, ...] = ()
    output_schema: Mapping[str, Any] | None = None
    response_schema: Mapping[str, Any] | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    opens_run: bool = False


@frozen
class ModelResponse:
    """A model's whole reply. `model` names the model that answered, as `provider:name`, if known.

    `warning` says what was odd about a reply that was accepted all the same. It is logged for people.
    """

    message: Message
    usage: Usage = NO_USAGE
    finish_reason: FinishReason = "stop"
    model: str = ""
    id: str = ""
    warning: str = ""
