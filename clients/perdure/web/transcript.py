"""A transcript in the words of a page. The console and the eval viewer both draw these items."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeAlias

from markupsafe import Markup

from perdure.client import transcript as t
from perdure.kernel import events as e, still_needed
from perdure.kernel.internal import parse_object, shorten
from perdure.web.text import terminal

_GIST_CHARS_MAX = 160
_OUTPUT_CHARS_MAX = 8000
_STAGES_MAX = 50
_WAITS = {"sleep": "Sleep", "signal": "Signal", "callback": "Callback"}
_WAIT_ENDS = {
    "signalled": "received",
    "expired": "timed out",
    "interrupted": "ended early",
    "withdrawn": "cancelled",
}
_ORIGINS = {"task": "Task report", "notice": "Notice to the model", "summary": "Summary"}
_RESOLUTIONS = {"allow": "Approved", "deny": "Denied", "expired": "Expired", "withdrawn": "Withdrawn"}
_ANSWERS = {
    "question": {"allow": "Answered", "deny": "Declined"},
    "unknown_outcome": {"allow": "Result recorded", "deny": "Left unknown"},
    "budget": {"allow": "Budget raised", "deny": "Stopped", "expired": "The budget’s window turned"},
}
_ENDINGS = {"aborted": "The run was cancelled.", "max_turns": "The run used all its turns."}


@dataclass(frozen=True, slots=True, kw_only=True)
class _Item:
    seq: int = 0
    time: float = 0.0
    cut: bool = False  # Its event is a preview.
    unseen: bool = False  # A rewind or a hide took it from the model's view.


@dataclass(frozen=True, slots=True)
class Said(_Item):
    macro: ClassVar[str] = "said"
    role: Literal["user", "agent", "assistant"]
    text: str
    by: str = ""
    tag: str = ""
    images: int = 0
    began_seq: int = 0  # Of the model call that wrote it.
    done_seq: int = 0  # Where its run ended, if this is its last word. A fork from there has the whole run.
    feedback: tuple[e.Feedback, ...] = ()
    documents: tuple[str, ...] = ()  # Their names.


@dataclass(frozen=True, slots=True)
class Aside(_Item):
    """Text that starts folded away, such as thinking."""

    macro: ClassVar[str] = "aside"
    title: str
    text: str

    @property
    def html(self) -> Markup:
        return terminal(shorten(self.text, 20_000))


@dataclass(frozen=True, slots=True)
class Note(_Item):
    macro: ClassVar[str] = "note"
    text: str
    tone: Literal["plain", "warn", "bad"] = "plain"
    session: str = ""


@dataclass(frozen=True, slots=True)
class Stage:
    """A step or a wait within a call. `until` is the deadline of a wait that is still open."""

    name: str
    status: str
    label: str = ""
    detail: str = ""
    until: float | None = None
    duration_s: float | None = None


@dataclass(frozen=True, slots=True)
class Call(_Item):
    """A tool call and all that became of it. `child` is the session of a subagent."""

    macro: ClassVar[str] = "call"
    name: str
    arguments: str = "{}"
    status: str = "pending"
    result: str | None = None
    result_seq: int = 0
    images: int = 0
    remarks: tuple[str, ...] = ()
    stages: tuple[Stage, ...] = ()
    stages_left_out: int = 0
    child: str = ""
    duration_s: float | None = None
    asked: str = ""  # The model's own arguments, if a person changed them.
    attempts: int = 0

    @property
    def input(self) -> dict[str, Any]:
        return _parsed(self.arguments)

    @property
    def asked_input(self) -> dict[str, Any]:
        return _parsed(self.asked)

    @property
    def output(self) -> Markup:
        """A long one keeps its end too, where a command says how it went."""
        text, half = self.result or "(no output)", _OUTPUT_CHARS_MAX // 2
        return terminal(text if len(text) <= _OUTPUT_CHARS_MAX else f"{text[:half]}\n…\n{text[-half:]}")

    @property
    def gist(self) -> str:
        """The arguments on one line."""
        input = self.input
        main = input.get("command" if self.name == "bash" else "path")
        pairs = (f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in input.items())
        return shorten(main if isinstance(main, str) else ", ".join(pairs), _GIST_CHARS_MAX)


Item: TypeAlias = Said | Aside | Note | Call


def items(entries: Iterable[t.Entry]) -> list[Item]:
    """A call is one item, with its requests, answers and result."""
    found: list[Item] = []
    for entry in entries:
        event, last = entry.event, found[-1] if found else None
        if isinstance(event, e.ErrorEvent) and isinstance(last, Note) and last.text.endswith(event.message):
            found.pop()  # The model call's failure, which the run's now repeats.
        if isinstance(event, e.Done) and isinstance(last, Said) and last.role == "assistant":
            found[-1] = replace(last, done_seq=event.seq)
        for item in _items_of(entry):
            unseen = item.unseen or entry.standing in ("hidden", "rewound", "withdrawn")
            cut = item.cut or bool(event.full_bytes)
            found.append(replace(item, seq=event.seq, time=event.time, cut=cut, unseen=unseen))
    return found


def _parsed(arguments: str) -> dict[str, Any]:
    try:
        return parse_object(arguments or "{}")
    except ValueError:
        return {"(not a JSON object)": arguments}


def resolution(event: e.Resolved, request: e.Request | None = None) -> str:
    """What became of a request, such as "Denied by ada: too much"."""
    what = _RESOLUTIONS.get(event.decision, event.decision)
    if isinstance(event, e.InputResolved):
        kind = getattr(request, "kind", "question")
        what, words = _ANSWERS.get(kind, _ANSWERS["question"]).get(event.decision, what), event.text
        if kind == "unknown_outcome" and event.decision == "allow":
            what = "Recorded as failed" if event.failed else what if words else "Run again"
    else:
        if event.decision == "edited":
            return f"Edited{_by(event)}, so it needs {still_needed(event.requirements)}"
        what, words = "Edited and approved" if event.arguments else what, event.reason
        what += f", always for this {event.always}," if event.always else ""
    return f"{what}{event.by and f' by {t.answered_by(event)}'}".rstrip(",") + (f": {words}" if words else "")


def _by(event: e.CommandEvent) -> str:
    return f" by {event.by}" if event.by else ""


def _items_of(entry: t.Entry) -> Iterator[Item]:
    match entry:
        case t.Said(origin="user"):
            tag = "withdrawn" if entry.standing == "withdrawn" else entry.mode.replace("_", "-")
            names = tuple(document.name for document in entry.message.documents)
            yield Said("user", entry.message.text, entry.by, tag, len(entry.images), documents=names)
        case t.Said(origin="agent"):
            yield Said("agent", entry.message.text, entry.by or "its parent", "written by the parent agent")
        case t.Said(origin="model"):
            if entry.thinking:
                yield Aside("Thinking", "\n\n".join(entry.thinking))
            if entry.message.text.strip():
                began = (entry.model_call or entry).event.seq
                tag, feedback = "interrupted" * entry.interrupted, tuple(it.event for it in entry.feedback)
                yield Said("assistant", entry.message.text, tag=tag, began_seq=began, feedback=feedback)
        case t.Said():
            yield Aside(_ORIGINS.get(entry.origin, entry.origin), entry.message.text)
        case t.Task(e.CommandEvent() as started):
            yield Note(f"Background task started{_by(started)}: {entry.label}")
        case t.Result(call=t.Task() as task):
            yield Aside(f"Task {entry.status}: {task.label}", entry.content)
        case t.Call() as call:
            yield _call(call)
        case t.Result(event, call) if call.event is event:  # The call was made before this page.
            yield _call(call)
        case t.Request(event, None | t.Task()):
            yield Note(
                f"Asked: {event.prompt}"
                if isinstance(event, e.InputRequest)
                else f"{event.tool} asked for approval"
            )
        case t.Feedback(given, reply=None, replaced=False):
            comment = given.comment and f": {given.comment}"
            yield Note(f"Reply #{given.target_seq} was scored {given.score:g}{_by(given)}{comment}")
        case t.Progress(call=None | t.Task()):
            yield Note(entry.text)
        case t.Answer(event, call=None | t.Task()):
            yield Note(resolution(event, entry.request.event if entry.request else None))
        case t.Step(call=t.Task() as task) | t.Wait(call=t.Task() as task):
            stage = _stage(entry)
            yield Note(f"Task {task.label}: {stage.name}, {stage.label or stage.status}")
        case t.Note(e.Repair(problem=problem)):
            yield Aside("The model was asked to mend its reply", problem)
        case t.Note(call=None | t.Task()) if note := _note_of(entry.event):
            yield note


def _call(call: t.Call) -> Call:
    remarks = []
    if call.verdict and call.verdict.dry_run and call.verdict.decision != "allow":
        remarks.append(f"Dry run: the policy would {call.verdict.decision}")
    for request in call.requests:
        remarks += [f"Asked: {request.event.prompt}"] if isinstance(request.event, e.InputRequest) else []
        remarks += [progress.text for progress in request.progress]
        remarks += [resolution(request.answer.event, request.event)] if request.answer else []
    child = call.subagent.session if call.subagent else ""
    if (attempts := len(call.attempts)) > 1:
        remarks.append(
            f"It was started {attempts} times. Any start but the last may have had its effect too."
        )
    asked = call.asked if call.asked != call.arguments else ""
    shown = Call(
        call.name,
        call.arguments,
        call.status,
        remarks=tuple(remarks),
        child=child,
        asked=asked,
        attempts=attempts,
    )
    parts: list[t.Step | t.Wait] = [*call.steps, *call.waits]
    parts.sort(key=lambda it: it.event.seq)
    stages = tuple(map(_stage, parts[-_STAGES_MAX:]))
    shown = replace(shown, stages=stages, stages_left_out=len(parts) - len(stages))
    if not (result := call.result):
        return shown
    return replace(
        shown,
        result=result.content,
        result_seq=result.event.seq,
        images=len(result.images),
        duration_s=result.event.time - call.attempts[-1].event.time if call.attempts else None,
        cut=bool(result.event.full_bytes),
        unseen=result.standing != "current",
    )


def _stage(entry: t.Step | t.Wait) -> Stage:
    duration_s = entry.end.time - entry.event.time if entry.end else None
    if isinstance(entry, t.Step):
        end = entry.end
        detail = shorten(end.error or end.result, _GIST_CHARS_MAX) if end else ""
        label = f"recorded{_by(end)}" if end and end.by else ""
        return Stage(entry.event.name, entry.status, label, detail * (detail != "null"), None, duration_s)
    start = entry.event
    name = f"{_WAITS.get(start.kind, 'Wait')}: {start.topic if start.kind == 'signal' else start.name}"
    if entry.is_open:
        return Stage(name, "waiting", until=entry.deadline)
    outcome = entry.end.outcome if entry.end else "withdrawn"
    if outcome == "expired" and entry.event.kind == "sleep":
        return Stage(name, "completed", duration_s=duration_s)
    detail = shorten(entry.signal.data, _GIST_CHARS_MAX) if entry.signal else ""
    status = "completed" if outcome == "signalled" else ""
    return Stage(name, status, _WAIT_ENDS.get(outcome, outcome), detail, None, duration_s)


def _note_of(event: e.StoredEvent) -> Note | None:
    match event:
        case e.ErrorEvent():
            return Note(f"The run failed: {event.message}", "bad")
        case e.ModelCallEnd() if event.error:
            return Note(f"A model call failed: {event.error}", "warn")
        case e.Done() if event.reason in _ENDINGS:
            return Note(_ENDINGS[event.reason], "warn")
        case e.CancelRequested():
            what = f"Stop of {event.task_id}" if event.task_id else "Stop"
            return Note(f"{what} requested{_by(event)}" + (f": {event.reason}" if event.reason else ""))
        case e.SubagentStarted():
            return Note(f"Handed work to {event.agent} in", session=event.session)
        case e.SignalReceived(call_id=""):
            return Note(f"Signal{_by(event)} on {event.topic}: {shorten(event.data, _GIST_CHARS_MAX)}")
        case e.ClockMoved():
            return Note(f"The clock was put forward {event.seconds:,.0f} s{_by(event)}")
        case e.Forked():
            return Note(f"Forked{_by(event)} at event {event.at_seq} of", session=event.source)
        case e.Rewound():
            return Note(f"Rewound{_by(event)} to event {event.to_seq}")
        case e.Hidden(withdrawn=True):
            return Note(f"Message #{event.target_seq} was withdrawn{_by(event)}")
        case e.Hidden():
            return Note(f"Event {event.target_seq} was hidden from the model{_by(event)}")
        case e.Reconfigured():
            names = ("agent", "model", "max_tokens", "max_cost_usd")
            changes = ", ".join(f"{name} {value}" for name in names if (value := getattr(event, name)))
            return Note(f"Reconfigured{_by(event)}: {changes}")
        case e.BudgetRaised(budget):
            caps = ", ".join(
                f"{it} {cap}" for it in ("max_tokens", "max_cost_usd") if (cap := getattr(event, it))
            )
            return Note(f"The {budget.per}’s budget {budget.name} for {budget.window} is now {caps}")
        case e.Compaction():
            return Note(f"Context compacted from {event.tokens_before:,} to {event.tokens_after:,} tokens")
        case e.WorkspaceChanged() if event.changes and not event.baseline:
            return Note("Files changed: " + shorten(", ".join(change.path for change in event.changes), 200))
        case e.Diagnostic():
            return Note(event.message, "plain" if event.level == "info" else "warn")
        case e.UnknownEvent():
            return Note("An event from a newer version of perdure", "warn")
    return None
