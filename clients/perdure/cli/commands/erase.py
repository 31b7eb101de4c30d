"""`perdure erase` and `erasures`."""

from perdure.cli.common import Json, confirm, connect
from perdure.cli.display import output
from perdure.cli.failures import CommandError
from perdure.client import SyncClient

_OUT_OF_REACH = (
    "Out of reach: backups, Postgres's own files until it reuses them, exported evals, traces, webhooks that "
    "were delivered, and what model providers and tools were sent."
)


def erase(*, user: str, issuer: str | None = None, yes: bool = False, json: Json = False) -> None:
    """Erase a person, with all of their sessions.

    Args:
        user: Their id.
        issuer: Their issuer, if the id could be from several.
        yes: Do not ask first. With no terminal, nothing is erased without it.
    """
    if not (yes or output.is_interactive()):
        raise CommandError("An erasure cannot be undone, so with no terminal it needs --yes.")
    with SyncClient() as client:
        if not (yes or confirm(f"Erase {user} for good, with their sessions, forks and workspaces?")):
            raise CommandError("Nothing was erased.")
        result = client.erase_user(user, issuer=issuer)
    if json:
        output.print_json(result)
    else:
        erasure = result.erasure
        output.say(f"Erasure {erasure.number}: sessions {erasure.sessions}, schedules {erasure.schedules}.")
        output.note(_OUT_OF_REACH if erasure.sessions else "No session had that user. Check the id.")
    if names := ", ".join(result.configured_schedules):
        raise CommandError(f"Take these schedules out of the config, as they use an erased session: {names}.")


async def erasures(*, json: Json = False) -> None:
    """List the erasures, newest first."""
    async with connect() as client:
        found = await client.erasures()
    if json:
        for erasure in found:
            output.print_json(erasure)
        return
    rows = [
        (it.number, output.ago(it.started_at), it.sessions if it.finished_at else "unfinished", it.by)
        for it in found
    ]
    output.print_table(("number", "when", "sessions", "by"), rows, empty="Nobody has been erased.")
