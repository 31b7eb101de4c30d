"""Bringing the database's schema up to date."""

import asyncio
import logging
import threading
import time
from typing import Any

from perdure.migrations import REVISION
from perdure.storage.connection.connecting import Connection, Target
from perdure.storage.connection.faults import cause_of
from perdure.storage.errors import StorageError

_MIGRATION_LOCK = int.from_bytes(b"perdure")
_REVISIONS = "perdure.migrations:"
_NO_PRIVILEGE = "42501"
_TABLE_IN_USE = ("55P03", "40P01")  # lock_timeout, or a deadlock.
# Running daemons queue behind an upgrade that waits for a table, so it waits briefly and then lets them pass.
# Autovacuum gives way only after a second.
_LOCK_TIMEOUT = "set local lock_timeout = '1500ms'"
_RETRY_AFTER_S = 3.0
_PATIENCE_S = 60.0
_upgrading = threading.Lock()

_log = logging.getLogger(__name__)


class _TableInUseError(StorageError):
    """Another transaction holds a table that the upgrade must change."""


async def ensure_schema(connection: Connection, target: Target, *, migrate: bool) -> None:
    """Return once the schema is this version's. Any number of processes may call this at once."""
    found = await _revision(connection)
    if found == REVISION:
        return
    _refuse_newer(found, target)
    if not migrate:
        raise StorageError(
            f"the database at {target} has {f'schema {found}' if found else 'no perdure schema'}, and this "
            f"perdure needs {REVISION}. Run `perdure migrate`, or start a daemon on it."
        )
    # Alembic keeps its context in a global, so threads and tasks of one process must take turns as well.
    while not _upgrading.acquire(blocking=False):
        await asyncio.sleep(0.02)
    try:
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            try:
                return await _upgrade(target)
            except _TableInUseError:
                if time.monotonic() > deadline:
                    raise
                _log.warning("The schema's upgrade waits for another transaction, such as a backup.")
                await asyncio.sleep(_RETRY_AFTER_S)
    finally:
        _upgrading.release()


def _refuse_newer(found: str, target: Target) -> None:
    if found > REVISION:
        raise StorageError(
            f"the database at {target} has schema {found}, from a newer perdure than this one, "
            f"which knows {REVISION}. Upgrade perdure."
        )


async def _revision(connection: Connection) -> str:
    if not await connection.fetchval("select to_regclass('perdure.alembic_version') is not null"):
        return ""
    return await connection.fetchval("select version_num from perdure.alembic_version") or ""


async def _upgrade(target: Target) -> None:
    from alembic import command
    from alembic.config import Config
    from alembic.runtime.migration import MigrationContext
    from sqlalchemy import NullPool, text
    from sqlalchemy.exc import DBAPIError
    from sqlalchemy.ext.asyncio import create_async_engine

    def run_revisions(connection: Any) -> None:
        migration = MigrationContext.configure(connection, opts={"version_table_schema": "perdure"})
        _refuse_newer(migration.get_current_revision() or "", target)  # It may have had the lock first.
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", _REVISIONS)
        command.upgrade(config, "head")

    # One transaction holds the lock and every change, so this works through a pooler and is all or nothing.
    connect = Target(target.url, pooled=True).connect
    engine = create_async_engine("postgresql+asyncpg://", async_creator=connect, poolclass=NullPool)
    try:
        async with engine.begin() as connection:
            await connection.execute(text(f"select pg_advisory_xact_lock({_MIGRATION_LOCK})"))
            await connection.execute(text(_LOCK_TIMEOUT))
            # `if not exists` would need the right to create schemas even where this one was made for us.
            if not await connection.scalar(
                text("select count(*) from pg_namespace where nspname = 'perdure'")
            ):
                await connection.execute(text("create schema perdure"))
            await connection.run_sync(run_revisions)
    except DBAPIError as error:
        cause = error.orig.__cause__ or error.orig if error.orig else error
        kind, remedy = StorageError, "Nothing was changed."
        if getattr(cause, "sqlstate", "") == _NO_PRIVILEGE:
            remedy = "The database user must own the schema `perdure`, or be allowed to create it."
        elif getattr(cause, "sqlstate", "") in _TABLE_IN_USE:
            kind, remedy = _TableInUseError, "Try again when the backup or other long transaction has ended."
        raise kind(
            f"cannot set up the schema in the database at {target}: {cause_of(cause)}. {remedy}"
        ) from error
    finally:
        await engine.dispose()
