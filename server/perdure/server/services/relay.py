"""RelayService: the owner's end of a relay."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from perdure.kernel.ring import TaskOutput
from perdure.kernel.session import Session
from perdure.server.rpc import Call, rpc
from perdure.server.services.base import Service
from perdure.server.streams import merged
from perdure.v1 import relay_pb2 as pb
from perdure.v1 import runs_pb2
from perdure.wire import to_proto

_OUTPUT_CHARS_MAX = 200_000  # A message's worth, even at four bytes a character.


class RelayService(Service):
    @rpc("replica")
    async def relay_deltas(
        self, request: pb.RelayDeltasRequest, call: Call
    ) -> AsyncGenerator[pb.RelayDeltasResponse, None]:
        key = request.tenant, request.session
        with self.backend.feeds.attach(key) as viewer:
            await self.backend.feeds.refresh([key])
            async with merged(
                self._while_driven(key), viewer.parts(viewer.feed.head, self.heartbeat_s)
            ) as parts:
                async for part in parts:
                    frame = runs_pb2.Frame.FromString(part)
                    if frame.HasField("delta") or not part:
                        yield pb.RelayDeltasResponse(delta=frame.delta if part else None)

    @rpc("replica")
    async def relay_output(
        self, request: pb.RelayOutputRequest, call: Call
    ) -> AsyncGenerator[pb.RelayOutputResponse, None]:
        if session := self.runtime.driven((request.tenant, request.session)):
            async for output in local_output(session, request.task_id, request.cursor):
                yield to_proto(output, pb.RelayOutputResponse)

    async def _while_driven(self, key: tuple[str, str]) -> AsyncGenerator[bytes, None]:
        yield b""
        while self.runtime.driven(key):
            await asyncio.sleep(self.poll_interval_s)


async def local_output(session: Session, task_id: str, cursor: int) -> AsyncGenerator[TaskOutput, None]:
    """A task's output after `cursor`, until the task ends or its session stops running here."""
    task = session.tasks.handle(task_id)
    while task and (session.driving or task.output.closed):
        closed, output = task.output.closed, task.read(cursor)
        cursor, dropped = output.cursor - len(output.text), output.dropped
        for start in range(0, len(output.text), _OUTPUT_CHARS_MAX):
            text = output.text[start : start + _OUTPUT_CHARS_MAX]
            cursor += len(text)
            yield TaskOutput(text, cursor, dropped if start == 0 else 0)
        if closed:
            return
        with contextlib.suppress(TimeoutError):  # To look whether the session has parked or moved.
            await asyncio.wait_for(task.output.wait_past(cursor), 1.0)
