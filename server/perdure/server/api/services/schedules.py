"""ScheduleService: defining schedules, steering them, and reading their record."""

import asyncio
import itertools

from pydantic import ValidationError

from perdure.kernel import RefusedError
from perdure.server.api.checks import check_id
from perdure.server.api.rpc import Call, rpc
from perdure.server.api.services.base import Service
from perdure.server.config.mistakes import explain
from perdure.server.config.schedule_table import SCHEDULES_MAX, ScheduleConfig, ScheduleName
from perdure.server.schedules import rules
from perdure.storage.commits.projection import as_column
from perdure.storage.queries import firings, schedules
from perdure.storage.queries.schedules import Schedule
from perdure.v1 import schedules_pb2 as pb
from perdure.wire import to_proto

_PAGE_SIZE_MAX = 100  # With the longest prompts, a page is under gRPC's usual limit of 4 MB.
_NEXT_TIMES = 3
_TRIGGER_WAIT_S = 10.0
_TRIGGER_POLL_S = 0.05


class _NewSchedule(ScheduleConfig):
    name: ScheduleName


class ScheduleService(Service):
    @rpc("view")
    async def list_schedules(self, request: pb.ListSchedulesRequest, call: Call) -> pb.ListSchedulesResponse:
        size = min(request.page_size or _PAGE_SIZE_MAX, _PAGE_SIZE_MAX)
        found = await schedules.list_schedules(
            self.database, call.tenant, as_column(request.page_token), size + 1
        )
        token = found[size - 1].name if len(found) > size else ""
        return pb.ListSchedulesResponse(schedules=map(_shown, found[:size]), next_page_token=token)

    @rpc("view")
    async def get_schedule(self, request: pb.GetScheduleRequest, call: Call) -> pb.GetScheduleResponse:
        return pb.GetScheduleResponse(schedule=_shown(await self._named(request.name, call)))

    @rpc("view")
    async def list_firings(self, request: pb.ListFiringsRequest, call: Call) -> pb.ListFiringsResponse:
        schedule = await self._named(request.name, call)
        limit = min(request.limit or 50, firings.FIRINGS_KEPT)
        found = await firings.list_firings(self.database, schedule.key, limit)
        return pb.ListFiringsResponse(firings=[to_proto(firing, pb.Firing) for firing in found])

    @rpc("admin")
    async def create_schedule(
        self, request: pb.CreateScheduleRequest, call: Call
    ) -> pb.CreateScheduleResponse:
        given = {it.name: value for it, value in request.ListFields() if it.name in _NewSchedule.model_fields}
        try:
            table = _NewSchedule(**given, tenant=call.tenant)
        except ValidationError as error:
            problem = str(explain(None, _NewSchedule, error)).replace("this key is", "it is")
            raise RefusedError("invalid", problem) from None
        new = rules.definition(table.name, table, self.agents.resolve(table.agent))
        self.require_agent(call, new.agent)
        if await schedules.count_others(self.database, call.tenant, new.name) >= SCHEDULES_MAX:
            raise RefusedError("limit", f"a tenant may have {SCHEDULES_MAX:,} schedules; delete one first")
        first = rules.timetable(new).next_after(await schedules.clock(self.database))
        command = call.by, as_column(call.command_id(request.command_id))
        is_stored = await schedules.create_schedule(
            self.database, new, first, *command, replace=request.replace
        )
        schedule = await self._named(new.name, call)
        if not is_stored:
            _refuse_if_configured(schedule, "change it there")
            raise RefusedError(
                "state", f"there is a schedule {new.name!r} already; replace it, or choose another name"
            )
        self.backend.scheduler.announce_change()
        return pb.CreateScheduleResponse(schedule=_shown(schedule))

    @rpc("run")
    async def pause_schedule(self, request: pb.PauseScheduleRequest, call: Call) -> pb.PauseScheduleResponse:
        await schedules.pause_schedule(
            self.database, call.tenant, check_id("schedule", request.name), call.by
        )
        return pb.PauseScheduleResponse(schedule=_shown(await self._named(request.name, call)))

    @rpc("run")
    async def resume_schedule(
        self, request: pb.ResumeScheduleRequest, call: Call
    ) -> pb.ResumeScheduleResponse:
        while (schedule := await self._named(request.name, call)).paused_by:
            first = rules.timetable(schedule).next_after(schedule.now)
            await schedules.resume_schedule(self.database, schedule, first)
        self.backend.scheduler.announce_change()
        return pb.ResumeScheduleResponse(schedule=_shown(schedule))

    @rpc("run")
    async def trigger_schedule(
        self, request: pb.TriggerScheduleRequest, call: Call
    ) -> pb.TriggerScheduleResponse:
        schedule = await self._named(request.name, call)
        status, problem = rules.standing(schedule)
        if status == "retired" or schedule.unhosted:
            raise RefusedError("state", f"the schedule {schedule.name!r} cannot fire. {problem}")
        new = rules.triggered(schedule, call.by, call.command_id(request.command_id), call.traceparent)
        await firings.add_trigger(self.database, schedule.key, new)
        self.backend.scheduler.announce_change()
        deadline = (loop := asyncio.get_running_loop()).time() + _TRIGGER_WAIT_S
        while firing := await firings.find_firing(self.database, schedule.key, new.command_id):
            if firing.outcome not in ("pending", "starting") or loop.time() > deadline:
                return pb.TriggerScheduleResponse(firing=to_proto(firing, pb.Firing))
            await asyncio.sleep(_TRIGGER_POLL_S)
        await self._named(request.name, call)  # It may have been deleted meanwhile.
        raise RefusedError(
            "limit", f"{firings.UNSETTLED_MAX} firings are waiting already, which is the limit"
        )

    @rpc("admin")
    async def delete_schedule(
        self, request: pb.DeleteScheduleRequest, call: Call
    ) -> pb.DeleteScheduleResponse:
        schedule = await self._named(request.name, call)
        await schedules.delete_schedule(self.database, schedule.key)
        left = await schedules.get_schedule(self.database, call.tenant, schedule.name)
        if left and left.key == schedule.key:
            _refuse_if_configured(left, "pause it, or take it out of the config first")
            raise RefusedError("state", "the daemons' configs changed during this call; try again")
        return pb.DeleteScheduleResponse()

    async def _named(self, name: str, call: Call) -> Schedule:
        if schedule := await schedules.get_schedule(self.database, call.tenant, check_id("schedule", name)):
            return schedule
        raise RefusedError("not_found", f"there is no schedule {name!r}; `perdure schedules` lists them")


def _refuse_if_configured(schedule: Schedule, remedy: str) -> None:
    if schedule.declared and not schedule.created_by:
        raise RefusedError(
            "state", f"the schedule {schedule.name!r} is in a running daemon's config; {remedy}"
        )


def _shown(schedule: Schedule) -> pb.Schedule:
    shown, times = to_proto(schedule, pb.Schedule), rules.timetable(schedule)
    shown.status, shown.problem = rules.standing(schedule)
    shown.description = times.describe()
    shown.open_session = schedule.watched_session if schedule.open_status else ""
    if shown.status == "active":
        shown.next_times.extend(itertools.islice(times.after(schedule.now), _NEXT_TIMES))
    return shown
