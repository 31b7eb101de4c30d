"""The client's calls for runs and background tasks."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from perdure.client.approval_calls import ApprovalCalls
from perdure.client.commands import (
    Arguments,
    IfBusy,
    Until,
    describe,
    ends_at_a_wait,
    input_request,
    json_text,
    json_value,
    parsed_output,
)
from perdure.client.connection import Connection, build, command_id_or_new, session_or_new
from perdure.client.conversation import Conversation
from perdure.client.errors import ClientError
from perdure.client.executors.frontend import serve_beside
from perdure.client.executors.worker import Tools
from perdure.client.records import (
    Inputs,
    Receipt,
    RunResult,
    SentInput,
    StartedTask,
    Task,
    TaskUpdate,
    Waiting,
)
from perdure.client.streams import EventStream, OnNested, whole_of
from perdure.kernel import Done, Forked, Input, RefusedError, RemoteToolSpec, Rewound, TaskKind
from perdure.v1 import events_pb2, runs_pb2, sessions_pb2, tasks_pb2
from perdure.wire import from_proto, to_proto

_RECENT_EVENTS = 16


class RunCalls(ApprovalCalls):
    _connection: Connection

    def run(
        self,
        input: Input,
        *,
        session: str | None = None,
        agent: str = "",
        if_busy: IfBusy = "steer",
        context: Mapping[str, Any] | None = None,
        labels: Mapping[str, str] | None = None,
        title: str = "",
        output: Any = None,
        until: Until = "done",
        tools: Tools | None = None,
        whole: bool = False,
        on_nested: OnNested | None = None,
        command_id: str | None = None,
    ) -> EventStream:
        """Send input, and stream the session from there until no run is open.

        `session` is created if it is new; the stream's `session` names one that was made up. Large events
        come as previews unless `whole` is set. `on_nested` is told all that subagents wait for, whenever
        that changes. `context`, `labels` and `title` describe a new session. `output`, a type or a JSON
        Schema, is what the answer must fit; it is refused if a run is open. With `until="waiting"` it also
        ends once the run can only wait, and the stream's `waiting` says for what. `tools` replace the
        session's client tools, and their calls run in this process while the stream is being read.
        """
        run = input_request(runs_pb2.RunRequest, input, session, agent, if_busy, command_id, output)
        describe(run, context, labels, title)
        run.until_waiting = ends_at_a_wait(until)
        stream = EventStream(
            self._connection,
            run.session,
            run=run,
            until_idle=True,
            until_waiting=run.until_waiting,
            whole=whole,
            on_nested=on_nested,
        )
        if tools is not None:
            run.client_tools.CopyFrom(
                runs_pb2.ClientTools(tools=serve_beside(stream, self._connection, tools))
            )
        return stream

    async def send(
        self,
        input: Input,
        *,
        session: str | None = None,
        agent: str = "",
        if_busy: IfBusy = "steer",
        context: Mapping[str, Any] | None = None,
        labels: Mapping[str, str] | None = None,
        title: str = "",
        output: Any = None,
        until: Until = "done",
        tools: Tools | None = None,
        command_id: str | None = None,
    ) -> RunResult:
        """Run to a stop and return only the result. A run that fails is a result too.

        With `output`, a type or a JSON Schema, the result's `output` is the answer as such a value.
        With `until="waiting"`, it also returns once the run can only wait for a person, a time or a signal.
        """
        stream = self.run(
            input,
            session=session,
            agent=agent,
            if_busy=if_busy,
            context=context,
            labels=labels,
            title=title,
            output=output,
            until=until,
            tools=tools,
            command_id=command_id,
        )
        ends = [event async for event in stream if isinstance(event, Done)]
        own = -1 if output is None else 0  # Input from someone else may start a later run, with no schema.
        if stream.waiting and (output is None or not ends):
            return await self._waiting_result(stream.session, stream.waiting)
        return await self._ended_result(stream.session, ends[own] if ends else None, output)

    async def result(
        self, session: str, *, until: Until = "done", output: Any = None, tools: Tools = ()
    ) -> RunResult:
        """Wait for the open run as `send` does, such as after an approval, or return the last one's result.

        `output` and `tools` are those that the run was sent with.
        """
        request = build(sessions_pb2.GetSessionRequest, session=session)
        info = (await self._connection.call(lambda to: to.sessions.GetSession, request)).session
        span = _RECENT_EVENTS
        while True:  # Backwards, as the last run's end is seldom far from the log's.
            after_seq = max(info.head - span, 0)
            stream = self.watch(session, after_seq, until_idle=True, until=until, tools=tools)
            ends = [event async for event in stream if isinstance(event, Done | Forked | Rewound)]
            if stream.waiting:
                return await self._waiting_result(stream.session, stream.waiting)
            if ends and isinstance(done := ends[-1], Done):
                return await self._ended_result(stream.session, done, output)
            if ends or not after_seq:
                raise RefusedError(
                    "not_found", f"session {session!r} has had no run, or has been rewound since"
                )
            span *= _RECENT_EVENTS

    async def _ended_result(self, session: str, end: Done | None, output: Any) -> RunResult:
        done = end and await whole_of(self._connection, session, end)
        if not isinstance(done, Done):
            raise ClientError(f"The stream of {session} ended before its run did. Read its log.")
        parsed = parsed_output(done, output, session)
        return RunResult(session, done.text, done.usage, done.reason, done.error, parsed)

    async def _waiting_result(self, session: str, waiting: Waiting) -> RunResult:
        requests = tuple(await self.approvals(session=session)) if waiting.has_more else waiting.requests
        return RunResult(session, "", waiting.usage, "waiting", requests=requests, waits=waiting.waits)

    async def start(
        self,
        input: Input,
        *,
        session: str | None = None,
        agent: str = "",
        if_busy: IfBusy = "steer",
        context: Mapping[str, Any] | None = None,
        labels: Mapping[str, str] | None = None,
        title: str = "",
        output: Any = None,
        command_id: str | None = None,
        client_data: str = "",
        client_tools: Sequence[RemoteToolSpec] | None = None,
    ) -> Receipt:
        """Send input and return once it is in the log. Watch from `seq - 1` to see what follows.

        `client_data` is kept on the input's event, for you to know it by. The model does not see it.
        `client_tools` replace the session's, and their calls wait for `take_client_calls`.
        """
        request = input_request(runs_pb2.SendRequest, input, session, agent, if_busy, command_id, output)
        describe(request, context, labels, title)
        request.MergeFrom(build(runs_pb2.SendRequest, client_data=client_data))
        if client_tools is not None:
            specs = [to_proto(tool, events_pb2.RemoteToolSpec) for tool in client_tools]
            request.client_tools.CopyFrom(runs_pb2.ClientTools(tools=specs))
        return from_proto(await self._connection.call(lambda to: to.runs.Send, request), Receipt)

    def watch(
        self,
        session: str,
        after_seq: int = 0,
        until_idle: bool = False,
        *,
        until: Until = "done",
        tools: Tools = (),
        whole: bool = False,
        on_nested: OnNested | None = None,
    ) -> EventStream:
        """Stream the events after `after_seq`: for ever, or with `until_idle` until no run is open.

        `until="waiting"` ends it then too, and also once the run can only wait.
        Meanwhile, run calls of those of the session's client tools that are among `tools`.
        """
        checked = build(runs_pb2.WatchRequest, session=session, after_seq=after_seq)
        stream = EventStream(
            self._connection,
            checked.session,
            after_seq=after_seq,
            until_idle=until_idle or until == "waiting",
            until_waiting=ends_at_a_wait(until),
            whole=whole,
            on_nested=on_nested,
        )
        serve_beside(stream, self._connection, tools)
        return stream

    def converse(
        self,
        session: str | None = None,
        *,
        agent: str = "",
        after_seq: int = 0,
        whole: bool = False,
        on_nested: OnNested | None = None,
    ) -> Conversation:
        """Watch a session and command it on one stream. If it is new, the first input creates it."""
        session = session_or_new(session, command_id_or_new(None))
        return Conversation(self._connection, session, agent, after_seq, whole, on_nested)

    async def steer(self, session: str, text: str, *, command_id: str | None = None) -> int:
        """Give the model a message before its next call, and return its `seq`. An idle session runs."""
        command_id = command_id_or_new(command_id)
        request = build(runs_pb2.SteerRequest, session=session, text=text, command_id=command_id)
        return (await self._connection.call(lambda to: to.runs.Steer, request)).seq

    async def cancel(
        self, session: str, reason: str = "", *, withdraw: bool = False, command_id: str | None = None
    ) -> int:
        """Stop the run, its tasks and its subagents. Returns the request's `seq`, or 0 if all was idle.

        Queued input goes to the model with the next run, unless `withdraw` takes it back.
        """
        command_id = command_id_or_new(command_id)
        request = build(
            runs_pb2.CancelRequest, session=session, reason=reason, withdraw=withdraw, command_id=command_id
        )
        return (await self._connection.call(lambda to: to.runs.Cancel, request)).seq

    async def withdraw(self, session: str, seq: int | None = None, *, command_id: str | None = None) -> int:
        """Take back the input that event `seq` queued, or all queued input. Returns 0 if none was left."""
        command_id = command_id_or_new(command_id)
        request = build(runs_pb2.WithdrawRequest, session=session, seq=seq, command_id=command_id)
        return (await self._connection.call(lambda to: to.runs.Withdraw, request)).seq

    async def signal(
        self,
        session: str,
        topic: str,
        data: object = None,
        *,
        wake: bool = False,
        agent: str = "",
        command_id: str | None = None,
    ) -> int:
        """Queue any JSON value for the call that waits on `topic`, now or later, and return its `seq`.

        With `wake`, a signal that no wait takes starts a run. With `agent`, a new session is created.
        """
        request = build(
            runs_pb2.SignalRequest,
            session=session,
            topic=topic,
            data=json_value(data),
            wake=wake,
            agent=agent,
            command_id=command_id_or_new(command_id),
        )
        return (await self._connection.call(lambda to: to.runs.Signal, request)).seq

    async def call_back(self, data: object = None) -> None:
        """Do what a POST to a callback URL does. This client's token must be that URL's last segment."""
        request = build(runs_pb2.CallBackRequest, data=json_value(data))
        await self._connection.call(lambda to: to.runs.CallBack, request)

    async def queued(self, session: str) -> list[SentInput]:
        """The input that the model has not been given yet, oldest first."""
        request = build(runs_pb2.ListQueuedRequest, session=session)
        response = await self._connection.call(lambda to: to.runs.ListQueued, request)
        return [from_proto(each, SentInput) for each in response.inputs]

    async def inputs(self, session: str, seq: int) -> Inputs:
        """What people wrote to a session and those above it, before and after its event `seq` was decided.

        For a request's `session` and `event.seq`, show `later` to whoever answers: it may say to stop.
        """
        request = build(runs_pb2.ListInputsRequest, session=session, seq=seq)
        return from_proto(await self._connection.call(lambda to: to.runs.ListInputs, request), Inputs)

    async def start_task(
        self,
        session: str | None,
        tool: str,
        input: Arguments | None = None,
        *,
        agent: str = "",
        label: str = "",
        kind: TaskKind = "detached",
        command_id: str | None = None,
    ) -> StartedTask:
        """Run one of the agent's tools in the background, under the agent's policy."""
        command_id = command_id_or_new(command_id)
        request = build(
            tasks_pb2.StartTaskRequest,
            session=session_or_new(session, command_id),
            agent=agent,
            tool=tool,
            arguments=json_text(input) or "{}",
            label=label,
            kind=kind,
            command_id=command_id,
        )
        return from_proto(await self._connection.call(lambda to: to.tasks.StartTask, request), StartedTask)

    async def tasks(self, session: str) -> list[Task]:
        """A session's tasks, running and ended, oldest first."""
        request = build(tasks_pb2.ListTasksRequest, session=session)
        tasks: list[Task] = []
        while True:
            page = await self._connection.call(lambda to: to.tasks.ListTasks, request)
            tasks += [from_proto(task, Task) for task in page.tasks]
            request.page_token = page.next_page_token
            if not request.page_token:
                return tasks

    async def watch_task(
        self, session: str, task_id: str, cursor: int = 0, *, filter: str = ""
    ) -> AsyncGenerator[TaskUpdate, None]:
        """Stream a task's status and live output until it ends. The first and last update have `task`.

        With `filter`, an RE2 expression, the output is only the lines that match.
        """
        request = build(
            tasks_pb2.WatchTaskRequest, session=session, task_id=task_id, cursor=cursor, filter=filter
        )
        stream = self._connection.stream(lambda to: to.tasks.WatchTask(request, metadata=to.metadata()))
        async with aclosing(stream) as responses:
            async for response in responses:
                if response.output or response.dropped or response.HasField("task"):
                    request.cursor = response.cursor or request.cursor
                    yield from_proto(response, TaskUpdate)

    async def cancel_task(self, session: str, task_id: str, *, command_id: str | None = None) -> int:
        """Stop one task, and return the request's `seq`."""
        command_id = command_id_or_new(command_id)
        request = build(tasks_pb2.CancelTaskRequest, session=session, task_id=task_id, command_id=command_id)
        return (await self._connection.call(lambda to: to.tasks.CancelTask, request)).seq
