"""`perdure usage` and `perdure feedback`."""

from perdure.cli.common import Json, Seq, SessionId, Text, connect
from perdure.cli.display.output import note, print_json, print_table, say
from perdure.cli.failures import CommandError
from perdure.client import UsageRow

_ROWS_MAX = 10_000


async def usage(
    *, by: str = "day", since: str = "", until: str = "", user: str = "", json: Json = False
) -> None:
    """Show the tokens and the estimated cost of the tenant's model calls.

    Args:
        by: day (the default), user, agent, model or label:KEY.
        since: The first day to count, in UTC, such as 2026-01-31.
        until: The last day to count.
        user: Count only this user's sessions.
    """
    async with connect() as client:
        report = await client.usage(by, since=since, until=until, user=user, limit=_ROWS_MAX)
    if json:
        for row in report.rows:
            print_json(row)
    else:
        rows = [_cells(_name(row), row) for row in report.rows]
        rows += [_cells("(total)", report.total)] * bool(rows)
        headers = (by.removeprefix("label:"), "calls", "tokens", "cost", "unpriced", "unmetered")
        print_table(headers, rows, empty="No model call is counted in those days.")
        if report.total.unpriced_calls:
            note("Unpriced calls went to a model with no known price, so the cost leaves them out.")
        if report.total.unmetered_calls:
            note("Unmetered calls were cut off or reported nothing, so tokens and cost leave them out.")
    # A script that bills from this must not take a part for the whole.
    if report.incomplete:
        raise CommandError("The daemon is still reading its logs, so these figures may be too low.")
    if report.rows_left_out:
        raise CommandError(f"{report.rows_left_out:,} more rows are left out. Ask for fewer days.")


async def feedback(
    session: SessionId, /, *, score: float, at: Seq = 0, comment: Text = "", json: Json = False
) -> None:
    """Score a reply, in place of your earlier score of it. The model does not see it.

    Args:
        score: A number on a scale of your choice, such as -1 and 1, or 1 to 5.
        at: The reply's event, by default the latest reply.
        comment: What was good or bad about it.
    """
    async with connect() as client:
        seq = await client.feedback(session, score, at_seq=at, comment=comment)
    print_json({"session": session, "seq": seq}) if json else say(f"Logged the feedback as event {seq}.")


def _name(row: UsageRow) -> str:
    return f"{row.key} ({row.issuer})" if row.issuer else row.key or "(none)"


def _cells(name: str, row: UsageRow) -> tuple[str, ...]:
    unknown = f"{row.unpriced_calls:,}", f"{row.unmetered_calls:,}"
    return name, f"{row.calls:,}", row.tokens_text, row.cost_text, *unknown
