"""What changed since a baseline: each eval against its own earlier result, on the same agent and model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from perdure.evals.comparison.files import Run, locate, read_run
from perdure.evals.comparison.groups import Group, group_of
from perdure.evals.errors import EvalError
from perdure.evals.noise import Tally, is_noise, is_noise_overall

Kind: TypeAlias = Literal["worse", "not run", "better", "within noise", "changed", "new", "same"]

LOOK_BACK_RUNS = 1000


@dataclass(frozen=True)
class Change:
    """One eval on one agent and model: its attempts `now`, and those `before`, which are in the run `since`.

    `newly_missed` names the assertions that held then and miss now, if that is all that got worse.
    """

    kind: Kind
    now: Group
    before: Group | None = None
    since: str = ""
    newly_missed: Sequence[str] = ()

    @property
    def id(self) -> str:
        return self.now.first.id

    @property
    def moved_from(self) -> str:
        """The agent and model of the earlier attempts, if they were others."""
        if self.before is None or _likeness(self.before, self.now) >= _SAME_MODEL:
            return ""
        return f"{self.before.first.agent}/{self.before.model_id or self.before.first.model or 'default'}"


@dataclass(frozen=True)
class Comparison:
    """`changes` has every eval of the run, the bad news first. Both sides are held to the run's strictness.

    `gone` has the evals of the baseline's newest run that this run lacks. `problems` says what was not read.
    """

    changes: Sequence[Change]
    strict: bool
    gone: Sequence[str] = ()
    problems: Sequence[str] = ()
    unfinished: int = 0  # Attempts that an interrupt cut short or kept from starting.

    @property
    def compared(self) -> list[Change]:
        """The evals that both sides tried."""
        return [it for it in self.changes if it.before and it.now.tried]

    @property
    def regressions(self) -> list[Change]:
        """What got worse, but for soft misses unless the run was strict."""
        worse = [it for it in self.changes if it.kind == "worse"]
        return [it for it in worse if self.tally(it.now).rate < 1]

    @property
    def rates(self) -> tuple[float, float]:
        """The pass rate before and now over `compared`, each eval weighted alike on both sides."""
        pairs = self._pairs()
        tried = sum(now.tried for _, now in pairs) or 1
        then = sum(before.rate * now.tried for before, now in pairs)
        return round(then / tried, 9), round(sum(now.passed for _, now in pairs) / tried, 9)

    @property
    def is_within_noise(self) -> bool:
        """Whether there were repeats, and chance explains every move and their sum."""
        kinds = {change.kind for change in self.compared}
        return "within noise" in kinds and not kinds & {"worse", "better"} and is_noise_overall(self._pairs())

    @property
    def fell_overall(self) -> bool:
        """Many falls that are each within noise can add up to one that is not."""
        return self.rates[1] < self.rates[0] and not is_noise_overall(self._pairs())

    @property
    def regressed(self) -> bool:
        return bool(self.regressions) or self.fell_overall

    @property
    def passed(self) -> bool:
        """Whether nothing regressed, in a comparison that is whole enough to show it."""
        return bool(self.compared) and not (self.regressed or self.problems or self.unfinished)

    def tally(self, cell: Group) -> Tally:
        return _tally(cell, self.strict)

    def _pairs(self) -> list[tuple[Tally, Tally]]:
        return [(self.tally(it.before), self.tally(it.now)) for it in self.compared if it.before]


def compare_runs(run: Path | str, baseline: Path | str) -> Comparison:
    """Compare a run's folder with `baseline`: another run's folder, or a folder of runs.

    In a folder of runs, each eval is compared with its last result before this run.
    """
    root, names = locate(Path(run))
    base, earlier = locate(Path(baseline))
    if base.resolve() == root.resolve() and names[0] in earlier:
        earlier = earlier[earlier.index(names[0]) + 1 :]
    return compare(read_run(root, names[0]), base, earlier, picked=True)


def compare(run: Run, root: Path, earlier: Sequence[str], *, picked: bool) -> Comparison:
    """Compare `run` with the runs `earlier` under `root`, newest first.

    If someone `picked` them, an eval that they have only on another agent or model is compared with that,
    since such a switch is a change like any other.
    """
    cells = group_of(run.summary.results).cells()
    search = _Search([cell for cell in cells if picked or not cell.first.recorded])
    problems: list[str] = []
    gone: list[str] | None = None
    for name in earlier[:LOOK_BACK_RUNS]:
        try:
            old = group_of(read_run(root, name).summary.results).cells()
        except EvalError as error:
            problems.append(str(error))
            continue
        old = [cell for cell in old if cell.tried and (picked or not cell.first.recorded)]
        if search.look_in(name, old) and gone is None:
            cases = set(map(_case, cells))
            gone = list(dict.fromkeys(cell.first.id for cell in old if _case(cell) not in cases))
        if search.is_done:
            break
    else:
        if len(earlier) > LOOK_BACK_RUNS:
            problems.append(f"Only the last {LOOK_BACK_RUNS:,} runs were searched for earlier results.")
    strict = run.summary.is_strict
    changes = [_change(cell, strict, *found) for cell, found in search.results(any_model=picked)]
    changes.sort(key=lambda change: get_args(Kind).index(change.kind))
    return Comparison(changes, strict, gone or (), problems, run.summary.unfinished)


_OTHER_AGENT, _OTHER_MODEL, _SAME_NAME, _SAME_MODEL, _SAME_MODEL_BY_ID, _SAME = range(6)


def _likeness(old: Group, new: Group) -> int:
    """A config can give a model several names, with other settings, and can point a name elsewhere."""
    if old.first.agent != new.first.agent:
        return _OTHER_AGENT
    old_id, new_id = old.model_id or old.first.model, new.model_id or new.first.model
    if old.first.model == new.first.model:
        return _SAME if old_id == new_id or not (old.model_id and new.model_id) else _SAME_NAME
    if old_id != new_id:
        return _OTHER_MODEL
    return _SAME_MODEL_BY_ID if new_id in (old.first.model, new.first.model) else _SAME_MODEL


def _case(cell: Group) -> str:
    return cell.first.row_key or cell.first.id


@dataclass
class _Search:
    """For each of `cells`, the most similar earlier one so far. Of two equally similar, the newer stays."""

    cells: Sequence[Group]
    _best: dict[int, tuple[int, Group, str]] = field(default_factory=dict)

    def look_in(self, name: str, old: Iterable[Group]) -> bool:
        """Whether that run has any of the evals."""
        by_case = defaultdict(list)
        for cell in old:
            by_case[_case(cell)].append(cell)
        for index, cell in enumerate(self.cells):
            if rivals := by_case.get(_case(cell)):
                # Of several other models, the best sets the standard.
                best = max(rivals, key=lambda it: (_likeness(it, cell), it.rate))
                likeness = min(_likeness(best, cell), _SAME_MODEL_BY_ID)
                if index not in self._best or likeness > self._best[index][0]:
                    self._best[index] = likeness, best, name
        return any(_case(cell) in by_case for cell in self.cells)

    @property
    def is_done(self) -> bool:
        return sum(found[0] == _SAME_MODEL_BY_ID for found in self._best.values()) == len(self.cells)

    def results(self, *, any_model: bool) -> Iterator[tuple[Group, tuple[Group | None, str]]]:
        """A model that runs beside the one that was there before is new, and no switch."""
        matched = {_case(self.cells[index]) for index, found in self._best.items() if found[0] >= _SAME_NAME}
        for index, cell in enumerate(self.cells):
            likeness, before, name = self._best.get(index, (_OTHER_AGENT, None, ""))
            is_like = likeness >= _SAME_NAME or (any_model and _case(cell) not in matched)
            yield cell, (before, name) if is_like else (None, "")


def _tally(cell: Group, strict: bool) -> Tally:
    return Tally(sum(result.passes(strict=strict) for result in cell.tried), len(cell.tried))


def _change(now: Group, strict: bool, before: Group | None, since: str) -> Change:
    if before is None:
        return Change("new", now)
    if not now.tried:
        return Change("not run", now, before, since)

    def without_error(cell: Group) -> Tally:
        return Tally(len(cell.tried) - cell.counts["errored"], len(cell.tried))

    kinds = [_move(_tally(before, strict), _tally(now, strict))]
    if kinds[0] not in ("worse", "better"):
        # An eval that failed already can still get worse.
        errors = _move(without_error(before), without_error(now))
        if errors != "worse" and (missed := _newly_missed(before, now, strict)):
            return Change("worse", now, before, since, missed)
        kinds.append("changed" if errors == "better" else errors)
        if _tally(now, strict).rate == 1:
            kinds.append(_move(_tally(before, True), _tally(now, True)))
    return Change(min(kinds, key=get_args(Kind).index), now, before, since)


def _move(before: Tally, now: Tally) -> Kind:
    if before.rate == now.rate:
        return "same"
    return "within noise" if is_noise(before, now) else "worse" if now.rate < before.rate else "better"


def _newly_missed(before: Group, now: Group, strict: bool) -> list[str]:
    def misses(cell: Group) -> list[list[str]]:
        return [
            [
                it.name
                for it in result.assertions
                if it.standing == "missed" and (strict or it.severity == "gate")
            ]
            for result in cell.tried
        ]

    old, new = misses(before), misses(now)
    held = {name for result in before.tried for name in result.names("held")}
    return [
        name
        for name in dict.fromkeys(new[0])
        if name in held and min(it.count(name) for it in new) > max(it.count(name) for it in old)
    ]
