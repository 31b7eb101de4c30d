"""What `perdure eval run` prints: progress on a terminal, a line per attempt, pass rates and the counts."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from perdure.cli.display.output import has_colour, one_line, say
from perdure.client import reveal
from perdure.evals.reports.masking import masked
from perdure.evals.results import VERDICTS, Attempt, Cell, cells, repeats
from perdure.evals.trials import Trial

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
        say(f"Found {self._evals} eval{'s' * (self._evals != 1)}{attempts}\n")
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
        self._print(
            one_line(f"{mark} {self._name(attempt)} ({_duration(attempt.duration_s)}){reason}"), style
        )
        if attempt.error:
            self._detail("error", attempt.error)
        for missed in attempt.missed:
            short = (
                "" if missed.threshold is None else f" scored {missed.score:.2f}, under {missed.threshold:g}"
            )
            place = f" ({attempt.file}:{missed.line})" if missed.line else ""
            self._detail(f"{missed.severity} {missed.name}{short}{place}", missed.detail)

    def finish(self, attempts: Sequence[Attempt]) -> None:
        if repeats(attempts) and (rows := [*map(_row, cells(attempts, strict=self._strict))]):
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            self._print("")
            for row in rows:
                self._print("   ".join(map(str.ljust, row, widths)).rstrip())
        counts = Counter(attempt.verdict for attempt in attempts)
        parts = [f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict]]
        parts += [f"{self._total - len(attempts)} not started"] * (len(attempts) < self._total)
        self._print(f"\n{', '.join(parts)}", "bold")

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

    def _print(self, text: str, style: str = "") -> None:
        text = masked(text) if self._redact else text
        if self._console.is_terminal:
            return self._console.print(Text(reveal(text), style))
        try:
            say(text)
        except BrokenPipeError:
            self._on_closed_pipe()


def _row(cell: Cell) -> list[str]:
    tokens = f"{cell.mean_tokens / 1000:.0f}k" if cell.mean_tokens >= 10_000 else f"{cell.mean_tokens:.0f}"
    means = [f"mean {_duration(cell.mean_duration_s)}", f"{tokens} tok"]
    if (cost := cell.mean_cost_usd) is not None:
        means.append(f"${cost:.2f}" if cost >= 0.1 else f"${cost:.4f}")
    rate = f"pass@{cell.k} = {cell.passed}/{cell.k} ({cell.passed / cell.k:.0%})"
    return [*map(one_line, (cell.eval_id, cell.agent, cell.model)), rate, " · ".join(means)]


def _duration(seconds: float) -> str:
    return f"{seconds:.1f}s" if seconds < 10 else f"{seconds:.0f}s"
