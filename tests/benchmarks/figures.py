"""What a row reports. A figure is the median of its samples, and their range is its spread."""

import operator
from dataclasses import dataclass
from statistics import median

_HOLDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass
class Figure:
    """A measure of perdure. `target` is a bound and its limit, as in ("at most", 1.2)."""

    name: str
    samples: list[float]
    unit: str = ""
    target: tuple[str, float] | None = None

    @property
    def met(self):
        return self.target is None or _HOLDS[self.target[0]](median(self.samples), self.target[1])

    @property
    def halves(self):
        """The medians of the earlier and the later rounds, which show how well the median repeats."""
        middle = len(self.samples) // 2
        return (median(self.samples[:middle]), median(self.samples[middle:])) if middle else ()


@dataclass
class Comparison:
    """One measure of several contenders. One with fewer samples ran in evenly spaced rounds."""

    name: str
    unit: str
    samples: dict[str, list[float]]
    best: str = "lowest"

    def best_of(self, names):
        return (min if self.best == "lowest" else max)(names, key=lambda name: median(self.samples[name]))

    def ratio(self, name, contender, peers, target=None):
        """The contender over the best of the peers, round by round. Nothing if no peer ran."""
        if not (present := [peer for peer in peers if peer in self.samples]):
            return []
        best = self.best_of(present)
        both = self.samples[contender], self.samples[best]
        shared = min(map(len, both))
        ratios = [
            ours / theirs
            for ours, theirs in zip(*(each[:: len(each) // shared] for each in both), strict=True)
        ]
        return [Figure(name, ratios, f"× {best}", target)]


def p99(values):
    return sorted(values)[int(len(values) * 0.99)]
