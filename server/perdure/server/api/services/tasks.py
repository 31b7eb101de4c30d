"""TaskService: background tasks. Their status comes from the log, their output from their owner."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncGenerator, AsyncIterator

from perdure.kernel import (
    BackgroundCompleted,
    BackgroundStarted,
    Forked,
    RefusedError,
    TaskKind,
    TaskOutput,
    ToolError,
)
from perdure.kernel.internal import Cancel, Log, Session, check_room, dump_json, shorten
from perdure.server.api.checks import checked_json, one_of
from perdure.server.api.rpc import Call, rpc
from perdure.server.api.services.base import Service
from perdure.server.sessions.hosted import Key
from perdure.server.streaming.streams import Heartbeat, merged
from perdure.server.streaming.task_output import local_output
from perdure.storage.reads import read_events, read_kinds
from perdure.tools.patterns import LineFilter
from perdure.v1 import tasks_pb2 as pb

_PAGE_TASKS = 100
_CONTENT_CHARS_MAX = 4_000
_STORED_CHARS_MAX = 200_000
_KINDS = (BackgroundStarted.type, BackgroundCompleted.type, Forked.type)


class TaskService(Service):
    @rpc("run", confines=True)
    async def start_task(self, request: pb.StartTaskRequest, call: Call) -> pb.StartTaskResponse:
        key = call.key_or_new(request.session, request.command_id)
        command_id = call.command_id(request.command_id)
        if not request.tool:
            raise RefusedError("invalid", "name the tool that the task is to run")
        task_id = f"task-{hashlib.sha256(command_id.encode()).hexdigest()[:10]}"
        kind: TaskKind = one_of("kind", request.kind, TaskKind, "detached")
        arguments = dump_json(checked_json("arguments", request.arguments or "{}"))
        start = BackgroundStarted(
            task_id, request.label or request.tool, kind, request.tool, arguments, wakes=True
        )

        created = self.new_session(call, request)

        def check(session: Session) -> None:
            self.check_creation(call, created, session)
            if session.state.agent in self.agents.names and command_id not in session.state.commands:
                check_room(session)

        command = Log(start, id=command_id, by=call.by, creates=created)
        await self.runtime.submit(key, command, check)
        return pb.StartTaskResponse(session=key[1], task_id=task_id)

    @rpc("view")
    async def list_tasks(self, request: pb.ListTasksRequest, call: Call) -> pb.ListTasksResponse:
        key = call.key(request.session)
        if not (request.page_token or "0").isdecimal():
            raise RefusedError("invalid", "the page token is not one that this listing gave out")
        tasks: dict[str, pb.Task] = {}
        await self._read_tasks(key, tasks, after_seq=0)
        start = int(request.page_token or 0)
        end = start + _PAGE_TASKS
        token = str(end) if end < len(tasks) else ""
        return pb.ListTasksResponse(tasks=list(tasks.values())[start:end], next_page_token=token)

    @rpc("view")
    async def watch_task(
        self, request: pb.WatchTaskRequest, call: Call
    ) -> AsyncGenerator[pb.WatchTaskResponse, None]:
        key, cursor = call.key(request.session), request.cursor
        tasks: dict[str, pb.Task] = {}
        seen = await self._read_tasks(key, tasks, after_seq=0)
        if (task := tasks.get(request.task_id)) is None:
            raise RefusedError("not_found", f"session {key[1]!r} has no task {request.task_id!r}")
        matching = _line_filter(request.filter)
        if task.status == "running":
            yield pb.WatchTaskResponse(task=task, cursor=cursor)
            heartbeat = Heartbeat(self.heartbeat_s)
            ended = asyncio.Event()
            ending = self._until_ended(key, tasks, task, seen, ended)
            async with merged(self._output(key, task, cursor, ended), ending) as news:
                async for output in news:
                    if output and matching:
                        text = await asyncio.to_thread(matching.feed, output.text)
                        output = TaskOutput(text, output.cursor - len(matching.held), output.dropped)
                    cursor = output.cursor if output else cursor
                    if heartbeat.should_send(output and (output.text or output.dropped)):
                        text, dropped = (output.text, output.dropped) if output else ("", 0)
                        yield pb.WatchTaskResponse(output=text, cursor=cursor, dropped=dropped)
        rest, dropped = "", 0
        if matching:
            stored, dropped = ("", 0) if cursor else await self._stored_output(key, task)
            rest = await asyncio.to_thread(matching.feed, stored, last=True)
        kept = rest[-_STORED_CHARS_MAX:]
        dropped += len(rest) - len(kept)
        yield pb.WatchTaskResponse(task=task, cursor=cursor, output=kept, dropped=dropped)

    @rpc("run")
    async def cancel_task(self, request: pb.CancelTaskRequest, call: Call) -> pb.CancelTaskResponse:
        if not request.task_id:
            raise RefusedError("invalid", "name the task to cancel")
        return pb.CancelTaskResponse(seq=await self.submit(request, call, Cancel(request.task_id)))

    async def _read_tasks(self, key: Key, tasks: dict[str, pb.Task], after_seq: int) -> int:
        """Update `tasks` from the log after `after_seq`, and return how far it was read."""
        head = (await self.existing(key)).head
        for event in await read_kinds(self.database, *key, _KINDS, after_seq) if head > after_seq else ():
            head = max(head, event.seq)
            if isinstance(event, BackgroundStarted):
                tasks[event.id] = pb.Task(
                    id=event.id,
                    label=event.label,
                    kind=event.kind,
                    tool=event.tool,
                    status="running",
                    started_at=event.time,
                )
            elif isinstance(event, BackgroundCompleted):
                task = tasks[event.id]
                task.status, task.content = event.status, shorten(event.content, _CONTENT_CHARS_MAX)
                task.ended_at, task.completed_seq = event.time, event.seq
                if event.output or task.content != event.content:
                    task.tail = _ending(event)[-_CONTENT_CHARS_MAX:]
            else:
                for task in tasks.values():
                    if task.status == "running":
                        task.status, task.ended_at = "cancelled", event.time
        return head

    async def _until_ended(
        self, key: Key, tasks: dict[str, pb.Task], task: pb.Task, seen: int, ended: asyncio.Event
    ) -> AsyncGenerator[None, None]:
        """Yields at each look at the log, so that the stream can send its heartbeats."""
        changes, poll_s = self.runtime.changes, self.poll_interval_s
        with changes.collect(key[0], lambda notice: notice.session == key[1], poll_s) as changed:
            while True:
                await changed.take()
                seen = await self._read_tasks(key, tasks, seen)
                if task.status != "running":
                    ended.set()
                    return
                yield None

    async def _stored_output(self, key: Key, task: pb.Task) -> tuple[str, int]:
        """What the log has of a task's output, and how many characters it lacks."""
        ends = await read_events(self.database, *key, task.completed_seq - 1, 1) if task.completed_seq else []
        return next(
            ((_ending(it), it.dropped) for it in ends if isinstance(it, BackgroundCompleted)), ("", 0)
        )

    async def _output(
        self, key: Key, task: pb.Task, cursor: int, ended: asyncio.Event
    ) -> AsyncGenerator[TaskOutput, None]:
        """Each source is read to its end, which may come after the log has the task's."""
        while not ended.is_set():
            source: AsyncIterator[TaskOutput] = (
                local_output(session, task.id, cursor)
                if (session := self.runtime.driven(key))
                else self.backend.relay.output(key, task.id, cursor)
            )
            async for output in source:
                cursor = output.cursor
                yield output
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.poll_interval_s / 5):
                    await ended.wait()


def _line_filter(pattern: str) -> LineFilter | None:
    try:
        return LineFilter(pattern) if pattern else None
    except ToolError as error:
        raise RefusedError("invalid", str(error)) from None


def _ending(end: BackgroundCompleted) -> str:
    return "\n".join(filter(None, [end.output.removesuffix("\n"), end.content]))
