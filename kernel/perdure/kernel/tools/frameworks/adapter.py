"""What `FunctionTool` needs in order to run another framework's tool.

Each framework validates arguments as it calls a tool, which would be after the policy has judged them. So an
adapter runs the tool's validators first, once, and later hands over the values that they made.
"""

import base64
import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from typing import Any, NoReturn

from pydantic import ValidationError

from perdure.kernel.interfaces.tool import ToolContext, ToolOutput
from perdure.kernel.tools.records import is_record, json_of, keys_read_by, with_json
from perdure.kernel.tools.signatures import problems, refuse_unknown_keys
from perdure.kernel.types.errors import ToolError
from perdure.kernel.types.messages import IMAGE_TYPES, ImageBlock
from perdure.kernel.types.schemas import with_defaults
from perdure.kernel.types.text import dump_json


class Adapter(ABC):
    """Stands in for a function and its `Signature`. Arguments are a record, or a dict as in `schema`."""

    schema: dict[str, Any]
    is_async: bool
    timeout_s: float | None = None
    needs_approval = False
    validate_json: Callable[[str], Any] | None = None
    """Without it the tool has only a JSON Schema, and gets the JSON with that schema's defaults."""

    def __init__(self, tool: Any) -> None:
        self.tool = tool
        self.name: str = tool.name
        self.description: str = tool.description or ""

    @abstractmethod
    def call(self, arguments: Any, ctx: ToolContext) -> object:
        """Run the tool, or with `is_async` return what does."""

    async def finish(self, running: Awaitable[object], ctx: ToolContext) -> object:
        """The tool's result or error, in our terms."""
        return await running

    def parse(self, input: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if self.validate_json is None:
            input = with_defaults(input, self.schema)
            return copy.deepcopy(input), input
        try:
            value = self.validate_json(dump_json(input))
        except ValidationError as error:
            raise ToolError(f"Invalid arguments for {self.name}: {problems(error)}") from None
        if is_record(type(value)):
            refuse_unknown_keys(self.name, input, keys_read_by(type(value)), self.schema)
        return self.with_input(value, _json_of(value, input), input)

    def with_input(
        self, value: Any, wanted: dict[str, Any], sent: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        if isinstance(value, dict):
            changed: Any = {
                key: with_json(item, wanted[key], *_if_sent(key, sent)) if key in wanted else item
                for key, item in value.items()
            }
        else:
            changed = with_json(value, wanted, sent)
        return changed, _json_of(changed, sent)

    def bind(self, value: Any, ctx: ToolContext) -> dict[str, Any]:
        return {"arguments": value, "ctx": ctx}

    def refuse(self, problem: str) -> NoReturn:
        raise TypeError(f"tool {self.name}: {problem}")

    def refuse_context(self, what: str) -> NoReturn:
        self.refuse(
            f"it takes {what}, which only its own framework can supply. "
            "Call its code from a function that takes perdure's ToolContext"
        )

    def refuse_settings(self, base: type, accepted: Collection[str], remedies: Mapping[str, str]) -> None:
        """Refuse any other setting that is not at its default, so that a later version's is not dropped."""
        for name, parameter in inspect.signature(base).parameters.items():
            if name in accepted or parameter.default is parameter.empty:
                continue
            if getattr(self.tool, name, parameter.default) not in (parameter.default, [], ()):
                remedy = remedies.get(name, "List a copy without it")
                self.refuse(f"it sets {name}, which perdure cannot honour. {remedy}")


def output_of(parts: Iterable[object], *, failed: bool = False) -> ToolOutput:
    """One result from images and from values, each of which becomes text."""
    parts = list(parts)
    text = "\n".join(_text_of(part) for part in parts if not isinstance(part, ImageBlock))
    images = tuple(part for part in parts if isinstance(part, ImageBlock))
    return ToolOutput(text, "failed" if failed else "completed", images)


def attachment(media_type: str, data: bytes) -> ImageBlock | str:
    return ImageBlock(media_type, data) if media_type in IMAGE_TYPES else left_out(f"data of {media_type}")


def image_at(url: str) -> ImageBlock | str:
    """The image in a `data:` URL. Any other is named, and never fetched."""
    if not url.startswith("data:"):
        return left_out(f"the image {url}")
    media_type, _, encoded = url.removeprefix("data:").partition(";base64,")
    try:
        data = base64.b64decode(encoded)
    except ValueError:
        data = b""
    return attachment(media_type, data) if data else left_out("an image that cannot be read")


def left_out(what: str) -> str:
    return f"[The result also had {what}, which cannot be shown.]"


def _text_of(value: object) -> str:
    try:
        return value if isinstance(value, str) else dump_json(value)
    except Exception:  # As the frameworks show an object that has no JSON form.
        return str(value)


def _json_of(value: Any, sent: dict[str, Any]) -> dict[str, Any]:
    if isinstance(value, dict):
        return {key: json_of(item, *_if_sent(key, sent)) for key, item in value.items()}
    shown: dict[str, Any] = json_of(value, sent)
    return shown


def _if_sent(key: str, sent: dict[str, Any]) -> list[Any]:
    """An argument that was not sent is a default, and a secret in one stays masked."""
    return [sent[key]] if key in sent else []
