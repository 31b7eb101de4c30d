"""A LangChain `BaseTool`. It runs through its own `invoke`, with its callbacks and `handle_tool_error`."""

import copy
import importlib
import inspect
import typing
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter, create_model

from perdure.kernel.interfaces.tool import ToolContext, ToolOutput
from perdure.kernel.tools.frameworks.adapter import Adapter, image_at, left_out, output_of
from perdure.kernel.tools.signatures import json_schema
from perdure.kernel.types.schemas import as_parameters

_CATCH_ALLS = {"args", "kwargs"}  # The fields that LangChain makes of `*args` and `**kwargs`.


class LangChainAdapter(Adapter):
    def __init__(self, tool: Any, base: Any) -> None:
        super().__init__(tool)
        self._tools = importlib.import_module("langchain_core.tools")
        if tool.return_direct:
            self.refuse("it sets return_direct, which perdure cannot honour. List a copy without it")
        if isinstance(tool, self._tools.StructuredTool | self._tools.Tool):
            self.is_async = tool.coroutine is not None
            function = tool.coroutine or tool.func
        else:
            self.is_async = type(tool)._arun is not base._arun
            function = tool._arun if self.is_async else tool._run
        model = self._arguments_model()
        if injected := _injected(function, model):
            self.refuse_context(f"the injected argument {injected[0]!r}")
        if isinstance(model, dict):
            self.schema = as_parameters(copy.deepcopy(model))
        elif issubclass(model, BaseModel):
            try:
                self.schema = json_schema(TypeAdapter(model))
            except PydanticUserError as error:
                self.refuse(f"a model can only pass types that JSON holds. {error.message.split('. ')[0]}")
            self.validate_json = model.model_validate_json
        else:
            self.refuse("its args_schema is a model of pydantic 1. Make it one of pydantic 2")
        if self.schema.get("description") == self.description:
            del self.schema["description"]

    def call(self, arguments: Any, ctx: ToolContext) -> object:
        unset = _CATCH_ALLS - arguments.model_fields_set if isinstance(arguments, BaseModel) else ()
        values = {key: value for key, value in dict(arguments).items() if key not in unset}
        call = {"type": "tool_call", "id": ctx.call_id, "name": self.name, "args": values}
        # A tool with a JSON Schema validates nothing. The work stays with the original, which may have state.
        unchecked = self.tool.model_copy()
        vars(unchecked).update(args_schema=self.schema, _run=self.tool._run, _arun=self.tool._arun)
        return self._call_async(unchecked, call) if self.is_async else _output(unchecked.invoke(call))

    async def _call_async(self, tool: Any, call: dict[str, Any]) -> ToolOutput:
        return _output(await tool.ainvoke(call))

    def _arguments_model(self) -> Any:
        if self.tool.args_schema is not None:
            return self.tool.args_schema
        if isinstance(self.tool, self._tools.Tool):
            return create_model(self.name, tool_input=(str, ...))
        return self.tool.get_input_schema()


def _injected(function: Any, model: Any) -> list[str]:
    """The arguments that a graph or a caller's config would supply."""
    base = importlib.import_module("langchain_core.tools.base")
    config = importlib.import_module("langchain_core.runnables").RunnableConfig
    function = getattr(function, "func", function)  # functools.partial
    try:
        hints = typing.get_type_hints(function, include_extras=True)
    except (NameError, TypeError):  # A type that is imported for the type checker only, or no signature.
        hints = inspect.get_annotations(function) if callable(function) else {}
    fields = {} if isinstance(model, dict) else base.get_all_basemodel_annotations(model)
    return [
        name
        for name, hint in (*hints.items(), *fields.items())
        if name != "return" and (base._is_injected_arg_type(hint) or hint is config)
    ]


def _output(message: Any) -> ToolOutput:
    if getattr(message, "type", None) != "tool":
        kind = type(message).__name__
        return ToolOutput(f"The tool ran, but returned a {kind}, which only LangGraph can apply.", "failed")
    content = message.content
    has_blocks = isinstance(content, list) and any(isinstance(item, dict) for item in content)
    return output_of(map(_part, content) if has_blocks else [content], failed=message.status == "error")


def _part(block: object) -> object:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image", "mime_type": kind, "base64": data} | {
            "type": "image",
            "mime_type": kind,
            "data": data,
        }:
            return image_at(f"data:{kind};base64,{data}")
        case {"image_url": {"url": str(url)} | str(url)} | {"type": "image", "url": str(url)}:
            return image_at(url)
        case {"type": "image" | "file" | "audio" | "video" as kind}:
            return left_out(f"a block of {kind}")
    return block
