"""Where the time went, as bars on a shared scale."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from perdure.client import transcript as t
from perdure.kernel import events as e

_BAR_PERCENT_MIN = 0.5
_KINDS = {
    "model": "Model",
    "tool": "Tools",
    "agent": "Subagents",
    "wait": "Waiting for people",
    "timer": "Waiting for a time or a signal",
}


@dataclass(frozen=True, slots=True)
class Span:
    """`kind` picks the colour: model, tool, wait, timer, agent, turn or other. An `open` one goes on."""

    name: str
    kind: str
    start_s: float
    end_s: float
    failed: bool = False
    open: bool = False
    depth: int = 0


@dataclass(frozen=True, slots=True)
class Waterfall:
    title: str
    spans: tuple[Span, ...]
    seq: int = 0

    @property
    def start_s(self) -> float:
        return min(span.start_s for span in self.spans)

    @property
    def length_s(self) -> float:
        return max(span.end_s for span in self.spans) - self.start_s

    def bars(self) -> list[tuple[Span, float, float]]:
        """Each span with its left edge and its width, in percent."""
        start_s, scale = self.start_s, 100 / (self.length_s or 1)
        widths = [max((span.end_s - span.start_s) * scale, _BAR_PERCENT_MIN) for span in self.spans]
        return [
            (span, round(min((span.start_s - start_s) * scale, 100 - width), 2), round(width, 2))
            for span, width in zip(self.spans, widths, strict=True)
        ]


def turns(transcript: Iterable[t.Entry]) -> Iterator[Waterfall]:
    """A waterfall for each turn that starts in the transcript, from the times in the log."""
    entries, run = sorted(transcript, key=lambda entry: entry.event.seq), 0
    for index, opening in enumerate(entry.event for entry in entries):
        run = opening.run if isinstance(opening, e.RunStart) else run
        if isinstance(opening, e.TurnStart) and (spans := tuple(_spans(entries[index:]))):
            title = f"Run {run}, turn {opening.turn}" if run > 1 else f"Turn {opening.turn}"
            yield Waterfall(title, spans, opening.seq)


def totals(charts: Sequence[Waterfall]) -> dict[str, float]:
    """The seconds in which anything of each kind went on, so that calls side by side count once."""
    spans = sorted((span for chart in charts for span in chart.spans), key=lambda span: span.start_s)
    sums = {"Total": sum(chart.length_s for chart in charts)}
    for kind, name in _KINDS.items():
        reached_s = 0.0
        for span in (span for span in spans if span.kind == kind):
            sums[name] = sums.get(name, 0.0) + max(span.end_s - max(span.start_s, reached_s), 0.0)
            reached_s = max(reached_s, span.end_s)
    return sums


def _spans(rest: Sequence[t.Entry]) -> Iterator[Span]:
    last = next((it for it in rest if isinstance(it.event, e.TurnEnd | e.Done | e.Forked)), None)
    turn = rest[: rest.index(last) + 1] if last else rest
    for index, entry in enumerate(turn):
        end: e.Event | None
        match entry:
            case t.ModelCall(e.ModelCallStart(attempt=attempt)):
                name, kind = "model" + f", attempt {attempt}" * (attempt > 1), "model"
                again = (it.event for it in turn[index + 1 :] if isinstance(it, t.ModelCall))
                end = entry.end or next(again, None)  # One that never ended was lost in a crash.
                failed = bool(entry.end.error if entry.end else end)
            case t.Attempt(call=call) if call.reply:
                name, kind = (
                    (f"subagent {call.subagent.agent}", "agent") if call.subagent else (call.name, "tool")
                )
                later = [
                    it.event
                    for it in (*call.requests, *call.waits, *call.attempts, call.result)
                    if it and it.event.seq > entry.event.seq
                ]
                end = min(later, key=lambda it: it.seq, default=None)
                failed = isinstance(end, e.ToolResult) and end.is_error
            case t.Step(call=call) if call.reply:
                name, kind, failed = f"step {entry.event.name}", "tool", entry.status in ("failed", "unknown")
                end = entry.end or (entry.event if failed else None)
            case t.Wait(started, call) if call.reply:
                name, kind, end, failed = f"{started.kind} {started.name}", "timer", entry.end, False
            case t.Request(asked):
                name, kind = f"waiting on {asked.tool}" if asked.tool else "waiting", "wait"
                end, failed = entry.answer.event if entry.answer else None, False
            case _:
                continue
        yield Span(name, kind, entry.event.time, (end or turn[-1].event).time, failed, open=not (end or last))
