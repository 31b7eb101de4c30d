"""The log's timings as niceeval's spans: runs, turns, model calls, tool calls, steps, waits and subagents."""

import hashlib

from perdure.evals.logs import SessionLog
from perdure.evals.stream import Json
from perdure.kernel import events as e


def spans(log: SessionLog) -> list[Json]:
    """The spans, parents first. One that is still open ends at the last event."""
    began = log.events[0].time if log.events else 0.0
    return _Tracer(log, _id(f"{log.session} {began}", 32), parent=None).trace()


class _Tracer:
    def __init__(self, log: SessionLog, trace_id: str, parent: Json | None) -> None:
        self._log = log
        self._trace_id = trace_id
        self._spans: list[Json] = []
        self._open: dict[str, Json] = {"caller": parent} if parent else {}
        self._model = log.model

    def trace(self) -> list[Json]:
        events = self._log.events
        for event in events:
            self._see(event)
        for span in self._spans:
            span.setdefault("endMs", max(span["startMs"], _ms(events[-1])))
        return self._spans

    def _see(self, event: e.StoredEvent) -> None:
        match event:
            case e.Configured():
                self._model = event.model
            case e.RunStart():
                self._start(event, "run", f"invoke_agent {self._log.agent}", "agent", "caller")
            case e.TurnStart():
                self._start(event, "turn", f"turn {event.turn}", "turn", "run")
            case e.ModelCallStart():
                self._end(event, "model", ok=False)  # A crash left the attempt before this one open.
                self._start(event, "model", f"chat {self._model}", "model", "turn")
            case e.ToolUse():
                self._start(event, event.call_id, f"execute_tool {event.name}", "tool", "turn")
            case e.BackgroundStarted():
                self._start(event, event.id, f"task {event.label}", "tool", "run")
            case e.ApprovalRequest() | e.InputRequest():
                self._start(event, event.id, "wait for a person", "other", event.call_id or "run")
            case e.StepStarted():
                key = f"{event.call_id} step {event.name}"
                self._end(event, key, ok=False)  # A crash left the attempt before this one open.
                self._start(event, key, f"step {event.name}", "other", event.call_id)
            case e.StepEnded():
                self._end(event, f"{event.call_id} step {event.name}", ok=not event.error_kind)
            case e.WaitStarted():
                self._start(
                    event, event.id, f"wait for the {event.kind} {event.name}", "other", event.call_id
                )
            case e.WaitEnded():
                self._end(event, event.id, ok=True, attributes={"perdure.outcome": event.outcome})
            case e.SubagentStarted() if child := self._log.children.get(event.session):
                self._spans += _Tracer(child, self._trace_id, self._open.get(event.call_id)).trace()
            case e.ModelCallEnd():
                tokens = {
                    "gen_ai.usage.input_tokens": event.usage.input_tokens,
                    "gen_ai.usage.output_tokens": event.usage.output_tokens,
                }
                self._end(event, "model", ok=not event.error, attributes=tokens)
            case e.ToolResult():
                self._end(event, event.call_id, ok=not event.is_error)
            case e.BackgroundCompleted():
                self._end(event, event.id, ok=not event.is_error)
            case e.ApprovalResolved() | e.InputResolved():
                self._end(event, event.id, ok=True, attributes={"perdure.decision": event.decision})
            case e.TurnEnd():
                self._end(event, "turn", ok=True)
            case e.Done():
                self._end(event, "run", ok=event.reason == "stop")

    def _start(self, event: e.Event, key: str, name: str, kind: str, parent_key: str) -> None:
        span: Json = {"traceId": self._trace_id, "spanId": _id(f"{self._log.session} {event.seq}", 16)}
        if parent := self._open.get(parent_key):
            span["parentSpanId"] = parent["spanId"]
        span |= {"name": name, "kind": kind, "status": "unset", "startMs": _ms(event)}
        self._open[key] = span
        self._spans.append(span)

    def _end(self, event: e.Event, key: str, *, ok: bool, attributes: Json | None = None) -> None:
        if span := self._open.pop(key, None):
            # Replicas' clocks differ, so an end can be dated before its start.
            span |= {"endMs": max(span["startMs"], _ms(event)), "status": "ok" if ok else "error"}
            if attributes:
                span["attributes"] = attributes


def _ms(event: e.Event) -> int:
    return round(event.time * 1000)


def _id(seed: str, digits: int) -> str:
    return hashlib.sha256(seed.encode()).hexdigest()[:digits]
