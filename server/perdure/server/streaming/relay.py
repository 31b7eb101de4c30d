"""Fetching from a session's owner what is never stored: deltas and task output."""

import asyncio
from collections.abc import AsyncIterator, Callable
from fnmatch import fnmatchcase
from pathlib import Path

import grpc

from perdure.kernel import Delta, TaskOutput
from perdure.machine.logs import get_logger
from perdure.server.failures import reported
from perdure.server.sessions.hosted import Key
from perdure.storage import StorageError
from perdure.storage.replicas.replica import Replica
from perdure.v1 import relay_pb2, relay_pb2_grpc
from perdure.wire import delta_from_proto, from_proto

_CHANNELS_MAX = 64
_OWNER_CHECK_S = 1.0
_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.max_receive_message_length", 16 * 2**20),
]

log = get_logger()


class Relay:
    """If an owner cannot be reached, viewers still get every event, and so whole messages."""

    def __init__(
        self,
        replica: Replica,
        secret: str,
        credentials: grpc.ChannelCredentials | None,
        certificate: Path | None = None,
    ) -> None:
        self._replica = replica
        self._metadata = (("authorization", f"Bearer {secret}"),)
        self._credentials = credentials
        name = certificate and _shared_name(certificate, replica.address)
        self._options = [*_OPTIONS, ("grpc.ssl_target_name_override", name)] if name else _OPTIONS
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._reported: set[str] = set()  # The addresses found out of reach, among those of the channels.
        self._following: dict[Key, tuple[str, asyncio.Task[None]]] = {}

    def follow(self, key: Key, address: str, on_delta: Callable[[Key, Delta], None]) -> None:
        """Have one stream of a session's deltas open to its owner at `address`, unless that is us."""
        followed = self._following.get(key)
        if followed is None or followed[0] != address or followed[1].done():
            self.stop_following(key)
            if address != self._replica.address:
                self._following[key] = address, asyncio.create_task(self._follow(key, address, on_delta))

    def stop_following(self, key: Key) -> None:
        if followed := self._following.pop(key, None):
            followed[1].cancel()

    async def output(self, key: Key, task_id: str, cursor: int) -> AsyncIterator[TaskOutput]:
        request = relay_pb2.RelayOutputRequest(tenant=key[0], session=key[1], task_id=task_id, cursor=cursor)
        with reported("relaying task output", grpc.RpcError, StorageError):
            address = await self._replica.owner_address(*key)
            if not address or address == self._replica.address:
                return
            call = (await self._stub(address)).RelayOutput(request, metadata=self._metadata)
            reading = asyncio.ensure_future(call.read())
            try:
                while True:
                    if not (await asyncio.wait([reading], timeout=_OWNER_CHECK_S))[0]:
                        if await self._replica.owner_address(*key) != address:
                            return  # A frozen owner would never end the stream.
                    elif isinstance(response := reading.result(), relay_pb2.RelayOutputResponse):
                        yield from_proto(response, TaskOutput)
                        reading = asyncio.ensure_future(call.read())
                    else:
                        return
            finally:
                reading.cancel()
                call.cancel()

    async def close(self) -> None:
        for key in list(self._following):
            self.stop_following(key)
        for channel in self._channels.values():
            await channel.close()

    async def _follow(self, key: Key, address: str, on_delta: Callable[[Key, Delta], None]) -> None:
        request = relay_pb2.RelayDeltasRequest(tenant=key[0], session=key[1])
        call = (await self._stub(address)).RelayDeltas(request, metadata=self._metadata)
        reached = False
        try:
            async for response in call:
                reached = True
                if delta := delta_from_proto(response.delta):
                    on_delta(key, delta)
        except grpc.aio.AioRpcError as error:  # The next poll tries again.
            if not reached and address not in self._reported:
                self._reported.add(address)
                log.warning("no live text from another replica", advertise=address, problem=error.details())
        finally:
            call.cancel()

    async def _stub(self, address: str) -> "relay_pb2_grpc.RelayServiceAsyncStub":
        channel = self._channels.pop(address, None)
        if channel is None and self._credentials:
            channel = grpc.aio.secure_channel(address, self._credentials, self._options)
        channel = self._channels[address] = channel or grpc.aio.insecure_channel(address, _OPTIONS)
        if len(self._channels) > _CHANNELS_MAX:  # Replicas come and go under new addresses.
            self._reported.discard(oldest := next(iter(self._channels)))
            await self._channels.pop(oldest).close()
        return relay_pb2_grpc.RelayServiceStub(channel)


def _shared_name(certificate: Path, own_address: str) -> str | None:
    """The name to expect of every replica, if this one's certificate names the service and not its host."""
    from cryptography import x509

    extensions = x509.load_pem_x509_certificate(certificate.read_bytes()).extensions
    names = [
        str(name.value)
        for extension in extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
        if isinstance(name, x509.DNSName | x509.IPAddress)
    ]
    host = own_address.rpartition(":")[0].strip("[]").lower()
    if not names or any(fnmatchcase(host, name.lower()) for name in names):
        return None
    return names[0].replace("*", "replica")
