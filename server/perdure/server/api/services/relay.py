"""RelayService: the owner's end of a relay."""

import asyncio
from collections.abc import AsyncGenerator

from perdure.server.api.rpc import Call, rpc
from perdure.server.api.services.base import Service
from perdure.server.streaming.streams import merged
from perdure.server.streaming.task_output import local_output
from perdure.v1 import relay_pb2 as pb, runs_pb2
from perdure.wire import to_proto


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
