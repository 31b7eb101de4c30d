"""Faults between a process and a Postgres of this module's own."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from perdure.kernel import events as e
from perdure.kernel.types.errors import CheckpointConflictError, LeaseLost
from perdure.kernel.types.messages import Usage
from perdure.storage import Database, DatabaseUnavailableError, PostgresCheckpointer
from perdure.storage.queries.listings import get_session
from perdure.storage.queries.users import list_erasures, start_erasure
from perdure.storage.replicas.replica import Replica
from tests.support.postgres import Postgres, open_folder
from tests.support.storage_fixtures import ReplyLosingProxy, owned_lease, until


@pytest.fixture(scope="module")
def server():
    with open_folder() as folder, Postgres(folder, tcp=True, settings={"fsync": "off"}) as server:
        yield server


@pytest.fixture
async def stage(server):
    url = server.create_database()
    async with contextlib.AsyncExitStack() as stack:
        proxy = await stack.enter_async_context(ReplyLosingProxy(server.port))
        proxied = url.replace(f":{server.port}/", f":{proxy.port}/")
        database = await stack.enter_async_context(await Database.connect(proxied, patience_s=None))
        replica = await stack.enter_async_context(Replica(database, lease_ttl_s=0.5))
        direct = await stack.enter_async_context(await PostgresCheckpointer.connect(url))
        yield SimpleNamespace(url=url, proxy=proxy, database=database, replica=replica, direct=direct)


async def test_an_append_whose_reply_is_lost_lands_once(stage):
    heard = []
    lease = await owned_lease(stage.replica)
    stage.database.on_commit.append(lambda commit: heard.append(commit.events[0].seq))
    stage.proxy.lose_reply_to(b"unclear", then=lambda: stage.direct.append("s", [e.Custom("meanwhile")]))
    assert await lease.append("s", [e.Custom("unclear"), e.ModelCallEnd(Usage(10, 1))], 1) == 3
    assert [event.type for event in await lease.read("s", 1)] == ["custom", "model_call_end", "custom"]
    assert (await get_session(stage.database, "default", "s")).usage == Usage(10, 1)
    assert (stage.proxy.replies_lost, heard) == (1, [2])


async def test_an_unclear_append_that_lost_its_race_is_not_taken_for_landed(stage):
    await stage.direct.append("s", [e.Custom("first")])
    stage.proxy.lose_reply_to(b"unclear")
    with pytest.raises(CheckpointConflictError):
        await PostgresCheckpointer(stage.database).append("s", [e.Custom("unclear")], 0)
    assert stage.proxy.replies_lost == 1


async def test_an_owner_that_is_fenced_during_an_unclear_append_does_not_go_on(stage):
    lease = await owned_lease(stage.replica)
    stage.proxy.lose_reply_to(
        b"unclear", then=lambda: stage.direct.database.fetch("delete from perdure.replicas")
    )
    with pytest.raises(LeaseLost):
        await lease.append("s", [e.ToolCallStart("unclear")], 1)


async def test_an_erasure_whose_reply_is_lost_is_recorded_once(stage):
    stage.proxy.lose_reply_to(b"rare-admin")
    number = await start_erasure(stage.database, "default", "rare-admin")
    assert [each.number for each in await list_erasures(stage.database, "default")] == [number]
    assert stage.proxy.replies_lost == 1


async def test_claims_and_releases_survive_a_lost_reply(stage):
    stage.proxy.lose_reply_to(b"session_created")
    lease = await owned_lease(stage.replica, agent="rare-agent")
    assert lease.epoch
    stage.proxy.lose_reply_to(b'"releases":true')
    assert await lease.release(1, 0.0)
    stage.proxy.lose_reply_to(b"rare-agent")
    [lease] = await stage.replica.claim(["rare-agent"], 10)
    assert await lease.append("s", [e.Custom("step")], 1) == 2
    assert (stage.proxy.replies_lost, lease.takeovers) == (3, 0)


async def test_work_pauses_while_postgres_is_down_and_no_lease_is_lost(stage, server):
    leases = [await owned_lease(stage.replica, f"s{n}") for n in range(20)]
    finishing = False

    async def work(lease):
        head = 1
        while not finishing:
            head = await lease.append(lease.session, [e.Custom(str(head + 1))], head)
        return head

    workers = asyncio.gather(*map(work, leases))
    await asyncio.to_thread(server.stop)
    try:
        await until(lambda: not stage.database.healthy and not stage.replica.valid)
        finishing = True
        assert not workers.done()
    finally:
        await asyncio.to_thread(server.start)
    for lease, head in zip(leases, await workers, strict=True):
        assert [event.name for event in await lease.read(lease.session, 1)] == list(
            map(str, range(2, head + 1))
        )
    await until(lambda: stage.database.healthy and stage.replica.valid)


FILL_THE_DISK = """
create function full_disk() returns trigger language plpgsql as
    $$ begin raise 'No space left on device' using errcode = 'disk_full'; end $$
"""


async def test_appends_wait_out_a_disk_full_error_unless_cancelled_or_out_of_patience(stage):
    run = stage.direct.database.fetch
    await run(FILL_THE_DISK)
    await run("create trigger full_disk before insert on perdure.events execute function full_disk()")
    log = PostgresCheckpointer(stage.database)
    waiting, withdrawn = (
        asyncio.create_task(log.append(s, [e.Custom("a")], 0)) for s in ("kept", "withdrawn")
    )
    async with await Database.connect(stage.url, patience_s=0.1) as impatient:
        with pytest.raises(DatabaseUnavailableError, match="No space left"):
            await PostgresCheckpointer(impatient).append("given up", [e.Custom("a")], 0)
    await until(lambda: not stage.database.healthy)
    withdrawn.cancel()
    failures = stage.database.committer.failures
    await until(lambda: stage.database.committer.failures > failures)
    await run("drop trigger full_disk on perdure.events")
    assert await waiting == 1
    assert await log.list() == ["kept"] and stage.database.healthy


async def test_a_connection_that_postgres_has_ended_is_not_used_again_though_it_looks_open(
    storage_database, caplog
):
    [[pid]] = await storage_database.fetch("select pg_backend_pid()")
    async with storage_database.pool.connection() as connection:
        farewell = b"SFATAL\0C57P01\0Mterminating connection due to administrator command\0\0"
        connection._protocol.data_received(b"E" + (len(farewell) + 4).to_bytes(4) + farewell)
    assert (await storage_database.fetch("select pg_backend_pid()"))[0][0] != pid
    assert "the server has ended the connection" in caplog.text
