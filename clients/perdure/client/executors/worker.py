"""Taking calls from a daemon, running each once, and keeping its result until that is acknowledged."""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any

from perdure.client.connection import Connection
from perdure.client.errors import ClientError, ClosedError, UnauthenticatedError, is_over_rate
from perdure.client.executors.heartbeat import Heartbeat
from perdure.client.executors.running import run_call
from perdure.client.racing import first_of
from perdure.kernel import RefusedError, Tool, ToolOutput
from perdure.kernel.internal import (
    Lifespan,
    LifespanFunction,
    ToolLike,
    check_remote_tools,
    clean_text,
    remote_spec,
    to_tool,
)
from perdure.v1 import events_pb2, executors_pb2 as pb
from perdure.wire import to_proto

Tools = Iterable[Tool | ToolLike | Callable[..., Any]]

_WAIT_S = 2.0  # A worker that drains lets its last request end, so that it drops no claim.
_TAKEN_MAX = 100
_PAUSE_S = 0.2
_FIRST_TTL_S = 10.0  # Until a daemon has told it.
_SLOWEST_BYTES_PER_S = 100_000
_LEAVE_TIMEOUT_S = 3.0

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Held:
    task: "asyncio.Task[None]"
    executor: str
    taken_at: float
    is_running: bool = True  # And not only waiting to hand its result over.


class Worker:
    """Serves tools to a pool, or to one session as its frontend. `Client.worker` makes one."""

    def __init__(
        self,
        connection: Connection,
        tools: Tools,
        *,
        pool: str = "",
        session: str = "",
        name: str = "",
        concurrency: int = 10,
        drain_s: float = 30.0,
        lifespan: LifespanFunction | None = None,
    ) -> None:
        self._lifespan = lifespan if isinstance(lifespan, Lifespan | None) else Lifespan(lifespan)
        served = [to_tool(tool) for tool in tools]
        check_remote_tools(specs := tuple(map(remote_spec, served)))
        if resumable := [tool.name for tool in served if getattr(tool, "resumable", False)]:
            raise RefusedError("invalid", f"{resumable[0]} is resumable, and steps and waits need the daemon")
        if concurrency < 1:
            raise RefusedError("invalid", f"concurrency must be at least 1, not {concurrency}")
        self.specs = [to_proto(spec, events_pb2.RemoteToolSpec) for spec in specs]
        self.joined = asyncio.Event()
        """Set once the daemon lists its tools."""
        self._tools = {tool.name: tool for tool in served}
        self._connection, self._pool, self._session = connection, pool, session
        self._name = name or (f"{socket.gethostname()[:100]}:{os.getpid()}" if pool else "")
        self._concurrency, self._drain_s = concurrency, drain_s
        self._heartbeat: Heartbeat | None = None
        self._digests: list[str] = []
        self._mismatched: list[str] = []
        self._result_bytes_max = 0
        self._held: dict[tuple[str, str], _Held] = {}  # By session and offer.
        self._unanswered: deque[str] = deque(maxlen=1_000)  # Claims whose calls, if any, never arrived.
        self._late_results: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._draining = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None  # While it runs.

    async def run(self) -> None:
        """Serve until `drain`, waiting for a lost daemon however long. To cancel this stops all calls."""
        self._loop = asyncio.get_running_loop()
        try:
            async with self._lifespan or contextlib.nullcontext():
                await self._serve_until_drained()
        finally:
            self._loop = None

    async def _serve_until_drained(self) -> None:
        try:
            await first_of(self._keep_taking(), self._until_drained(_WAIT_S + 1))
            if self._unanswered and self._heartbeat:
                with contextlib.suppress(ClientError, RefusedError, TimeoutError):  # Then they are lost.
                    self._on_heartbeat(await self._beat(self._heartbeat.request), 0.0)
            if self._held:
                await asyncio.wait([held.task for held in self._held.values()], timeout=self._drain_s)
        finally:
            await self._leave()

    def drain(self) -> None:
        """Take no more calls, and have `run` return once those under way have ended, or after `drain_s`.

        Any thread may call this.
        """
        if loop := self._loop:
            loop.call_soon_threadsafe(self._start_draining)
        else:
            self._start_draining()

    def _start_draining(self) -> None:
        self._draining.set()
        self._changed.set()

    async def _until_drained(self, grace_s: float) -> None:
        await self._draining.wait()
        await asyncio.sleep(grace_s)

    async def _keep_taking(self) -> None:
        while not self._draining.is_set():
            self._changed.clear()
            try:
                if self._heartbeat is None or self._heartbeat.expelled:
                    await self._join()
                elif self._heartbeat.valid and (room := self._concurrency - len(self._held)) > 0:
                    await self._take(self._heartbeat, min(room, _TAKEN_MAX))
                else:
                    await self._wait_for_change(self._heartbeat)
            except (ClientError, RefusedError) as error:
                if not (self.joined.is_set() and _is_worth_retrying(error)):
                    raise
                logger.info("Could not take calls, and will try again: %s", error)
                await asyncio.sleep(_PAUSE_S)

    async def _wait_for_change(self, heartbeat: Heartbeat) -> None:
        """If its heartbeats fail, one from here finds out whether that is for good."""
        try:
            async with asyncio.timeout(heartbeat.ttl_s):
                await self._changed.wait()
        except TimeoutError:
            await self._connection.call(
                lambda to: to.executors.Heartbeat, heartbeat.request, timeout_s=self._timeout_s()
            )

    def _timeout_s(self, request_bytes: int = 0) -> float:
        """Short, because only this tells it of a connection that has gone silent."""
        ttl_s = self._heartbeat.ttl_s if self._heartbeat else _FIRST_TTL_S
        return _WAIT_S + ttl_s + request_bytes / _SLOWEST_BYTES_PER_S

    async def _join(self) -> None:
        if self._heartbeat:
            logger.warning("The daemon took this worker for dead, and its calls for lost. It joins again.")
        id, loop, sent_at = secrets.token_hex(8), asyncio.get_running_loop(), time.monotonic()
        request = pb.HeartbeatRequest(pool=self._pool, session=self._session, executor=id, name=self._name)
        joining = pb.HeartbeatRequest(joining=True, tools=self.specs)
        joining.MergeFrom(request)
        reply = await self._connection.call(
            lambda to: to.executors.Heartbeat, joining, timeout_s=self._timeout_s(joining.ByteSize())
        )
        self._digests = list(reply.digests)
        self._heartbeat = Heartbeat(
            self._connection,
            request,
            reply.ttl_s,
            sent_at,
            lambda *beat: loop.call_soon_threadsafe(self._on_heartbeat, *beat),
        )
        self._on_heartbeat(reply, 0.0)
        self.joined.set()

    async def _take(self, heartbeat: Heartbeat, count: int) -> None:
        request = pb.TakeCallsRequest(
            pool=self._pool,
            session=self._session,
            executor=heartbeat.request.executor,
            claim=secrets.token_hex(8),
            digests=self._digests,
            count=count,
            wait_s=_WAIT_S,
        )
        try:
            reply = await self._connection.call(
                lambda to: to.executors.TakeCalls,
                request,
                repeatable=False,
                timeout_s=self._timeout_s(),
            )
        except BaseException:
            self._unanswered.append(request.claim)
            raise
        self._result_bytes_max = reply.result_bytes_max
        for call in reply.calls:
            self._hold(call, call.executor, self._serve(call, heartbeat))
        await asyncio.sleep(0)  # A quick tool's result goes out before the next request for calls.

    async def _serve(self, call: pb.RemoteCall, heartbeat: Heartbeat) -> None:
        def on_late(content: str) -> None:
            self._late_results.add(task := asyncio.create_task(self._return(call, ToolOutput(content))))
            task.add_done_callback(self._late_results.discard)

        # After a freeze this claim may be old, and the model may have been told that its outcome is unknown.
        output = (
            await run_call(self._tools[call.tool], call, on_late, self._lifespan) if heartbeat.valid else None
        )
        self._held[call.session, call.id].is_running = False
        await self._return(call, output)

    async def _return(self, call: pb.RemoteCall | pb.HeldCall, output: ToolOutput | None) -> None:
        """With no `output`, say that the call has not run."""
        request = pb.ReturnCallRequest(pool=self._pool, session=call.session, id=call.id, claim=call.claim)
        request.status = output.status if output else "released"
        if output:
            request.text = _cut(clean_text(output.content), self._result_bytes_max)
            request.images.extend(to_proto(image, events_pb2.ImageBlock) for image in output.images)
        while True:
            try:
                await self._connection.call(
                    lambda to: to.executors.ReturnCall, request, timeout_s=self._timeout_s(request.ByteSize())
                )
                return
            except (ClientError, RefusedError) as error:
                if _is_worth_retrying(error):
                    await asyncio.sleep(_PAUSE_S)
                elif getattr(error, "code", "") in ("limit", "invalid") and output:
                    request.ClearField("images")
                    request.text = f"The call has run, so do not repeat it. Its result was refused: {error}"
                    output = None
                else:
                    logger.warning(
                        "The result of call %s in %s was refused: %s", call.id, call.session, error
                    )
                    return

    def _hold(
        self, call: pb.RemoteCall | pb.HeldCall, executor: str, work: Coroutine[Any, Any, None]
    ) -> None:
        def release(task: "asyncio.Task[None]") -> None:
            del self._held[key]
            self._changed.set()
            if not task.cancelled() and (error := task.exception()):
                logger.error("Call %s in %s failed in the worker", call.id, call.session, exc_info=error)

        key = call.session, call.id
        self._held[key] = _Held(asyncio.create_task(work), executor, time.monotonic())
        self._held[key].task.add_done_callback(release)

    def _on_heartbeat(self, reply: pb.HeartbeatResponse, sent_at: float) -> None:
        """Stop the calls that were cancelled, and give back those that never arrived."""
        self._changed.set()
        if reply.expelled or not self._heartbeat:  # Its calls run on, since a late result may settle them.
            return
        if (mismatched := list(reply.mismatched)) and mismatched != self._mismatched:
            names = ", ".join(mismatched)
            logger.warning(
                "Another worker of the pool has a different %s, so this one gets no calls of it.", names
            )
        self._mismatched, executor = mismatched, self._heartbeat.request.executor
        listed = {(call.session, call.id): call for call in reply.held}
        for key, held in self._held.items():
            is_ours = held.executor == executor and held.taken_at < sent_at
            if key not in listed and is_ours and held.is_running and not held.task.cancelling():
                held.task.cancel()
        for key, call in listed.items():
            if key not in self._held and call.claim in self._unanswered:
                self._hold(call, "", self._return(call, None))

    async def _beat(self, request: pb.HeartbeatRequest) -> pb.HeartbeatResponse:
        async with asyncio.timeout(_LEAVE_TIMEOUT_S):
            return await self._connection.call(lambda to: to.executors.Heartbeat, request, repeatable=False)

    async def _leave(self) -> None:
        heartbeat, self._heartbeat = self._heartbeat, None
        if heartbeat:
            heartbeat.stop()
        if self._held and self._pool:
            logger.warning("Leaving with %d calls under way, whose outcome is unknown.", len(self._held))
        for task in (*self._late_results, *(held.task for held in self._held.values())):
            task.cancel()
        if heartbeat:
            leaving = pb.HeartbeatRequest(leaving=True)
            leaving.MergeFrom(heartbeat.request)
            with contextlib.suppress(ClientError, RefusedError, TimeoutError):  # Its silence says the same.
                await self._beat(leaving)


def _is_worth_retrying(error: ClientError | RefusedError) -> bool:
    if isinstance(error, RefusedError):
        return is_over_rate(error)
    return not isinstance(error, UnauthenticatedError | ClosedError)


def _cut(text: str, bytes_max: int) -> str:
    if len(data := text.encode()) <= bytes_max:
        return text
    kept = max(bytes_max - 100, 0)
    return f"{data[:kept].decode(errors='ignore')}\n[{len(data) - kept} more bytes were cut]"
