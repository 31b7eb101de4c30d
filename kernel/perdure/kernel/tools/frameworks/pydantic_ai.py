"""A Pydantic AI `Tool`."""

import copy
import importlib
from collections.abc import Awaitable
from typing import Any

from perdure.kernel.interfaces.tool import ToolContext, ToolOutput
from perdure.kernel.tools.frameworks.adapter import Adapter, attachment, left_out, output_of
from perdure.kernel.types.errors import ToolError
from perdure.kernel.types.schemas import as_parameters

_HONOURED = {"name", "description", "takes_ctx", "function_schema", "requires_approval", "timeout"}
_WITHOUT_EFFECT = {
    *("docstring_format", "require_parameter_descriptions", "strict", "include_return_schema"),
    *("max_retries", "metadata", "annotations", "durable", "defer_loading"),
}
_REMEDIES = {
    "prepare": "List a copy without it, for the agents that may call it",
    "args_validator": "Write it as a rule, and list a copy without it",
    "sequential": "Give the agent max_parallel_tools = 1, and list a copy without it",
}


class PydanticAIAdapter(Adapter):
    def __init__(self, tool: Any, base: Any) -> None:
        super().__init__(tool)
        self._signature = signature = tool.function_schema
        if signature.takes_ctx:
            self.refuse_context("a RunContext")
        if type(tool).prepare_tool_def is not base.prepare_tool_def:
            self.refuse("it overrides prepare_tool_def, which perdure cannot honour")
        self.refuse_settings(base, _HONOURED | _WITHOUT_EFFECT, _REMEDIES)
        self.needs_approval, self.timeout_s = bool(tool.requires_approval), getattr(tool, "timeout", None)
        self.schema = as_parameters(copy.deepcopy(signature.json_schema))
        self.is_async = signature.is_async
        self._names: dict[str, str] = getattr(signature, "parameter_names", {})  # By their aliases.
        if getattr(signature.validator, "title", "") != "any":  # Or it is from `Tool.from_schema`.
            self.validate_json = self._validate

    def call(self, arguments: Any, ctx: ToolContext) -> object:
        signature = self._signature
        if signature.single_arg_name:
            kwargs = {signature.single_arg_name: arguments}
        else:
            kwargs = {self._names.get(key, key): value for key, value in arguments.items()}
        args = [kwargs.pop(name) for name in signature.positional_fields]
        args += kwargs.pop(signature.var_positional_field) if signature.var_positional_field else ()
        return signature.function(*args, **kwargs)

    async def finish(self, running: Awaitable[object], ctx: ToolContext) -> object:
        errors = importlib.import_module("pydantic_ai.exceptions")
        try:
            return _output(await running)
        except (errors.ModelRetry, getattr(errors, "ToolFailed", errors.ModelRetry)) as error:
            raise ToolError(error.message) from error
        except (errors.ApprovalRequired, errors.CallDeferred) as error:
            problem = f"The tool stopped with {type(error).__name__}, which only Pydantic AI can act on."
            raise ToolError(problem) from error

    def _validate(self, text: str) -> Any:
        values = self._signature.validator.validate_json(text)
        if self._signature.single_arg_name:
            return values[self._signature.single_arg_name]
        aliases = {name: alias for alias, name in self._names.items()}
        return {aliases.get(name, name): value for name, value in values.items()}


def _output(result: Any) -> object:
    if result is None or isinstance(result, ToolOutput):
        return result
    messages = importlib.import_module("pydantic_ai.messages")
    values = [result.return_value, result.content] if isinstance(result, messages.ToolReturn) else [result]
    files = (messages.BinaryContent, messages.FileUrl)
    parts: list[object] = []
    for value in values:
        has_files = isinstance(value, list | tuple) and any(isinstance(item, files) for item in value)
        for item in value if has_files else [value]:
            if isinstance(item, messages.BinaryContent):
                parts.append(attachment(item.media_type, item.data))
            elif item is not None:
                parts.append(left_out(f"the file {item.url}") if isinstance(item, messages.FileUrl) else item)
    return output_of(parts)
