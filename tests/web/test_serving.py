"""How the console comes up: inside the daemon, or not at all."""

import datetime
import re
import socket
import ssl

import httpx2
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from perdure.machine import SetupError
from perdure.web.console import running_console
from tests.support.daemon import TOKEN, agent_table

PUBLIC_NAME = "perdure.example"


def certificates():
    """PEM text for an authority, and for a certificate that it signed, which does not name this machine."""
    authority_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)

    def signed(subject, key, extension):
        names = [x509.Name.from_rfc4514_string(f"CN={name}") for name in ("authority", subject)]
        builder = x509.CertificateBuilder(*names, key.public_key(), 1 + len(subject), now - day, now + day)
        certificate = builder.add_extension(extension, critical=True).sign(authority_key, hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM).decode()

    plain = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return {
        "ca.pem": signed("authority", authority_key, x509.BasicConstraints(True, None)),
        "cert.pem": signed("server", key, x509.SubjectAlternativeName([x509.DNSName(PUBLIC_NAME)])),
        "key.pem": key.private_bytes(*plain).decode(),
    }


def test_serve_prints_a_link_that_signs_in_once_over_tls(start_daemon, model_server):
    files, server = certificates(), {"tls_cert": "cert.pem", "tls_key": "key.pem", "log_level": "debug"}
    daemon = start_daemon(agent_table(model_server), web="127.0.0.1:0", files=files, server=server)
    [(link, code)] = re.findall(r"^Console: (https://\S+code=(\S+))", daemon.output, re.MULTILINE)
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.load_verify_locations(cadata=files["ca.pem"])
    trust.check_hostname = False

    with httpx2.Client(verify=trust, trust_env=False, follow_redirects=True, timeout=60) as http:
        inbox = http.get(link)
        assert "Nothing is waiting" in inbox.text and "Secure" in inbox.history[0].headers["set-cookie"]
        assert http.get(link).status_code == 200  # The same browser may open it again.
        with http.stream("GET", inbox.url, headers={"Accept": "text/event-stream"}):
            http.cookies.clear()
            assert "has been used" in http.get(link).text
            assert daemon.stop() == 0  # An open stream does not hold it up.
    assert TOKEN not in daemon.output and daemon.output.count(code) == 1
    assert "Traceback" not in daemon.output


def test_web_off_imports_none_of_it(start_daemon, model_server):
    daemon = start_daemon(agent_table(model_server), web="off", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"^import time:.*\| +(\S+)$", daemon.output, re.MULTILINE))
    assert "perdure.server.daemon" in imported
    assert not imported & {"perdure.web", "starlette", "uvicorn", "jinja2"}


async def test_an_address_that_will_not_do_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as other:
        taken = f"127.0.0.1:{other.getsockname()[1]}"
        for address, cause in {taken: "in use.*--web", "0.0.0.0:0": "in clear", "7438": "HOST:PORT"}.items():
            with pytest.raises(SetupError, match=cause):
                await running_console(address, None).__aenter__()
        async with running_console(taken, None, or_any_port=True) as address:
            assert address.startswith("http://127.0.0.1:") and not address.endswith(taken)
