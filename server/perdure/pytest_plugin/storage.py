"""One Postgres for a whole run of tests, and an empty database and folder for each test."""

import contextlib
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

import asyncpg
from anyio.from_thread import BlockingPortal, start_blocking_portal

from perdure.cli.temporary_daemon import new_folder
from perdure.server.embedded.postgres import EmbeddedPostgres
from perdure.storage import Database

_TEMPLATE = "migrated"


class Storage:
    def __init__(self, portal: BlockingPortal, postgres: EmbeddedPostgres, folder: Path) -> None:
        self._portal, self._postgres, self._folder = portal, postgres, folder
        self._numbers = itertools.count(1)
        portal.call(self._make_template)

    @contextlib.contextmanager
    def for_one_test(self) -> Iterator[tuple[str, Path]]:
        name = f"test_{next(self._numbers)}"
        self._portal.call(self._execute, f"create database {name} template {_TEMPLATE}")
        try:
            yield self._url(name), self._folder / name
        finally:
            self._portal.call(self._execute, f"drop database {name} with (force)")

    def _url(self, database: str) -> str:
        return self._postgres.dsn.replace("@/postgres?", f"@/{database}?")

    async def _make_template(self) -> None:
        await self._execute(f"create database {_TEMPLATE}")
        await (await Database.connect(self._url(_TEMPLATE))).close()

    async def _execute(self, sql: str) -> None:
        connection = await asyncpg.connect(self._postgres.dsn)
        try:
            await connection.execute(sql)
        finally:
            await connection.close()


@contextlib.contextmanager
def temporary_storage() -> Iterator[Storage]:
    folder = new_folder("perdure-pytest-")
    try:
        postgres = EmbeddedPostgres(folder, settings={"fsync": "off"})
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(postgres):
            yield Storage(portal, postgres, folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
