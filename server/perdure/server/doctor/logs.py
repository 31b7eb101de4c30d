"""The checks of what is stored: that every log folds, and that the projections say what the logs say."""

from collections.abc import AsyncIterator, Sequence

from perdure.server.doctor.findings import Finding, counted, some_of
from perdure.storage import Database, Difference, check_projections, rebuild_projections
from perdure.storage.queries.inspection import log_sizes, stopped_sessions


async def examine_logs(database: Database, *, rebuild: bool) -> AsyncIterator[Finding]:
    differences = await (rebuild_projections if rebuild else check_projections)(database, fold=True)
    if unreadable := [f"{it.tenant}/{it.session}: {it.stored}" for it in differences if it.what == "log"]:
        problem = f"{counted(len(unreadable), 'log')} cannot be run ({some_of(unreadable)})."
        yield Finding("logs", "fault", f"{problem} Fork each from an earlier event, or delete it.")
    else:
        sessions, events = await log_sizes(database)
        yield Finding("logs", "ok", f"All fold: {counted(sessions, 'session')}, {counted(events, 'event')}.")
    yield _projections([it for it in differences if it.what != "log"], rebuild)
    if stopped := [f"{tenant}/{id}: {problem}" for tenant, id, problem in await stopped_sessions(database)]:
        problem = f"{counted(len(stopped), 'session')} stopped ({some_of(stopped)})."
        yield Finding("sessions", "warning", f"{problem} Mend the cause, then steer or cancel each.")


def _projections(differences: Sequence[Difference], rebuilt: bool) -> Finding:
    wrong: dict[str, list[str]] = {}
    for difference in differences:
        wrong.setdefault(f"{difference.tenant}/{difference.session}", []).append(difference.what)
    if not wrong:
        return Finding(
            "projections",
            "ok",
            "The session list, the inbox, the record, the search index and usage match the logs.",
        )
    named = some_of([f"{session}: {', '.join(columns)}" for session, columns in wrong.items()])
    which = f"{counted(len(wrong), 'session')} ({named})"
    if rebuilt:
        return Finding("projections", "ok", f"Rebuilt from the log for {which}.")
    remedy = "Run `perdure doctor --rebuild`."
    return Finding("projections", "fault", f"They differ from the log for {which}. {remedy}")
