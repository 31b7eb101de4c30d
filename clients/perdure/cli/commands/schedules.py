"""`perdure schedules`."""

import dataclasses
from typing import Annotated, TypeAlias

from cyclopts import App, Parameter, validators

from perdure.cli.common import POSITIVE, Json, Text, connect
from perdure.cli.display.output import ago, note, print_fields, print_json, print_table, say
from perdure.cli.failures import CommandError
from perdure.client import Firing, Overlap, Schedule

Name: TypeAlias = Annotated[str, Parameter(help="The schedule's name.")]

app = App(name="schedules")


@app.default
@app.command(name="list")
async def list_schedules(*, json: Json = False) -> None:
    """List schedules, each with its last firing and its next three times."""
    async with connect() as client:
        schedules = await client.schedules()
    if json:
        for schedule in schedules:
            print_json(schedule)
        return
    rows = [
        (it.name, it.agent, _timing(it), it.status, _last(it), _next_times(it, brief=True))
        for it in schedules
    ]
    print_table(("name", "agent", "when", "status", "last", "next"), rows, empty="There are no schedules.")
    for schedule in schedules:
        for warning in _warnings(schedule):
            note(f"{schedule.name}: {warning}", "yellow")


@app.command
async def show(name: Name, /, *, limit: Annotated[int, POSITIVE] = 20, json: Json = False) -> None:
    """Show a schedule and its firings, newest first.

    Args:
        limit: How many firings to show. The default is 20.
    """
    async with connect() as client:
        schedule, firings = await client.schedule(name), await client.firings(name, limit=limit)
    if json:
        print_json(dataclasses.asdict(schedule) | {"firings": list(map(dataclasses.asdict, firings))})
        return
    _describe(schedule)
    print()
    rows = [
        (
            f"{schedule.local(it.nominal_time):%Y-%m-%d %H:%M:%S %Z}",
            it.outcome,
            it.triggered_by or "clock",
            _detail(it),
        )
        for it in firings
    ]
    print_table(("time", "outcome", "by", "details"), rows, empty="It has not fired yet.")


@app.command
async def create(
    name: Name,
    prompt: Text,
    /,
    *,
    cron: str = "",
    every_s: Annotated[int | None, POSITIVE] = None,
    timezone: str = "UTC",
    agent: str = "",
    overlap: Overlap = "skip",
    catch_up_s: Annotated[int | None, Parameter(validator=validators.Number(gte=0))] = None,
    session: str = "",
    replace: bool = False,
    json: Json = False,
) -> None:
    """Send an agent a prompt at set times, from now on.

    Args:
        prompt: What the agent is sent each time.
        cron: Five fields in quotes, such as "30 7 * * 1-5".
        every_s: In place of --cron, the seconds from one firing to the next.
        timezone: Such as Europe/Oslo. The default is UTC.
        agent: The agent, if not the default one.
        overlap: What a firing does if the last run is still open. The default is skip.
        catch_up_s: How late the last missed time may still fire. The default is 3600.
        session: One session for all firings.
        replace: Change the schedule if there is one of this name.
    """
    async with connect() as client:
        schedule = await client.create_schedule(
            name,
            prompt,
            cron=cron,
            every_s=every_s,
            timezone=timezone,
            agent=agent,
            overlap=overlap,
            catch_up_s=catch_up_s,
            session=session,
            replace=replace,
        )
    print_json(schedule) if json else _describe(schedule)


@app.command
async def pause(name: Name, /, *, json: Json = False) -> None:
    """Stop a schedule from firing. Its open runs carry on."""
    async with connect() as client:
        schedule = await client.pause_schedule(name)
    print_json(schedule) if json else say(f"Paused {name}.")


@app.command
async def resume(name: Name, /, *, json: Json = False) -> None:
    """Start a paused schedule again from now."""
    async with connect() as client:
        schedule = await client.resume_schedule(name)
    then = f"Next: {_next_times(schedule)}." if schedule.next_times else schedule.problem
    print_json(schedule) if json else say(f"Resumed {name}. {then}")


@app.command
async def trigger(name: Name, /, *, json: Json = False) -> None:
    """Fire a schedule now, and print the id of its session."""
    async with connect() as client:
        firing = await client.trigger_schedule(name)
    if json:
        print_json(firing)
    if firing.outcome in ("skipped", "missed", "failed"):
        verb = "failed" if firing.outcome == "failed" else f"was {firing.outcome}"
        raise CommandError(f"The firing {verb}: {firing.reason}.")
    if not json:
        say(firing.session)
        if firing.outcome == "started":
            note(f"Started. Follow it with `perdure watch {firing.session}`.")
        else:
            why = firing.reason or "no daemon has got to it"
            note(f"Not started yet: {why}. See `perdure schedules show {name}`.")


@app.command
async def delete(name: Name, /, *, json: Json = False) -> None:
    """Remove a schedule and its record of firings. Its sessions stay."""
    async with connect() as client:
        await client.delete_schedule(name)
    print_json({"name": name}) if json else say(f"Deleted {name}.")


def _describe(schedule: Schedule) -> None:
    print_fields(
        {
            "name": schedule.name,
            "status": f"paused by {schedule.paused_by}" if schedule.status == "paused" else schedule.status,
            "when": f"{schedule.description} ({_timing(schedule)})"
            if schedule.cron
            else schedule.description,
            "next": _next_times(schedule),
            "agent": schedule.agent,
            "prompt": schedule.prompt,
            "session": schedule.session,
            "overlap": schedule.overlap,
            "catch up": f"{schedule.catch_up_s:,} s",
            "made by": schedule.created_by or "the config",
        }
    )
    for warning in _warnings(schedule):
        note(warning, "yellow")


def _timing(schedule: Schedule) -> str:
    return f"{schedule.cron} {schedule.timezone}" if schedule.cron else schedule.description.lower()


def _next_times(schedule: Schedule, *, brief: bool = False) -> str:
    """In the schedule's own zone. A date is left out where it is that of the time before."""
    words, last_day = [], None
    for local in map(schedule.local, schedule.next_times):
        day = "" if local.date() == last_day else "%a %-d %b " if brief else "%a %Y-%m-%d "
        words.append(
            local.strftime(day + "%H:%M" + ":%S" * bool(schedule.every_s % 60) + " %Z" * (not brief))
        )
        last_day = local.date()
    return ", ".join(words) + (f" {local:%Z}" if brief and words else "")


def _last(schedule: Schedule) -> str:
    last = schedule.last_firing
    return f"{last.outcome} {ago(last.updated_at)}" if last else "never"


def _detail(firing: Firing) -> str:
    if firing.outcome != "started":
        return firing.reason
    return f"{firing.session} ({firing.run_status})" if firing.run_status else firing.session


def _warnings(schedule: Schedule) -> list[str]:
    warnings = [schedule.problem] if schedule.problem else []
    if schedule.is_held_up:
        warnings.append(
            f"No run starts until the one in {schedule.open_session} ends. It is {schedule.open_status}."
        )
    return warnings
