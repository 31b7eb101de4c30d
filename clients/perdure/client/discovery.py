"""Finding the daemon, the token to show it, and the certificates."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from perdure.client.errors import ClientError
from perdure.machine import data_dir, is_loopback

DEFAULT_ADDRESS = "127.0.0.1:7437"

_ADDRESS = re.compile(r"(?P<host>[\w.-]+|\[[0-9A-Fa-f:.]+\]):(?P<port>\d{1,5})", re.ASCII)


@dataclass(frozen=True, slots=True)
class Endpoint:
    """One replica. `token_source` says where the token came from, for messages."""

    address: str
    token: str = field(repr=False)
    token_source: str

    @property
    def is_loopback(self) -> bool:
        host = self.address.rpartition(":")[0]
        return is_loopback(host) or host in ("0.0.0.0", "[::]")


class Discovery:
    """Arguments come first, then the environment, then the files that a daemon on this machine wrote."""

    def __init__(self, server: str | None, token: str | None) -> None:
        named = server or os.environ.get("PERDURE_SERVER", "")
        self._named = [_checked(part.strip()) for part in named.split(",") if part.strip()]
        self._token = (token or os.environ.get("PERDURE_TOKEN", "")).strip()
        self._token_source = "the caller" if token else "PERDURE_TOKEN"
        self._folder = data_dir()
        self._local_address = ""

    @property
    def replicas(self) -> int:
        return len(self._named) or 1

    def endpoint(self, attempt: int) -> Endpoint:
        """Where to try next. The files are read each time, since a restarted daemon may have moved."""
        self._local_address = _read(self._folder / "address") or self._local_address
        addresses = self._named or [_checked(self._local_address or DEFAULT_ADDRESS)]
        address = addresses[attempt % len(addresses)]
        token, source = self._token, self._token_source
        if not token and address == self._local_address:  # The folder's token is for its own daemon alone.
            token, source = _read(self._folder / "token"), str(self._folder / "token")
        if not (token.isascii() and token.isprintable()):
            raise ClientError(f"The token from {source} holds characters that no token has. Copy it again.")
        return Endpoint(address, token, source if token else "")


def tls_credentials(
    tls: bool | None, ca: str | Path | None, cert: str | Path | None, key: str | Path | None
) -> grpc.ChannelCredentials | None:
    """Credentials from PEM files, or `None` for plain text. Naming any file turns TLS on."""
    if tls is False:
        return None
    ca_pem, cert_pem, key_pem = _pem(ca, "CA"), _pem(cert, "CERT"), _pem(key, "KEY")
    if bool(cert_pem) != bool(key_pem):
        raise ClientError("A client certificate needs both PERDURE_TLS_CERT and PERDURE_TLS_KEY. Set both.")
    wanted = os.environ.get("PERDURE_TLS", "").strip().lower() not in ("", "0", "false", "no", "off")
    if not (tls or wanted or ca_pem or cert_pem):
        return None
    return grpc.ssl_channel_credentials(ca_pem, key_pem, cert_pem)


def _pem(path: str | Path | None, suffix: str) -> bytes | None:
    variable = f"PERDURE_TLS_{suffix}"
    if not (path := path or os.environ.get(variable)):
        return None
    try:
        pem = Path(path).expanduser().read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise ClientError(f"Cannot read {path}: {error.strerror}. Check {variable}.") from error
    if b"-----BEGIN " not in pem:
        raise ClientError(f"{path} is not a PEM file. Check {variable}.")
    return pem


def _checked(address: str) -> str:
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match["port"]) < 65536:
        raise ClientError(f"{address!r} is not a daemon's address. Write HOST:PORT, as in {DEFAULT_ADDRESS}.")
    return address


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", errors="replace").strip()
    except OSError:
        return ""
