"""An eval as the runner holds it, and one attempt at it that is still to be made."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perdure.evals.datasets import Case
from perdure.kernel import ToolSpec, User


@dataclass(frozen=True, slots=True)
class Definition:
    """An eval as `define_eval` makes it. Discovery gives it its `id`, its `file` and that file's `source`."""

    function: Callable[..., Awaitable[None]]
    description: str = ""
    agent: str = ""
    model: str = ""
    judge: str = ""
    tags: Sequence[str] = ()
    timeout_s: float | None = None
    workspace: Path | None = None
    tests: Path | None = None
    test_command: str = ""
    cases: Sequence[Case] = field(default=(), repr=False)  # Discovery makes an eval of each, with its `case`.
    case: Case | None = None
    id: str = ""
    file: str = ""
    source: str = field(default="", repr=False)
    user: User | str | None = None
    context: Mapping[str, Any] | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class Trial:
    """One attempt that is still to be made. With no `model`, the agent has its own, which is `label`."""

    definition: Definition
    agent: str
    model: str
    label: str
    number: int
    experiment: str
    judge: str
    live: bool
    timeout_s: float
    tools: Sequence[ToolSpec] = ()  # Those of all the daemon's agents.
