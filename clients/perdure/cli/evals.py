"""`perdure eval`."""

import asyncio
from pathlib import Path

from cyclopts import App

from perdure.cli.failures import CommandError
from perdure.cli.output import note, say
from perdure.client import Client
from perdure.evals import recorder
from perdure.evals.run_folder import DEFAULT_OUT

app = App(name="eval", help="Record, run and view evals.")


@app.command
def record(*sessions: str, out: Path = DEFAULT_OUT, follow: bool = False, no_redact: bool = False) -> None:
    """Write sessions as niceeval result files, and print the folder.

    Args:
        sessions: The sessions to record.
        out: Where run folders go.
        follow: Record every run as it ends, first catching up since this folder was last followed.
        no_redact: Leave secrets in the files.
    """
    if follow == bool(sessions):
        raise CommandError("Name the sessions to record or pass --follow, but not both.")

    async def main() -> None:
        async with Client() as client:
            if not follow:
                return say(str(await recorder.record_sessions(client, sessions, out, redact=not no_redact)))
            note(f"Recording each run into {out} as it ends. Ctrl-C stops.")
            async for folder in recorder.follow(client, out, redact=not no_redact):
                say(str(folder))

    asyncio.run(main())
