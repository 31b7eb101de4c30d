"""The check of schedules: whether each can fire, and what a config would change."""

from collections.abc import AsyncIterator

from perdure.server.config import Config
from perdure.server.config.schedule_table import SCHEDULES_MAX
from perdure.server.doctor.findings import Finding, counted
from perdure.server.schedules import rules
from perdure.storage import Database
from perdure.storage.queries.inspection import live_replicas
from perdure.storage.queries.schedules import ON_TIME_S, Schedule, list_schedules, scheduled_tenants


async def examine_schedules(database: Database, config: Config) -> AsyncIterator[Finding]:
    is_served, count, is_well = bool(await live_replicas(database)), 0, True
    for tenant in await scheduled_tenants(database):
        for schedule in await list_schedules(database, tenant, "", 2 * SCHEDULES_MAX):
            count += 1
            if problem := _against(config, schedule) or (is_served and _now(schedule)):
                is_well = False
                yield Finding("schedules", "warning", f"{schedule.path}: {problem}")
    if is_well:
        stored = f"{counted(count, 'schedule')} stored and {len(config.schedules):,} in this config"
        yield Finding("schedules", "ok", f"{stored}, and nothing holds any of them up.")


def _against(config: Config, schedule: Schedule) -> str:
    table = config.schedules.get(schedule.name)
    is_here = table is not None and table.tenant == schedule.tenant
    if schedule.created_by and is_here:
        return f"This config's does not apply while {schedule.created_by}'s exists. Delete or rename one."
    if schedule.created_by and schedule.agent not in config.agents:
        return f"This config lacks its agent, {schedule.agent!r}, so only another replica could fire it."
    if not (schedule.created_by or is_here):
        return "This config lacks it, so only another replica could fire it. If it is not wanted, delete it."
    return ""


def _now(schedule: Schedule) -> str:
    if problem := rules.standing(schedule)[1]:
        return problem
    if (late_s := schedule.now - (schedule.next_time or schedule.now)) > ON_TIME_S:
        return f"It has been due for {late_s:,.0f} s. The daemons' logs may say why."
    if schedule.last_firing and schedule.last_firing.outcome == "failed":
        return f"Its last firing failed: {schedule.last_firing.reason}."
    is_held = schedule.overlap in ("skip", "queue") and schedule.open_status and not schedule.paused_by
    if is_held and schedule.last_firing and schedule.last_firing.outcome in ("skipped", "queued"):
        problem = f"It starts no runs, as session {schedule.watched_session} is still {schedule.open_status}."
        return f"{problem} Answer that run's request, or cancel it."
    return ""
