"""When a schedule fires. Times are seconds since 1970, and nothing here reads a clock."""

import functools
import importlib.resources
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

_FIELDS = ("minute", "hour", "day-of-month", "month", "day-of-week")
_RANGES = ("0 to 59", "0 to 23", "1 to 31", "1 to 12, or JAN to DEC", "0 to 7, or SUN to SAT")
_STEPS_MAX = (60, 24, 31, 12, 7)
_UNITS = (("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1))
_ANY_TIME = datetime(2000, 1, 1, tzinfo=UTC)


@dataclass(frozen=True, slots=True)
class Timetable:
    """The times that a cron line names in a time zone, or else each multiple of `every_s`."""

    cron: str = ""
    every_s: int = 0
    timezone: str = "UTC"

    def after(self, moment: float) -> Iterator[float]:
        """Each time that is later than `moment`, in order."""
        if not self.cron:
            yield from map(
                float, itertools.count((int(moment) // self.every_s + 1) * self.every_s, self.every_s)
            )
            return
        for local in _local_times(self.cron, self.local(moment)):
            # Asked during a repeated hour, cronsim begins with times from that hour's first round.
            if local.timestamp() > moment:
                yield (moment := local.timestamp())

    def next_after(self, moment: float) -> float | None:
        return next(self.after(moment), None)

    def latest(self, count: int, first: float, now: float) -> list[float]:
        """The last `count` times up to `now`, from `first` on. Its cost does not grow with the gap."""
        span_s = 1.0
        while True:
            start = max(first, now - span_s)
            times = [first] * (start == first) + list(itertools.takewhile(now.__ge__, self.after(start)))
            if start == first or len(times) >= count:
                return times[-count:]
            span_s *= 2

    def local(self, moment: float) -> datetime:
        return datetime.fromtimestamp(moment, _zone(self.timezone))

    def describe(self) -> str:
        if self.cron:
            return CronSim(self.cron, _ANY_TIME).explain()
        unit, size_s = next(each for each in _UNITS if self.every_s % each[1] == 0)
        return f"Every {unit}" if self.every_s == size_s else f"Every {self.every_s // size_s:,} {unit}s"


def checked_cron(line: str) -> str:
    """Return the line with single spaces, or raise `ValueError` with what is wrong with it."""
    fields = line.split()
    if len(fields) != len(_FIELDS):
        raise ValueError(
            f'must have five fields ({", ".join(_FIELDS)}), such as "30 7 * * 1-5". This has {len(fields)}'
        )
    for position, field in enumerate(fields):
        if not _ever_fires(" ".join(field if index == position else "*" for index in range(len(fields)))):
            raise ValueError(
                f"the {_FIELDS[position]} field cannot be {field!r}. It takes {_RANGES[position]}, "
                "in the forms *, 1,3, 1-5 and */2. A range runs upwards, so write SAT,SUN or 22-23,0-2"
            )
        # Cron would take */90 for every hour, and describe it as every 90th minute.
        if any(int(step) > _STEPS_MAX[position] for step in re.findall(r"/([0-9]+)", field)):
            raise ValueError(
                f"the {_FIELDS[position]} field cannot be {field!r}, because its count starts again after "
                f"{_STEPS_MAX[position]}. Use every_s for a longer interval"
            )
    if not _ever_fires(line := " ".join(fields)):
        raise ValueError("names a date that never comes")
    return line


@functools.cache
def zone_names() -> frozenset[str]:
    return frozenset(importlib.resources.files("tzdata").joinpath("zones").read_text("ascii").split())


@functools.cache
def _zone(name: str) -> ZoneInfo:
    """From the package and never from the machine, so that replicas of one version have the same rules."""
    with importlib.resources.files("tzdata.zoneinfo").joinpath(name).open("rb") as file:
        return ZoneInfo.from_file(file, name)


def _ever_fires(line: str) -> bool:
    try:
        times = CronSim(line, _ANY_TIME)
        return bool(times.explain() and next(times, None))
    except (CronSimError, AssertionError, TypeError, ValueError):  # It asserts on some, such as 5L/2.
        return False


def _local_times(line: str, start: datetime) -> Iterator[datetime]:
    """When the clocks change, a line that fires in every hour goes by elapsed time, and any other fires once.

    cronsim goes by elapsed time if the minute or the hour starts with a star, so `0 */2 * * *` would lose
    02:00 in spring and run it twice in autumn. It is given a spelling of the line that it treats as we want.
    """
    minute, hour, days = line.split(maxsplit=2)
    if len((parsed := CronSim(line, start)).hours) < 24:
        return CronSim(" ".join([re.sub(r"^\*", "0-59", minute), re.sub(r"^\*", "0-23", hour), days]), start)
    # With only one minute to stop at, it would jump over a change of half an hour.
    times = CronSim(f"{minute},0,30 * {days}", start)
    return (time for time in times if time.minute in parsed.minutes)
