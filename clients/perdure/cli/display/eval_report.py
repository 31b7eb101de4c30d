"""What `perdure eval run` prints: progress, a line per attempt, rates, changes and the counts."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from perdure.cli.display.output import has_colour, one_line, say
from perdure.client import reveal
from perdure.evals.comparison.changes import Comparison
from perdure.evals.comparison.groups import Group
from perdure.evals.reports.figures import against, interval, pass_at_k, percent
from perdure.evals.reports.masking import masked
from perdure.evals.results import INTERRUPTED, VERDICTS, Assertion, Attempt, Cell, cells, repeats
from perdure.evals.trials import Trial
from perdure.kernel.internal import shorten

_MARKS = {
    "passed": ("✓", "green"),
    "failed": ("✗", "red"),
    "errored": ("✗", "red"),
    "scored": ("~", "yellow"),
    "skipped": ("-", "dim"),
}
_DIFF_STYLES = {"- ": "red", "+ ": "green"}


class Report:
    """If its reader goes away it calls `on_closed_pipe`, so that the attempts can be wound up in order."""

    def __init__(
        self, trials: Sequence[Trial], *, strict: bool, redact: bool, on_closed_pipe: Callable[[], object]
    ) -> None:
        self._on_closed_pipe = on_closed_pipe
        self._strict = strict
        self._redact = redact
        self._total = len(trials)
        self._evals = len({trial.definition.id for trial in trials})
        self._ended = 0
        self._running: list[Attempt] = []
        self._console = Console(force_terminal=has_colour(), soft_wrap=True, highlight=False)

    @contextmanager
    def progress(self) -> Iterator[None]:
        attempts = f", {self._total} attempts" if self._total > self._evals else ""
        say(f"Discovered {self._evals} eval{'s' * (self._evals != 1)}{attempts}\n")
        if not self._console.is_terminal:
            yield
            return
        with Live(console=self._console, get_renderable=self._progress, transient=True):
            yield

    def on_start(self, attempt: Attempt) -> None:
        self._running = [*self._running, attempt]

    def on_end(self, attempt: Attempt) -> None:
        self._running = [other for other in self._running if other is not attempt]
        self._ended += 1
        mark, style = _MARKS["failed" if attempt.fails(strict=self._strict) else attempt.verdict]
        reason = f"  skipped: {attempt.skip_reason}" if attempt.verdict == "skipped" else ""
        if attempt.verdict == "passed" and not attempt.assertions:
            reason = "  no assertion was recorded"
        elif attempt.verdict == "passed" and any(map(_is_only_recorded, attempt.assertions)):
            mark, style, reason = "?", "", "  passed, as its low score has no threshold"
        self._print(
            one_line(f"{mark} {self._name(attempt)} ({_duration(attempt.duration_s)}){reason}"), style
        )
        if attempt.error:
            self._detail("error", attempt.error)
        for it in attempt.assertions:
            place = f" ({attempt.file}:{it.line})" if it.line else ""
            if not it.is_judged:
                self._detail(f"not judged {it.name}{place}", "")
            elif not it.passed:
                score = "" if it.threshold is None else f" scored {against(it.score, it.threshold)}"
                self._detail(f"{it.severity} {it.name}{score}{place}", it.detail)
            elif _is_only_recorded(it):
                self._detail(
                    f"{it.name} scored {against(it.score, None)}, with no threshold{place}", it.detail
                )

    def rates(self, attempts: Sequence[Attempt]) -> None:
        """With repeats, a line for each eval on each agent and model, and those that are flaky."""
        if not (repeats(attempts) and (found := cells(attempts, strict=self._strict))):
            return
        self._print("")
        self._table([*map(_row, found)])
        if flaky := [cell for cell in found if cell.tally.is_flaky]:
            self._print("\nFlaky:", "yellow")
            self._table(
                [[it.eval_id, it.agent, it.model, f"passed {it.passed} of {it.k}"] for it in flaky], "  "
            )

    def changes(self, comparison: Comparison, baseline: Path) -> None:
        self._print(f"\nCompared with {one_line(str(baseline))}:", "bold")
        for line, style in _comparison_lines(comparison):
            self._print(f"  {one_line(line)}", style)

    def finish(self, attempts: Sequence[Attempt], folder: Path | None) -> None:
        self._print("")
        not_started = self._total - len(attempts)
        if unfinished := not_started + sum(attempt.skip_reason == INTERRUPTED for attempt in attempts):
            self._print(f"Interrupted: {unfinished} of {self._total} attempts did not finish.", "yellow")
        if self._strict:
            self._print("Strict: a scored attempt fails.")
        if folder:
            self._print(f"Saved to {folder}")
        counts = Counter(attempt.verdict for attempt in attempts)
        parts = [f"{counts[it]} {it}" for it in VERDICTS if counts[it] or it != "errored"]
        parts += [f"{not_started} not started"] * bool(not_started)
        self._print(f"Results:  {', '.join(parts)}", "bold", is_last=True)

    def _table(self, rows: Sequence[Sequence[str]], indent: str = "") -> None:
        rows = [[*map(one_line, row)] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            self._print(indent + "   ".join(map(str.ljust, row, widths)).rstrip())

    def _progress(self) -> Text:
        now = time.time()
        lines = [f"… {self._name(it)} ({now - it.started_at:.0f}s)" for it in self._running]
        return Text("\n".join([*map(one_line, lines), f"{self._ended} of {self._total} done"]), "dim")

    def _name(self, attempt: Attempt) -> str:
        variant = f" [{attempt.agent}/{attempt.model} #{attempt.number + 1}]"
        return attempt.id + (variant if self._total > self._evals else "")

    def _detail(self, title: str, text: str) -> None:
        first, *rest = (masked(text) if self._redact else text).split("\n")
        self._print(f"    {one_line(title)}: {first}".removesuffix(": "))
        for line in rest:
            self._print(f"      {line}", _DIFF_STYLES.get(line[:2], ""))

    def _print(self, text: str, style: str = "", *, is_last: bool = False) -> None:
        text = masked(text) if self._redact else text
        if self._console.is_terminal:
            return self._console.print(Text(reveal(text), style))
        try:
            say(text)
        except BrokenPipeError:
            self._on_closed_pipe()
            if is_last:
                raise


def _is_only_recorded(assertion: Assertion) -> bool:
    """It fell short of full marks, but has no threshold to miss."""
    return assertion.severity == "soft" and assertion.threshold is None and assertion.score < 1


def _row(cell: Cell) -> list[str]:
    tokens = f"{cell.mean_tokens / 1000:.0f}k" if cell.mean_tokens >= 10_000 else f"{cell.mean_tokens:.0f}"
    means = [f"mean {_duration(cell.mean_duration_s)}", f"{tokens} tok"]
    if (cost := cell.mean_cost_usd) is not None:
        means.append("at least " * cell.unpriced + (f"${cost:.2f}" if cost >= 0.1 else f"${cost:.4f}"))
    elif cell.unpriced:
        means.append("no price")
    return [
        cell.eval_id,
        cell.agent,
        cell.model,
        pass_at_k(cell.tally),
        " · ".join(means),
        interval(cell.tally),
    ]


def _comparison_lines(comparison: Comparison) -> Iterator[tuple[str, str]]:
    def standing(cell: Group) -> str:
        if len(cell.tried) < 2:
            return cell.worst[1].verdict
        others = [f", {cell.counts[it]} {it}" for it in ("scored", "errored") if cell.counts[it]]
        return "{}/{} passed".format(*comparison.tally(cell)) + "".join(others)

    regressions = comparison.regressions
    for it in comparison.changes:
        if it.kind == "same" and comparison.tally(it.now).rate == 1:
            continue
        is_regression = any(it is other for other in regressions)
        kind = "regressed" if is_regression else "as before" if it.kind == "same" else it.kind
        was = f"{standing(it.before)}{it.moved_from and f' on {it.moved_from}'} → " if it.before else ""
        more = f", and now misses {'; '.join(it.newly_missed)}" if it.newly_missed else ""
        name = f"{it.id} [{it.now.first.agent}/{it.now.first.model}]"
        yield f"{kind:12}  {name}: {was}{standing(it.now)}{more}", "red" * is_regression
    if comparison.gone:
        yield f"{'not run':12}  {shorten(', '.join(comparison.gone), 600)}", ""
    yield from ((problem, "red") for problem in comparison.problems)
    if not (count := len(comparison.compared)):
        yield "Nothing could be compared: the baseline has no result for any eval that ran.", "red"
        return
    then, now = map(percent, comparison.rates)
    evals = f"{count} eval{'s' * (count != 1)}"
    noise = ", which is within noise" if comparison.is_within_noise else ""
    yield f"Pass rate on the {evals} that both have: {now}, was {then}{noise}.", ""
    if regressions:
        yield f"{len(regressions)} regressed.", "red"
    elif comparison.fell_overall:
        yield "Regressed overall: each fall is within noise, but together they are not.", "red"
    else:
        yield (
            ("Nothing regressed.", "green") if comparison.passed else ("The comparison is not whole.", "red")
        )


def _duration(seconds: float) -> str:
    return f"{seconds:.1f}s" if seconds < 10 else f"{seconds:.0f}s"
