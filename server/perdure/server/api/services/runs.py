"""RunService: input going in, and a session's events coming out."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Literal

from perdure.kernel import (
    ContentBlock,
    DocumentBlock,
    ImageBlock,
    Message,
    RefusedError,
    RemoteToolSpec,
    TextBlock,
)
from perdure.kernel.internal import CallBack, Cancel, Send, SendSignal, Session, Withdraw, checked_schema
from perdure.machine.logs import get_logger
from perdure.server.api.checks import check_sizes, one_of
from perdure.server.api.customer_tools import check_customers_tools
from perdure.server.api.inputs import inputs_around, queued_inputs
from perdure.server.api.rpc import Call, rpc
from perdure.server.api.services.approvals import ApprovalService
from perdure.server.api.services.base import Service
from perdure.server.api.waiting import UntilWaiting, is_woken_by_signal
from perdure.server.failures import reported
from perdure.server.sessions.hosted import Key
from perdure.server.sessions.runtime import no_such_session
from perdure.server.streaming import frames
from perdure.server.streaming.inbox import take_batch
from perdure.server.streaming.streams import merged
from perdure.server.streaming.viewers import LostEventsError, Viewer
from perdure.storage import StorageError
from perdure.storage.queries.listings import get_session
from perdure.storage.queries.requests import PendingRequest
from perdure.storage.replicas.lost_events import is_kept
from perdure.v1 import runs_pb2 as pb
from perdure.wire import from_proto

_IfBusy = Literal["steer", "follow_up", "interrupt", "reject"]

log = get_logger()


class RunService(Service):
    @rpc("run", confines=True)
    async def run(self, request: pb.RunRequest, call: Call) -> AsyncGenerator[bytes, None]:
        key = call.key_or_new(request.session, request.command_id)
        feeds = self.backend.feeds
        with contextlib.ExitStack() as attached:
            viewer = attached.enter_context(feeds.attach(key))  # First, so that its events need no read.
            head_before = viewer.feed.head
            seq = await self._send(key, request, call)
            if not (head_before < seq <= viewer.feed.head and self.runtime.driven(key)):
                await feeds.refresh([key])
            elif seq > 1:
                feeds.refresh_soon(key)  # To learn of the subagents that earlier runs left working.
            if viewer.feed.deleted:  # That may have been an earlier session with this id.
                viewer = attached.enter_context(feeds.attach(key))
                await self._check_cursor(viewer, seq, 0.0, must_exist=True)
            viewer.until_idle = True
            async with contextlib.aclosing(
                self._frames(viewer, call, seq - 1, request.until_waiting)
            ) as stream:
                async for frame in stream:
                    yield frame

    @rpc("run", confines=True)
    async def send(self, request: pb.SendRequest, call: Call) -> pb.SendResponse:
        key = call.key_or_new(request.session, request.command_id)
        return pb.SendResponse(session=key[1], seq=await self._send(key, request, call))

    @rpc("run")
    async def steer(self, request: pb.SteerRequest, call: Call) -> pb.SteerResponse:
        command = Send(Message.user(request.text), "steer", call.traceparent)
        seq = await self.submit(request, call, command, lambda it: self.require_agent(call, it.state.agent))
        return pb.SteerResponse(seq=seq)

    @rpc("run")
    async def cancel(self, request: pb.CancelRequest, call: Call) -> pb.CancelResponse:
        command = Cancel(reason=request.reason, withdraw=request.withdraw, own_only=call.caller.only_chats)
        return pb.CancelResponse(seq=await self.submit(request, call, command))

    @rpc("run")
    async def withdraw(self, request: pb.WithdrawRequest, call: Call) -> pb.WithdrawResponse:
        seq = request.seq if request.HasField("seq") else None
        return pb.WithdrawResponse(
            seq=await self.submit(request, call, Withdraw(seq, call.caller.only_chats))
        )

    @rpc("run")
    async def signal(self, request: pb.SignalRequest, call: Call) -> pb.SignalResponse:
        created = self.new_session(call, request)
        command = SendSignal(
            request.topic, request.data, request.wake, creates=created if request.agent else None
        )
        seq = await self.submit(request, call, command, lambda it: self.check_creation(call, created, it))
        return pb.SignalResponse(seq=seq)

    @rpc("callback")
    async def call_back(self, request: pb.CallBackRequest, call: Call) -> pb.CallBackResponse:
        target = call.caller.callback
        assert target, "only a callback's secret has this role"
        command = CallBack(target.id, request.data, by=call.by)
        await self.runtime.submit(call.key(target.session), command)
        return pb.CallBackResponse()

    @rpc("view")
    async def list_queued(self, request: pb.ListQueuedRequest, call: Call) -> pb.ListQueuedResponse:
        key = call.key(request.session)
        await self.existing(key)
        return pb.ListQueuedResponse(inputs=await queued_inputs(self.database, *key))

    @rpc("view")
    async def list_inputs(self, request: pb.ListInputsRequest, call: Call) -> pb.ListInputsResponse:
        info = await self.existing(call.key(request.session))
        return await inputs_around(self.database, call.tenant, [*info.ancestors, info.id], request.seq)

    @rpc("view")
    async def watch(self, request: pb.WatchRequest, call: Call) -> AsyncGenerator[bytes, None]:
        key = call.key(request.session)
        with self.backend.feeds.attach(key) as viewer:
            await self._check_cursor(viewer, request.after_seq, request.after_time, must_exist=True)
            viewer.until_idle = request.until_idle or request.until_waiting
            if viewer.until_idle and not viewer.feed.run_open:
                viewer.is_run_due = functools.partial(is_woken_by_signal, self.database, key)
            async with contextlib.aclosing(
                self._frames(viewer, call, request.after_seq, request.until_waiting)
            ) as stream:
                async for frame in stream:
                    yield frame

    @rpc("view", confines=True)
    async def converse(
        self, requests: AsyncIterator[pb.ConverseRequest], call: Call
    ) -> AsyncGenerator[bytes | pb.ConverseResponse, None]:
        requests = aiter(requests)
        first = await anext(requests, pb.ConverseRequest())
        if not first.HasField("attach"):
            raise RefusedError("invalid", "the first message of Converse must be `attach`")
        check_sizes(first.attach, self.backend.access.config.limits)
        key = call.key_or_new(first.attach.session and await call.admit(first.attach.session), "")
        with self.backend.feeds.attach(key) as viewer:
            await self._check_cursor(
                viewer, first.attach.after_seq, first.attach.after_time, must_exist=False
            )
            replies = self._replies(requests, viewer, first.attach.agent, call)
            async with merged(self._frames(viewer, call, first.attach.after_seq), replies) as responses:
                async for response in responses:
                    yield response

    async def _send(self, key: Key, request: pb.RunRequest | pb.SendRequest, call: Call) -> int:
        def check_agent(session: Session) -> None:
            self.check_creation(call, created, session)
            if request.agent and session.state.agent not in ("", request.agent):
                has = session.state.agent
                raise RefusedError(
                    "state", f"session {key[1]!r} has the agent {has!r}; reconfigure it to switch"
                )
            if tools:
                self.agents.check_client_tools(session.state.agent or created.agent, call.tenant, tools)

        created = self.new_session(call, request)
        specs = tuple(from_proto(tool, RemoteToolSpec) for tool in request.client_tools.tools)
        tools = specs if request.HasField("client_tools") else None  # The command checks them.
        if tools and call.caller.only_chats:
            check_customers_tools(tools)
        blocks: list[ContentBlock] = [TextBlock(request.text)] if request.text else []
        blocks += [ImageBlock(image.media_type, image.data) for image in request.images]
        blocks += [DocumentBlock(each.name, each.data, each.media_type) for each in request.documents]
        if_busy: _IfBusy = one_of("if_busy", request.if_busy, _IfBusy, "steer")
        command = Send(
            Message("user", tuple(blocks)),
            if_busy,
            call.traceparent,
            output_schema=request.output_schema and await _checked_output_schema(request.output_schema, call),
            keeps_documents=bool(request.documents) and await self._keeps_documents(key, created.agent),
            client_tools=tools,
            id=call.command_id(request.command_id),
            client_data=request.client_data,
            by=call.by,
            creates=created,
        )
        return await self.runtime.submit(key, command, check_agent)

    async def _keeps_documents(self, key: Key, agent_if_new: str) -> bool:
        """A replica that lacks the agent assumes the usual. The one that runs it spares a shared folder."""
        info = await get_session(self.database, *key)
        agent = info.agent if info else agent_if_new
        return agent not in self.agents.names or self.agents.workspace(agent).keeps_documents

    async def _check_cursor(
        self, viewer: Viewer, after_seq: int, after_time: float, *, must_exist: bool
    ) -> None:
        feed = viewer.feed
        await self.backend.feeds.refresh([feed.key])
        is_lost = after_time and not await is_kept(self.database, *feed.key, after_seq, after_time)
        feed.check_open()
        # A session that is gone altogether was deleted, unless there has been a failover since.
        if is_lost and (feed.head or after_time < self.database.health.server_changed_at):
            log.warning("a viewer saw events that are lost", tenant=feed.key[0], session=feed.key[1])
            raise LostEventsError(
                f"session {feed.key[1]!r} no longer has the event {after_seq} that you saw: the database "
                "lost its last commits, or the session was deleted and made again. Read it from the start"
            )
        if feed.head == 0 and (must_exist or after_seq):
            raise no_such_session(feed.key[1])
        if after_seq > feed.head:
            raise RefusedError("invalid", f"the cursor {after_seq} is past the log's end, {feed.head}")

    async def _frames(
        self, viewer: Viewer, call: Call, cursor: int, until_waiting: bool = False
    ) -> AsyncGenerator[bytes, None]:
        session = viewer.feed.key[1]
        may_be_new = call.is_confined
        name = frames.session_part(session)
        yield frames.response(name)
        parts = viewer.parts(cursor, self.heartbeat_s)
        if until_waiting:
            parts = UntilWaiting(viewer, self.backend.feeds, self.runtime.changes, self.poll_interval_s).cut(
                parts
            )
        async with contextlib.aclosing(parts), self._nested_requests(viewer):
            async for part in parts:
                if may_be_new and viewer.feed.head:  # Someone else may have made it since it was admitted.
                    may_be_new = False
                    if await call.admit(session) != session:
                        raise no_such_session(session)
                yield frames.response(name + part)
                del part  # Or it would stay while the stream is quiet.

    @contextlib.asynccontextmanager
    async def _nested_requests(self, viewer: Viewer) -> AsyncIterator[None]:
        watcher = asyncio.create_task(self._show_nested_requests(viewer))
        try:
            yield
        finally:
            watcher.cancel()

    async def _show_nested_requests(self, viewer: Viewer) -> None:
        tenant, session = viewer.feed.key
        shown: list[str] = []
        await viewer.feed.subagents_seen.wait()
        while True:
            with reported("watching subagents", StorageError):
                pending: dict[str, PendingRequest] = {}
                async with contextlib.aclosing(self.backend.inbox.watch(tenant, session=session)) as changes:
                    async for change in changes:
                        news = [*change.opened, *change.updated]
                        pending.update((each.id, each) for each in news if each.session != session)
                        for closed in change.closed:
                            pending.pop(closed.id, None)
                        if list(pending) != shown or any(each.id in pending for each in change.updated):
                            shown = list(pending)
                            nested = pb.NestedRequests(requests=take_batch(deque(pending.values())))
                            viewer.put_latest("nested", frames.nested_part(nested))
            await asyncio.sleep(self.poll_interval_s)

    async def _replies(
        self, requests: AsyncIterator[pb.ConverseRequest], viewer: Viewer, agent: str, call: Call
    ) -> AsyncGenerator[pb.ConverseResponse, None]:
        async for request in requests:
            command = getattr(request, request.WhichOneof("kind") or "attach")
            reply = pb.CommandReply(command_id=getattr(command, "command_id", "")[:256])
            try:
                self.backend.access.charge(call.caller)
                check_sizes(command, self.backend.access.config.limits)
                reply.seq = await self._apply(request, viewer.feed.key, agent, call)
            except RefusedError as refusal:
                reply.reason, reply.message = refusal.code.upper(), str(refusal)
                reply.details.update(refusal.details)
            yield pb.ConverseResponse(reply=reply)
        await self.backend.feeds.refresh([viewer.feed.key])
        viewer.until_idle = True
        viewer.wake()

    async def _apply(self, request: pb.ConverseRequest, key: Key, agent: str, call: Call) -> int:
        match request.WhichOneof("kind"):
            case "send":
                call.require("run")
                request.send.agent = "" if await self.log_of(call).head(key[1]) else agent
                return await self._send(key, request.send, call)
            case "cancel":
                call.require("run")
                request.cancel.session = key[1]
                return (await self.cancel(request.cancel, call)).seq
            case "answer":
                return (await ApprovalService(self.backend).answer(request.answer, call)).seq
        raise RefusedError("invalid", "after `attach`, a message must be `send`, `cancel` or `answer`")


async def _checked_output_schema(schema: str, call: Call) -> str:
    if call.caller.only_chats:  # It becomes part of the system prompt.
        raise RefusedError("forbidden", "the role 'chat' may not send an output schema")
    try:
        return await asyncio.to_thread(checked_schema, schema)
    except ValueError as error:
        raise RefusedError("invalid", f"the output schema is unusable: {error}") from None
