"""Pass rates against cost, with a marker for each agent and model that covers no other."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from perdure.evals.comparison.groups import Group

_Place: TypeAlias = tuple[float, float]  # Percent from the top left.

_TICKS = 4
_MARKER = (11.0, 13.0)  # The room that one takes on the narrowest page.


@dataclass(frozen=True)
class Point:
    """The figures are `at` one place. Its `marker` is there too, unless that would cover another."""

    group: Group
    at: _Place
    marker: _Place


@dataclass(frozen=True)
class Plot:
    """Pass rate against `measure`. A tick is a value and its place."""

    measure: Literal["cost_usd", "tokens"]
    ticks: list[tuple[float, float]]
    points: list[Point]


def plot(contenders: Sequence[Group]) -> Plot:
    """Tokens stand in for cost unless every contender has a price."""
    priced = all(group.mean("cost_usd") is not None and not group.unpriced for group in contenders)
    measure: Literal["cost_usd", "tokens"] = "cost_usd" if priced else "tokens"
    values = [group.mean(measure) or 0 for group in contenders]
    step = _round_up(max(*values, 0.0004 if priced else _TICKS) / _TICKS)
    points: list[Point] = []
    for group, value in zip(contenders, values, strict=True):
        at = round(100 * value / (step * _TICKS), 2), round(100 - 100 * (group.rate or 0), 2)
        points.append(Point(group, at, _free_place(at, [point.marker for point in points])))
    return Plot(measure, [(step * tick, 100 * tick / _TICKS) for tick in range(_TICKS + 1)], points)


def _free_place(at: _Place, taken: Sequence[_Place]) -> _Place:
    (x, y), (width, height) = at, _MARKER
    steps = sorted(itertools.product(range(-9, 10), repeat=2), key=lambda step: math.hypot(*step))
    near = ((round(x + across * width, 2), round(y + down * height, 2)) for across, down in steps)
    return next(
        (
            (left, top)
            for left, top in near
            if 0 <= left <= 100
            and 0 <= top <= 100
            and all(
                abs(left - other[0]) > width - 0.1 or abs(top - other[1]) > height - 0.1 for other in taken
            )
        ),
        at,
    )


def _round_up(value: float) -> float:
    unit: float = 10 ** math.floor(math.log10(value))
    return next((unit * digit for digit in (1, 2, 3, 5) if unit * digit >= value), unit * 10)
