"""A client with gRPC's default limit of 4 MiB a message can read all of a large session."""

import grpc

from perdure.v1 import events_pb2, runs_pb2, runs_pb2_grpc, sessions_pb2, sessions_pb2_grpc
from tests.support.model_server import Call

HUGE, LARGE = 5 * 2**20, 250_000


async def test_a_huge_result_and_a_long_history_come_in_small_messages(shop, client):
    calls = [Call("awkward", {"kind": "big", "size": size}) for size in (HUGE, *[LARGE] * 20)]
    name = shop.script(calls, "Big.")
    await client.send(name, session=name)
    token = [("authorization", f"Bearer {shop.daemon.token}")]

    async with grpc.aio.insecure_channel(shop.daemon.address, [("grpc.enable_http_proxy", 0)]) as channel:
        runs, sessions = runs_pb2_grpc.RunServiceStub(channel), sessions_pb2_grpc.SessionServiceStub(channel)
        stream = runs.Watch(runs_pb2.WatchRequest(session=name, until_idle=True), metadata=token)
        watched = [event async for response in stream for event in response.frame.events]
        paged = []
        while len(paged) < len(watched):
            request = sessions_pb2.ReadLogRequest(session=name, after_seq=len(paged))
            paged += (await sessions.ReadLog(request, metadata=token)).events
        [preview] = [event for event in watched if event.full_bytes]
        request = sessions_pb2.ReadEventRequest(session=name, seq=preview.seq)
        chunks = [response.chunk async for response in sessions.ReadEvent(request, metadata=token)]

    assert paged == watched and sum(event.ByteSize() for event in paged) > 4 * 2**20
    assert events_pb2.Event.FromString(b"".join(chunks)).tool_result.content == "0123456789" * (HUGE // 10)
    await client.delete(name)
