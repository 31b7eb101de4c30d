"""The relay between replicas that use TLS, or cannot reach each other."""

import datetime
import socket

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from perdure.server.streaming.relay import _shared_name
from tests.server.replicas.pair import text_until
from tests.support.daemon import eventually
from tests.support.model_server import Hold, Reply
from tests.support.shop_fixtures import finished


def write_certificate(folder, *names):
    """Return the paths of a self-signed certificate and its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName(map(x509.DNSName, names)), critical=False)
    (folder / "cert.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM))
    (folder / "key.pem").touch(0o600)
    (folder / "key.pem").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    return str(folder / "cert.pem"), str(folder / "key.pem")


@pytest.mark.parametrize(
    ("names", "address", "expected"),
    [
        (["perdure.test", "other.test"], "10.0.0.7:7437", "perdure.test"),
        (["*.perdure.test"], "[fd00::7]:7437", "replica.perdure.test"),
        (["perdure.test", "*.pods.test"], "A.pods.test:7437", None),
    ],
)
def test_peers_share_a_name_unless_the_certificate_names_the_replica(tmp_path, names, address, expected):
    write_certificate(tmp_path, *names)
    assert _shared_name(tmp_path / "cert.pem", address) == expected


@pytest.mark.system
async def test_deltas_travel_by_mutual_tls_and_an_owner_out_of_reach_costs_only_them(
    own_shop, start_daemon, tmp_path
):
    cert, key = write_certificate(tmp_path, "perdure.test")
    tls = {"tls_cert": cert, "tls_key": key}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        addresses = [{}, {"advertise": f"127.0.0.1:{closed.getsockname()[1]}"}]
        options = [own_shop.daemon_options(tls_client_ca=cert, **tls, **each) for each in addresses]
        reachable, hidden = [start_daemon(own_shop.config(), **each) for each in options]
        tls |= {"tls_ca": cert, "tls_name": "perdure.test"}
        async with reachable.client(**tls) as on_reachable, hidden.client(**tls) as on_hidden:
            hold = Hold()
            relayed, whole = (own_shop.script(Reply("One ", hold, "two.")) for _ in range(2))
            await on_reachable.start(relayed, session=relayed)
            await on_hidden.start(whole, session=whole)
            async with on_hidden.watch(relayed) as events:
                assert await text_until(events, "One ") == "One "
            async with on_reachable.watch(whole) as events:
                await anext(events)
                await eventually(lambda: reachable.logged("no live text from another replica"))
            hold.release()
            assert (await finished(on_reachable, whole))[-1].text == "One two."
    [warning] = reachable.logged("no live text from another replica")
    assert warning["advertise"] == addresses[1]["advertise"]
