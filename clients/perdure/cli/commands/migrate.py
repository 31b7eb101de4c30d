"""`perdure migrate`."""

from pathlib import Path

from perdure.cli.display.output import say


async def migrate(*, config: Path | None = None, database: str | None = None) -> None:
    """Bring the database's schema up to date, and exit. `serve` does the same as it starts.

    Args:
        config: The config file that names the database, as for `serve`.
        database: A Postgres URL. By default `PERDURE_DATABASE_URL`, or the config's.
    """
    from perdure.server.migrate import migrate_database

    say(await migrate_database(config, database))
