import os
import signal
import stat

import asyncpg
import pytest

from perdure.machine import SetupError
from perdure.server.embedded import host as postgres_host
from perdure.server.embedded.postgres import EmbeddedPostgres
from tests.machine.processes import is_running, python_process, until

OWNER = """
    import asyncio, pathlib, sys
    from perdure.server.embedded.postgres import EmbeddedPostgres
    postgres = EmbeddedPostgres(pathlib.Path(sys.argv[1]))
    asyncio.run(postgres.start())
    print(postgres.pid)
"""


async def value(postgres, sql):
    connection = await asyncpg.connect(postgres.dsn)
    try:
        return await connection.fetchval(sql)
    finally:
        await connection.close()


@pytest.mark.parametrize("name", ["a b", 'it\'s, "naïve" $x 100%' + "g" * 150], ids=["space", "long"])
async def test_it_is_durable_private_and_keeps_its_data_and_address(open_dir, name, monkeypatch):
    monkeypatch.setenv("PGPORT", "1")
    async with EmbeddedPostgres(open_dir / name) as first:
        await value(first, "create table kept as select 'é' as text")
        assert await value(first, "show fsync") == "on"
        assert await value(first, "show listen_addresses") == ""
        assert stat.S_IMODE(first.socket_dir.stat().st_mode) == 0o700
        pid = first.pid
    assert not is_running(pid)
    async with EmbeddedPostgres(open_dir / name) as second:
        assert second.dsn == first.dsn
        assert await value(second, "select text from kept") == "é"


async def test_it_stops_when_its_owner_is_killed_and_can_be_started_again_at_once(open_dir):
    with python_process(OWNER, open_dir) as owner:
        pid = int(owner.stdout.readline())
        await value(EmbeddedPostgres(open_dir), "create table kept as select 7 as number")
    async with EmbeddedPostgres(open_dir) as postgres:
        assert await value(postgres, "select number from kept") == 7
        await until(lambda: not is_running(pid))


async def test_a_kill_while_the_database_is_being_created_leaves_nothing_in_the_way(open_dir):
    with python_process(OWNER, open_dir):
        await until((open_dir / "postgres.new" / "PG_VERSION").exists)
    async with EmbeddedPostgres(open_dir) as postgres:
        assert await value(postgres, "select 1") == 1


async def test_a_killed_server_is_started_again_even_if_its_pid_has_been_reused(open_dir):
    async with EmbeddedPostgres(open_dir) as postgres:
        await value(postgres, "create table kept as select 7 as number")
        killed = postgres.pid
        pid_file = open_dir / "postgres" / "postmaster.pid"
        with python_process("") as unrelated:
            os.kill(killed, signal.SIGKILL)
            pid_file.write_text(pid_file.read_text().replace(str(killed), str(unrelated.pid), 1))
            await until(lambda: postgres.pid not in (None, killed))
        assert await value(postgres, "select number from kept") == 7


async def test_a_server_that_will_not_start_says_why(open_dir):
    with pytest.raises(SetupError, match=r"did not start \(.*no_such_setting.*postgres\.log"):
        await EmbeddedPostgres(open_dir, settings={"no_such_setting": "1"}).start()


async def test_a_folder_that_is_not_a_database_is_left_alone(open_dir):
    (open_dir / "postgres").mkdir()
    (open_dir / "postgres" / "notes").write_text("mine")
    with pytest.raises(SetupError, match="not a Postgres database"):
        await EmbeddedPostgres(open_dir).start()
    assert (open_dir / "postgres" / "notes").read_text() == "mine"


async def test_data_of_another_version_asks_for_that_version(open_dir, monkeypatch):
    async def offline(package_spec):
        raise SetupError(f"Cannot install {package_spec}.")

    monkeypatch.setattr(postgres_host, "conda_prefix", offline)
    (open_dir / "postgres").mkdir()
    (open_dir / "postgres" / "PG_VERSION").write_text("99\n")
    with pytest.raises(SetupError, match=r"postgresql 99\.\*.*install PostgreSQL 99"):
        await EmbeddedPostgres(open_dir).start()


async def test_a_closed_folder_is_refused_and_stays_closed(open_dir):
    closed = open_dir / "home"
    mode = 0o700 if os.geteuid() == 0 else 0o500
    closed.mkdir(mode)
    with pytest.raises(SetupError, match=f"{closed}.*--data-dir"):
        await EmbeddedPostgres(closed / "data").start()
    assert stat.S_IMODE(closed.stat().st_mode) == mode


def test_a_link_in_place_of_the_socket_folder_is_refused(tmp_path):
    (tmp_path / "socket").symlink_to(tmp_path)
    with pytest.raises(SetupError, match="not a folder that perdure made"):
        postgres_host.make_private_folder(tmp_path / "socket", None)


@pytest.mark.live
async def test_a_machine_without_postgres_gets_it_from_conda_forge(open_dir, monkeypatch):
    monkeypatch.setenv("PERDURE_CACHE_DIR", str(open_dir / "a cache"))
    monkeypatch.setattr(postgres_host, "_machine_bin_dirs", list)
    umask = os.umask(0o077)
    try:
        async with EmbeddedPostgres(open_dir / "data") as postgres:
            assert postgres.bin_dir.is_relative_to(open_dir / "a cache")
            assert await value(postgres, "select now() at time zone 'Europe/Paris' is not null")
    finally:
        os.umask(umask)
