"""`perdure doctor` and `migrate`."""

import contextlib
import sys
from pathlib import Path

from perdure.cli.common import Json
from perdure.cli.display.output import one_line, paint, print_json, say

_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red", "skipped": "dim"}


async def doctor(
    *,
    config: Path | None = None,
    database: str | None = None,
    data_dir: Path | None = None,
    rebuild: bool = False,
    live: bool = False,
    json: Json = False,
) -> int:
    """Check an installation: config, sandbox, models, database, and every log. Daemons may keep running.

    Args:
        config: The config file, as for `serve`. Name a new one to see what it would do to waiting sessions.
        database: The Postgres URL, as for `serve`. Without one, the running daemon's own Postgres.
        data_dir: The data folder, as for `serve`.
        rebuild: Make lists, the inbox, search and usage again from the logs, where they differ.
        live: Make a few small real calls to each model, which its provider may charge for.
    """
    from perdure.server.doctor import examine
    from perdure.server.observability.logs import configure_logging

    configure_logging("error", "text")  # The findings say what a daemon would warn of.
    report, faults = sys.stdout, 0
    with contextlib.redirect_stdout(sys.stderr):  # The user's modules may print as they load.
        async for finding in examine(
            config, rebuild=rebuild, live=live, database=database, data_dir=data_dir
        ):
            faults += finding.status == "fault"
            with contextlib.redirect_stdout(report):
                if json:
                    print_json(finding)
                else:
                    status = paint(f"{finding.status:<7}", _COLOURS[finding.status])
                    print(f"{status}  {finding.check:<14}  {one_line(finding.message)}", flush=True)
    return 1 if faults else 0


async def migrate(*, config: Path | None = None, database: str | None = None) -> None:
    """Bring the database's schema up to date, and exit. `serve` does the same as it starts.

    Args:
        config: The config file that names the database, as for `serve`.
        database: A Postgres URL. By default `PERDURE_DATABASE_URL`, or the config's.
    """
    from perdure.server.migrate import migrate_database

    say(await migrate_database(config, database))
