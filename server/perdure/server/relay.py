"""Fetching from a session's owner what is never stored: deltas and task output."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
import structlog

from perdure.kernel.events import Delta
from perdure.kernel.ring import TaskOutput
from perdure.server.hosted import Key
from perdure.storage import Replica, StorageError
from perdure.v1 import relay_pb2, relay_pb2_grpc
from perdure.wire import delta_from_proto, from_proto

_CHANNELS_MAX = 64
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.max_receive_message_length", 16 * 2**20),
]

log = structlog.get_logger()


class Relay:
    """If an owner cannot be reached, viewers still get every event, and so whole messages."""

    def __init__(self, replica: Replica, secret: str, credentials: grpc.ChannelCredentials | None) -> None:
        self._replica = replica
        self._metadata = (("authorization", f"Bearer {secret}"),)
        self._credentials = credentials
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._following: dict[Key, tuple[int | None, asyncio.Task[None]]] = {}

    def follow(self, key: Key, epoch: int | None, on_delta: Callable[[Key, Delta], None]) -> None:
        """Keep one stream of a session's deltas open to whoever owns it in `epoch`."""
        followed = self._following.get(key)
        if followed is None or followed[0] != epoch:
            self.stop_following(key)
            self._following[key] = epoch, asyncio.create_task(self._follow(key, on_delta))

    def stop_following(self, key: Key) -> None:
        if followed := self._following.pop(key, None):
            followed[1].cancel()

    async def output(self, key: Key, task_id: str, cursor: int) -> AsyncIterator[TaskOutput]:
        request = relay_pb2.RelayOutputRequest(tenant=key[0], session=key[1], task_id=task_id, cursor=cursor)
        with contextlib.suppress(grpc.RpcError, StorageError):
            async for response in self._ask_owner(key, "RelayOutput", request):
                yield from_proto(response, TaskOutput)

    async def close(self) -> None:
        for key in list(self._following):
            self.stop_following(key)
        for channel in self._channels.values():
            await channel.close()

    async def _follow(self, key: Key, on_delta: Callable[[Key, Delta], None]) -> None:
        request = relay_pb2.RelayDeltasRequest(tenant=key[0], session=key[1])
        try:
            async for response in self._ask_owner(key, "RelayDeltas", request):
                if delta := delta_from_proto(response.delta):
                    on_delta(key, delta)
        except (grpc.RpcError, StorageError) as error:
            log.debug("no relay from the session's owner", session=key[1], error=str(error))
            self._following.pop(key, None)  # So that the next poll tries again.

    async def _ask_owner(self, key: Key, method: str, request: object) -> AsyncIterator[Any]:
        address = await self._replica.owner_address(*key)
        if address and address != self._replica.address:
            stub = relay_pb2_grpc.RelayServiceStub(await self._channel(address))
            call = getattr(stub, method)(request, metadata=self._metadata)
            try:
                async for response in call:
                    yield response
            finally:
                call.cancel()

    async def _channel(self, address: str) -> grpc.aio.Channel:
        channel = self._channels.pop(address, None)
        if channel is None and self._credentials:
            channel = grpc.aio.secure_channel(address, self._credentials, _OPTIONS)
        channel = self._channels[address] = channel or grpc.aio.insecure_channel(address, _OPTIONS)
        if len(self._channels) > _CHANNELS_MAX:  # Replicas come and go under new addresses.
            await self._channels.pop(next(iter(self._channels))).close()
        return channel
