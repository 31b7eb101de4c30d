"""A certificate authority for one test run."""

import datetime
import ipaddress
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

LOOPBACK = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))


class Identity(NamedTuple):
    cert: Path
    key: Path


class Authority:
    def __init__(self, folder, name):
        self._folder, self._name = folder, _named(name)
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.cert = self._write(name, self._key, x509.BasicConstraints(ca=True, path_length=None)).cert

    def issue(self, name, host=LOOPBACK):
        """A certificate for a server or a client. Its file does not hold the authority's."""
        key = ec.generate_private_key(ec.SECP256R1())
        host = x509.DNSName(host) if isinstance(host, str) else host
        return self._write(name, key, x509.SubjectAlternativeName([host]))

    def _write(self, name, key, extension):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        serial = x509.random_serial_number()
        draft = x509.CertificateBuilder(
            self._name, _named(name), key.public_key(), serial, now - day, now + day
        )
        signed = draft.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        identity = Identity(self._folder / f"{name}.crt", self._folder / f"{name}.key")
        identity.cert.write_bytes(signed.public_bytes(Encoding.PEM))
        identity.key.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        return identity


def _named(name):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
