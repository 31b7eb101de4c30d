"""Tools from typed functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, get_args, overload

from perdure.kernel.calling import in_thread
from perdure.kernel.errors import ToolError, describe
from perdure.kernel.events import ToolStatus
from perdure.kernel.messages import ImageBlock, ToolCall
from perdure.kernel.model import ToolSpec
from perdure.kernel.strategies import Tool
from perdure.kernel.text import dump_json

if TYPE_CHECKING:
    from perdure.kernel.contexts import ToolContext

_P = ParamSpec("_P")
_R = TypeVar("_R")
_STATUSES = get_args(ToolStatus)


@dataclass(frozen=True, slots=True)
class ToolOutput:
    """A tool's result in full, for when plain text will not do."""

    content: str
    status: ToolStatus = "completed"
    images: tuple[ImageBlock, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.content, str) or self.status not in _STATUSES:
            raise ValueError(f"a ToolOutput is text and one of {', '.join(_STATUSES)}")
        if not isinstance(self.images, tuple):
            object.__setattr__(self, "images", tuple(self.images))

    @property
    def is_error(self) -> bool:
        return self.status != "completed"


class FunctionTool(Generic[_P, _R]):
    """A `Tool` made by `define_tool`. Calling it calls the function itself."""

    def __init__(
        self,
        function: Callable[_P, _R],
        *,
        name: str | None = None,
        description: str | None = None,
        timeout_s: float | None = 600.0,
        retry_safe: bool = False,
        ask_if_unknown: bool = False,
    ) -> None:
        from perdure.kernel.signatures import Signature  # Loads pydantic, which clients don't need.

        if not callable(function):
            raise TypeError(f"define_tool takes a function, not {function!r}: to name it, pass name=...")
        self.function = function
        self.name = name or str(getattr(function, "__name__", ""))
        if not self.name or self.name == "<lambda>":
            raise TypeError(f"{function!r} has no name of its own: pass name=... to define_tool")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"tool {self.name} must return its result, not yield it")
        if timeout_s is not None and not (isinstance(timeout_s, int | float) and timeout_s > 0):
            raise ValueError(f"tool {self.name}: timeout_s must be over 0, or None, not {timeout_s!r}")
        for option, value in (("retry_safe", retry_safe), ("ask_if_unknown", ask_if_unknown)):
            if not isinstance(value, bool):  # Or "false" would count as true.
                raise TypeError(f"tool {self.name}: {option} must be True or False, not {value!r}")
        self._signature = Signature(function, self.name)
        self.description = self._signature.description if description is None else description
        self.parameters: Mapping[str, Any] = self._signature.schema
        self.timeout_s = timeout_s
        self.retry_safe = retry_safe
        self.ask_if_unknown = ask_if_unknown
        self._is_async = inspect.iscoroutinefunction(function)

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    def validate(self, input: dict[str, Any]) -> dict[str, Any]:
        return self._signature.coerce(input)

    def understand(self, input: dict[str, Any]) -> dict[str, Any]:
        """Valid input as the function will get it, after validators, aliases and default factories."""
        return self._signature.understand(input)

    async def execute(self, input: dict[str, Any], ctx: ToolContext) -> object:
        function: Callable[..., object] = self.function
        call = functools.partial(function, **self._signature.bind(input, ctx))
        if self._is_async:
            result = call()
        else:
            result = await in_thread(lambda: _drained(call()), functools.partial(_report_late, ctx))
        # Work that is only handed back, as by a forgotten `await`, must not be reported as done.
        if inspect.isawaitable(result):
            result = await result
        while inspect.iscoroutine(result):
            result = await result
        return [item async for item in result] if inspect.isasyncgen(result) else _drained(result)


class _Options(TypedDict, total=False):
    name: str
    description: str
    timeout_s: float | None
    retry_safe: bool
    ask_if_unknown: bool


@overload
def define_tool(function: Callable[_P, _R], /, **options: Unpack[_Options]) -> FunctionTool[_P, _R]: ...
@overload
def define_tool(**options: Unpack[_Options]) -> Callable[[Callable[_P, _R]], FunctionTool[_P, _R]]: ...
def define_tool(function: Callable[..., Any] | None = None, /, **options: Unpack[_Options]) -> Any:
    """Make a `Tool` from a typed function. Works as a decorator, with or without options.

    The arguments are the function's parameters, or the fields of its one pydantic model or dataclass.
    The docstring describes the tool and its arguments. A parameter of type `ToolContext` gets the
    context. A plain `def` runs in a thread.

    `timeout_s` is 600 unless set. `retry_safe` says that the tool may run again after a crash, with the
    same `ctx.idempotency_key`. `ask_if_unknown` has a person settle a call that was interrupted.
    """
    if unknown := options.keys() - _Options.__annotations__.keys():
        known = ", ".join(_Options.__annotations__)
        raise TypeError(f"define_tool has no option {min(unknown)!r}. It takes a typed function, and {known}")
    if function is None:
        return functools.partial(FunctionTool, **options)
    return FunctionTool(function, **options)


def to_tool(value: Tool | Callable[..., Any]) -> Tool:
    if isinstance(value, Tool):
        return value
    if not callable(value):
        raise TypeError(f"{value!r} is not a tool: pass a function, or an instance of a subclass of Tool")
    return FunctionTool(value)


def to_tool_spec(tool: Tool | Callable[..., Any]) -> ToolSpec:
    """Describe a tool as a model sees it: name, description and the JSON Schema of its arguments."""
    described = tool if hasattr(tool, "parameters") else to_tool(tool)
    return ToolSpec(described.name, described.description, dump_json(described.parameters))  # type: ignore[union-attr]


def to_output(value: object) -> ToolOutput:
    match value:
        case str():
            return ToolOutput(value)
        case ToolOutput():
            return value
        case ImageBlock():
            return ToolOutput("", images=(value,))
        case None:
            return ToolOutput("Done.")
    try:
        return ToolOutput(dump_json(value))
    except Exception as error:  # Told that the call failed, the model would make it again.
        return ToolOutput(
            f"The call succeeded, so do not repeat it. Its result ({type(value).__name__}) cannot be shown, "
            f"as a tool must return text or what JSON can hold: {describe(error)}"
        )


def validated_call(tool: Tool, call: ToolCall) -> ToolCall:
    """The call as its tool will understand it, so that a policy cannot be passed by `"100"` for `100`."""
    try:
        input = call.input
    except ValueError as error:
        raise ToolError(f"Invalid arguments for {tool.name}: {error}") from None
    arguments = dump_json(tool.validate(input))
    return call if arguments == call.arguments else replace(call, arguments=arguments)


def _drained(result: object) -> object:
    return list(result) if inspect.isgenerator(result) else result


def _report_late(ctx: ToolContext, value: object, error: BaseException | None) -> None:
    ctx.effect.report_late(describe(error) if error else to_output(value).content)
