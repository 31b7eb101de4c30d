"""A provider's settings, and the checks that they can be sent."""

import asyncio
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_THINKING_TOKENS_MIN = 1024
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_OUR_HEADERS = ("host", "content-length", "content-type", "transfer-encoding")
_OUR_FIELDS = ("model", "messages", "input", "system", "instructions", "tools", "stream")


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The arguments of `make_provider`, with the model's name split at its first colon."""

    prefix: str
    model: str
    base_url: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    context_window: int | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    tool_choice: str | None = None
    thinking_tokens: int | None = None
    reasoning_effort: str | None = None
    idle_timeout_s: float | None = None
    takes_pdfs: bool | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    slots: int | asyncio.Semaphore | None = None

    def __post_init__(self) -> None:
        for name in "context_window", "max_output_tokens", "idle_timeout_s":
            require_positive(name, getattr(self, name))
        if self.temperature is not None and not 0 <= self.temperature <= 2:
            raise ValueError(f"temperature must be from 0 to 2, not {self.temperature}")
        if self.top_p is not None and not 0 <= self.top_p <= 1:
            raise ValueError(f"top_p must be from 0 to 1, not {self.top_p}")
        if self.thinking_tokens is not None and self.thinking_tokens < _THINKING_TOKENS_MIN:
            raise ValueError(
                f"thinking_tokens must be at least {_THINKING_TOKENS_MIN}, not {self.thinking_tokens}"
            )
        if self.tool_choice is not None and not (isinstance(self.tool_choice, str) and self.tool_choice):
            raise ValueError('tool_choice must be "auto", "required", "none" or the name of a tool')
        _check_headers(self.headers)
        _check_extra_body(self.extra_body)

    @property
    def forces_a_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")


def merged(body: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """`extra` laid over `body`, table by table. `None` takes a field away."""
    fields = dict(body)
    for name, value in extra.items():
        if value is None:
            fields.pop(name, None)
        elif isinstance(value, Mapping) and isinstance(fields.get(name), dict):
            fields[name] = merged(fields[name], value)
        else:
            fields[name] = value
    return fields


def require_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"{name} must be more than 0, not {value}")


def _check_headers(headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError("headers has a name that is not one word, such as X-Title")
        if name.lower() in _OUR_HEADERS:
            raise ValueError(f"headers cannot set {name}, which follows from the request")
        if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
            raise ValueError(f"the header {name} must be one line of ASCII text")


def _check_extra_body(extra_body: Mapping[str, Any]) -> None:
    if taken := [name for name in _OUR_FIELDS if name in extra_body]:
        raise ValueError(f"extra_body cannot set {taken[0]}: the log would no longer say what was sent")
    try:
        json.dumps(dict(extra_body), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"extra_body must hold only what JSON can: {error}") from None
