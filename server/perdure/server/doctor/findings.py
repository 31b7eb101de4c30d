"""What a check found."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

_NAMED_MAX = 5


@dataclass(frozen=True, slots=True)
class Finding:
    """The message of a warning or a fault ends with its remedy. Only a fault fails the command."""

    check: str
    status: Literal["ok", "warning", "fault", "skipped"]
    message: str


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(items: Collection[str]) -> str:
    """The first few, so that a line stays a line."""
    rest = len(items) - _NAMED_MAX
    return "; ".join(list(items)[:_NAMED_MAX]) + (f"; and {rest:,} more" if rest > 0 else "")
