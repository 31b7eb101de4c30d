"""What all stored events share."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from perdure.kernel.types.text import parse_object


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """What all stored events share: their place in the log, from 1, and Unix time in seconds.

    `full_bytes` is zero unless this is the preview of a large event, as the daemon streams it.
    """

    type: ClassVar[str]
    seq: int = 0
    time: float = field(default=0.0, repr=False)
    full_bytes: int = field(default=0, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class CommandEvent(Event):
    """An event that can come from outside: `by` sent it, and `command_id` makes a retry apply once."""

    command_id: str = field(default="", repr=False)
    by: str = ""


class WithArguments:
    __slots__ = ()
    arguments: str

    @property
    def input(self) -> dict[str, Any]:
        """The parsed `arguments`."""
        return parse_object(self.arguments or "{}")
