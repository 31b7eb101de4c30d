"""The checks of Postgres itself: that it answers and is safe, its schema, its notifications, its daemons."""

from collections.abc import AsyncIterator
from pathlib import Path

from perdure.migrations import REVISION
from perdure.server.config import Config, ServerConfig
from perdure.server.doctor.approvers import examine_approvers
from perdure.server.doctor.findings import Finding, counted, some_of
from perdure.server.doctor.logs import examine_logs
from perdure.server.doctor.schedules import examine_schedules
from perdure.server.doctor.waiting import examine_waiting
from perdure.server.embedded.postgres import EmbeddedPostgres
from perdure.storage import Database, StorageError
from perdure.storage.connection.connecting import Target
from perdure.storage.queries.inspection import live_replicas, missing_guards, server_settings
from perdure.storage.replicas.notifier import Notifier


async def examine_database(config: Config, data_dir: Path, *, rebuild: bool) -> AsyncIterator[Finding]:
    server = config.server
    if not server.database and not (data_dir / "postgres").exists():
        yield Finding("database", "warning", f"{data_dir} has no database yet. `perdure serve` makes one.")
        return
    url = server.database.get_secret_value() if server.database else EmbeddedPostgres(data_dir).dsn
    check = "database"
    try:
        yield await _postgres(Target.parse(url))
        check = "schema"
        async with await Database.connect(url, migrate=False) as database:
            yield await _schema(database)
            yield await _notifications(database, server)
            yield await _daemons(database)
            check = "logs"
            async for finding in examine_logs(database, rebuild=rebuild):
                yield finding
            check = "approvers"
            async for finding in examine_approvers(database, config):
                yield finding
            check = "schedules"
            async for finding in examine_schedules(database, config):
                yield finding
            check = "waiting"
            async for finding in examine_waiting(database, config, data_dir):
                yield finding
    except StorageError as error:
        down = f"The Postgres in {data_dir} is down or closed to you. Start `perdure serve`, as this user."
        yield Finding(check, "fault", down if check == "database" and not server.database else str(error))


async def _postgres(target: Target) -> Finding:
    settings = await server_settings(target)
    name = f"PostgreSQL {settings['server_version'].split()[0]} at {target}"
    if settings["transaction_read_only"] == "on":
        return Finding("database", "fault", f"{name} is read-only. Name the primary, and let it take writes.")
    for setting in ("fsync", "synchronous_commit", "full_page_writes"):
        if settings[setting] == "off":
            problem = f"{name} has {setting} off, so a crash can lose what was acknowledged."
            return Finding("database", "warning", f"{problem} Turn it on.")
    return Finding("database", "ok", f"{name} answers.")


async def _schema(database: Database) -> Finding:
    if missing := await missing_guards(database):
        problem = f"The log can be altered, as these triggers are off or gone: {some_of(missing)}."
        return Finding("schema", "fault", f"{problem} Turn them on with ALTER TABLE … ENABLE TRIGGER.")
    return Finding("schema", "ok", f"Schema {REVISION}, and the log is append-only.")


async def _notifications(database: Database, server: ServerConfig) -> Finding:
    if not server.database:
        return Finding("notifications", "skipped", "A daemon with its own Postgres has nobody to notify.")
    if not server.notifications:
        return Finding("notifications", "skipped", f"Off: replicas poll every {server.poll_interval_s:g} s.")
    listen_url = server.listen_database.get_secret_value() if server.listen_database else None
    try:
        async with Notifier(database, listen_url) as notifier:
            if await notifier.ready():
                return Finding("notifications", "ok", "LISTEN hears NOTIFY.")
    except StorageError as error:
        return Finding("notifications", "fault", f"listen_database: {error}")
    return Finding(
        "notifications",
        "fault",
        "LISTEN hears nothing, as behind a pooler, so replicas learn of changes late. "
        "Set listen_database to a direct URL of the same database, or notifications = false.",
    )


async def _daemons(database: Database) -> Finding:
    if addresses := await live_replicas(database):
        return Finding("daemons", "ok", f"{counted(len(addresses), 'daemon')}: {some_of(addresses)}.")
    return Finding("daemons", "warning", "No daemon is using this database. Start one with `perdure serve`.")
