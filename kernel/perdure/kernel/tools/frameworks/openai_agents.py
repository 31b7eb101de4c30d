"""A `FunctionTool` of the OpenAI Agents SDK."""

import copy
import importlib
import inspect
from collections.abc import Awaitable
from typing import Any, NoReturn

from perdure.kernel.interfaces.tool import ToolContext, ToolOutput
from perdure.kernel.tools.frameworks.adapter import Adapter, image_at, left_out, output_of
from perdure.kernel.types.errors import ToolError
from perdure.kernel.types.schemas import as_parameters
from perdure.kernel.types.text import dump_json

_HONOURED = {
    "needs_approval",
    "timeout_seconds",
    "_failure_error_function",
    "_use_default_failure_error_function",
}
_WITHOUT_EFFECT = {
    *("strict_json_schema", "defer_loading", "timeout_behavior", "timeout_error_function"),
    *("_tool_namespace", "_tool_namespace_description", "_tool_origin", "_emit_tool_origin"),
}
_REMEDIES = {
    "is_enabled": "List a copy without it, for the agents that may call it",
    "tool_input_guardrails": "Write each as a rule, and list a copy without them",
    "tool_output_guardrails": "Write each as middleware, and list a copy without them",
    "_is_agent_tool": "Make that agent a subagent",
}


class OpenAIAgentsAdapter(Adapter):
    def __init__(self, tool: Any, base: Any) -> None:
        super().__init__(tool)
        if "__wrapped__" not in vars(base):  # Then it could only be called so that it validates again.
            self.refuse("this version of openai-agents hides a tool's function. Upgrade it")
        self.refuse_settings(base, _HONOURED | _WITHOUT_EFFECT, _REMEDIES)
        if not isinstance(tool.needs_approval, bool):
            self.refuse(
                "its needs_approval is a function, which perdure cannot honour. "
                "Write it as a rule that asks, and list a copy without it"
            )
        self.needs_approval, self.timeout_s = tool.needs_approval, tool.timeout_seconds
        self.schema = as_parameters(copy.deepcopy(tool.params_json_schema))
        self._function = getattr(tool, "__wrapped__", None)
        self.is_async = self._function is None or inspect.iscoroutinefunction(self._function)
        if self._function is not None:
            read = importlib.import_module("agents.function_schema").function_schema
            self._signature = read(self._function, name_override=self.name, strict_json_schema=False)
            if self._signature.takes_context:
                self.refuse_context("a RunContextWrapper")
            self.validate_json = self._signature.params_pydantic_model.model_validate_json

    def call(self, arguments: Any, ctx: ToolContext) -> object:
        if self._function is None:  # It was built by hand, and reads the JSON itself.
            text = dump_json(arguments)
            return self.tool.on_invoke_tool(self._context(ctx, text), text)
        args, kwargs = self._signature.to_call_args(arguments)
        return self._function(*args, **kwargs)

    async def finish(self, running: Awaitable[object], ctx: ToolContext) -> object:
        try:
            result = await running
        except Exception as error:
            if (word := self.tool._failure_error_function) is None:
                raise
            told = word(self._context(ctx, ctx.call.arguments), error)
            return output_of([await told if inspect.isawaitable(told) else told], failed=True)
        if result is None or isinstance(result, ToolOutput):
            return result
        items = result if isinstance(result, list | tuple) else [result]
        parts = list(map(_part, items))
        return output_of(parts if parts and None not in parts else [result])

    def _context(self, ctx: ToolContext, arguments: str) -> object:
        make = importlib.import_module("agents.tool_context").ToolContext
        return make(_NoContext(), tool_name=self.name, tool_call_id=ctx.call_id, tool_arguments=arguments)


class _NoContext:
    """In place of the run's context. `None` would let a check such as `if ctx.context and ...` pass."""

    def _fail(self, *_: object) -> NoReturn:
        raise ToolError("This tool reads the context of an OpenAI Agents run, which perdure cannot supply.")

    __getattr__ = __getitem__ = __contains__ = __bool__ = _fail


def _part(item: Any) -> object:
    """A `ToolOutputText` or the like, or its dict, as text or an image. `None` for any other value."""
    is_theirs = any(base.__module__ == "agents.tool" for base in type(item).__mro__)
    fields: Any = vars(item) if is_theirs else item
    match fields:
        case {"type": "text", "text": str(text)} if is_theirs or len(item) == 2:
            return text
        case {"type": "image", "image_url": str(url)}:
            return image_at(url)
        case {"type": "image" | "file"} if {*fields} & {"file_id", "file_data", "file_url"}:
            return left_out("a file")
    return None
