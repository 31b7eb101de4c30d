"""A schedule's definition, which the config and the API check alike."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from perdure.server.config.mistakes import did_you_mean
from perdure.server.config.timetable import checked_cron, zone_names
from perdure.server.config.values import Id, Table

SCHEDULES_MAX = 1000
PROMPT_BYTES_MAX = 32_000
_TEN_YEARS_S = 3650 * 86_400


def _schedule_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):  # It goes into session ids.
        raise ValueError("a name has 1 to 64 letters, digits, _ and -, and starts with a letter or digit")
    return name


def _prompt(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError("must be text that is not empty and has no NUL")
    if (size := len(text.encode())) > PROMPT_BYTES_MAX:
        raise ValueError(f"has {size:,} bytes, over the limit of {PROMPT_BYTES_MAX:,}")
    return text


def _timezone(name: str) -> str:
    if name not in zone_names():
        by_city = [
            zone for zone in zone_names() if zone.lower().endswith("/" + name.lower().replace(" ", "_"))
        ]
        hint = f" Did you mean {min(by_city)!r}?" if by_city else did_you_mean(name, zone_names())
        raise ValueError(f'{name[:64]!r} is not an IANA time zone, such as "Europe/Oslo" or "UTC".{hint}')
    return name


ScheduleName = Annotated[str, AfterValidator(_schedule_name)]


class ScheduleConfig(Table):
    """`[schedules.NAME]`."""

    agent: str = ""
    prompt: Annotated[str, AfterValidator(_prompt)]
    cron: Annotated[str, Field(max_length=128), AfterValidator(checked_cron)] | None = None
    every_s: Annotated[int, Field(gt=0, le=_TEN_YEARS_S)] | None = None
    timezone: Annotated[str, AfterValidator(_timezone)] = "UTC"
    overlap: Literal["skip", "queue", "replace", "allow"] = "skip"
    catch_up_s: Annotated[int, Field(ge=0, le=_TEN_YEARS_S)] = 3600
    session: Id | None = None
    tenant: Id = "default"

    @model_validator(mode="after")
    def _has_one_timing(self) -> Self:
        if (self.cron is None) == (self.every_s is None):
            raise ValueError("give either cron or every_s" + (", and not both" if self.cron else ""))
        return self
