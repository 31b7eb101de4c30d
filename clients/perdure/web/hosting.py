"""Putting an ASGI app on a port, inside a program that has other work."""

import asyncio
import contextlib
import errno
import re
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

import uvicorn
from cryptography import x509
from starlette.types import ASGIApp

from perdure.machine import SetupError

_ADDRESS = re.compile(r"(?P<host>[\w.-]+|\[[0-9A-Fa-f:.]+\]):(?P<port>\d{1,5})", re.ASCII)
_CONNECTIONS_MAX = 4000
_HEADER_BYTES_MAX = 65_536  # With room for a JWT that lists many groups.


@dataclass(frozen=True)
class Tls:
    """PEM files. With `client_ca`, a browser must show a certificate that it signed."""

    cert: Path
    key: Path
    client_ca: Path | None = None

    def host_name(self) -> str | None:
        """A name that the certificate is good for, if it lists any."""
        extensions = x509.load_pem_x509_certificate(self.cert.read_bytes()).extensions
        listed = [it.value for it in extensions if isinstance(it.value, x509.SubjectAlternativeName)]
        hosts = (it for names in listed for it in names if isinstance(it, x509.DNSName | x509.IPAddress))
        return next((str(host.value).replace("*", "any") for host in hosts), None)


class Port:
    """A bound port. `flag` is the option that chose it, for messages. With `or_any`, any free one will do."""

    def __init__(self, address: str, flag: str, tls: Tls | None = None, *, or_any: bool = False) -> None:
        self.host, number = split_address(address, flag)
        self.tls = tls
        try:
            self.socket = _bind(self.host, number, or_any)
        except OSError as error:
            cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise SetupError(
                f"Cannot serve pages on {address}: {cause}. Choose another with {flag}."
            ) from None
        self.number: int = self.socket.getsockname()[1]

    @property
    def url(self) -> str:
        host = "localhost" if self.host in ("0.0.0.0", "[::]") else self.host
        return f"{'https' if self.tls else 'http'}://{host}:{self.number}"


def _bind(host: str, number: int, or_any: bool) -> socket.socket:
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), number), family=family, backlog=1024)
    except OSError as error:
        if or_any and error.errno == errno.EADDRINUSE:
            return _bind(host, 0, or_any=False)
        raise


def split_address(address: str, flag: str) -> tuple[str, int]:
    if not (match := _ADDRESS.fullmatch(address)) or int(match["port"]) > 65535:
        raise SetupError(f"{flag}: {address!r} is not an address. Write HOST:PORT, as in 127.0.0.1:7438.")
    return match["host"], int(match["port"])


@contextlib.asynccontextmanager
async def hosting(app: ASGIApp, port: Port) -> AsyncIterator[None]:
    """Serve `app` for the length of the block, then drop its connections and close the port."""
    tls = port.tls
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        limit_concurrency=_CONNECTIONS_MAX,
        h11_max_incomplete_event_size=_HEADER_BYTES_MAX,
        timeout_graceful_shutdown=2,
        ssl_certfile=tls.cert if tls else None,
        ssl_keyfile=tls.key if tls else None,
        ssl_ca_certs=str(tls.client_ca) if tls and tls.client_ca else None,
        ssl_cert_reqs=ssl.CERT_REQUIRED if tls and tls.client_ca else ssl.CERT_NONE,
    )
    with port.socket:
        try:
            config.load()
        except OSError as error:
            raise SetupError(
                f"Cannot use the TLS files: {error.strerror}. Check that they are a matching PEM pair."
            ) from None
        server = _Server(config)
        serving = asyncio.create_task(server.serve([port.socket]))
        try:
            yield
        finally:
            server.should_exit = True
            await serving


async def until_stopped() -> None:
    """Wait for SIGTERM or Ctrl-C."""
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    await stopping.wait()


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # They are the program's.

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for connection in list(self.server_state.connections):  # An event stream never ends by itself.
            connection.transport.abort()
        await super().shutdown(sockets)
