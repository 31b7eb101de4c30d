"""What becomes of a schedule's times, and how a schedule stands. These functions are pure."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from perdure.server.config.schedule_table import ScheduleConfig
from perdure.server.config.timetable import Timetable
from perdure.storage.queries.schedules import ON_TIME_S, Definition, Firing, Schedule

MISSED_LISTED_MAX = 100
_OVERTAKEN = "no daemon could start it before the schedule's next time came"


def definition(name: str, table: ScheduleConfig, agent: str) -> Definition:
    timing = table.cron or "", table.every_s or 0, table.timezone
    rest = table.overlap, table.catch_up_s, table.session or ""
    return Definition(table.tenant, name, agent, table.prompt, *timing, *rest)


def timetable(schedule: Definition) -> Timetable:
    return Timetable(schedule.cron, schedule.every_s, schedule.timezone)


def times_come(schedule: Schedule) -> list[Firing]:
    """A firing for each time that has come. All but the latest are missed."""
    if (first := schedule.next_time) is None or first > schedule.now:
        return []
    *missed, latest = timetable(schedule).latest(MISSED_LISTED_MAX + 1, first, schedule.now)
    reasons = dict.fromkeys(missed, _OVERTAKEN)
    if missed and missed[0] != first:
        rest = f"so were any times between this and {_in_utc(missed[0])}, which are not listed"
        reasons = {first: f"no daemon could start it, and {rest}"} | reasons
    return [
        *(replace(_firing(schedule, time), outcome="missed", reason=why) for time, why in reasons.items()),
        _firing(schedule, latest),
    ]


def triggered(schedule: Schedule, by: str, command_id: str, traceparent: str) -> Firing:
    tag = hashlib.sha256(f"{by}\0{command_id}".encode()).hexdigest()[:16]
    session = schedule.session or f"{_own_session(schedule, schedule.now)}-{tag[:6]}"
    command_id = f"schedule:{schedule.name}:{tag}"
    return Firing(int(schedule.now), command_id, session, triggered_by=by, traceparent=traceparent)


def too_late(schedule: Schedule, firing: Firing, unsettled: Sequence[Firing]) -> str:
    """Why a firing that has not been sent must not be any more, if so. Time in the queue does not count."""
    if firing.outcome == "queued":
        return ""
    if not firing.triggered_by and any(it.number > firing.number and not it.triggered_by for it in unsettled):
        return _OVERTAKEN
    late_s = schedule.now - (firing.updated_at if firing.outcome == "starting" else firing.nominal_time)
    if late_s > max(schedule.catch_up_s, ON_TIME_S):
        return f"it would have started {late_s:,.0f} s late, and catch_up_s is {schedule.catch_up_s:,}"
    return ""


def on_overlap(schedule: Schedule, firing: Firing, *, behind_another: bool) -> Firing:
    """Whether a pending firing starts, is queued or is skipped. With "replace", the caller clears its way."""
    if schedule.overlap == "allow" or not (schedule.open_status or behind_another):
        return replace(firing, outcome="starting", reason="")
    open_run = f"the run in session {schedule.watched_session} was still {schedule.open_status or 'open'}"
    if schedule.overlap == "replace" or (schedule.overlap == "queue" and not behind_another):
        return replace(firing, outcome="queued", reason=open_run)
    return replace(firing, outcome="skipped", reason=open_run + ", and a firing was queued" * behind_another)


def prompt(schedule: Schedule, firing: Firing) -> str:
    """The model has no clock, and a firing may be late, so it is told which time this is for."""
    local = timetable(schedule).local(firing.nominal_time)
    how = "was triggered by hand on" if firing.triggered_by else "fired for"
    when = f"{local:%A} {local.isoformat(timespec='seconds')} ({schedule.timezone})"
    return f"{schedule.prompt}\n\n[The schedule {schedule.name} {how} {when}.]"


def sender(schedule: Schedule, firing: Firing) -> str:
    """Whoever asked for the run started it, and so cannot be its second person."""
    return firing.triggered_by or schedule.created_by or f"schedule:{schedule.name}"


def standing(schedule: Schedule) -> tuple[str, str]:
    """A schedule's status, and what an operator should know of it."""
    if not (schedule.created_by or schedule.declared):
        return "retired", "No running daemon's config has it, so it does not fire. Put it back, or delete it."
    status = "paused" if schedule.paused_by else "stuck" if schedule.unhosted else "active"
    if schedule.unhosted:
        return status, f"No running daemon has its agent, {schedule.agent!r}. Put that back in the config."
    if schedule.created_by and schedule.declared:
        return status, "A config has a schedule of this name too, which applies once this one is deleted."
    if len(set(schedule.declared)) > 1:
        return status, "The replicas' configs differ. This version applies until no replica has it."
    return status, ""


def _firing(schedule: Schedule, time: float) -> Firing:
    session = schedule.session or _own_session(schedule, time)
    return Firing(time, f"schedule:{schedule.name}:{_in_utc(time)}", session)


def _own_session(schedule: Schedule, time: float) -> str:
    return f"{schedule.name}-{datetime.fromtimestamp(time, UTC):%Y%m%dT%H%M%SZ}"


def _in_utc(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}"
