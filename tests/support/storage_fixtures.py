"""Storage on a fresh database, and the means to stage faults between it and Postgres."""

import asyncio
import contextlib
import inspect

import asyncpg
import pytest

from perdure.kernel import events as e
from perdure.storage import Database
from perdure.storage.replicas.replica import Replica


@pytest.fixture
async def storage_database(database_url):
    async with await Database.connect(database_url, announce=True) as database:
        yield database


@pytest.fixture
async def storage_sql(storage_database, database_url):
    """A plain connection to the same database, as an operator has."""
    connection = await asyncpg.connect(database_url)
    yield connection
    await connection.close()


@pytest.fixture
async def start_replica(storage_database):
    async with contextlib.AsyncExitStack() as stack:
        yield lambda *args, **options: stack.enter_async_context(Replica(storage_database, *args, **options))


async def owned_lease(replica, session="s", agent="support"):
    """Create a session whose head is 1, and own it."""
    lease = replica.lease("default", session)
    lease.wants_claim = True
    await lease.append(session, [e.SessionCreated(agent)], 0)
    return lease


async def until(condition, timeout_s=30):
    """Wait for a function, plain or async, to return something true, and return that."""
    async with asyncio.timeout(timeout_s):
        while not (result := await value if inspect.isawaitable(value := condition()) else value):
            await asyncio.sleep(0.01)
    return result


class ReplyLosingProxy:
    """Stands in front of a Postgres on loopback, and can lose the reply to a statement that has committed."""

    def __init__(self, port):
        self._port = port
        self._marker = None
        self._then = None
        self.replies_lost = 0

    def lose_reply_to(self, marker, then=None):
        """Cut the next connection that sends these bytes, after its commit and after awaiting `then()`."""
        self._marker, self._then = marker, then

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()

    async def _relay(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        doomed = False

        async def forward_requests():
            nonlocal doomed
            with contextlib.suppress(OSError), contextlib.closing(to_server):
                while data := await from_client.read(65536):
                    if self._marker and self._marker in data:
                        doomed, self._marker = True, None
                    to_server.write(data)

        requests = asyncio.create_task(forward_requests())
        with contextlib.suppress(OSError), contextlib.closing(to_client):
            while data := await from_server.read(65536):
                if not doomed:
                    to_client.write(data)
                elif data.endswith(b"Z\0\0\0\x05I"):  # Ready for the next query, with no transaction open.
                    self.replies_lost += 1
                    if self._then:
                        await self._then()
                    break
        requests.cancel()
