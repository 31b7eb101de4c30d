"""How the client finds its daemon, and whom it gives the token."""

import pytest

from perdure.client import Client, ClientError, UnauthenticatedError, UnreachableError
from perdure.client.discovery import Discovery
from tests.client.proxy import Proxy
from tests.support.daemon import free_port


@pytest.fixture
def folder(tmp_path, monkeypatch, shop):
    """A data folder as a daemon leaves it, though saved by an editor."""
    monkeypatch.setenv("PERDURE_DATA_DIR", str(tmp_path))
    (tmp_path / "address").write_bytes(f"\ufeff{shop.daemon.address}\r\n".encode())
    (tmp_path / "token").write_text(f"{shop.daemon.token}\n")
    return tmp_path


async def test_the_data_folder_gives_the_address_and_is_read_again_on_reconnecting(shop, folder):
    async with Client() as client:
        async with Proxy(shop.daemon.address) as proxy:
            (folder / "address").write_text(proxy.address)
            await client.whoami()
        (folder / "address").write_text(shop.daemon.address)
        await client.whoami()
        assert client.server == shop.daemon.address


async def test_the_folders_token_goes_to_the_folders_daemon_alone(shop, folder, monkeypatch):
    async with Client(shop.daemon.address) as client:
        assert "admin" in (await client.whoami()).roles
    async with Proxy(shop.daemon.address) as stranger:
        monkeypatch.setenv("PERDURE_SERVER", stranger.address)
        async with Client() as client:
            with pytest.raises(UnauthenticatedError, match="needs a token"):
                await client.whoami()


def test_a_token_left_in_a_folder_with_no_address_is_not_offered_to_the_default_port(folder):
    (folder / "address").unlink()
    endpoint = Discovery(None, None).endpoint(0)
    assert (endpoint.address, endpoint.token) == ("127.0.0.1:7437", "")


async def test_a_daemon_that_was_never_reached_is_an_error_without_any_patience():
    address = f"127.0.0.1:{free_port()}"
    async with Client(address, "token", patience_s=3600) as client:
        with pytest.raises(UnreachableError, match=f"{address} \\(connection refused\\).*perdure serve"):
            await client.send("hello")


async def test_a_proxy_in_the_environment_is_not_used_for_loopback(shop, monkeypatch):
    for name in ("no_proxy", "no_grpc_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    async with shop.daemon.client() as client:
        assert await client.agents()


async def test_tls_against_a_plain_daemon_names_the_setting(shop):
    async with shop.daemon.client(tls=True) as client:
        with pytest.raises(UnreachableError, match="PERDURE_TLS"):
            await client.whoami()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"server": "http://127.0.0.1:1"}, "HOST:PORT"),
        ({"server": "127.0.0.1"}, "HOST:PORT"),
        ({"server": "127.0.0.1:99999"}, "HOST:PORT"),
        ({"token": "two\nlines"}, "characters that no token has"),
        ({"tls_ca": "missing.pem"}, "PERDURE_TLS_CA"),
        ({"tls_cert": __file__.replace("test_discovery", "proxy")}, "not a PEM file"),
    ],
)
async def test_a_wrong_setting_is_named(options, words):
    with pytest.raises(ClientError, match=words):
        await Client(**{"server": f"127.0.0.1:{free_port()}", **options}).whoami()
