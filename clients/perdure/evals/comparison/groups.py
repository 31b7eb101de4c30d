"""A run's attempts in groups, with their pass rates, means and totals."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import get_args

from perdure.evals.comparison.records import Result, Verdict
from perdure.evals.noise import Tally

VERDICTS: tuple[Verdict, ...] = get_args(Verdict)  # The worst first.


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
    def best(self) -> tuple[int, Result]:
        tried = {index: it for index, it in self.attempts.items() if it.verdict != "skipped"} or self.attempts
        return max(tried.items(), key=lambda item: VERDICTS.index(item[1].verdict))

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
    def tally(self) -> Tally:
        return Tally(self.passed, len(self.tried))

    @property
    def model_id(self) -> str | None:
        """The model itself, whatever name the config gave it."""
        return next((it.model_id for it in self.attempts.values() if it.model_id), None)

    @property
    def unpriced(self) -> list[str]:
        return list(dict.fromkeys(model for it in self.attempts.values() for model in it.unpriced))

    @property
    def usage_incomplete(self) -> bool:
        return any(result.usage_incomplete for result in self.attempts.values())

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
