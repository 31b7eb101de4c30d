"""A frontend's tools, served for as long as its stream is read."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from perdure.client.connection import Connection
from perdure.client.executors.worker import Tools, Worker
from perdure.client.streams import EventStream
from perdure.kernel import AgentEvent
from perdure.v1.events_pb2 import RemoteToolSpec


def serve_beside(stream: EventStream, connection: Connection, tools: Tools) -> list[RemoteToolSpec]:
    """Have a stream that is not yet being read serve `tools`, and return their specs."""
    if not (tools := list(tools)):
        return []
    worker = Worker(connection, tools, session=stream.session)
    stream._events = _while_serving(stream._events, worker)
    return worker.specs


async def _while_serving(
    events: AsyncGenerator[AgentEvent, None], worker: Worker
) -> AsyncGenerator[AgentEvent, None]:
    serving = asyncio.create_task(worker.run())
    try:
        async with aclosing(events):
            async for event in events:
                if serving.done():
                    serving.result()
                yield event
    finally:
        serving.cancel()
        await asyncio.gather(serving, return_exceptions=True)
