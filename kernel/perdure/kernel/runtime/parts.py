"""Refusing a part that cannot do its job, in a line that says what to change."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from perdure.kernel.interfaces.middleware import Middleware

if TYPE_CHECKING:
    from perdure.kernel.library.agent import Agent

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


def check_parts(agent: Agent[Any]) -> None:
    """Raise now for a part or a setting that would fail in the middle of a run, or be ignored."""
    _check_settings(agent)
    for field, (protocol, _) in _ROLES.items():
        part = getattr(agent, field)
        if not (_fits(part, field) or (part is None and field in _OPTIONAL)):
            raise TypeError(f"{field} must be {protocol}, not {part!r}{_advice(part)}")
    for field in ("approval_handler", "input_handler"):
        if (handler := getattr(agent, field)) is not None and not callable(handler):
            raise TypeError(f"{field} must be a function of the request, not {handler!r}")
    for field in ("tools", "middleware"):
        if isinstance(parts := getattr(agent, field), str) or not isinstance(parts, Collection):
            raise TypeError(f"{field} must be a list, not {parts!r}")
    for layer in agent.middleware:
        if not _is_layer(layer):
            raise TypeError(f"{layer!r} is not middleware{_advice(layer) or ': subclass Middleware'}")
        for name in dir(type(layer)):
            if _LIKE_A_HOOK.fullmatch(name) and name not in _HOOKS:
                hooks = ", ".join(_HOOKS)
                raise TypeError(f"{type(layer).__name__}.{name} would never be called. The hooks are {hooks}")


def _check_settings(agent: Agent[Any]) -> None:
    for field in ("system", "name", "session_id"):
        if not isinstance(text := getattr(agent, field), str) and (field, text) != ("system", None):
            raise TypeError(f"{field} must be text, not {text!r}")
    for field, least in _COUNTS_MIN.items():
        count = getattr(agent, field)
        if not (isinstance(count, int) and count >= least) and (field, count) != ("max_turns", math.inf):
            raise ValueError(f"{field} must be a whole number, at least {least}, not {count!r}")
    for field in _CAPS:
        if (cap := getattr(agent, field)) is not None and not (isinstance(cap, int | float) and cap > 0):
            raise ValueError(f"{field} must be a number over 0, or None, not {cap!r}")


def _fits(part: object, field: str) -> bool:
    return not inspect.isclass(part) and all(hasattr(part, name) for name in _ROLES[field][1])


def _is_layer(part: object) -> bool:
    return not inspect.isclass(part) and any(hasattr(part, name) for name in _HOOKS)


def _advice(part: object) -> str:
    if inspect.isclass(part):
        return ": add the parentheses that make an instance"
    if field := next((field for field in _ROLES if _fits(part, field)), None):
        return f": pass it as {field}="
    return ": pass it in middleware=[...]" if _is_layer(part) else ""
