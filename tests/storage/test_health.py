"""Which faults are the database's, which are one write's or one read's, and which are no fault at all."""

import asyncio
import contextlib
import logging

import alembic.command
import asyncpg
import pytest

from perdure.kernel import events as e
from perdure.kernel.types.errors import CheckpointConflictError
from perdure.storage import Database, DatabaseUnavailableError, PostgresCheckpointer, StorageError
from perdure.storage.commits import committer, writes
from perdure.storage.connection import health
from perdure.storage.connection.connecting import SILENCE_S
from perdure.storage.errors import WriteTooLargeError
from perdure.storage.replicas.lost_events import LogWentBackError
from perdure.storage.replicas.replica import Replica
from tests.storage.test_pgbouncer import pooled_url, server  # noqa: F401 - Fixtures.
from tests.support.fault_proxy import FaultProxy
from tests.support.standby import ReplicatedPostgres
from tests.support.storage_fixtures import owned_lease, until

SLOW_ERRORS = """
create function slow() returns trigger language plpgsql as $$ begin perform pg_sleep(60); return new; end $$;
create trigger slow before insert on perdure.events for each row when (new.kind = 'error')
    execute function slow()
"""


@pytest.fixture
async def hasty(database_url):
    """A database whose statements get a third of a second."""
    async with await Database.connect(f"{database_url}&statement_timeout=300", patience_s=None) as database:
        yield database


@pytest.mark.system
async def test_of_writes_that_time_out_together_only_the_slow_one_fails(hasty, storage_sql):
    await storage_sql.execute(SLOW_ERRORS)
    log, events = (
        PostgresCheckpointer(hasty),
        {"a": e.Custom("a"), "slow": e.ErrorEvent("x"), "b": e.Custom("b")},
    )
    a, slow, b = await asyncio.gather(
        *(log.append(session, [event], 0) for session, event in events.items()), return_exceptions=True
    )
    assert (a, b, await log.list(), hasty.healthy) == (1, 1, ["a", "b"], True)
    assert isinstance(slow, WriteTooLargeError) and "session 'slow'" in str(slow)


@pytest.mark.system
async def test_when_every_statement_times_out_no_write_or_read_is_blamed(hasty, storage_sql):
    log, errors = PostgresCheckpointer(hasty), []
    hasty.health.on_error.append(errors.append)
    async with storage_sql.transaction():
        await storage_sql.execute("lock table perdure.events")
        work = asyncio.gather(log.append("s", [e.Custom("a")], 0), log.read("other"))
        await until(lambda: errors.count("commits") > 3 and errors.count("reads") > 3)
        assert not work.done() and "statement timeout" in hasty.health.problem
    assert await work == [1, []] and hasty.healthy


@pytest.mark.system
async def test_when_storing_any_row_is_slow_no_write_is_blamed(hasty, storage_sql):
    await storage_sql.execute(SLOW_ERRORS.replace("new.kind = 'error'", "true"))  # As on a stalled disk.
    log, errors = PostgresCheckpointer(hasty), []
    hasty.health.on_error.append(errors.append)
    append = asyncio.create_task(log.append("s", [e.Custom("a")], 0))
    await until(lambda: append.done() or len(errors) > 3)
    assert not append.done() and "statement timeout" in hasty.health.problem
    await storage_sql.execute("drop trigger slow on perdure.events")
    assert (await append, await log.list()) == (1, ["s"])


@pytest.mark.system
async def test_a_write_that_waits_behind_its_own_unconfirmed_try_is_not_refused(open_dir):
    async with contextlib.AsyncExitStack() as stack:
        servers, errors = stack.enter_context(ReplicatedPostgres(open_dir, synchronous=True)), []
        first = await stack.enter_async_context(await PostgresCheckpointer.connect(servers.url()))
        hasty_url = f"{servers.url()}?statement_timeout=300"
        second = await stack.enter_async_context(await PostgresCheckpointer.connect(hasty_url))
        second.database.health.on_error.append(errors.append)
        servers.replication.partition()
        sent = asyncio.create_task(first.append("s", [e.Custom("a")], 0))
        unconfirmed = "select from pg_stat_activity where wait_event = 'SyncRep'"
        await until(lambda: first.database.fetch(unconfirmed))

        sent_again = asyncio.create_task(second.append("s", [e.Custom("a")], 0))
        await until(lambda: sent_again.done() or len(errors) > 3)
        assert not sent_again.done()
        servers.replication.heal()
        assert await sent == 1
        with pytest.raises(CheckpointConflictError):
            await sent_again


@pytest.mark.system
async def test_an_upgrade_that_waits_for_a_backup_lets_others_pass(empty_url, monkeypatch):
    with monkeypatch.context() as patch:
        upgrade = alembic.command.upgrade
        patch.setattr(alembic.command, "upgrade", lambda config, _: upgrade(config, "0001"))
        await (await Database.connect(empty_url)).close()
    async with contextlib.AsyncExitStack() as stack:
        backup, older_daemon = [await asyncpg.connect(empty_url) for _ in range(2)]
        stack.callback(backup.terminate)
        stack.callback(older_daemon.terminate)
        async with backup.transaction():
            await backup.execute("lock table perdure.sessions in access share mode")  # As pg_dump does.
            upgrading = asyncio.create_task(Database.connect(empty_url))
            queued = "select from pg_locks where relation = 'perdure.sessions'::regclass and not granted"
            await until(lambda: older_daemon.fetch(queued))
            await older_daemon.fetch("select from perdure.sessions", timeout=15)
            assert not upgrading.done()
        await (await upgrading).close()
        await older_daemon.fetch("select lone_deaths from perdure.sessions")


async def test_a_read_that_always_times_out_fails_alone(hasty):
    with pytest.raises(StorageError, match="cannot finish a statement") as failure:
        await hasty.fetch("select pg_sleep(60)", patient=True)
    assert not isinstance(failure.value, DatabaseUnavailableError) and hasty.healthy


async def test_a_write_over_the_size_limit_is_refused_whole(storage_database, monkeypatch):
    monkeypatch.setattr(writes, "WRITE_BYTES_MAX", 1_000_000)
    log = PostgresCheckpointer(storage_database)
    with pytest.raises(WriteTooLargeError, match="session 's' has over 1 MB"):
        await log.append("s", [e.Custom("a", "x" * 600_000)] * 2, 0)
    assert await log.append("s", [e.Custom("a", "x" * 600_000)], 0) == 1


async def test_a_cancelled_read_gives_its_connection_back(database_url, storage_sql):
    sleeping = "select from pg_stat_activity where wait_event = 'PgSleep' and datname = current_database()"
    async with await Database.connect(database_url, pool_size=1) as database:
        reading = asyncio.create_task(database.fetch("select pg_sleep(600)"))
        await until(lambda: storage_sql.fetch(sleeping))
        reading.cancel()
        assert await database.fetch("select") and database.healthy


async def test_a_lasting_fault_ends_commands_and_only_a_lost_primary_ends_other_calls(
    storage_database, monkeypatch, caplog
):
    async def call(writes):
        async with state.guard(writes=writes):
            await asyncio.Event().wait()

    monkeypatch.setattr(health, "OUTAGE_S", 0.05)
    state = storage_database.health
    command, stream = asyncio.create_task(call(True)), asyncio.create_task(call(False))
    with caplog.at_level(logging.INFO):
        for _ in range(3):
            state.failed("a job", StorageError("the disk is full"))
        with pytest.raises(DatabaseUnavailableError, match="the disk is full"):
            await command
        assert not stream.done() and storage_database.reachable and not storage_database.healthy
        state.worked("a job")
    assert caplog.messages == [
        "The database is unhealthy (a job): the disk is full",
        "The database works again.",
    ]

    state.failed("a job", ConnectionRefusedError())
    for ended in (stream, call(False)):
        with pytest.raises(DatabaseUnavailableError, match="cannot reach its database"):
            await ended


async def test_a_failed_read_is_forgotten_once_another_job_has_connected_again(storage_database):
    state = storage_database.health
    state.failed("reads", ConnectionRefusedError(), stands_for_s=600)
    state.failed("heartbeat", ConnectionRefusedError())
    state.worked("heartbeat")
    assert storage_database.healthy


async def test_a_session_that_stays_locked_is_named(storage_database, storage_sql, monkeypatch, caplog):
    monkeypatch.setattr(committer, "_TIMES_BUSY_UNREMARKED", 3)
    log = PostgresCheckpointer(storage_database)
    await log.append("s", [e.Custom("a")])
    async with storage_sql.transaction():
        await storage_sql.execute("select from perdure.sessions for update")
        held = asyncio.create_task(log.append("s", [e.Custom("b")], 1))
        await until(lambda: "keeps session 's' locked" in caplog.text)
        assert storage_database.healthy
    assert await held == 2


@pytest.mark.system
@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pooled"])
async def test_a_slow_statement_is_left_to_finish_and_a_silent_one_is_tried_again(server, pooled_url, pooled):  # noqa: F811
    with FaultProxy(int(pooled_url.split(":")[2].split("/")[0]) if pooled else server.port) as proxy:
        async with await Database.connect(proxy.url()) as database:
            errors, log = [], PostgresCheckpointer(database)
            database.health.on_error.append(errors.append)
            await database.fetch("select pg_sleep($1)", 2.5 * SILENCE_S)
            assert await log.append("s", [e.Custom("a")]) == 1
            assert (errors, database.target.pooled) == ([], pooled)

            proxy.silence()
            async with asyncio.timeout(40):
                assert await asyncio.gather(log.append("s", [e.Custom("b")], 1), log.head("other")) == [2, 0]
            assert set(errors) == {"commits", "reads"}


@pytest.mark.system
async def test_a_large_write_that_gets_no_reply_in_time_is_no_outage(server, caplog):  # noqa: F811
    with FaultProxy(server.port) as proxy:
        async with await Database.connect(proxy.url()) as database:
            log, large = PostgresCheckpointer(database), e.Custom("a", "x" * committer.BATCH_BYTES_MAX)
            assert await log.head("large") == 0
            proxy.silence()  # To Postgres, an upload on a slow link looks the same.
            assert await log.append("large", [large], 0) == 1
    assert "went silent" in caplog.text and "unhealthy (large commits)" not in caplog.text


@pytest.mark.system
async def test_a_lease_never_builds_on_lost_events_even_if_the_log_has_grown_back(open_dir):
    async with contextlib.AsyncExitStack() as stack:
        servers, losses = stack.enter_context(ReplicatedPostgres(open_dir)), []
        database = await stack.enter_async_context(await Database.connect(servers.url()))
        replica = await stack.enter_async_context(Replica(database))
        replica.on_lost_events = lambda *loss: losses.append(loss)
        writer, kept = [await owned_lease(replica, name) for name in ("lost", "kept")]
        servers.catch_up()
        servers.replication.partition()
        await writer.append("lost", [e.Custom("lost")], 1)
        await writer.save_snapshot("lost", "v", 2, b"state")
        reader, restored = replica.lease("default", "lost"), replica.lease("default", "lost")
        assert await reader.read("lost") and await restored.load_snapshot("lost", "v")

        servers.front.partition()
        queued = asyncio.gather(
            writer.append("lost", [e.Custom("on top")], 2),
            kept.append("kept", [e.Custom("on top")], 1),
            return_exceptions=True,
        )
        await asyncio.to_thread(servers.fail_over)
        other = await stack.enter_async_context(await PostgresCheckpointer.connect(servers.primary.url()))
        assert await other.append("lost", [e.Custom("another")], 1) == 2
        servers.front.heal(deliver=False)

        refused, head = await queued
        assert isinstance(refused, LogWentBackError) and head == 2
        for lease in (reader, restored):
            with pytest.raises(LogWentBackError):
                await lease.read("lost", 2)
        assert [event.name for event in await other.read("lost", 1)] == ["another"]
        assert losses == [("default", "lost", 2)] * 3


@pytest.mark.system
async def test_a_program_that_is_pointed_at_a_standby_can_read_it(open_dir):
    with ReplicatedPostgres(open_dir) as servers:
        async with await PostgresCheckpointer.connect(servers.url()) as log:
            await log.append("s", [e.Custom("a")])
        servers.catch_up()
        both = f"postgresql://postgres@127.0.0.1:{servers.primary.port},127.0.0.1:{servers.standby.port}/postgres"
        for url in (servers.standby.url(), f"{both}?target_session_attrs=prefer-standby"):
            async with await PostgresCheckpointer.connect(url) as log:
                assert await log.head("s") == 1
                assert (await log.database.fetch("select pg_is_in_recovery()"))[0][0]
