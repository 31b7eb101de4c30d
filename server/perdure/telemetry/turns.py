"""One session's turns as traces, drawn from its events.

A turn's span is opened by `turn_start`, which carries its id into the log. It is closed when the turn
ends or begins to wait. Whichever process carries on opens another under it, and draws the wait then.
Parents are always named, never taken from the current context, which may belong to another session.
"""

import time
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanContext, Tracer

from perdure.kernel import NO_USAGE, State, ToolCall, events as e, voters_of
from perdure.kernel.internal import Call, Parts, Run, Wait
from perdure.telemetry import names
from perdure.telemetry.instruments import Instruments, model_labels, usage_attributes
from perdure.telemetry.spans import mark_failed, span_of, start_child, traceparent_of, under

_NAME_CHARS_MAX = 128  # A model may ask for a tool of any name.
_TOOL_ERRORS = {"failed": "tool_error", "unknown": "outcome_unknown"}
_driven: ContextVar["Turns | None"] = ContextVar("perdure.turns", default=None)


class Turns:
    """The `Observer` of one session."""

    def __init__(self, tracer: Tracer, instruments: Instruments, session_id: str) -> None:
        self.session_id = session_id
        self.new = True
        self.latest: Span = trace.INVALID_SPAN  # The open span, or else the last one.
        self.traced_calls: set[str] = set()  # Those whose result has its span already.
        self.running_calls: dict[str, Span] = {}
        self.instruments = instruments
        self._tracer = tracer
        self._caller = trace.get_current_span()  # A library's caller. The daemon drives in an empty context.
        self._plan: Parts | None = None
        self._met: Span | None = None
        self._agent = "agent"
        self._state: State | None = None
        self._context = Context()
        self._traceparent = ""
        self._opened_at: float | None = None
        self._error = ""
        self._turns_in_run = 0
        self._last_event_at = time.time()
        _driven.set(self)

    # For the middleware

    def meet(self, plan: Parts, tenant: str) -> None:
        """Learn what events do not say: the model, and the name of an agent that is not hosted."""
        if self._met is self.latest and self._plan is plan:
            return
        self._plan, self._met = plan, self.latest
        if plan.name != self._agent:
            self._agent = plan.name
            self._name_the_span()
        if self._opened_at is not None and self.latest.is_recording():
            model = {names.REQUEST_MODEL: names.split_model(plan.model.id)[1]}
            self.latest.set_attributes(model | {names.TENANT: tenant} if tenant else model)

    def context(self, state: State) -> Context:
        """What to put a span under. If the turn was left off, here or elsewhere, this takes it up again."""
        self._state = state
        if self._opened_at is None:
            first_part = span_of(state.turn_traceparent)
            if not (state.run and state.run.turn):
                return under(first_part)
            self._open(state, state.run, state.run.turn.number, first_part, resumed=True)
            self._traceparent = state.turn_traceparent
        return self._context

    def show_wait(self, state: State, wait: Wait, parent: Context) -> None:
        cause, kind, ended = wait.payload, wait.kind, time.time()
        attributes: dict[str, Any] = {names.CONVERSATION: self.session_id, names.CALL_ID: cause.call_id}
        if isinstance(cause, e.SubagentStarted):
            attributes[names.WAIT_SESSION] = cause.session
        elif isinstance(cause, e.WaitStarted):
            end = wait.result if isinstance(wait.result, e.WaitEnded) else None
            kind, ended = cause.kind, end.time if end else ended
            attributes |= {names.WAIT_NAME: cause.name, names.OUTCOME: end.outcome if end else "withdrawn"}
            attributes |= {names.WAIT_TOPIC: cause.topic} if cause.kind == "signal" else {}
        elif isinstance(cause, e.CallOffered):  # Only until its claim: from then on the tool is running.
            outcome = wait.result.outcome if isinstance(wait.result, e.OfferClosed) else "withdrawn"
            attributes |= {names.WAIT_POOL: cause.pool, names.OUTCOME: "claimed" if wait.claim else outcome}
            attributes |= {names.WAIT_ANSWERED_BY: wait.claim.by} if wait.claim else {}
            ended = wait.claim.time if wait.claim else ended
        elif isinstance(cause, e.Request):
            decision, by = state.resolved.get(cause.id, ("withdrawn", ""))
            attributes |= {names.WAIT_REQUEST: cause.id, names.OUTCOME: decision, names.WAIT_ANSWERED_BY: by}
            requirements = (wait.result if isinstance(wait.result, e.Resolved) else cause).requirements
            if requirements := requirements or cause.requirements:
                steps = [step for it in requirements for step in it.escalate[: it.escalated]]
                attributes[names.WAIT_VOTERS] = ", ".join(voter.name for voter in voters_of(requirements))
                attributes[names.WAIT_ESCALATED_TO] = ", ".join(group for step in steps for group in step.to)
            if isinstance(cause, e.ApprovalRequest):
                attributes[names.WAIT_RULES] = ", ".join(rule.id for rule in cause.rules) or cause.rule
        self._draw(f"wait {kind}", parent, attributes, cause.time, ended)

    def tool_attributes(self, call: ToolCall) -> dict[str, Any]:
        return {
            names.OPERATION: "execute_tool",
            names.TOOL: call.name[:_NAME_CHARS_MAX],
            names.TOOL_TYPE: "function",
            names.AGENT: self._agent,
            names.CONVERSATION: self.session_id,
            names.CALL_ID: call.id,
        } | ({names.TOOL_CALL_ID: call.provider_id[:_NAME_CHARS_MAX]} if call.provider_id else {})

    def end_tool(self, span: Span, tool: str, outcome: str, seconds: float, error: str = "") -> None:
        labels = {names.TOOL: tool, names.OUTCOME: outcome}
        if error := error or _TOOL_ERRORS.get(outcome, ""):
            labels[names.ERROR_TYPE] = error
            mark_failed(span, error)
        span.set_attribute(names.OUTCOME, outcome)
        span.end()
        if outcome not in ("waiting", "interrupted"):
            self.instruments.tool.record(seconds, labels)

    # For the session

    def on_record(self, event: e.StoredEvent, state: State) -> e.StoredEvent:
        self._state, self.new = state, False
        match event.type:
            case "turn_start" if state.run:
                self._start_turn(state, state.run, event.turn)
                event = e.TurnStart(event.turn, self._traceparent, time=event.time)
            case "model_call_end":
                self._end_attempt(event)
            case "tool_result":
                self._end_call(state, state.calls[event.call_id], event)
            case "step_ended" if not event.by and (call := state.calls.get(event.call_id)):
                self._show_step(state, call, event)
            case "background_completed":
                self.traced_calls.discard(event.id)
            case "compaction":
                self._show_compaction(state, event)
            case "error":
                self._error = event.kind
            case "done" if state.run:
                self._turns_in_run = state.run.turns
            case "run_start":
                self._caller = trace.INVALID_SPAN
        if not isinstance(event, e.CommandEvent):
            self._last_event_at = time.time()
        return event

    def on_commit(self, events: Sequence[e.StoredEvent], started: float, ended: float) -> None:
        if self._opened_at is not None and self.latest.is_recording():
            attributes = {names.COMMIT_FIRST_SEQ: events[0].seq, names.COMMIT_EVENTS: len(events)}
            self._draw("commit", self._context, attributes, started, ended)
        self._count(events)
        if self._state and not _is_working(self._state):
            self._close("waiting" if self._state.run and self._state.run.turn else "")

    def close(self) -> None:
        state, self._state, self.new = self._state, None, False
        if state and state.run and state.run.turn:
            self._close("interrupted" if _is_working(state) else "waiting")
        self._close()

    def _start_turn(self, state: State, run: Run, number: int) -> None:
        if self._opened_at is not None and self._traceparent != state.turn_traceparent:
            return  # Its `turn_start` lost a race for the log, and this is the same turn again.
        self._close()
        self._open(state, run, number, span_of(run.traceparent) if run.traceparent else self._caller)
        self._traceparent = traceparent_of(self.latest)
        if run.wait:
            self.show_wait(state, run.wait, self._context)

    def _open(self, state: State, run: Run, turn: int, parent: Span, resumed: bool = False) -> None:
        self._agent = state.agent or self._agent
        attributes: dict[str, Any] = {
            names.OPERATION: "invoke_agent",
            names.AGENT: self._agent,
            names.CONVERSATION: self.session_id,
            names.RUN: run.number,
            names.TURN: turn,
        }
        if user := state.user:
            attributes[names.USER] = user.id
        if resumed:
            attributes[names.RESUMED] = True
        before = span_of(state.turn_traceparent).get_span_context()
        links = [Link(before)] if before.is_valid else []
        name = f"invoke_agent {self._agent}"
        self.latest = self._tracer.start_span(name, under(parent), attributes=attributes, links=links)
        self._context, self._opened_at, self._error = under(self.latest), time.perf_counter(), ""

    def _name_the_span(self) -> None:
        if self._opened_at is not None:
            self.latest.update_name(f"invoke_agent {self._agent}")
            self.latest.set_attribute(names.AGENT, self._agent)

    def _close(self, outcome: str = "") -> None:
        if self._opened_at is None:
            return
        labels = {names.AGENT: self._agent}
        if self._error:
            labels[names.ERROR_TYPE] = self._error
            mark_failed(self.latest, self._error)
        if outcome:
            self.latest.set_attribute(names.OUTCOME, outcome)
        self.latest.end()
        self.instruments.turn.record(time.perf_counter() - self._opened_at, labels, self._context)
        self._opened_at = None

    def _end_attempt(self, event: e.ModelCallEnd) -> None:
        if self._plan and event.usage != NO_USAGE:
            self.instruments.spend(event.usage, model_labels(event.model or self._plan.model.id))
        if event.error and event.finish_reason != "interrupted" and self._opened_at is not None:
            self.latest.add_event("model attempt failed")

    def _end_call(self, state: State, call: Call, result: e.ToolResult) -> None:
        """Give a span to a call that got its result without running: denied, invalid or cut off."""
        if result.call_id in self.traced_calls:
            return self.traced_calls.remove(result.call_id)
        parent, attributes = self.context(state), self.tool_attributes(call.call)
        if call.wait and (not call.started or (call.wait.kind == "unknown_outcome" and call.wait.result)):
            self.show_wait(state, call.wait, parent)
        span = start_child(self._tracer, f"execute_tool {attributes[names.TOOL]}", parent, attributes)
        known = call.started or call.wait or (self._plan and result.name in self._plan.tools)
        self.end_tool(span, result.name if known else names.OTHER, result.status, 0.0)

    def _show_step(self, state: State, call: Call, end: e.StepEnded) -> None:
        """Its result may quote anything, so it stays in the log."""
        if not (start := (step := call.steps.get(end.name)) and step.start):
            return
        attributes = {
            names.CONVERSATION: self.session_id,
            names.CALL_ID: end.call_id,
            names.STEP: end.name,
            names.STEP_RETRY_SAFE: start.retry_safe,
        }
        running = self.running_calls.get(end.call_id)
        parent = under(running) if running else self.context(state)
        start_ns = int(min(start.time, time.time()) * 1e9)
        span = start_child(self._tracer, f"step {end.name}", parent, attributes, start_ns=start_ns)
        if end.error_kind:
            mark_failed(span, end.error_kind)
        span.end()

    def _show_compaction(self, state: State, event: e.Compaction) -> None:
        attributes: dict[str, Any] = {
            names.CONVERSATION: self.session_id,
            names.COMPACTION_REASON: event.reason,
            names.COMPACTION_TOKENS_BEFORE: event.tokens_before,
            names.COMPACTION_TOKENS_AFTER: event.tokens_after,
        }
        if event.usage != NO_USAGE:
            attributes |= usage_attributes(event.usage)
            self.instruments.spend(event.usage, {names.OPERATION: "compaction"})
        asked_at = state.compaction_request.time if state.compaction_request else 0.0
        began = max(self._last_event_at, asked_at) if event.reason == "requested" else self._last_event_at
        self._draw("compaction", self.context(state), attributes, began, time.time())

    def _count(self, events: Sequence[e.StoredEvent]) -> None:
        """Counted once committed, since until then an event may be dropped and recorded again."""
        for event in events:
            if event.type == "message" and event.origin == "model":
                self.instruments.tool_calls.record(len(event.message.tool_calls), {names.AGENT: self._agent})
            elif event.type == "done":
                self.instruments.runs.add(1, {names.AGENT: self._agent, names.OUTCOME: event.reason})
                self.instruments.inference_calls.record(self._turns_in_run, {names.AGENT: self._agent})

    def _draw(self, name: str, parent: Context, attributes: dict[str, Any], began: float, end: float) -> None:
        """A span for something that is over. `began` may be by another machine's clock."""
        start_ns = int(min(began, end) * 1e9)
        start_child(self._tracer, name, parent, attributes, start_ns=start_ns).end(int(end * 1e9))


def was_just_taken(session_id: str) -> bool:
    """Whether this session has this moment been given a `Turns`. Two would each claim its turns' ids."""
    turns = _driven.get()
    return turns is not None and turns.new and turns.session_id == session_id


def current_span_context() -> SpanContext:
    """For a log line: the open span, or else the latest turn of the session that is being driven."""
    span, turns = trace.get_current_span(), _driven.get()
    return (turns.latest if turns and not span.is_recording() else span).get_span_context()


def _is_working(state: State) -> bool:
    """Whether a turn is open, and has something to do but wait."""
    if not (state.run and (turn := state.run.turn)):
        return False
    if not (turn.replied and state.waits):
        return True
    open_calls = [call for id in turn.call_ids if not (call := state.calls[id]).result]
    return not open_calls or not all(call.waits_for for call in open_calls)
