"""The page of usage: a chart by day, and a table by one thing."""

import contextlib
import math
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

from starlette.exceptions import HTTPException

from perdure.client import UsageRow
from perdure.web.console.live import StillPage

_DAYS = 30
_DAYS_MAX = 366
_ROWS = 100


@dataclass(frozen=True, slots=True)
class Bar:
    """A day's place in the chart, in percent of its width and height."""

    row: UsageRow
    left: float
    width: float
    height: float
    is_partial: bool  # Some of what it stands for is not known.


class UsagePage(StillPage):
    template = "console/usage.html"

    async def read(self) -> None:
        query = self.request.query_params
        self.until = _day(query.get("until", "")) or datetime.now(UTC).date()
        self.since = _day(query.get("since", "")) or self.until - timedelta(_DAYS - 1)
        if (days := (self.until - self.since).days + 1) > _DAYS_MAX:
            raise HTTPException(400, f"This page shows up to {_DAYS_MAX} days. `perdure usage` has no limit.")
        self.by, self.label = query.get("by") or "agent", query.get("label", "").strip()
        if self.by == "label" and not self.label:
            raise HTTPException(400, "Give the key of the label to add up by.")
        by = f"label:{self.label}" if self.by == "label" else self.by
        self.daily = await self.client.usage(since=self.since, until=self.until)
        self.report = await self.client.usage(
            by, since=self.since, until=self.until, limit=_DAYS_MAX if by == "day" else _ROWS
        )
        chart = query.get("chart") or ("cost" if self.daily.total.cost_usd else "tokens")
        self.shows_cost = chart == "cost"
        self.top = _round_up(max(map(self._size, self.daily.rows), default=0))
        self.bars = [self._bar(row, 100 / days) for row in self.daily.rows]

    def _size(self, row: UsageRow) -> float:
        return (row.cost_usd or 0.0) if self.shows_cost else row.total_tokens

    def _bar(self, row: UsageRow, slot: float) -> Bar:
        left = (date.fromisoformat(row.key) - self.since).days * slot
        height = max(100 * size / self.top, 1) if (size := self._size(row)) else 0
        is_partial = bool(row.unmetered_calls or (self.shows_cost and row.unpriced_calls))
        return Bar(row, round(left + slot * 0.12, 3), round(slot * 0.76, 3), round(height, 3), is_partial)


def _round_up(size: float) -> float:
    """The top of the chart: a round number, whose half is round too."""
    unit = 10.0 ** math.floor(math.log10(size)) if size else 1.0
    return next(step * unit for step in (1, 2, 4, 6, 8, 10, 20) if step * unit >= size)


def _day(text: str) -> date | None:
    if not text:
        return None
    with contextlib.suppress(ValueError):
        if (day := date.fromisoformat(text)).year >= 1970:
            return day
    raise HTTPException(400, "A date is written as 2026-01-31.")
