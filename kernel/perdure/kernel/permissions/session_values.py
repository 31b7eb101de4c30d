"""The user and context of the session whose call is being judged. A policy is given only the call."""

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from perdure.kernel.events import SessionCreated
from perdure.kernel.types.text import parse_object
from perdure.kernel.types.users import User

_PATH = re.compile(r"user\.(id|issuer|groups)|context(\.[^.]+)+")

_created: ContextVar[SessionCreated | None] = ContextVar("session_created", default=None)


def current_user() -> User | None:
    """Who the session is for. Call it in a policy, or in a rule's `where`."""
    return created.user if (created := _created.get()) else None


def current_context() -> dict[str, Any]:
    """The session's context. Call it in a policy, or in a rule's `where`."""
    return parse_object(created.context) if (created := _created.get()) and created.context else {}


@contextlib.contextmanager
def in_session(created: SessionCreated | None) -> Iterator[None]:
    token = _created.set(created)
    try:
        yield
    finally:
        _created.reset(token)


def enter_session(created: SessionCreated | None) -> None:
    """`in_session` for the rest of this task."""
    _created.set(created)


def is_value_path(path: object) -> bool:
    """Whether it is `user.id`, `user.issuer`, `user.groups`, or a dot path such as `context.plan`."""
    return isinstance(path, str) and bool(_PATH.fullmatch(path))


def session_value(path: str) -> object:
    """The value at such a path, or `None` if the session has none."""
    root, *steps = path.split(".")
    value: object = None
    if root == "context":
        value = current_context()
    elif user := current_user():
        value = {"id": user.id, "issuer": user.issuer, "groups": list(user.groups)}
    for step in steps:
        value = value.get(step) if isinstance(value, dict) else None
    return value
