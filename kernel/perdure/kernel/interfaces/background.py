"""Background tasks: work that goes on beside the turns. Their starts and ends are in the log."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias, get_args

from perdure.kernel.core.notices import BackgroundCompletion
from perdure.kernel.events import BackgroundStarted, BackgroundStatus, TaskKind
from perdure.kernel.interfaces.task_output import OutputRing, TaskOutput
from perdure.kernel.interfaces.thread import LoopThread
from perdure.kernel.types.messages import ToolCall, call_number
from perdure.kernel.types.text import clean_text, dump_json


@dataclass(frozen=True, slots=True)
class BackgroundRunResult:
    """What a task's work returns when it has more to say than a string, which means `completed`."""

    content: str
    status: BackgroundStatus = "completed"

    def __post_init__(self) -> None:
        if not isinstance(self.content, str) or self.status not in get_args(BackgroundStatus):
            raise ValueError(f"a task's result is text and one of {', '.join(get_args(BackgroundStatus))}")


_Outcome: TypeAlias = str | BackgroundRunResult | Awaitable[str | BackgroundRunResult]
Work: TypeAlias = Callable[["BackgroundTask"], _Outcome] | Callable[[], _Outcome]


class BackgroundTask:
    """A handle on one task: for its work to write output, and for others to read it, wait or cancel."""

    def __init__(self, registry: TaskRegistry, start: BackgroundStarted) -> None:
        self.id, self.label, self.kind = start.id, start.label, start.kind
        self.completion: BackgroundCompletion | None = None
        self.output = OutputRing()
        self._registry = registry

    def write(self, text: str) -> None:
        """Add to the live output, of which the last megabyte is kept. Safe in any thread."""
        self._registry.thread.call(lambda: self.output.write(clean_text(text)))

    def read(self, cursor: int = 0) -> TaskOutput:
        """Return the output after `cursor`, with the cursor to pass next time."""
        return self.output.read(cursor)

    def cancel(self) -> None:
        """Stop the task, unless it has ended. Safe in any thread."""
        if self.completion is None:
            self._registry.thread.call(lambda: self._registry.cancel(self.id))

    async def wait(self) -> BackgroundCompletion:
        """Wait until the task's end is in the log."""
        while self.completion is None:
            await self._registry.until(lambda: self.completion)
        return self.completion


class BackgroundTasks:
    """Starts and finds a session's background tasks. Safe in any thread."""

    def __init__(
        self, registry: TaskRegistry, call_id: str = "", own: tuple[ToolCall, str] | None = None
    ) -> None:
        self._registry = registry
        self._call_id = call_id
        self._own = own  # The call as it was prepared, and its arguments as they were sent.

    def spawn(
        self, label: str, run: Work, kind: TaskKind = "joinable", *, timeout_s: float | None = None
    ) -> BackgroundTask:
        """Start the function `run`, which may take the task's handle as its argument.

        A plain `def` runs in a thread. A lambda is called on the event loop, and what it returns is awaited.

        A joinable task keeps the run open until it ends; a detached one does not. The model is told of
        either's end, once. A task that raises or times out has `failed`, as has one lost to a crash.
        """
        if not callable(run):
            raise TypeError(f"spawn takes a function, not {run!r}: leave out the parentheses")
        if timeout_s is not None and not isinstance(timeout_s, int | float):
            raise TypeError(f"timeout_s must be a number of seconds, or None, not {timeout_s!r}")
        return self._start(BackgroundStarted("", clean_text(label), kind), (run, timeout_s))

    def spawn_tool(
        self, label: str, tool: str, input: Mapping[str, Any], kind: TaskKind = "joinable", *, id: str = ""
    ) -> BackgroundTask:
        """Start a call of one of the agent's tools. If the tool is retry-safe, the task outlives a crash."""
        if not (tool and isinstance(tool, str)):
            raise TypeError(f"spawn_tool takes a tool's name, not {tool!r}")
        if not isinstance(id, str):
            raise TypeError(f"a task's id is text, not {id!r}")
        if call_number(id):  # The task would take that call's place in the state.
            raise ValueError(f"{id!r} is a call's id. Give the task another, such as 'task-{id}'")
        arguments, own = dump_json(input), self._own
        if own and (tool, arguments) == (own[0].name, own[0].arguments):
            arguments = own[1]  # `ctx.call.input` has been through the validators already.
        return self._start(BackgroundStarted(id, clean_text(label), kind, tool, arguments), None)

    def get(self, id: str) -> BackgroundTask | None:
        """Find a task that is running, or that ended lately in this process."""
        return self._registry.thread.call(lambda: self._registry.handle(id))

    @property
    def running(self) -> list[BackgroundTask]:
        ids = self._registry.thread.call(self._registry.running_ids)
        return [task for task in map(self.get, ids) if task]

    def _start(self, start: BackgroundStarted, work: tuple[Work, float | None] | None) -> BackgroundTask:
        if start.kind not in get_args(TaskKind):
            raise ValueError(f"a task is 'joinable' or 'detached', not {start.kind!r}")
        return self._registry.thread.call(
            lambda: self._registry.start(replace(start, call_id=self._call_id), work)
        )


class TaskRegistry(Protocol):
    """A session's tasks, which `runtime.tasks` keeps. Its methods are for the session's own thread."""

    thread: LoopThread

    def start(self, start: BackgroundStarted, work: tuple[Work, float | None] | None) -> BackgroundTask: ...
    def handle(self, id: str) -> BackgroundTask | None: ...
    def running_ids(self) -> list[str]: ...
    def cancel(self, id: str) -> None: ...
    async def until(self, condition: Callable[[], object]) -> None: ...
