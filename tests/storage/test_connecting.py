import asyncio
import socket
import subprocess
import sys
from urllib.parse import parse_qs, urlsplit

import pytest
from alembic.config import Config
from alembic.script import ScriptDirectory

from perdure.migrations import REVISION
from perdure.storage import Database, StorageError

CONNECT = """
import asyncio, sys
from perdure.storage import Database

async def main():
    await (await Database.connect(sys.argv[1])).close()

asyncio.run(main())
print(*sorted({"alembic", "sqlalchemy", "grpc"} & sys.modules.keys()))
"""


def test_racing_processes_migrate_once_and_a_later_one_imports_no_alembic(empty_url):
    command = [sys.executable, "-c", CONNECT, empty_url]
    racers = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(3)]
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    assert subprocess.check_output(command, text=True).strip() == ""


async def test_racing_tasks_migrate_once(empty_url):
    for database in await asyncio.gather(*[Database.connect(empty_url) for _ in range(3)]):
        assert database.healthy
        await database.close()


def test_the_stated_revision_is_the_newest():
    config = Config()
    config.set_main_option("script_location", "perdure.migrations:")
    assert ScriptDirectory.from_config(config).get_current_head() == REVISION


async def test_a_newer_schema_is_refused(storage_sql, database_url):
    await storage_sql.execute("update perdure.alembic_version set version_num = '9999'")
    with pytest.raises(StorageError, match=r"schema 9999, from a newer perdure.*Upgrade perdure"):
        await Database.connect(database_url)


async def test_an_empty_database_is_refused_when_migrations_are_off(empty_url):
    with pytest.raises(StorageError, match="no perdure schema"):
        await Database.connect(empty_url, migrate=False)


async def test_a_user_who_may_not_create_the_schema_is_told_so(postgres, empty_url):
    postgres.query("create role without_rights login")
    with pytest.raises(StorageError, match=r"permission denied.*must own the schema") as refusal:
        await Database.connect(empty_url.replace("//postgres@", "//without_rights@"))
    assert "\n" not in str(refusal.value)


async def test_the_usual_ways_to_name_a_database_work(storage_database, database_url, monkeypatch):
    parts = urlsplit(database_url)
    place = {
        "user": "postgres",
        "dbname": parts.path[1:],
        **{k: v[0] for k, v in parse_qs(parts.query).items()},
    }
    for url in (
        database_url.replace("postgresql:", "postgres:") + "&connect_timeout=5&sslmode=prefer",
        database_url.replace("postgresql:", "postgresql+asyncpg:") + "\n",
        " ".join(f"{key}='{value}'" for key, value in place.items()),
    ):
        await (await Database.connect(url, migrate=False)).close()
    for key, value in place.items():
        monkeypatch.setenv("PGDATABASE" if key == "dbname" else f"PG{key.upper()}", value)
    await (await Database.connect(migrate=False)).close()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://me:hunter2@127.0.0.1:{port}/app", r"127.0.0.1:\d+/app: the connection was refused"),
        ("postgresql://127.0.0.1:{port}/app?password=hunter2", "the connection was refused"),
        ("host=127.0.0.1 port={port} password=hunter2", "the connection was refused"),
        ("postgresql://me:hunter2/x@127.0.0.1:{port}/app", "percent-encoded"),
        ("mysql://me:hunter2@127.0.0.1:{port}/app", "Write it as postgresql://"),
    ],
)
async def test_a_database_out_of_reach_gives_one_line_without_the_password(url, cause):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(StorageError, match=cause) as refusal:
            await Database.connect(url.format(port=closed.getsockname()[1]))
    assert "hunter2" not in str(refusal.value) and "\n" not in str(refusal.value)
