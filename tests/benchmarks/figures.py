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


@dataclass
class Comparison:
    """One measure of several contenders. Their samples pair up: each index is one interleaved round."""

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
        ratios = [
            ours / theirs for ours, theirs in zip(self.samples[contender], self.samples[best], strict=True)
        ]
        return [Figure(name, ratios, f"× {best}", target)]


def p99(values):
    return sorted(values)[int(len(values) * 0.99)]
