"""The files that sessions start from are stored once."""

import asyncio
import random

import asyncpg
import pytest

from perdure.kernel import FileChange, SessionCreated, WorkspaceChanged
from perdure.kernel.internal import fork_session
from perdure.storage import PostgresCheckpointer, check_projections
from perdure.storage.queries.inspection import missing_guards
from perdure.storage.reads import read_body, read_rows
from perdure.tools import as_events, files_at
from perdure.wire import decode_event, encode_event
from tests.support.daemon import eventually

FILES = {f"src/{n}.py": FileChange(f"src/{n}.py", random.Random(n).randbytes(11_000)) for n in range(100)}
TEMPLATE = list(as_events(FILES.values(), baseline=True))
BYTES_IN = "select coalesce(sum(octet_length(body)), 0) from perdure.{}"
TENANTS = "select array_agg(distinct tenant) from perdure.shared_bodies"
WAITING = "select from pg_locks where not granted and pg_backend_pid() = any(pg_blocking_pids(pid))"


async def test_a_template_is_stored_once_for_each_tenant_until_its_last_session_goes(
    storage_database, storage_sql
):
    log, other = PostgresCheckpointer(storage_database), PostgresCheckpointer(storage_database, "other")
    await asyncio.gather(log.append("a", TEMPLATE), log.append("b", [SessionCreated("x"), *TEMPLATE]))
    await fork_session(log, "a", 2, "fork")
    await log.append("put", [WorkspaceChanged(it.changes, True, command_id="c", by="ann") for it in TEMPLATE])

    assert 1_100_000 < await storage_sql.fetchval(BYTES_IN.format("shared_bodies")) < 1_110_000
    assert sum([await storage_sql.fetchval(BYTES_IN.format(it)) for it in ("events", "bodies")]) < 3_000
    first, _ = await log.read("put")
    whole = await read_body(storage_database, "default", "put", 1)
    preview = decode_event((await read_rows(storage_database, "default", "put"))[0])
    assert (first.by, whole, preview.full_bytes) == ("ann", encode_event(first), len(whole))
    as_older_replicas_read = await storage_sql.fetchval("select body from perdure.bodies limit 1")
    assert decode_event(as_older_replicas_read).type == "unknown"
    assert not await check_projections(storage_database)

    await other.append("a", TEMPLATE)
    for session in ("a", "b", "put"):
        assert files_at(await log.read(session)) == FILES
        await log.delete(session)
    assert files_at(await log.read("fork", 0, 2)) == FILES
    assert await storage_sql.fetchval(TENANTS) == ["default", "other"]
    await log.delete("fork")
    assert await storage_sql.fetchval(TENANTS) == ["other"]
    for change in ("update {} set body = ''", "delete from {}", "truncate {} cascade"):
        with pytest.raises((asyncpg.RaiseError, asyncpg.ForeignKeyViolationError)):
            await storage_sql.execute(change.format("perdure.shared_bodies"))


@pytest.mark.parametrize("rival", ["append", "erase"])
async def test_an_erasure_under_way_neither_loses_a_new_sessions_files_nor_leaves_any(
    storage_database, storage_sql, rival
):
    log = PostgresCheckpointer(storage_database)
    for session in "a" if rival == "append" else "ab":
        await log.append(session, TEMPLATE)
    async with storage_sql.transaction():
        key = await storage_sql.fetchval("delete from perdure.sessions where id = 'a' returning key")
        for table in ("events", "bodies"):
            await storage_sql.execute(f"delete from perdure.{table} where session_key = $1", key)
        racing = asyncio.create_task(log.append("b", TEMPLATE) if rival == "append" else log.delete("b"))
        await eventually(lambda: storage_sql.fetch(WAITING))
    await racing

    assert files_at(await log.read("b")) == (FILES if rival == "append" else {})
    assert await storage_sql.fetchval(TENANTS) == (["default"] if rival == "append" else None)


async def test_the_guard_on_shared_bodies_is_checked_with_those_on_the_rest_of_the_log(storage_database):
    assert await missing_guards(storage_database) == []
    await storage_database.fetch("alter table perdure.shared_bodies disable trigger append_only")
    try:
        assert await missing_guards(storage_database) == ["append_only on perdure.shared_bodies"]
    finally:
        await storage_database.fetch("alter table perdure.shared_bodies enable trigger append_only")
