"""Reading a database URL as libpq would, where asyncpg would not.

asyncpg sends an option that it does not know to the server as a setting, after it has sent the password.
So libpq's other options are taken out here: honoured, ignored if they ask for nothing, or else refused.
"""

import os
import re
import shlex
import socket
import ssl
from dataclasses import dataclass, field
from typing import Self, TypeAlias
from urllib.parse import parse_qs, unquote, unquote_plus, urlencode

from perdure.storage.errors import StorageError

Host: TypeAlias = tuple[str, int] | tuple[None, None]
"""A name and a port. With neither, asyncpg finds the one host itself."""

BAD_URL = (
    "the database URL cannot be read. Write it as postgresql://USER:PASSWORD@HOST:PORT/NAME, "
    "with any special characters in the password percent-encoded."
)

_VERIFY_INSTEAD = "To be sure of the server, use sslmode=verify-full with sslrootcert=system or a file"
# The values of each option that can be met, and what to do about any other.
_DEMANDS = {
    "channel_binding": (("disable", "prefer"), f"asyncpg has no channel binding. {_VERIFY_INSTEAD}"),
    "gssencmode": (("disable", "prefer"), f"asyncpg has no GSSAPI encryption. {_VERIFY_INSTEAD}"),
    "require_auth": ((), f"asyncpg cannot insist on a method. {_VERIFY_INSTEAD}"),
    "requirepeer": ((), "asyncpg cannot check who owns a socket"),
    "sslcertmode": (("allow",), "asyncpg sends a client certificate whenever it has one"),
    "sslcrldir": ((), "asyncpg reads revocations from one file, which sslcrl names"),
    "sslsni": (("1",), "asyncpg always sends the host's name"),
    "hostaddr": ((), "asyncpg looks the host up itself. Give the address as the host"),
    "load_balance_hosts": (("disable", "random"), "it must be disable or random"),
    "schema": (("public", "perdure"), "the tables are always in the schema `perdure`"),
}
_NUMBERS = {  # With their defaults. The system's own would let a connection lie dead for two hours.
    "connect_timeout": 0,
    "keepalives": 1,
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "keepalives_count": 3,
    "tcp_user_timeout": 0,
}
_TCP_OPTIONS = {
    "keepalives_idle": getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None),
    "keepalives_interval": getattr(socket, "TCP_KEEPINTVL", None),
    "keepalives_count": getattr(socket, "TCP_KEEPCNT", None),
    "tcp_user_timeout": getattr(socket, "TCP_USER_TIMEOUT", None),
}
_TCP_OPTION_MAX = {"keepalives_idle": 32767, "keepalives_interval": 32767, "keepalives_count": 127}
_IGNORED = (
    *("pgbouncer", "connection_limit", "pool_timeout", "supa"),  # Prisma's and Supabase's.
    *("sslcompression", "gssdelegation", "fallback_application_name"),
)
_TAKEN_OUT = {*_DEMANDS, *_NUMBERS, *_IGNORED, "ssl"}
_IRREGULAR_VARIABLES = {"require_auth": "PGREQUIREAUTH", "connect_timeout": "PGCONNECT_TIMEOUT", "schema": ""}


@dataclass(frozen=True, slots=True, repr=False)
class DatabaseUrl:
    """`dsn` is the part that asyncpg understands, and `options` are all that the URL gave."""

    dsn: str
    options: dict[str, str]
    hosts: list[Host] = field(default_factory=list)

    @classmethod
    def parse(cls, url: str | None) -> Self:
        """Read a URL or `key=value` pairs. What they leave out comes from the PG* variables."""
        try:
            place, _, query = _after_scheme((url or "").strip()).partition("?")
            pairs = [(pair.partition("=")[0], pair) for pair in query.split("&") if pair]
            options = {name: unquote_plus(pair.partition("=")[2]) for name, pair in pairs}
            kept = [pair for name, pair in pairs if name not in _TAKEN_OUT]
            if "ssl" in options and "sslmode" not in options:  # As JDBC and SQLAlchemy spell it.
                options["sslmode"] = {"true": "require", "false": "disable"}.get(
                    options["ssl"], options["ssl"]
                )
                kept.append(urlencode({"sslmode": options["sslmode"]}))
            parsed = cls(f"postgresql://{place}?{'&'.join(kept)}".rstrip("?"), options)
            parsed.hosts.extend(parsed._listed_hosts(place))
        except ValueError:  # Its message could quote a part of the password.
            raise StorageError(BAD_URL) from None
        parsed._check()
        return parsed

    def __str__(self) -> str:
        rest = re.sub(r"password=[^&]*", "", self.dsn.removeprefix("postgresql://"))
        place, _, query = rest.rpartition("@")[2].partition("?")
        named = [f"{key}={values[0]}" for key, values in parse_qs(query).items() if key in ("host", "dbname")]
        return " ".join([place, *named]).strip() or "the address that the PG* variables give"

    def option(self, name: str) -> str:
        """From the URL, else from its PG* variable, else empty."""
        variable = _IRREGULAR_VARIABLES.get(name, f"PG{name.replace('_', '').upper()}")
        return self.options.get(name) or os.environ.get(variable, "")

    def number(self, name: str) -> int:
        try:
            return max(int(self.option(name) or _NUMBERS[name]), 0)
        except ValueError:
            raise StorageError(f"the database option {name} must be a whole number") from None

    def socket_options(self) -> list[tuple[int, int, int]]:
        """The arguments of each `setsockopt` for a TCP connection. Zero leaves the system's value."""
        return [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, min(self.number("keepalives"), 1))] + [
            (socket.IPPROTO_TCP, option, min(self.number(name), _TCP_OPTION_MAX.get(name, 2**31 - 1)))
            for name, option in _TCP_OPTIONS.items()
            if option and self.number(name)
        ]

    def tls_context(self) -> ssl.SSLContext | None:
        """For `sslrootcert=system`, which asyncpg takes for a file's name. It handles the rest itself."""
        if self.option("sslrootcert") != "system":
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_default_certs()
        context.set_alpn_protocols(["postgresql"])
        if revoked := self._file("sslcrl", "root.crl"):
            context.load_verify_locations(revoked)
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
        if certificate := self._file("sslcert", "postgresql.crt"):
            key = self._file("sslkey", "postgresql.key")
            context.load_cert_chain(certificate, key, lambda: self.options.get("sslpassword", ""))
        for bound in ("minimum", "maximum"):
            if version := self.option(f"ssl_{bound[:3]}_protocol_version"):
                if version.replace(".", "_") not in ssl.TLSVersion.__members__:
                    raise StorageError(f"the database option ssl_{bound[:3]}_protocol_version is not valid")
                setattr(context, f"{bound}_version", ssl.TLSVersion[version.replace(".", "_")])
        return context

    def missing_file(self) -> str:
        """The option, if any, that names a file which cannot be read."""
        for name in ("sslrootcert", "sslcrl", "sslcert", "sslkey"):
            if (path := self.option(name)) not in ("", "system") and not os.access(path, os.R_OK):
                return f"{name}={path}"
        return ""

    def _file(self, option: str, usual_name: str) -> str | None:
        usual = os.path.expanduser(f"~/.postgresql/{usual_name}")
        return self.option(option) or (usual if os.path.exists(usual) else None)

    def _listed_hosts(self, place: str) -> list[Host]:
        """asyncpg would give a whole list one timeout, so the hosts of a list are tried apart."""
        in_place = place.partition("/")[0].rpartition("@")[2]
        listed = in_place or ("" if "service" in self.options else self.option("host"))
        if "," not in listed:
            return [(None, None)]
        entries, ports = listed.split(","), (self.option("port") or "5432").split(",")
        hosts: list[Host] = []
        for entry, usual_port in zip(
            entries, ports * len(entries) if len(ports) == 1 else ports, strict=True
        ):
            with_port = re.fullmatch(r"(\[.+\]|[^:]+):(.+)", entry)
            name, port = with_port.groups() if with_port else (entry, usual_port)
            hosts.append((unquote(name).strip("[]") or "localhost", int(port or 5432)))
        return hosts

    def _check(self) -> None:
        for name, (possible, why_not) in _DEMANDS.items():
            if (value := self.option(name)) and value not in possible:
                raise StorageError(f"perdure cannot honour the database option {name}={value}: {why_not}.")
        for name in _NUMBERS:
            self.number(name)
        if self.option("sslrootcert") == "system" and self.option("sslmode") not in ("", "verify-full"):
            raise StorageError(
                "sslrootcert=system needs sslmode=verify-full, as anyone can get a certificate for some host."
            )


def _after_scheme(text: str) -> str:
    if scheme := re.match(r"postgres(ql)?(\+\w+)?://", text):
        return text[scheme.end() :]
    if text and not re.match(r"\w+=", text):
        raise ValueError("neither a URL nor pairs")
    return "?" + urlencode(dict(pair.split("=", 1) for pair in shlex.split(text)))
