"""`perdure migrate`: the schema alone, for a job that runs before the daemons start."""

import os
from pathlib import Path

from perdure.machine import SetupError
from perdure.migrations import REVISION
from perdure.server.config import load_config
from perdure.storage import Database


async def migrate_database(config: Path | None, url: str | None) -> str:
    """Apply the schema and say so. Given a URL, it reads no config, so a job needs no other secret."""
    if not (url := url or os.environ.get("PERDURE_DATABASE_URL")):
        if not (configured := load_config(config).server.database):
            raise SetupError(
                "Name the database with --database or PERDURE_DATABASE_URL. "
                "A daemon's own Postgres is migrated when the daemon starts."
            )
        url = configured.get_secret_value()
    async with await Database.connect(url) as database:
        return f"The database at {database.target} has schema {REVISION}."
