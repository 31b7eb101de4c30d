"""Where perdure's own log lines go: to structlog as it is configured, unless they have been diverted."""

import contextlib
from collections.abc import Iterator
from typing import Any

import structlog

_diversions: list[Any] = []


class _Logger:
    def __getattr__(self, method: str) -> Any:
        return getattr(_diversions[-1] if _diversions else structlog.get_logger(), method)


def get_logger() -> Any:
    return _Logger()


@contextlib.contextmanager
def diverted_to(logger: Any) -> Iterator[None]:
    """For a daemon inside an application, which may have its own use for structlog's one configuration."""
    _diversions.append(logger)
    try:
        yield
    finally:
        _diversions.remove(logger)
