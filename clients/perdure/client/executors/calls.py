"""The client's calls for workers, and for the calls of a frontend's tools one at a time."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from perdure.client.connection import Connection, build, command_id_or_new
from perdure.client.executors.worker import Tools, Worker
from perdure.kernel import ImageBlock, RemoteToolSpec, ToolStatus
from perdure.kernel.internal import LifespanFunction
from perdure.v1 import events_pb2, executors_pb2 as pb
from perdure.wire import from_proto, to_proto


@dataclass(frozen=True, slots=True)
class PoolTool:
    """A tool that a pool lists, and how many connected workers have it."""

    name: str
    description: str
    workers: int


@dataclass(frozen=True, slots=True)
class PoolWorker:
    """A worker. It gets no calls of its `mismatched` tools, which the pool lists in another version."""

    id: str
    name: str
    joined_at: float
    running: int
    mismatched: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Pool:
    """`waiting` calls have no worker yet. The two times are when the oldest of each kind was offered."""

    name: str
    tools: tuple[PoolTool, ...]
    workers: tuple[PoolWorker, ...]
    waiting: int
    running: int
    oldest_waiting_at: float | None
    oldest_running_at: float | None

    @property
    def oldest_call_at(self) -> float | None:
        return min(filter(None, (self.oldest_waiting_at, self.oldest_running_at)), default=None)

    @property
    def problems(self) -> list[str]:
        """Why some of its calls would wait, or some of its workers get none."""
        if not self.workers:
            return ["No worker is connected."]
        unserved = ", ".join(tool.name for tool in self.tools if not tool.workers)
        return [f"No connected worker has {unserved}."] * bool(unserved) + [
            f"{it.name or it.id} has another version of {', '.join(it.mismatched)}, and gets no calls of it."
            for it in self.workers
            if it.mismatched
        ]


@dataclass(frozen=True, slots=True)
class ClientCall:
    """An open call of a frontend's tool. `claim` is empty until someone has taken it."""

    session: str
    id: str
    claim: str
    executor: str
    call_id: str
    tool: str
    arguments: str
    timeout_s: float
    idempotency_key: str
    retry_safe: bool


class PoolCalls:
    _connection: Connection

    def worker(
        self,
        tools: Tools,
        *,
        pool: str,
        name: str = "",
        concurrency: int = 10,
        drain_s: float = 30.0,
        lifespan: LifespanFunction | None = None,
    ) -> Worker:
        """A worker that serves `tools` to agents that list `POOL/*`, once you await its `run()`.

        `lifespan` is open for as long as it runs, and tools get its value as `ctx.deps`.
        """
        return Worker(
            self._connection,
            tools,
            pool=pool,
            name=name,
            concurrency=concurrency,
            drain_s=drain_s,
            lifespan=lifespan,
        )

    async def pools(self) -> list[Pool]:
        """The pools, with their tools, workers and open calls."""
        response = await self._connection.call(lambda to: to.executors.ListPools, pb.ListPoolsRequest())
        return [from_proto(pool, Pool) for pool in response.pools]

    async def forget_tool(self, pool: str, name: str) -> None:
        """Stop listing a tool that no connected worker offers."""
        request = build(pb.ForgetToolRequest, pool=pool, name=name)
        await self._connection.call(lambda to: to.executors.ForgetTool, request, repeatable=False)

    async def client_calls(self, session: str) -> list[ClientCall]:
        """A session's open calls of its frontend's tools, oldest first."""
        request = build(pb.ListClientCallsRequest, session=session)
        response = await self._connection.call(lambda to: to.executors.ListClientCalls, request)
        return [from_proto(call, ClientCall) for call in response.calls]

    async def declare_client_tools(
        self, session: str, tools: Sequence[RemoteToolSpec], *, command_id: str | None = None
    ) -> int:
        """Replace a session's client tools without serving them. Returns the `seq`, or 0 if it had these."""
        specs = [to_proto(tool, events_pb2.RemoteToolSpec) for tool in tools]
        request = build(
            pb.DeclareClientToolsRequest,
            session=session,
            tools=specs,
            command_id=command_id_or_new(command_id),
        )
        return (await self._connection.call(lambda to: to.executors.DeclareClientTools, request)).seq

    async def take_client_calls(
        self, session: str, tools: Sequence[RemoteToolSpec], *, wait_s: float = 0.0, claim: str | None = None
    ) -> list[ClientCall]:
        """Claim calls, to pass them on to something that cannot send heartbeats, such as a browser.

        Only a call's timeout then tells that it was dropped. `run(tools=...)` is the usual way.
        """
        specs = [to_proto(tool, events_pb2.RemoteToolSpec) for tool in tools]
        claim = claim or secrets.token_hex(8)
        request = build(
            pb.TakeCallsRequest, session=session, claim=claim, tools=specs, count=100, wait_s=wait_s
        )
        response = await self._connection.call(lambda to: to.executors.TakeCalls, request, repeatable=False)
        return [from_proto(call, ClientCall) for call in response.calls]

    async def return_call(
        self,
        call: ClientCall,
        text: str = "",
        status: Literal[ToolStatus, "released", "lost"] = "completed",
        *,
        images: Sequence[ImageBlock] = (),
    ) -> int:
        """End a claimed call, and return the `seq`. Say `released` only if it has certainly not run.

        Say `lost` if whoever it was passed on to has vanished. A retry-safe call is then offered again.
        """
        request = build(
            pb.ReturnCallRequest, session=call.session, id=call.id, claim=call.claim, status=status, text=text
        )
        request.images.extend(to_proto(image, events_pb2.ImageBlock) for image in images)
        return (await self._connection.call(lambda to: to.executors.ReturnCall, request)).seq
