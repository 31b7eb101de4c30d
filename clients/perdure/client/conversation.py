"""One session on one bidirectional stream, for interactive frontends."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any, Self

from perdure.client.commands import Answers, IfBusy, input_request
from perdure.client.connection import Connection, build, command_id_or_new
from perdure.client.errors import ClientError, refusal
from perdure.client.link import Link
from perdure.client.records import PendingRequest
from perdure.client.streams import FrameReader, OnNested, whole_of
from perdure.kernel import AgentEvent, Input
from perdure.v1 import approvals_pb2, runs_pb2

_UNREAD_MAX = 10_000
_Request = runs_pb2.ConverseRequest


class Conversation(Answers):
    """Iterate it for the session's events, and call its methods from anywhere. Use it with `async with`.

    Commands apply in order and once, also across a reconnection. A refusal does not end the stream.
    """

    def __init__(
        self,
        connection: Connection,
        session: str,
        agent: str,
        after_seq: int,
        whole: bool,
        on_nested: OnNested | None,
    ) -> None:
        self.session = session
        self._connection = connection
        self._attach = build(runs_pb2.Attach, session=session, agent=agent, after_seq=after_seq)
        self._whole = whole
        self._reader = FrameReader(after_seq, on_nested)
        self._unread: deque[AgentEvent] = deque()
        self._unanswered: dict[str, _Request] = {}
        self._replies: dict[str, runs_pb2.CommandReply] = {}
        self._outbox: asyncio.Queue[_Request | None] = asyncio.Queue()
        self._attached = False
        self._changed = asyncio.Event()
        self._receiver: asyncio.Task[None] | None = None

    @property
    def nested(self) -> tuple[PendingRequest, ...]:
        """What the session's subagents, at any depth, are waiting for."""
        return self._reader.nested

    async def send(
        self, input: Input, *, if_busy: IfBusy = "steer", output: Any = None, command_id: str | None = None
    ) -> int:
        """Send input, which starts a run or steers the open one. Returns its `seq` once it is in the log."""
        send = input_request(runs_pb2.SendRequest, input, self.session, "", if_busy, command_id, output)
        return await self._command(send.command_id, _Request(send=send))

    async def cancel(self, reason: str = "", *, withdraw: bool = False, command_id: str | None = None) -> int:
        """Stop the run, and with `withdraw` take back queued input. Returns 0 if that changed nothing."""
        command_id = command_id_or_new(command_id)
        cancel = build(runs_pb2.CancelRequest, reason=reason, withdraw=withdraw, command_id=command_id)
        return await self._command(cancel.command_id, _Request(cancel=cancel))

    async def _answer(self, request: approvals_pb2.AnswerRequest) -> int:
        return await self._command(request.command_id, _Request(answer=request))

    async def __aenter__(self) -> Self:
        self._receiver = asyncio.create_task(self._receive())
        self._receiver.add_done_callback(lambda _: self._notify())
        try:
            while not self._attached:
                await self._wait()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._receiver:
            self._receiver.cancel()
            await asyncio.gather(self._receiver, return_exceptions=True)
        self._outbox.put_nowait(None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AgentEvent:
        while not self._unread:
            if self._receiver and self._receiver.cancelled():
                raise StopAsyncIteration
            await self._wait()
        if len(self._unread) == _UNREAD_MAX:
            self._notify()
        return self._unread.popleft()

    async def _command(self, command_id: str, request: _Request) -> int:
        self._unanswered[command_id] = request
        self._outbox.put_nowait(request)
        self._notify()
        try:
            while command_id not in self._replies:
                await self._wait()
        finally:
            self._unanswered.pop(command_id, None)
            reply = self._replies.pop(command_id, runs_pb2.CommandReply())
        if reply.reason:
            raise refusal(reply.reason, reply.message, reply.details)
        return reply.seq

    async def _receive(self) -> None:
        async with aclosing(self._connection.stream(self._start, endless=True)) as responses:
            async for response in responses:
                self._attached = True
                for item in self._reader.read(response.frame) if response.HasField("frame") else ():
                    shown = await whole_of(self._connection, self.session, item) if self._whole else item
                    self._unread.append(shown)
                if self._unanswered.pop(response.reply.command_id, None):
                    self._replies[response.reply.command_id] = response.reply
                self._notify()
                # A reply comes behind the events before it, so reading cannot pause while one is awaited.
                while len(self._unread) >= _UNREAD_MAX and not self._unanswered:
                    await self._changed.wait()

    def _start(self, link: Link) -> Any:
        self._reader.reconnected()
        self._attach.after_seq, self._attach.after_time = self._reader.received, self._reader.received_time
        self._outbox.put_nowait(None)
        self._outbox = asyncio.Queue()
        for request in (_Request(attach=self._attach), *self._unanswered.values()):
            self._outbox.put_nowait(request)
        return link.runs.Converse(_drain(self._outbox), metadata=link.metadata())

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _wait(self) -> None:
        if self._receiver is None or self._receiver.cancelled():
            raise ClientError("This conversation is not open. Use it inside `async with`.")
        if self._receiver.done():
            self._receiver.result()
        await self._changed.wait()


async def _drain(outbox: asyncio.Queue[_Request | None]) -> AsyncIterator[_Request]:
    while (request := await outbox.get()) is not None:
        yield request
