"""Database URLs as managed services hand them out, on a real Postgres with TLS and passwords."""

import contextlib
import os
import socket
from types import SimpleNamespace

import pytest

from perdure.kernel import events as e
from perdure.server.embedded.host import choose_user
from perdure.storage import Database, DatabaseUnavailableError, PostgresCheckpointer, StorageError
from perdure.storage.connection.connecting import Target
from tests.server.access.certificates import Authority
from tests.support.fault_proxy import FaultProxy
from tests.support.postgres import Postgres, open_folder

ACCESS = """
host all postgres 127.0.0.1/32 trust
hostssl all app 127.0.0.1/32 scram-sha-256
hostssl all machine 127.0.0.1/32 cert
"""
IS_ENCRYPTED = "select ssl from pg_stat_ssl where pid = pg_backend_pid()"


@pytest.fixture(scope="module")
def managed():
    with open_folder() as folder:
        authority = Authority(folder, "authority")
        identity = authority.issue("server")
        (folder / "hba").write_text(ACCESS)
        identity.key.chmod(0o600)
        if user := choose_user(folder / "postgres"):
            os.chown(identity.key, *user)
        files = {"ssl_cert_file": identity.cert, "ssl_key_file": identity.key, "ssl_ca_file": authority.cert}
        settings = {"fsync": "off", "ssl": "on", "hba_file": folder / "hba", **files}
        with Postgres(folder, tcp=True, settings=settings) as server:
            server.query("create role app superuser login password 'hunter2'")
            server.query("create role machine superuser login")
            url = server.url().replace("postgres@", "app:hunter2@")
            stranger = Authority(folder, "stranger")
            yield SimpleNamespace(server=server, url=url, authority=authority, stranger=stranger)


@pytest.fixture(autouse=True)
def _no_certificates_of_the_developer(monkeypatch, tmp_path, managed):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SSL_CERT_FILE", str(managed.stranger.cert))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))


async def value(url, sql):
    connection = await Target.parse(url).connect()
    try:
        return await connection.fetchval(sql)
    finally:
        await connection.close()


async def refusal(url):
    with pytest.raises(StorageError) as caught:
        await Database.connect(url)
    assert "hunter2" not in str(caught.value) and "\n" not in str(caught.value)
    return caught.value


@pytest.mark.parametrize("query", ["sslrootcert=system", "sslmode=verify-full&sslrootcert=system"])
async def test_the_systems_authorities_vouch_for_a_server_and_its_name(managed, monkeypatch, query):
    assert "certificate was not accepted" in str(await refusal(f"{managed.url}?{query}"))
    monkeypatch.setenv("SSL_CERT_FILE", str(managed.authority.cert))
    async with await PostgresCheckpointer.connect(f"{managed.url}?{query}") as log:
        assert await log.append(query, [e.Custom("a")]) == 1
        assert (await log.database.fetch(IS_ENCRYPTED))[0][0]
    by_another_name = managed.url.replace("127.0.0.1", "localhost")
    assert "not valid for 'localhost'" in str(await refusal(f"{by_another_name}?{query}"))


async def test_the_systems_authorities_go_with_a_client_certificate_and_with_variables(managed, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(managed.authority.cert))
    monkeypatch.setenv("PGSSLROOTCERT", "system")
    url, identity = managed.url.replace("app:hunter2", "machine"), managed.authority.issue("machine")
    assert "client certificate" in str(await refusal(url))
    url += f"?sslcert={identity.cert}&sslkey={identity.key}&ssl_max_protocol_version=TLSv1.2"
    assert await value(url, IS_ENCRYPTED.replace("ssl from", "version from")) == "TLSv1.2"


async def test_verify_full_says_what_is_wrong_and_a_bad_certificate_may_pass(managed):
    url = f"{managed.url}?sslmode=verify-full"
    assert await value(f"{url}&sslrootcert={managed.authority.cert}", IS_ENCRYPTED)
    assert "Add sslrootcert=FILE, or sslrootcert=system" in str(await refusal(url))
    assert "sslrootcert=/no/ca.pem cannot be read" in str(await refusal(f"{url}&sslrootcert=/no/ca.pem"))
    untrusted = await refusal(f"{url}&sslrootcert={managed.stranger.cert}")
    assert "certificate was not accepted" in str(untrusted)
    assert isinstance(untrusted, DatabaseUnavailableError)  # So that sessions wait while one is replaced.
    assert "`sslmode` parameter must be one of" in str(await refusal(f"{managed.url}?sslmode=verify"))


@pytest.mark.parametrize(
    ("demand", "words"),
    [
        ("sslmode=require&channel_binding=require", "channel_binding=require.*use sslmode=verify-full"),
        ("PGCHANNELBINDING=require", "channel_binding=require"),
        ("channel_binding=requier", "channel_binding=requier"),
        ("gssencmode=require", "no GSSAPI encryption"),
        ("PGGSSENCMODE=require", "no GSSAPI encryption"),
        ("require_auth=scram-sha-256", "cannot insist"),
        ("PGREQUIREAUTH=scram-sha-256", "cannot insist"),
        ("sslmode=require&sslrootcert=system", "needs sslmode=verify-full"),
        ("sslmode=disable&sslrootcert=system", "needs sslmode=verify-full"),
        ("schema=staging", "always in the schema `perdure`"),
        ("load_balance_hosts=yes", "disable or random"),
        ("keepalives_idle=soon", "keepalives_idle must be a whole number"),
    ],
)
async def test_a_demand_that_cannot_be_met_is_refused_before_anything_is_sent(
    managed, monkeypatch, demand, words
):
    if demand.startswith("PG"):
        monkeypatch.setenv(*demand.split("="))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = managed.url.replace(str(managed.server.port), str(listener.getsockname()[1]))
        with pytest.raises(StorageError, match=words):
            await Database.connect(url if demand.startswith("PG") else f"{url}?{demand}")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    "query",
    [
        "sslmode=require&channel_binding=prefer&gssencmode=prefer",
        "channel_binding=disable&gssencmode=disable&load_balance_hosts=disable&sslsni=1",
        "schema=public&pgbouncer=true&connection_limit=1&pool_timeout=20",
        "sslmode=require&supa=base-pooler.x",
        "ssl=true",
        "ssl=require&connect_timeout=0&keepalives=0",
    ],
)
async def test_options_that_ask_for_nothing_impossible_work(managed, query):
    assert await value(f"{managed.url}?{query}", IS_ENCRYPTED)


async def test_settings_for_the_server_still_reach_it(managed):
    url = f"{managed.url}?application_name=my%20app&gssencmode=disable&options=-c%20work_mem%3D7MB"
    assert await value(url, "select current_setting('application_name') || current_setting('work_mem')") == (
        "my app7MB"
    )


async def test_keepalives_are_set_on_the_socket(managed):
    async def options_with(query):
        connection = await Target.parse(f"{managed.url}?{query}").connect()
        names = (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT, socket.TCP_USER_TIMEOUT)
        found = [connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)]
        found += [connection.socket.getsockopt(socket.IPPROTO_TCP, name) for name in names]
        await connection.close()
        return found

    given = "keepalives=1&keepalives_idle=7&keepalives_interval=2&keepalives_count=4&tcp_user_timeout=9000"
    assert await options_with(given) == [1, 7, 2, 4, 9000]
    assert await options_with("") == [1, 30, 10, 3, 0]
    assert (await options_with("keepalives=0"))[0] == 0


@pytest.mark.parametrize("form", ["url", "pairs", "variables"])
async def test_a_silent_first_host_is_passed_over_and_not_tried_first_again(managed, monkeypatch, form):
    with FaultProxy(managed.server.port) as silent:
        silent.partition()
        ports = f"{silent.port},{managed.server.port}"
        monkeypatch.setenv("PGCONNECT_TIMEOUT", "600")
        url = f"postgresql://app:hunter2@127.0.0.1:{silent.port},127.0.0.1:{managed.server.port}/postgres"
        if form == "pairs":
            url = f"host=127.0.0.1,127.0.0.1 port={ports} user=postgres"
        if form == "variables":
            url = "user=postgres"
            monkeypatch.setenv("PGHOST", "127.0.0.1,127.0.0.1")
            monkeypatch.setenv("PGPORT", ports)
        async with await Database.connect(url) as database:
            assert await database.fetch("select") and database.target.url.hosts[0][1] == managed.server.port


async def test_when_every_host_fails_each_is_named_with_its_cause(managed):
    with FaultProxy(managed.server.port) as silent, socket.socket() as closed:
        silent.partition()
        closed.bind(("127.0.0.1", 0))
        hosts = f"127.0.0.1:{silent.port}", f"127.0.0.1:{closed.getsockname()[1]}"
        message = str(await refusal(f"postgresql://app:hunter2@{','.join(hosts)}/x?connect_timeout=1"))
    assert f"{hosts[0]}: it did not answer in time" in message
    assert f"{hosts[1]}: the connection was refused" in message


async def test_load_balance_hosts_spreads_connections_over_the_list(managed):
    async def ports_used(query):
        target, used = Target.parse(f"postgresql://postgres@{hosts}/postgres?sslmode=disable&{query}"), set()
        for _ in range(25):
            connection = await target.connect()
            used.add(connection.socket.getpeername()[1])
            await connection.close()
        return used

    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(FaultProxy(managed.server.port)).port for _ in range(2)]
        hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
        assert await ports_used("load_balance_hosts=random") == set(ports)
        assert await ports_used("load_balance_hosts=disable") == {ports[0]}
