"""The onion: layers around each model call and each tool call, and hooks around a run."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

from perdure.kernel.core.state import State
from perdure.kernel.events import Done, StoredEvent
from perdure.kernel.interfaces.calling import accepts
from perdure.kernel.interfaces.contexts import Context, ModelCallContext, TurnContext
from perdure.kernel.interfaces.tool import Tool, ToolContext, ToolOutput
from perdure.kernel.types.model import ModelResponse

_A = TypeVar("_A")
_B = TypeVar("_B")
_C = TypeVar("_C", contravariant=True)
_R = TypeVar("_R", covariant=True)


class _Next(Protocol[_C, _R]):
    def __call__(self, ctx: _C | None = None, /) -> Awaitable[_R]: ...


NextModelCall: TypeAlias = _Next[ModelCallContext, ModelResponse]
"""The rest of the onion. Call it with no argument, or with a changed context."""

NextToolCall: TypeAlias = _Next[ToolContext, ToolOutput]
"""The rest of the onion. Call it with no argument, or with a changed context."""


class Observer(Protocol):
    """Watches one session for as long as this process drives it. Its methods must be quick and not raise."""

    def on_record(self, event: StoredEvent, state: State) -> StoredEvent:
        """See an event before it is applied, and return it or a copy. It may yet be dropped."""

    def on_commit(self, events: Sequence[StoredEvent], started: float, ended: float) -> None:
        """See events that are now durable, and when their commit began and ended."""

    def close(self) -> None:
        """The session is idle, is waiting, or has moved elsewhere."""


class Middleware:
    """One layer of an agent. Override the methods that you need; the first layer listed is the outermost.

    The onion wraps one call, never the run. A call that waits for a person unwinds and later enters the
    onion again from the top, perhaps in another process, so code before `next()` may run more than once.
    Let `BaseException`s pass. An exception from a model hook ends the run; from a tool layer, it becomes
    the call's error result. Once the tool has started, that is "outcome unknown" unless it is a `ToolError`.
    A hook that is a plain `def` is called on the event loop, so it must not block.
    """

    async def before_agent(self, ctx: TurnContext) -> None:
        """Called before a run's first model call."""

    async def before_model(self, ctx: TurnContext) -> None:
        """Called before each turn's model call, while the conversation can still be added to."""

    async def wrap_model_call(self, ctx: ModelCallContext, next: NextModelCall) -> ModelResponse:
        """Return the model's response, usually by awaiting `next()`."""
        return await next()

    async def wrap_tool_call(self, ctx: ToolContext, next: NextToolCall) -> ToolOutput:
        """Return the call's result, usually by awaiting `next()`."""
        return await next()

    async def after_agent(self, ctx: TurnContext, done: Done) -> None:
        """Called however a run ends, innermost layer first, with the `done` event that will follow."""

    async def tools(self, ctx: Context) -> Iterable[Tool]:
        """Return tools to offer beside the agent's own."""
        return ()

    def observe(self, session_id: str) -> Observer | None:
        """Return something to watch a session that this process begins to drive."""
        return None


def hooks(middleware: Iterable[Middleware], name: str) -> list[Callable[..., Any]]:
    """The layers' own versions of one method."""
    default = getattr(Middleware, name)
    return [
        hook
        for layer in middleware
        if (hook := getattr(layer, name, None)) and getattr(hook, "__func__", None) is not default
    ]


def awaitable_hooks(middleware: Iterable[Middleware], name: str) -> list[Callable[..., Awaitable[Any]]]:
    """`hooks`, with any plain function among them made async."""
    return [
        hook if inspect.iscoroutinefunction(hook) else _as_async(hook) for hook in hooks(middleware, name)
    ]


def observers(middleware: Iterable[Middleware], session_id: str) -> list[Observer]:
    return [observer for observe in hooks(middleware, "observe") if (observer := observe(session_id))]


def compose_model_call(
    middleware: Iterable[Middleware], call: Callable[[ModelCallContext], Awaitable[ModelResponse]]
) -> Callable[[ModelCallContext], Awaitable[ModelResponse]]:
    """Put `call` inside each layer's `wrap_model_call`, the first layer outermost."""
    return compose(hooks(middleware, "wrap_model_call"), call)


def compose_tool_call(
    middleware: Iterable[Middleware], call: Callable[[ToolContext], Awaitable[ToolOutput]]
) -> Callable[[ToolContext], Awaitable[ToolOutput]]:
    """Put `call` inside each layer's `wrap_tool_call`, the first layer outermost."""
    return compose(hooks(middleware, "wrap_tool_call"), call)


async def run_lifecycle(
    middleware: Sequence[Middleware],
    hook: Literal["before_agent", "before_model", "after_agent"],
    ctx: TurnContext,
    *arguments: Done,
) -> None:
    """Await one hook of each layer in turn: in the order listed, or in reverse for `after_agent`."""
    for run in hooks(reversed(middleware) if hook == "after_agent" else middleware, hook):
        # `after_agent` may leave out `done`, and so look like the other hooks.
        result = run(ctx, *arguments) if arguments and accepts(run, 1 + len(arguments)) else run(ctx)
        if inspect.isawaitable(result):
            await result


def compose(wrappers: Sequence[Callable[..., Any]], call: Callable[[_A], _B]) -> Callable[[_A], _B]:
    for wrap in reversed(wrappers):
        call = _layer(wrap, call)
    return call


def bad_return(hook: str, value: object) -> TypeError:
    """For a layer that has left out `return` or `await`."""
    if inspect.iscoroutine(value):
        value.close()
        return TypeError(f"a middleware's {hook} calls next() without await")
    return TypeError(f"a middleware's {hook} returned {value!r:.200}: end it with `return await next()`")


def _as_async(hook: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    async def call(ctx: Context) -> Any:
        result = hook(ctx)
        return await result if inspect.isawaitable(result) else result

    return call


def _layer(wrap: Callable[..., Any], inner: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda ctx: wrap(ctx, lambda changed=None: inner(ctx if changed is None else _like(ctx, changed)))


def _like(ctx: object, changed: object) -> object:
    if not isinstance(changed, type(ctx)):
        raise TypeError(f"next takes nothing or ctx.replace(...), not a {type(changed).__name__}")
    return changed
