"""Background tasks: work that goes on beside the turns. Their starts and ends are in the log."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, get_args

from perdure.kernel.core.commands import Cancel
from perdure.kernel.core.notices import BackgroundCompletion
from perdure.kernel.events import (
    BackgroundCompleted,
    BackgroundStarted,
    BackgroundStatus,
    StoredEvent,
    TaskKind,
)
from perdure.kernel.interfaces.calling import call_without_blocking
from perdure.kernel.interfaces.task_output import OutputRing, TaskOutput
from perdure.kernel.tools.functions import to_output
from perdure.kernel.types.errors import RefusedError, describe
from perdure.kernel.types.text import clean_text, dump_json

if TYPE_CHECKING:
    from perdure.kernel.runtime.effect import Effect
    from perdure.kernel.runtime.session import Session
    from perdure.kernel.tools.prepared import PreparedCall

_FINISHED_KEPT = 16
_LOST = "The process stopped while this task was running, so it may be partly done."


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

    def __init__(self, session: Session, start: BackgroundStarted) -> None:
        self.id, self.label, self.kind = start.id, start.label, start.kind
        self.completion: BackgroundCompletion | None = None
        self.output = OutputRing()
        self._session = session

    def write(self, text: str) -> None:
        """Add to the live output, of which the last megabyte is kept. Safe in any thread."""
        self._session.on_loop(lambda: self.output.write(clean_text(text)))

    def read(self, cursor: int = 0) -> TaskOutput:
        """Return the output after `cursor`, with the cursor to pass next time."""
        return self.output.read(cursor)

    def cancel(self) -> None:
        """Stop the task, unless it has ended. Safe in any thread."""
        if self.completion is None:
            self._session.on_loop(lambda: self._session.commands.post(Cancel(self.id)))

    async def wait(self) -> BackgroundCompletion:
        """Wait until the task's end is in the log."""
        while self.completion is None:
            await self._session.until(lambda: self.completion)
        return self.completion


class BackgroundTasks:
    """Starts and finds a session's background tasks. Safe in any thread."""

    def __init__(self, session: Session, call_id: str = "", prepared: PreparedCall | None = None) -> None:
        self._session = session
        self._call_id = call_id
        self._prepared = prepared

    def spawn(
        self, label: str, run: Work, kind: TaskKind = "joinable", *, timeout_s: float | None = None
    ) -> BackgroundTask:
        """Start the function `run`, which may take the task's handle as its argument.

        A plain `def` runs in a thread. A lambda is called on the event loop, and what it returns is awaited.

        A joinable task keeps the run open until it ends; a detached one does not. The model is told of
        either's end, once. A task that raises or times out has `failed`, as has one lost to a crash.
        """
        return self._session.on_loop(lambda: self._start("", label, kind, work=(run, timeout_s)))

    def spawn_tool(
        self, label: str, tool: str, input: Mapping[str, Any], kind: TaskKind = "joinable", *, id: str = ""
    ) -> BackgroundTask:
        """Start a call of one of the agent's tools. If the tool is retry-safe, the task outlives a crash."""
        arguments, own = dump_json(input), self._prepared
        if own and (tool, arguments) == (own.call.name, own.call.arguments):
            arguments = own.sent  # `ctx.call.input` has been through the validators already.
        return self._session.on_loop(lambda: self._start(id, label, kind, tool, arguments))

    def get(self, id: str) -> BackgroundTask | None:
        """Find a task that is running, or that ended lately in this process."""
        return self._session.on_loop(lambda: self._session.tasks.handle(id))

    @property
    def running(self) -> list[BackgroundTask]:
        ids = self._session.on_loop(lambda: list(self._session.state.tasks))
        return [task for task in map(self.get, ids) if task]

    def _start(
        self,
        id: str,
        label: str,
        kind: TaskKind,
        tool: str = "",
        arguments: str = "",
        work: tuple[Work, float | None] | None = None,
    ) -> BackgroundTask:
        session = self._session
        if kind not in get_args(TaskKind):
            raise ValueError(f"a task is 'joinable' or 'detached', not {kind!r}")
        if work and not callable(work[0]):
            raise TypeError(f"spawn takes a function, not {work[0]!r}: leave out the parentheses")
        if existing := session.tasks.handle(id):
            return existing
        if not session.driving:
            raise RefusedError("state", "the session is no longer running here, so it cannot start a task")
        check_room(session)
        id = id or f"task-{session.host.new_id()}"
        start = BackgroundStarted(
            id, clean_text(label), kind, tool, arguments, self._call_id, session.host.durable
        )
        task = session.tasks.handles[id] = BackgroundTask(session, start)
        if work:
            session.tasks.work[id] = work
        session.record(start, fact=True)
        session.advance()
        return task


def check_room(session: Session) -> None:
    tasks_max = session.host.plan_for(session.state).max_tasks
    if len(session.state.tasks) >= tasks_max:
        raise RefusedError("limit", f"{tasks_max} background tasks are already running, which is the limit")


class SessionTasks:
    """The part of a session's tasks that lives only in memory: their work and their live output."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.handles: dict[str, BackgroundTask] = {}
        self.work: dict[str, tuple[Work, float | None]] = {}

    def handle(self, id: str) -> BackgroundTask | None:
        if id not in self.handles and (task := self._session.state.tasks.get(id)):
            self.handles[id] = BackgroundTask(self._session, task.start)
        return self.handles.get(id)

    def on_committed(self, events: Sequence[StoredEvent]) -> None:
        for event in events if self.handles else ():
            if isinstance(event, BackgroundCompleted) and (task := self.handles.get(event.id)):
                task.completion = BackgroundCompletion(event.id, event.label, event.content, event.status)
                task.output.close()
                self.work.pop(event.id, None)
                for old in [id for id, handle in self.handles.items() if handle.completion][:-_FINISHED_KEPT]:
                    del self.handles[old]

    def on_failure(self) -> None:
        for task in self.handles.values():
            task.output.close()


async def run_task(effect: Effect) -> None:
    await effect.commit()
    tasks, task_id = effect.session.tasks, effect.job.key
    task, work = tasks.handle(task_id), tasks.work.pop(task_id, None)
    if task:
        result = await _outcome(effect, task, *work) if work else BackgroundRunResult(_LOST, "failed")
        effect.record(BackgroundCompleted(task.id, task.label, clean_text(result.content), result.status))


async def _outcome(
    effect: Effect, task: BackgroundTask, run: Any, timeout_s: float | None
) -> BackgroundRunResult:
    timeout_s = timeout_s or effect.plan.task_timeout_s
    timeout = asyncio.timeout(timeout_s)
    try:
        async with timeout:
            result = await _call(run, *([task] if _takes_handle(run) else []))
        if isinstance(result, BackgroundRunResult):
            return result
        return BackgroundRunResult(to_output(result).content)
    except asyncio.CancelledError as error:
        effect.reraise_cancellation(error)
        return BackgroundRunResult("Cancelled.", "cancelled")
    except (Exception, SystemExit) as error:
        return BackgroundRunResult(
            f"Timed out after {timeout_s:g} s." if timeout.expired() else describe(error), "failed"
        )


async def _call(run: Callable[..., Any], *arguments: BackgroundTask) -> object:
    if getattr(run, "__name__", "") != "<lambda>":
        return await call_without_blocking(run, *arguments)
    result = run(*arguments)  # As in `lambda: asyncio.gather(...)`, which fails in any other thread.
    return await result if inspect.isawaitable(result) else result


def _takes_handle(run: Callable[..., Any]) -> bool:
    required = (p for p in inspect.signature(run).parameters.values() if p.default is p.empty)
    return any(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in required)
