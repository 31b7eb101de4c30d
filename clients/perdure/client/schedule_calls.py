"""The client's calls for schedules, and what they return. `schedules.proto` describes each field."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypeAlias
from zoneinfo import ZoneInfo

from perdure.client.connection import Connection, build, command_id_or_new
from perdure.v1 import schedules_pb2 as pb
from perdure.wire import from_proto

Overlap: TypeAlias = Literal["skip", "queue", "replace", "allow"]


@dataclass(frozen=True, slots=True)
class Firing:
    """What became of one of a schedule's times, or of a trigger."""

    number: int
    nominal_time: float
    outcome: Literal["pending", "queued", "starting", "started", "skipped", "missed", "failed"]
    reason: str
    session: str
    triggered_by: str
    updated_at: float
    run_status: str


@dataclass(frozen=True, slots=True)
class Schedule:
    """A prompt that an agent is sent at set times. `created_by` is empty if it comes from the config."""

    name: str
    agent: str
    prompt: str
    cron: str
    every_s: int
    timezone: str
    overlap: Overlap
    catch_up_s: int
    session: str
    description: str
    created_by: str
    status: Literal["active", "paused", "stuck", "retired"]
    paused_by: str
    problem: str
    next_times: tuple[float, ...]
    last_firing: Firing | None
    open_session: str
    open_status: str

    @property
    def is_held_up(self) -> bool:
        """Whether an open run has kept its last firing from starting, and still would."""
        is_kept_back = self.last_firing is not None and self.last_firing.outcome in ("skipped", "queued")
        return is_kept_back and bool(self.open_session) and self.overlap != "allow"

    def local(self, time: float) -> datetime:
        """One of its times, in its own time zone."""
        return datetime.fromtimestamp(time, ZoneInfo(self.timezone))


class ScheduleCalls:
    _connection: Connection

    async def create_schedule(
        self,
        name: str,
        prompt: str,
        *,
        cron: str = "",
        every_s: int | None = None,
        timezone: str = "UTC",
        agent: str = "",
        overlap: Overlap = "skip",
        catch_up_s: int | None = None,
        session: str = "",
        replace: bool = False,
        command_id: str | None = None,
    ) -> Schedule:
        """Send an agent `prompt` at the times of `cron`, or every `every_s` seconds, from now on.

        With `replace`, a schedule that has the name is changed, and keeps its firings and its pause.
        """
        request = build(
            pb.CreateScheduleRequest,
            name=name,
            prompt=prompt,
            cron=cron,
            every_s=every_s,
            timezone=timezone,
            agent=agent,
            overlap=overlap,
            catch_up_s=catch_up_s,
            session=session,
            replace=replace,
            command_id=command_id_or_new(command_id),
        )
        response = await self._connection.call(lambda to: to.schedules.CreateSchedule, request)
        return from_proto(response.schedule, Schedule)

    async def schedules(self) -> list[Schedule]:
        """The tenant's schedules, by name."""
        request, found = pb.ListSchedulesRequest(), list[Schedule]()
        while True:
            page = await self._connection.call(lambda to: to.schedules.ListSchedules, request)
            found += [from_proto(schedule, Schedule) for schedule in page.schedules]
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    async def schedule(self, name: str) -> Schedule:
        """One schedule, with its next three times."""
        request = build(pb.GetScheduleRequest, name=name)
        response = await self._connection.call(lambda to: to.schedules.GetSchedule, request)
        return from_proto(response.schedule, Schedule)

    async def firings(self, name: str, *, limit: int = 50) -> list[Firing]:
        """A schedule's firings, newest first. The last 1,000 are kept."""
        request = build(pb.ListFiringsRequest, name=name, limit=limit)
        response = await self._connection.call(lambda to: to.schedules.ListFirings, request)
        return [from_proto(firing, Firing) for firing in response.firings]

    async def pause_schedule(self, name: str) -> Schedule:
        """Stop a schedule from firing by the clock. Its open runs carry on."""
        request = build(pb.PauseScheduleRequest, name=name)
        response = await self._connection.call(lambda to: to.schedules.PauseSchedule, request)
        return from_proto(response.schedule, Schedule)

    async def resume_schedule(self, name: str) -> Schedule:
        """Start a paused schedule again from now."""
        request = build(pb.ResumeScheduleRequest, name=name)
        response = await self._connection.call(lambda to: to.schedules.ResumeSchedule, request)
        return from_proto(response.schedule, Schedule)

    async def trigger_schedule(self, name: str, *, command_id: str | None = None) -> Firing:
        """Fire a schedule now. Its rule for overlaps applies, so look at the firing's `outcome`."""
        request = build(pb.TriggerScheduleRequest, name=name, command_id=command_id_or_new(command_id))
        response = await self._connection.call(lambda to: to.schedules.TriggerSchedule, request)
        return from_proto(response.firing, Firing)

    async def delete_schedule(self, name: str) -> None:
        """Remove a schedule and its record of firings. Its sessions stay."""
        request = build(pb.DeleteScheduleRequest, name=name)
        await self._connection.call(lambda to: to.schedules.DeleteSchedule, request, repeatable=False)
