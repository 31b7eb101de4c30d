"""Pass rates, their plot against cost, and how they moved since an earlier run."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, get_args

from perdure.web.eval_viewer.records import Result, Verdict

VERDICTS: tuple[Verdict, ...] = get_args(Verdict)  # The worst first.

_TICKS = 4


@dataclass(frozen=True)
class Group:
    """Some attempts, by their place in the run. Rates and means leave out those that were skipped."""

    attempts: dict[int, Result]

    @property
    def first(self) -> Result:
        return next(iter(self.attempts.values()))

    @property
    def worst(self) -> tuple[int, Result]:
        return min(self.attempts.items(), key=lambda item: VERDICTS.index(item[1].verdict))

    @property
    def counts(self) -> Counter[Verdict]:
        return Counter(result.verdict for result in self.attempts.values())

    @property
    def tried(self) -> list[Result]:
        return [result for result in self.attempts.values() if result.verdict != "skipped"]

    @property
    def passed(self) -> int:
        """A soft miss counts as a pass, unless the run was strict."""
        return sum(result.outcome in ("passed", "scored") for result in self.attempts.values())

    @property
    def rate(self) -> float | None:
        return self.passed / len(self.tried) if self.tried else None

    @property
    def tries(self) -> Counter[str]:
        """How often each eval was tried. Two runs' totals can be compared only if this is the same."""
        return Counter(result.id for result in self.tried)

    def mean(self, field: str) -> float | None:
        values = [getattr(result, field) for result in self.tried]
        return fmean(value or 0 for value in values) if any(value is not None for value in values) else None

    def total(self, field: str) -> float | None:
        values = [getattr(result, field) for result in self.attempts.values()]
        return sum(filter(None, values)) if any(value is not None for value in values) else None

    def cells(self) -> list["Group"]:
        """One group for each eval on each agent and model."""
        return list(self._split(_cell_key).values())

    def contenders(self) -> list["Group"]:
        """One group for each agent and model, the best first."""
        groups = [it for it in self._split(lambda it: (it.agent, it.model)).values() if it.tried]
        return sorted(groups, key=lambda group: (-(group.rate or 0), group.mean("cost_usd") or 0))

    def _split(self, key: Callable[[Result], Hashable]) -> dict[Hashable, "Group"]:
        groups: dict[Hashable, Group] = {}
        for index, result in self.attempts.items():
            groups.setdefault(key(result), Group({})).attempts[index] = result
        return groups


def group_of(results: Iterable[Result]) -> Group:
    return Group(dict(enumerate(results)))


def _cell_key(result: Result) -> Hashable:
    return result.id, result.agent, result.model


@dataclass(frozen=True)
class Change:
    kind: Literal["worse", "better", "changed", "new"]
    before: Group | None
    now: Group


def changes(before: Group, now: Group) -> tuple[list[Change], list[str]]:
    """What moved, the bad news first, and the evals that were not run this time."""
    earlier = {_cell_key(cell.first): cell for cell in before.cells()}
    alone = _tried_one_way(before)
    found = []
    for cell in now.cells():
        old = earlier.get(_cell_key(cell.first))
        if old is None and cell.first.id in alone:  # The same eval, on another agent or model.
            old = alone[cell.first.id]
        if old is None:
            found.append(Change("new", None, cell))
        elif old.rate is None or cell.rate is None:
            found += [Change("changed", old, cell)] * (old.rate != cell.rate)
        elif _standing(old) != _standing(cell):
            found.append(Change("worse" if _standing(cell) < _standing(old) else "better", old, cell))
    ids = {result.id for result in now.attempts.values()}
    gone = dict.fromkeys(result.id for result in before.attempts.values() if result.id not in ids)
    return sorted(found, key=lambda it: ("worse", "better", "changed", "new").index(it.kind)), list(gone)


def _tried_one_way(run: Group) -> dict[str, Group]:
    cells = run.cells()
    ways = Counter(cell.first.id for cell in cells)
    return {cell.first.id: cell for cell in cells if ways[cell.first.id] == 1}


def _standing(cell: Group) -> tuple[float, float]:
    return cell.rate or 0, cell.counts["passed"] / len(cell.tried)


@dataclass(frozen=True)
class Plot:
    """Pass rate against `measure`. A tick is a value and its place; places are percent from the top left."""

    measure: Literal["cost_usd", "tokens"]
    ticks: list[tuple[float, float]]
    points: list[tuple[Group, float, float]]


def plot(contenders: Sequence[Group]) -> Plot:
    """Tokens stand in for cost unless every contender has a price."""
    priced = all(group.mean("cost_usd") is not None for group in contenders)
    measure: Literal["cost_usd", "tokens"] = "cost_usd" if priced else "tokens"
    values = [group.mean(measure) or 0 for group in contenders]
    step = _round_up(max(*values, 0.0004 if priced else _TICKS) / _TICKS)
    return Plot(
        measure,
        [(step * tick, 100 * tick / _TICKS) for tick in range(_TICKS + 1)],
        [
            (group, round(100 * value / (step * _TICKS), 2), round(100 - 100 * (group.rate or 0), 2))
            for group, value in zip(contenders, values, strict=True)
        ],
    )


def _round_up(value: float) -> float:
    unit: float = 10 ** math.floor(math.log10(value))
    return next((unit * digit for digit in (1, 2, 3, 5) if unit * digit >= value), unit * 10)
