"""Reading what is too large for one message."""

from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from perdure.client.connection import Connection, build
from perdure.client.link import Link
from perdure.kernel import StoredEvent
from perdure.v1 import sessions_pb2
from perdure.wire import decode_event


async def read_chunks(connection: Connection, start: Callable[[Link], Any]) -> bytes:
    """Join the chunks of a stream. One that breaks is read again from its start."""
    chunks: list[bytes] = []

    def restart(link: Link) -> Any:
        chunks.clear()
        return start(link)

    async with aclosing(connection.stream(restart)) as responses:
        async for response in responses:
            chunks.append(response.chunk)
    return b"".join(chunks)


async def read_event(connection: Connection, session: str, seq: int) -> StoredEvent:
    request = build(sessions_pb2.ReadEventRequest, session=session, seq=seq)
    data = await read_chunks(connection, lambda to: to.sessions.ReadEvent(request, metadata=to.metadata()))
    return decode_event(data)
