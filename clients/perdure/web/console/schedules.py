"""The list of schedules, one schedule with its firings, the page that makes one, and their forms."""

from collections.abc import Iterable, Mapping
from typing import cast

from perdure.client import Client, Overlap
from perdure.web.console.live import LivePage, Part, PolledPage
from perdure.web.forms import number
from perdure.web.rendering import url

FIRINGS_STEP, FIRINGS_MAX = 50, 1000

_PARTS = "console/schedule_parts.html"
_SCHEDULES_PER_S = 100  # A longer list is read less often.


class SchedulesPage(PolledPage):
    template = "console/schedules.html"

    async def load(self) -> None:
        self._schedules = await self.client.schedules()
        self.poll_interval_s = 1 + len(self._schedules) // _SCHEDULES_PER_S

    def regions(self) -> Mapping[str, Iterable[Part]]:
        cards = [self.part(f"schedule-{it.name}", _PARTS, "card", it, self.person) for it in self._schedules]
        return {"schedules": cards or [self.part("no-schedules", _PARTS, "no_schedules", self.person)]}


class SchedulePage(PolledPage):
    template = "console/schedule.html"

    async def load(self) -> None:
        self.name = self.request.path_params["name"]
        self._limit = min(
            number(self.request.query_params.get("show", ""), "show") or FIRINGS_STEP, FIRINGS_MAX
        )
        self._schedule = await self.client.schedule(self.name)
        self._firings = await self.client.firings(self.name, limit=self._limit)

    def regions(self) -> Mapping[str, Iterable[Part]]:
        more = FIRINGS_MAX if len(self._firings) == self._limit < FIRINGS_MAX else 0
        return {
            "schedule": [self.part("schedule-card", _PARTS, "card", self._schedule, self.person, True)],
            "firings": [
                self.part("firing-table", _PARTS, "firing_table", self._schedule, self._firings, more)
            ],
        }


class NewSchedulePage(LivePage):
    template = "console/new_schedule.html"

    async def load(self) -> None:
        self.catalog = await self.client.catalog()


async def create_schedule(client: Client, form: Mapping[str, str]) -> str:
    numbers = {name: number(text, name) for name in ("every_s", "catch_up_s") if (text := form[name].strip())}
    schedule = await client.create_schedule(
        form["name"].strip(),
        form["prompt"],
        cron=form["cron"].strip(),
        every_s=numbers.get("every_s"),
        timezone=form["timezone"].strip(),
        agent=form["agent"],
        overlap=cast(Overlap, form["overlap"]),
        catch_up_s=numbers.get("catch_up_s"),
        session=form["shared_session"].strip(),
        command_id=form["command_id"],
    )
    return url("schedules", schedule.name)


async def pause_schedule(client: Client, form: Mapping[str, str]) -> None:
    await client.pause_schedule(form["name"])


async def resume_schedule(client: Client, form: Mapping[str, str]) -> None:
    await client.resume_schedule(form["name"])


async def trigger_schedule(client: Client, form: Mapping[str, str]) -> str:
    """It goes to the run, or else to the record, which says why there is none."""
    firing = await client.trigger_schedule(form["name"], command_id=form["command_id"])
    return url("sessions", firing.session) if firing.outcome == "started" else url("schedules", form["name"])


async def delete_schedule(client: Client, form: Mapping[str, str]) -> str:
    await client.delete_schedule(form["name"])
    return url("schedules")


SCHEDULE_ACTIONS = create_schedule, pause_schedule, resume_schedule, trigger_schedule, delete_schedule
