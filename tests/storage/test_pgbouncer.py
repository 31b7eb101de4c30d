"""Storage through the real PgBouncer in transaction mode."""

import asyncio
import os
import shutil
import socket
import subprocess
import time

import pytest

from perdure.kernel import events as e
from perdure.storage import Database, check_projections
from perdure.storage.replicas.notifier import Notifier
from perdure.storage.replicas.replica import Replica
from tests.support import debian
from tests.support.postgres import Postgres
from tests.support.storage_fixtures import owned_lease, until

pytestmark = pytest.mark.system

CONFIG = """
[databases]
* = host=127.0.0.1 port={server_port} user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
server_login_retry = 0.2
"""


def pgbouncer_program():
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        debian.install("pgbouncer")
    return program or "/usr/sbin/pgbouncer"


@pytest.fixture
def server(open_dir):
    with Postgres(open_dir, tcp=True, settings={"fsync": "off"}) as server:
        yield server


@pytest.fixture
def pooled_url(server, open_dir):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = open_dir / "pgbouncer.ini"
    config.write_text(CONFIG.format(server_port=server.port, port=port))
    config.chmod(0o644)
    as_user = [] if os.geteuid() else ["--user", "nobody"]
    with subprocess.Popen([pgbouncer_program(), *as_user, config]) as pooler:
        try:
            while not is_listening(port):
                assert pooler.poll() is None
                time.sleep(0.02)
            yield f"postgresql://postgres@127.0.0.1:{port}/postgres"
        finally:
            pooler.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def test_twenty_sessions_run_through_a_pooler_and_a_restart(server, pooled_url):
    finishing = False

    async def work(lease):
        head = 1
        while head < 5 or not finishing:
            head = await lease.append(lease.session, [e.Custom(str(head + 1))], head)
            assert [event.name for event in await lease.read(lease.session, head - 1)] == [str(head)]
        assert await lease.release(head)

    async with await Database.connect(pooled_url, patience_s=None) as database, Replica(database) as replica:
        assert database.target.pooled
        workers = asyncio.gather(*[work(await owned_lease(replica, f"s{n}")) for n in range(20)])
        await asyncio.to_thread(server.restart)
        finishing = True
        await workers
        assert await check_projections(database) == []
        async with Notifier(database) as pooled, Notifier(database, server.url()) as direct:
            await until(lambda: direct.hears)
            assert not await pooled.ready()
