"""What an agent is assembled from. A part that cannot do its job is refused, with what to change."""

import inspect
import math
import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, Literal, TypeAlias

from typing_extensions import TypeVar

from perdure.kernel.codecs.native import native_codec
from perdure.kernel.interfaces import strategies
from perdure.kernel.interfaces.contexts import Compactor
from perdure.kernel.interfaces.lifespan import LifespanFunction
from perdure.kernel.interfaces.middleware import Middleware
from perdure.kernel.interfaces.strategies import NoopSandbox
from perdure.kernel.interfaces.tool import Tool, ToolLike
from perdure.kernel.log.checkpointer import MemoryCheckpointer
from perdure.kernel.window.engine import ContextEngine

OutputT = TypeVar("OutputT", default=None)
Until: TypeAlias = Literal["done", "waiting"]


@dataclass(eq=False)
class AgentParts(Generic[OutputT]):
    model: strategies.ModelProvider
    _: KW_ONLY
    system: str = ""
    tools: Sequence[Tool | ToolLike | Callable[..., Any]] = field(default_factory=list)
    middleware: Sequence[Middleware] = field(default_factory=list)
    lifespan: LifespanFunction | None = None
    """Makes an async context manager, whose value tools get as `ctx.deps`. `async with agent` opens it."""
    output: type[OutputT] | Mapping[str, Any] | None = None
    codec: strategies.ToolCallCodec = field(default_factory=native_codec)
    compactor: Compactor | None = field(default_factory=ContextEngine)
    """Keeps the conversation within the model's window. `None` turns that off."""
    policy: strategies.PermissionPolicy | None = None
    approval_handler: strategies.ApprovalHandler | None = None
    input_handler: strategies.InputHandler | None = None
    sandbox: strategies.Sandbox = field(default_factory=NoopSandbox)
    checkpointer: strategies.Checkpointer = field(default_factory=MemoryCheckpointer)
    store: strategies.Store | None = None
    """Takes the place of `checkpointer`, through `legacy_store_adapter`."""

    name: str = "agent"
    session_id: str = field(default_factory=lambda: secrets.token_hex(6))
    max_turns: int = 50
    max_parallel_tools: int = 10
    max_repairs: int = 2
    max_tokens: int | None = None
    """A session that has used this many tokens, or `max_cost_usd`, pauses and asks for more."""
    max_cost_usd: float | None = None
    max_tasks: int = 32
    task_timeout_s: float | None = 86_400.0
    approval_deadline_s: float | None = None
    until: Until = "done"
    """With `waiting`, a run returns as soon as it can only wait, and a request with no handler stays open."""
    callback_url: Callable[[str, str], str] | None = None
    """Makes the URL of `ctx.callback`, from a session's id and the callback's. See `Agent.call_back`."""


# Each field's protocol, and what the loop cannot do without.
_ROLES = {
    "model": ("a ModelProvider, such as make_provider(...)", ("id", "stream")),
    "codec": ("a ToolCallCodec", ("encode", "decode", "text_filter")),
    "compactor": ("a Compactor", ("compact",)),
    "policy": ("a PermissionPolicy, such as policy(...)", ("check",)),
    "sandbox": ("a Sandbox", ("wrap",)),
    "checkpointer": ("a Checkpointer", ("append", "read", "head")),
    "store": ("a Store", ("load", "save")),
}
_OPTIONAL = ("compactor", "policy", "store")
_HOOKS = [name for name in vars(Middleware) if not name.startswith("_")]
_LIKE_A_HOOK = re.compile(r"(before|after|wrap)_(agent|model|tool)s?(_calls?)?")
_COUNTS_MIN = {"max_turns": 1, "max_parallel_tools": 1, "max_repairs": 0, "max_tasks": 0}
_CAPS = ("max_tokens", "max_cost_usd", "task_timeout_s", "approval_deadline_s")


def check_parts(agent: AgentParts[Any]) -> None:
    """Raise now for a part or a setting that would fail in the middle of a run, or be ignored."""
    _check_settings(agent)
    for key, (protocol, _) in _ROLES.items():
        part = getattr(agent, key)
        if not (_fits(part, key) or (part is None and key in _OPTIONAL)):
            raise TypeError(f"{key} must be {protocol}, not {part!r}{_advice(part)}")
    for key in ("approval_handler", "input_handler"):
        if (handler := getattr(agent, key)) is not None and not callable(handler):
            raise TypeError(f"{key} must be a function of the request, not {handler!r}")
    for key in ("tools", "middleware"):
        if isinstance(parts := getattr(agent, key), str) or not isinstance(parts, Collection):
            raise TypeError(f"{key} must be a list, not {parts!r}")
    for layer in agent.middleware:
        if not _is_layer(layer):
            raise TypeError(f"{layer!r} is not middleware{_advice(layer) or ': subclass Middleware'}")
        for name in dir(type(layer)):
            if _LIKE_A_HOOK.fullmatch(name) and name not in _HOOKS:
                hooks = ", ".join(_HOOKS)
                raise TypeError(f"{type(layer).__name__}.{name} would never be called. The hooks are {hooks}")


def checked_until(agent: AgentParts[Any], until: Until) -> Until:
    if until not in ("done", "waiting"):
        raise ValueError(f"until must be 'done' or 'waiting', not {until!r}")
    if until == "waiting" and agent.store is not None:
        raise ValueError("a store keeps only messages, so until='waiting' needs a checkpointer in its place")
    return until


def _check_settings(agent: AgentParts[Any]) -> None:
    for key in ("system", "name", "session_id"):
        if not isinstance(text := getattr(agent, key), str) and (key, text) != ("system", None):
            raise TypeError(f"{key} must be text, not {text!r}")
    for key, least in _COUNTS_MIN.items():
        count = getattr(agent, key)
        if not (isinstance(count, int) and count >= least) and (key, count) != ("max_turns", math.inf):
            raise ValueError(f"{key} must be a whole number, at least {least}, not {count!r}")
    checked_until(agent, agent.until)
    for key in _CAPS:
        if (cap := getattr(agent, key)) is not None and not (isinstance(cap, int | float) and cap > 0):
            raise ValueError(f"{key} must be a number over 0, or None, not {cap!r}")


def _fits(part: object, key: str) -> bool:
    return not inspect.isclass(part) and all(hasattr(part, name) for name in _ROLES[key][1])


def _is_layer(part: object) -> bool:
    return not inspect.isclass(part) and any(hasattr(part, name) for name in _HOOKS)


def _advice(part: object) -> str:
    if inspect.isclass(part):
        return ": add the parentheses that make an instance"
    if key := next((key for key in _ROLES if _fits(part, key)), None):
        return f": pass it as {key}="
    return ": pass it in middleware=[...]" if _is_layer(part) else ""
