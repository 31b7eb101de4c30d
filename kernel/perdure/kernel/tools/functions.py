"""Tools from typed functions."""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, cast, overload

from perdure.kernel.interfaces.calling import in_thread
from perdure.kernel.interfaces.stuck_threads import Work
from perdure.kernel.interfaces.tool import Tool, ToolContext, ToolLike, ToolOutput, function_tools
from perdure.kernel.tools.arguments import as_sent, relative_paths
from perdure.kernel.types.errors import describe
from perdure.kernel.types.frozen import frozen
from perdure.kernel.types.messages import ImageBlock, ToolCall
from perdure.kernel.types.model import ToolSpec
from perdure.kernel.types.text import dump_json, parse_object

_P = ParamSpec("_P")
_R = TypeVar("_R")


@frozen
class Parsed:
    """What a function's validators made of the input `sent`: `value` in Python, and `arguments` in JSON."""

    tool: FunctionTool[..., Any]
    sent: dict[str, Any]
    value: Any
    arguments: str

    def with_input(self, input: dict[str, Any]) -> Parsed:
        """With these values in place of its own, as far as their types allow. No validator runs."""
        value, input = self.tool._signature.with_input(self.value, input, self.sent)
        return Parsed(self.tool, self.sent, value, dump_json(input))

    def differences_from(self, input: dict[str, Any]) -> list[str]:
        """The arguments whose values are not those that `input` spells."""
        from perdure.kernel.tools.records import differences  # Loads pydantic, which clients don't need.

        return differences(self.value, input)


class ParsedInput(dict[str, Any]):
    """Input that takes its parsed values with it through any wrapper, so that it is not parsed again."""

    def __init__(self, input: Mapping[str, Any], parsed: Parsed) -> None:
        super().__init__(input)
        self.parsed = parsed

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # A copy is plain, as the values may be of any kind.


noted_parses: ContextVar[list[Parsed] | None] = ContextVar("noted_parses", default=None)
"""Where `validate` notes its result while a call is being prepared, in case a wrapper returns a copy."""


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
        resumable: bool = False,
        ask_if_unknown: bool = False,
        version: str | int = "",
        paths: str | Sequence[str] = (),
        commands: str | Sequence[str] = (),
    ) -> None:
        from perdure.kernel.tools.frameworks import adapter_for  # Loads pydantic, which clients don't need.
        from perdure.kernel.tools.signatures import Signature

        self._adapter = adapter = adapter_for(function)
        if adapter:
            function, name = cast(Callable[_P, _R], adapter.call), name or adapter.name
            timeout_s = adapter.timeout_s or timeout_s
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
        switches = {"retry_safe": retry_safe, "resumable": resumable, "ask_if_unknown": ask_if_unknown}
        for option, value in switches.items():
            if not isinstance(value, bool):  # Or "false" would count as true.
                raise TypeError(f"tool {self.name}: {option} must be True or False, not {value!r}")
        if type(version) not in (str, int):
            raise TypeError(f"tool {self.name}: version must be text or a whole number, not {version!r}")
        self._signature = adapter or Signature(function, self.name)
        self.description = self._signature.description if description is None else description
        self.parameters: Mapping[str, Any] = self._signature.schema
        self.timeout_s = timeout_s
        self.retry_safe = retry_safe
        self.resumable = resumable
        self.ask_if_unknown = ask_if_unknown
        self.version = str(version)
        self.paths = self._argument_names("paths", paths)
        self.commands = self._argument_names("commands", commands)
        self.needs_approval = bool(adapter and adapter.needs_approval)
        self._is_async = adapter.is_async if adapter else inspect.iscoroutinefunction(function)
        function_tools[id(self._signature.schema)] = self

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    def validate(self, input: dict[str, Any]) -> dict[str, Any]:
        """The input as the function will get it, with its defaults. Pass it to `execute` as it is."""
        parsed = self._parse(input, getattr(input, "parsed", None))
        if (noted := noted_parses.get()) is not None:
            noted.append(parsed)
        return ParsedInput(parse_object(parsed.arguments), parsed)

    async def execute(self, input: dict[str, Any], ctx: ToolContext) -> object:
        prepared = getattr(ctx, "prepared", None)
        if not isinstance(getattr(prepared, "call", None), ToolCall):  # A tool's own tests may pass a mock.
            prepared = None
        judged = prepared.parsed if prepared else None
        parsed = self._parse(input, getattr(input, "parsed", judged))
        if prepared and parsed is not judged:
            given = parsed.sent if getattr(input, "parsed", None) is parsed else input
            if refusal := await ctx.plan.check_reparsed(ctx, given, parsed):
                return refusal
        function: Callable[..., object] = self.function
        call = functools.partial(function, **self._signature.bind(parsed.value, ctx))
        running = self._run(call, ctx)
        return await (self._adapter.finish(running, ctx) if self._adapter else running)

    async def _run(self, call: Callable[[], object], ctx: ToolContext) -> object:
        if self._is_async:
            result = call()
        else:
            result = await self._in_thread(call, ctx)
        # Work that is only handed back, as by a forgotten `await`, must not be reported as done.
        if inspect.isawaitable(result):
            result = await result
        while inspect.iscoroutine(result):
            result = await result
        return [item async for item in result] if inspect.isasyncgen(result) else _drained(result)

    async def _in_thread(self, call: Callable[[], object], ctx: ToolContext) -> object:
        on_late = functools.partial(_report_late, ctx)
        tenant = getattr(ctx, "tenant", "")  # A tool's own tests may pass anything as the context.
        try:
            return await in_thread(lambda: _drained(call()), Work(tenant, self.name), on_late)
        except asyncio.CancelledError:
            if ctx:
                ctx.effect.leave_work_running()
            raise

    def _parse(self, input: dict[str, Any], earlier: Parsed | None) -> Parsed:
        """Parse `input`, unless it is what came of parsing `earlier`. Then only changes to it are new."""
        kept: dict[str, Any] = {}
        if earlier and earlier.tool is self:
            if dump_json(input) == earlier.arguments or input == (shown := parse_object(earlier.arguments)):
                return earlier
            sent = as_sent(input, shown, earlier.sent)
            kept = {key: input[key] for key in input.keys() - sent.keys()}  # A default may be new each time.
            input = sent
        value, shown = self._signature.parse(input)
        parsed = Parsed(self, dict(input), value, dump_json(shown))
        wanted = shown | kept | {name: relative_paths(shown[name]) for name in self.paths if name in shown}
        return parsed if wanted == shown else parsed.with_input(wanted)

    def _argument_names(self, option: str, names: str | Sequence[str]) -> tuple[str, ...]:
        names, known = [names] if isinstance(names, str) else names, self.parameters.get("properties", ())
        if unknown := [name for name in names if name not in known]:
            takes = ", ".join(known) or "none"
            raise ValueError(
                f"tool {self.name}: {option} names {unknown[0]!r}, but its arguments are {takes}"
            )
        return tuple(names)


class _Options(TypedDict, total=False):
    name: str
    description: str
    timeout_s: float | None
    retry_safe: bool
    resumable: bool
    ask_if_unknown: bool
    version: str | int
    paths: str | Sequence[str]
    commands: str | Sequence[str]


@overload
def define_tool(function: Callable[_P, _R], /, **options: Unpack[_Options]) -> FunctionTool[_P, _R]: ...
@overload
def define_tool(**options: Unpack[_Options]) -> Callable[[Callable[_P, _R]], FunctionTool[_P, _R]]: ...
@overload
def define_tool(function: ToolLike, /, **options: Unpack[_Options]) -> FunctionTool[..., Any]: ...
def define_tool(function: Any = None, /, **options: Unpack[_Options]) -> Any:
    """Make a `Tool` from a typed function. Works as a decorator, with or without options.

    The arguments are the function's parameters, or the fields of its one pydantic model or dataclass.
    The docstring describes the tool and its arguments. A parameter of type `ToolContext` gets the
    context. A plain `def` runs in a thread. A LangChain, OpenAI Agents or Pydantic AI tool can take the
    function's place.

    `timeout_s` is 600 unless set. `retry_safe` says that the tool may run again after a crash, with the
    same `ctx.idempotency_key`. `ask_if_unknown` has a person settle a call that was interrupted.
    `resumable` says that all its effects are inside `ctx.step`, so it may wait and run again from its top.

    Change `version` when the same arguments come to mean something else: calls that were approved before
    are then asked about again. `paths` names arguments that are relative paths, which rules and the
    function get in normal form. `commands` names shell commands, which rules judge piece by piece.
    """
    if unknown := options.keys() - _Options.__annotations__.keys():
        known = ", ".join(_Options.__annotations__)
        raise TypeError(f"define_tool has no option {min(unknown)!r}. It takes a typed function, and {known}")
    if function is None:
        return functools.partial(FunctionTool, **options)
    return FunctionTool(function, **options)


def to_tool(value: Tool | ToolLike | Callable[..., Any]) -> Tool:
    if isinstance(value, Tool):
        return value
    from perdure.kernel.tools.frameworks import is_adaptable

    if not (callable(value) or is_adaptable(value)):
        raise TypeError(f"{value!r} is not a tool: pass a function, or an instance of a subclass of Tool")
    return define_tool(value)


def to_tool_spec(tool: Tool | ToolLike | Callable[..., Any]) -> ToolSpec:
    """Describe a tool as a model sees it: name, description and the JSON Schema of its arguments."""
    described: Any = tool if hasattr(tool, "parameters") else to_tool(tool)
    return ToolSpec(described.name, described.description, dump_json(described.parameters))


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


def _drained(result: object) -> object:
    return list(result) if inspect.isgenerator(result) else result


def _report_late(ctx: ToolContext, value: object, error: BaseException | None) -> None:
    ctx.effect.report_late(describe(error) if error else to_output(value).content)
