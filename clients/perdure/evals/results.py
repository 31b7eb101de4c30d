"""One attempt at an eval, its outcome, and pass rates over many."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, Self, TypeAlias

from perdure.evals.logs import SessionLog
from perdure.evals.noise import Tally
from perdure.kernel import ToolSpec

Verdict: TypeAlias = Literal["passed", "failed", "scored", "skipped", "errored"]
VERDICTS: tuple[Verdict, ...] = ("passed", "failed", "scored", "skipped", "errored")
INTERRUPTED = "interrupted"
NOT_JUDGED = "the judge was not asked"


@dataclass(slots=True)
class Assertion:
    """One check, scored from 0 to 1. With no threshold a gate needs more than 0, and a soft one passes."""

    name: str
    score: float
    detail: str = ""
    severity: Literal["gate", "soft"] = "gate"
    threshold: float | None = None
    line: int = 0  # In the eval's file.

    @property
    def is_judged(self) -> bool:
        """False until its judge has answered. Until then it has neither passed nor missed."""
        return self.detail != NOT_JUDGED

    @property
    def passed(self) -> bool:
        if not self.is_judged:
            return False
        if self.threshold is not None:
            return self.score >= self.threshold
        return self.severity == "soft" or self.score > 0

    def at_least(self, threshold: float) -> Self:
        """Make it soft: a lower score makes the eval `scored`, which fails only under `--strict`."""
        self.severity, self.threshold = "soft", _checked(threshold)
        return self

    def gate(self, threshold: float | None = None) -> Self:
        """Make it a gate: a miss fails the eval."""
        self.severity = "gate"
        if threshold is not None:
            self.threshold = _checked(threshold)
        return self


@dataclass(slots=True)
class Attempt:
    """One run of one eval on one agent and model. `number` counts from 0.

    `duration_s` leaves out `startup_s`, in which the daemon got the session and its model ready.
    """

    id: str
    agent: str
    model: str
    log: SessionLog = field(default_factory=SessionLog)
    number: int = 0
    started_at: float = 0.0
    duration_s: float = 0.0
    assertions: list[Assertion] = field(default_factory=list)
    error: str = ""
    skip_reason: str = ""
    description: str = ""
    experiment: str = ""
    has_workspace: bool = False
    test_output: str | None = None
    file: str = ""
    source: str = ""
    tools: Sequence[ToolSpec] = ()  # Those of all the daemon's agents.
    sent_at: dict[int, int] = field(default_factory=dict)  # The line that sent each input, by its `seq`.
    startup_s: float = 0.0
    row: dict[str, Any] | None = None
    row_key: str = ""
    recorded_at: float | None = None  # Set for a session that no eval ran.

    @property
    def ended_at(self) -> float:
        return self.started_at + self.startup_s + self.duration_s

    @property
    def missed(self) -> list[Assertion]:
        return [assertion for assertion in self.assertions if assertion.is_judged and not assertion.passed]

    @property
    def verdict(self) -> Verdict:
        if self.error:
            return "errored"
        if any(assertion.severity == "gate" for assertion in self.missed):
            return "failed"
        return "skipped" if self.skip_reason else "scored" if self.missed else "passed"

    def fails(self, *, strict: bool) -> bool:
        """Whether this attempt fails the build."""
        return self.verdict in ("failed", "errored") or (strict and self.verdict == "scored")


@dataclass(frozen=True, slots=True)
class Cell:
    """The `k` attempts of one eval on one agent and model. The cost leaves out `unpriced` models."""

    eval_id: str
    agent: str
    model: str
    k: int
    passed: int
    mean_duration_s: float
    mean_tokens: float
    mean_cost_usd: float | None
    unpriced: bool

    @property
    def tally(self) -> Tally:
        return Tally(self.passed, self.k)


def cells(attempts: Sequence[Attempt], *, strict: bool = False) -> list[Cell]:
    """Pass rates and means, leaving out skipped attempts."""
    groups: dict[tuple[str, str, str], list[Attempt]] = {}
    for attempt in attempts:
        if attempt.verdict != "skipped":
            groups.setdefault((attempt.id, attempt.agent, attempt.model), []).append(attempt)
    found = []
    for key, group in groups.items():
        usages = [attempt.log.usage for attempt in group]
        priced = any(usage.cost_usd is not None for usage in usages)
        found.append(
            Cell(
                *key,
                k=len(group),
                passed=sum(not attempt.fails(strict=strict) for attempt in group),
                mean_duration_s=fmean(attempt.duration_s for attempt in group),
                mean_tokens=fmean(usage.total_tokens for usage in usages),
                mean_cost_usd=fmean(usage.cost_usd or 0.0 for usage in usages) if priced else None,
                unpriced=any(attempt.log.unpriced_models for attempt in group),
            )
        )
    return found


def repeats(attempts: Sequence[Attempt]) -> bool:
    """Whether any eval was tried more than once, which is when pass rates say something."""
    return len({attempt.id for attempt in attempts}) < len(attempts)


def _checked(threshold: float) -> float:
    if not 0 <= threshold <= 1:
        raise ValueError(f"a threshold is a score from 0 to 1, not {threshold!r}")
    return float(threshold)
