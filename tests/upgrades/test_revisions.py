"""A daemon meets a schema that is older or newer than its own."""

import asyncio
import shutil
from pathlib import Path

import pytest

from perdure import migrations
from perdure.storage import Database, StorageError, schema
from tests.support.daemon import Daemon, eventually

NEXT = f"{int(migrations.REVISION) + 1:04}"
REVISION_FILE = f"""
from alembic import op

revision, down_revision = "{NEXT}", "{migrations.REVISION}"

def upgrade():
    op.execute("create table perdure.added as select 1 as n")
    op.execute("LAST_STATEMENT")
"""
WAITING_FOR_THE_LOCK = """
select from pg_locks where locktype = 'advisory' and not granted
    and database = (select oid from pg_database where datname = current_database())
"""


@pytest.fixture
def add_revision(storage_sql, tmp_path, monkeypatch):
    """Make this process a later version, whose new revision ends with the given statement."""

    def add(statement):
        folder = shutil.copytree(Path(migrations.__file__).parent, tmp_path / "migrations")
        (folder / "versions/later.py").write_text(REVISION_FILE.replace("LAST_STATEMENT", statement))
        monkeypatch.setattr(schema, "_REVISIONS", str(folder))
        monkeypatch.setattr(schema, "REVISION", NEXT)

    return add


async def state_of(sql):
    version = await sql.fetchval("select version_num from perdure.alembic_version")
    return version, await sql.fetchval("select to_regclass('perdure.added') is not null")


async def connect_behind_the_lock(sql, url, count):
    await sql.execute("select pg_advisory_lock($1)", schema._MIGRATION_LOCK)
    connecting = asyncio.gather(*(Database.connect(url) for _ in range(count)))
    await eventually(lambda: sql.fetch(WAITING_FOR_THE_LOCK))
    return connecting


async def test_a_later_revision_is_applied_once_and_under_the_lock(add_revision, storage_sql, database_url):
    add_revision("update perdure.added set n = n + 1")
    connecting = await connect_behind_the_lock(storage_sql, database_url, 3)
    assert await state_of(storage_sql) == (migrations.REVISION, False)

    await storage_sql.execute("select pg_advisory_unlock_all()")
    for database in await connecting:
        await database.close()

    assert await state_of(storage_sql) == (NEXT, True)
    assert await storage_sql.fetchval("select n from perdure.added") == 2


async def test_a_revision_that_fails_changes_nothing(add_revision, storage_sql, database_url):
    add_revision("select 1 / 0")
    with pytest.raises(StorageError, match=r"division by zero\. Nothing was changed\.$"):
        await Database.connect(database_url)
    assert await state_of(storage_sql) == (migrations.REVISION, False)


async def test_a_version_that_loses_the_lock_to_a_newer_one_refuses(add_revision, storage_sql, database_url):
    add_revision("select 1")
    connecting = await connect_behind_the_lock(storage_sql, database_url, 1)
    await storage_sql.execute("update perdure.alembic_version set version_num = '9999'")
    await storage_sql.execute("select pg_advisory_unlock_all()")
    with pytest.raises(StorageError, match="schema 9999, from a newer perdure"):
        await connecting


async def test_a_daemon_refuses_a_newer_schema_in_one_line(storage_sql, database_url, tmp_path):
    await storage_sql.execute("update perdure.alembic_version set version_num = $1", NEXT)
    daemon = Daemon(tmp_path, database_url, '[agents.default]\nmodel = "ollama:unused"\n')

    refusal = daemon.cli("serve", *daemon.arguments, check=False)

    [line] = refusal.stderr.splitlines()
    assert refusal.returncode and f"has schema {NEXT}, from a newer perdure" in line
    assert not await storage_sql.fetch("select from perdure.replicas")
