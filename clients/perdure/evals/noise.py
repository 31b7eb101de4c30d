"""How much a pass rate can be trusted, and whether two of them differ by more than chance."""

import math
from collections.abc import Iterable
from statistics import NormalDist
from typing import NamedTuple

_SIGNIFICANCE = 0.05
_Z = NormalDist().inv_cdf(1 - _SIGNIFICANCE / 2)


class Tally(NamedTuple):
    """`passed` of `tried` attempts, of which there is at least one."""

    passed: int
    tried: int

    @property
    def rate(self) -> float:
        return self.passed / self.tried

    @property
    def is_flaky(self) -> bool:
        return 0 < self.passed < self.tried

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval."""
        middle = self.passed + _Z**2 / 2
        spread = _Z * math.sqrt(self.passed * (1 - self.rate) + _Z**2 / 4)
        low, high = ((middle + side * spread) / (self.tried + _Z**2) for side in (-1, 1))
        return low if self.passed else 0.0, high if self.passed < self.tried else 1.0


def is_noise(before: Tally, now: Tally) -> bool:
    """Whether chance explains a move of one eval's rate, by Fisher's exact test, one-sided.

    A move between always and never is real however few the attempts: nothing shows the eval to be flaky.
    """
    if abs(before.rate - now.rate) == 1:
        return False
    low, high = sorted((before, now), key=lambda tally: tally.rate)
    passed, tried = low.passed + high.passed, low.tried + high.tried
    chance = sum(
        math.exp(_log_ways(low.tried, n) + _log_ways(high.tried, passed - n) - _log_ways(tried, passed))
        for n in range(max(passed - high.tried, 0), low.passed + 1)
    )
    return round(chance, 9) > _SIGNIFICANCE


def is_noise_overall(pairs: Iterable[tuple[Tally, Tally]]) -> bool:
    """The same for many evals together, by the Cochran-Mantel-Haenszel test."""
    surplus = variance = 0.0
    for before, now in pairs:
        passed, tried = before.passed + now.passed, before.tried + now.tried
        surplus += now.passed - now.tried * passed / tried
        variance += before.tried * now.tried * passed * (tried - passed) / (tried**2 * (tried - 1))
    return not variance or NormalDist().cdf((0.5 - abs(surplus)) / math.sqrt(variance)) > _SIGNIFICANCE


def _log_ways(items: int, chosen: int) -> float:
    return math.lgamma(items + 1) - math.lgamma(chosen + 1) - math.lgamma(items - chosen + 1)
