"""Where the time went, as bars on a shared scale."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from perdure.kernel import events as e

_BAR_PERCENT_MIN = 0.5


@dataclass(frozen=True, slots=True)
class Span:
    """`kind` picks the colour: model, tool, wait, agent, turn or other. An `open` span has not ended."""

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


def turns(events: Sequence[e.StoredEvent]) -> list[Waterfall]:
    """A waterfall for each turn that starts in `events`, from the times in the log."""
    starts = [index for index, event in enumerate(events) if isinstance(event, e.TurnStart)]
    runs = {index: event.run for index, event in enumerate(events) if isinstance(event, e.RunStart)}
    found = []
    for start, end in zip(starts, [*starts[1:], len(events)], strict=False):
        opening = events[start]
        if isinstance(opening, e.TurnStart) and (spans := _spans(events[start:end])):
            run = max((run for index, run in runs.items() if index < start), default=0)
            title = f"Run {run}, turn {opening.turn}" if run > 1 else f"Turn {opening.turn}"
            found.append(Waterfall(title, spans, opening.seq))
    return found


def _spans(turn: Sequence[e.StoredEvent]) -> tuple[Span, ...]:
    spans: list[Span] = []
    running: dict[str, int] = {}
    names: dict[str, str] = {}
    delegated: set[str] = set()  # These calls start again when their subagent is done.

    def begin(key: str, name: str, kind: str, time: float) -> None:
        end(key, time, failed=kind == "model")  # A model call that never ended was lost in a crash.
        running[key] = len(spans)
        spans.append(Span(name, kind, time, time, open=True))

    def end(key: str, time: float, failed: bool = False) -> None:
        if (index := running.pop(key, None)) is not None:
            spans[index] = replace(spans[index], end_s=time, failed=failed, open=False)

    for event in turn:
        match event:
            case e.ModelCallStart():
                begin("", "model" + f", attempt {event.attempt}" * (event.attempt > 1), "model", event.time)
            case e.ModelCallEnd():
                end("", event.time, bool(event.error))
            case e.ToolUse():
                names[event.call_id] = event.name
            case e.ToolCallStart() if event.call_id in names and event.call_id not in delegated:
                begin(event.call_id, names[event.call_id], "tool", event.time)
            case e.SubagentStarted() if (index := running.get(event.call_id)) is not None:
                spans[index] = replace(spans[index], name=f"subagent {event.agent}", kind="agent")
                delegated.add(event.call_id)
            case e.ToolResult():
                end(event.call_id, event.time, event.is_error)
            case e.ApprovalRequest() | e.InputRequest():
                end(event.call_id or event.id, event.time)
                begin(event.id, f"waiting on {event.tool}" if event.tool else "waiting", "wait", event.time)
            case e.ApprovalResolved() | e.InputResolved():
                end(event.id, event.time)
            case e.TurnEnd() | e.Done():
                for key in list(running):
                    end(key, event.time)
                break
    return tuple(replace(span, end_s=turn[-1].time) if span.open else span for span in spans)
