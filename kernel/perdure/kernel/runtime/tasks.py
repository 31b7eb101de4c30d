"""The part of a session's background tasks that lives only in memory: their work and their live output."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from perdure.kernel.core.commands import Cancel
from perdure.kernel.core.notices import BackgroundCompletion
from perdure.kernel.events import BackgroundCompleted, BackgroundStarted, StoredEvent
from perdure.kernel.interfaces.background import BackgroundTask, Work
from perdure.kernel.runtime.open_session import OpenSession
from perdure.kernel.types.errors import RefusedError
from perdure.kernel.types.text import clean_text

_FINISHED_KEPT = 16
_OUTPUT_CHARS_KEPT = 4_000


def check_room(session: OpenSession) -> None:
    tasks_max = session.host.plan_for(session.state).max_tasks
    if len(session.state.tasks) >= tasks_max:
        raise RefusedError("limit", f"{tasks_max} background tasks are already running, which is the limit")


class SessionTasks:
    def __init__(self, session: OpenSession) -> None:
        self._session = session
        self.thread = session.thread
        self.handles: dict[str, BackgroundTask] = {}
        self.work: dict[str, tuple[Work, float | None]] = {}

    def start(self, start: BackgroundStarted, work: tuple[Work, float | None] | None) -> BackgroundTask:
        session = self._session
        if existing := self.handle(start.id):
            return existing
        if not session.driving:
            raise RefusedError("state", "the session is no longer running here, so it cannot start a task")
        check_room(session)
        start = replace(start, id=start.id or f"task-{session.host.new_id()}", wakes=session.host.durable)
        task = self.handles[start.id] = BackgroundTask(self, start)
        if work:
            self.work[start.id] = work
        session.record(start, keep_on_conflict=True)
        session.advance()
        return task

    def running_ids(self) -> list[str]:
        return list(self._session.state.tasks)

    def cancel(self, id: str) -> None:
        self._session.commands.post(Cancel(id))

    async def until(self, condition: Callable[[], object]) -> None:
        await self._session.until(condition)

    def handle(self, id: str) -> BackgroundTask | None:
        if id not in self.handles and (task := self._session.state.tasks.get(id)):
            self.handles[id] = BackgroundTask(self, task.start)
        return self.handles.get(id)

    def with_output(self, ended: BackgroundCompleted) -> BackgroundCompleted:
        """Live output goes with its process, so the log keeps the end of it."""
        task = self.handles.get(ended.id)
        if not task or (live := task.output.read()).text.rstrip() in ended.content:
            return ended
        if (end := clean_text(live.text[-_OUTPUT_CHARS_KEPT:])).rstrip() in ended.content:
            return replace(ended, dropped=max(live.cursor - len(ended.content), 1))
        return replace(ended, output=end, dropped=live.cursor - len(end))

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
