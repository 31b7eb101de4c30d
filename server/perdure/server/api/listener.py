"""The gRPC server itself: its port, TLS, health and reflection."""

import asyncio
import errno
import socket
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from perdure.machine import SetupError, is_loopback
from perdure.server.api.rpc import service_handler
from perdure.server.api.services import SERVICES, Backend
from perdure.server.config import ServerConfig
from perdure.server.config.files import read_text
from perdure.server.identity.jwts import JWT_CHARS_MAX

MESSAGE_BYTES_MAX = 64 * 2**20
_HEALTH_INTERVAL_S = 0.25
_LIVENESS = "liveness"  # Serving for as long as the process answers. The service "" is readiness.
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Or a second daemon would share the port in silence.
    ("grpc.max_receive_message_length", MESSAGE_BYTES_MAX),
    ("grpc.max_metadata_size", 2 * JWT_CHARS_MAX),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),  # Clients may ping every 10 s.
    ("grpc.http2.max_pings_without_data", 0),
]


class Listener:
    """Binds its port when made, so that a port in use is the first thing reported."""

    def __init__(self, settings: ServerConfig) -> None:
        host, _, port = settings.listen.rpartition(":")
        self._settings = settings
        if not (settings.tls_cert or settings.insecure or is_loopback(host)):
            raise SetupError(
                f"{settings.listen} can be reached from other machines, so tokens would travel in clear. "
                "Set tls_cert and tls_key under [server], or pass --insecure if a proxy provides TLS."
            )
        _check_free(host, int(port))
        self._server = grpc.aio.server(options=_OPTIONS)
        self._health = health.aio.HealthServicer()
        try:
            if credentials := self._server_credentials():
                bound = self._server.add_secure_port(settings.listen, credentials)
            else:
                bound = self._server.add_insecure_port(settings.listen)
        except RuntimeError:
            remedy = (
                "tls_cert and tls_key are a matching PEM pair" if settings.tls_cert else "the port is free"
            )
            raise SetupError(f"Cannot listen on {settings.listen}. Check that {remedy}.") from None
        everywhere = host in ("0.0.0.0", "[::]", "")
        self.local_address = f"{'localhost' if everywhere else host}:{bound}"
        self.advertised_address = (
            settings.advertise or f"{socket.gethostname() if everywhere else host}:{bound}"
        )

    async def start(self, backend: Backend) -> None:
        database = backend.runtime.replica.database
        handlers = [
            service_handler(each, service(backend), backend.access, database)
            for each, service in SERVICES.items()
        ]
        self._server.add_generic_rpc_handlers(handlers)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [each.full_name for each in SERVICES]
        reflection.enable_server_reflection(
            [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        await self._health.set(_LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def keep_reporting_health(self, backend: Backend) -> None:
        replica, statuses = backend.runtime.replica, health_pb2.HealthCheckResponse
        was_ready = None
        while True:
            ready = replica.database.healthy and replica.valid and not backend.runtime.slots.draining
            for name in ("", *(each.full_name for each in SERVICES)) if ready != was_ready else ():
                await self._health.set(name, statuses.SERVING if ready else statuses.NOT_SERVING)
            was_ready = ready
            await asyncio.sleep(_HEALTH_INTERVAL_S)

    async def stop(self) -> None:
        await self._server.stop(grace=1.0)

    def peer_credentials(self) -> grpc.ChannelCredentials | None:
        """For calling other replicas, which are taken to have certificates like this one's."""
        settings = self._settings
        if not (settings.tls_cert and settings.tls_key):
            return None
        chain = _read(settings.tls_cert)
        authorities = chain + b"\n" + (_read(settings.tls_client_ca) if settings.tls_client_ca else b"")
        return grpc.ssl_channel_credentials(authorities, _read(settings.tls_key), chain)

    def _server_credentials(self) -> grpc.ServerCredentials | None:
        settings = self._settings
        if not (settings.tls_cert and settings.tls_key):
            return None
        authority = _read(settings.tls_client_ca) if settings.tls_client_ca else None
        pair = (_read(settings.tls_key), _read(settings.tls_cert))
        return grpc.ssl_server_credentials([pair], authority, require_client_auth=authority is not None)


def _check_free(host: str, port: int) -> None:
    """gRPC would say only that it failed, and print lines of its own as well."""
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), port), family=family).close()
    except OSError as error:
        cause = (
            "the port is in use, perhaps by another daemon"
            if error.errno == errno.EADDRINUSE
            else error.strerror
        )
        raise SetupError(f"Cannot listen on {host}:{port}: {cause}. Choose another with --listen.") from None


def _read(path: Path) -> bytes:
    """A PEM file, however it was saved: gRPC would refuse a byte-order mark, and not say why."""
    if "-----BEGIN " not in (text := read_text(path)):
        raise SetupError(f"{path} is not a PEM file. Check the tls_ keys under [server].")
    if "ENCRYPTED" in text:
        raise SetupError(f"{path} has a passphrase. Remove it with `openssl pkey`.")
    return text.encode()
