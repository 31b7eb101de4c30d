"""A real Postgres for tests and benchmarks, and the fixtures that share one."""

import asyncio
import functools
import itertools
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import asyncpg
import pytest

from perdure.server.embedded.postgres import EmbeddedPostgres
from perdure.storage import Database


class Postgres:
    """A server in `folder`. Its methods block, and work with or without a running event loop.

    With `tcp=True` it also listens on a free loopback `port`, which it keeps across restarts.
    `settings` are Postgres's own parameters. As a context manager it starts and stops.
    """

    def __init__(self, folder, *, tcp=False, settings=None):
        self.folder = Path(folder)
        self.port = _free_port() if tcp else None
        listen = {"listen_addresses": "127.0.0.1", "port": str(self.port)} if tcp else {}
        self.embedded = EmbeddedPostgres(
            self.folder, settings={"max_connections": "300", **listen, **(settings or {})}
        )
        self._database_numbers = itertools.count(1)

    def start(self):
        _run(self.embedded.start())

    def stop(self):
        _run(self.embedded.stop())

    def restart(self):
        self.stop()
        self.start()

    def url(self, database="postgres"):
        """The URL of a database: on loopback if the server has a port, else on its socket."""
        if self.port:
            return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"
        return self.embedded.dsn.replace("@/postgres?", f"@/{database}?")

    def create_database(self, *, migrated=False):
        """Make a database and return its URL. It is empty, or a copy of one that has perdure's tables."""
        name = f"test_{next(self._database_numbers)}"
        self.query(f"create database {name} template {self._migrated if migrated else 'template1'}")
        return self.url(name)

    @functools.cached_property
    def _migrated(self):
        async def migrate():
            await (await Database.connect(self.url("migrated"))).close()

        self.query("create database migrated")
        _run(migrate())
        return "migrated"

    def drop_database(self, url):
        name = url.partition("?")[0].rpartition("/")[2]
        self.query(f"drop database if exists {name} with (force)")

    def query(self, sql, *arguments, url=None):
        """Run one statement on a connection of its own and return the rows."""

        async def fetch():
            connection = await asyncpg.connect(url or self.url())
            try:
                return await connection.fetch(sql, *arguments)
            finally:
                await connection.close()

        return _run(fetch())

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()


@contextmanager
def open_folder():
    """A temporary folder that the Postgres user can reach. When root runs the tests, `tmp_path` is not."""
    with tempfile.TemporaryDirectory(prefix="perdure-test-", dir="/tmp", ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        folder.chmod(0o755)
        yield folder


@pytest.fixture(scope="session")
def postgres():
    """One server per pytest process. A test that stops or restarts a server makes its own `Postgres`."""
    # Only a power cut tells fsync from none, and it makes creating and dropping databases slow.
    with open_folder() as folder, Postgres(folder, settings={"fsync": "off"}) as server:
        yield server


@pytest.fixture
def database_url(postgres):
    """A fresh database that has its tables, which saves each daemon a second."""
    url = postgres.create_database(migrated=True)
    yield url
    postgres.drop_database(url)


@pytest.fixture
def empty_url(postgres):
    """A fresh database with nothing in it."""
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture
def open_dir():
    """A temporary folder in which an embedded Postgres can live."""
    with open_folder() as folder:
        yield folder


def _run(coroutine):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
