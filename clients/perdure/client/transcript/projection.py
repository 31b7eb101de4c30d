"""From events to entries. What began before a stretch of the log has as much as later events tell."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator

from perdure.client.transcript.entries import (
    Answer,
    Attempt,
    Call,
    Entry,
    Feedback,
    ModelCall,
    Note,
    Progress,
    Request,
    Result,
    Said,
    Standing,
    Step,
    Task,
    Wait,
)
from perdure.kernel import (
    NO_USAGE,
    ImageBlock,
    events as e,
)
from perdure.kernel.internal import credit_parent, outcome_unknown, people_in


class Transcript:
    """Iterate it for `entries`, and then for what is `queued` until the model next reads.

    `created` stands in for the log's first event, if the stretch lacks it. `keep` bounds `entries`.
    """

    def __init__(
        self,
        events: Iterable[e.AgentEvent] = (),
        *,
        created: e.SessionCreated | None = None,
        keep: int | None = None,
    ) -> None:
        self.entries: deque[Entry] = deque(maxlen=keep)
        self.queued: list[Entry] = []
        self.model_call: ModelCall | None = None  # The one under way.
        self.usage = NO_USAGE  # With summaries and finished subagents. A fork does not pay for its source.
        self._created = created
        self._reply: Said | None = None
        self._needs_reply = True
        self._calls: dict[str, Call] = {}
        self._parked: set[str] = set()  # These calls start again only to take the answer they waited for.
        self._requests: dict[str, Request] = {}
        self._signals: dict[int, e.SignalReceived] = {}  # Those that nothing has taken.
        self._retractions: deque[e.Rewound | e.Hidden] = deque(maxlen=keep)
        for event in events:
            self.add(event)

    def __iter__(self) -> Iterator[Entry]:
        return iter((*self.entries, *self.queued))

    def add(self, event: e.AgentEvent) -> list[Entry]:
        """Take the next event or delta, and return the entries that are new or have a new standing.

        A new entry has this `event`. A `ModelCall` also comes again as it grows, and if it is dropped.
        The end of a `Step` or a `Wait` is a `Note`, and is also set as its `end`.
        """
        if not isinstance(event, e.Delta):
            return [*self._close(event), *self._deliver(event), *self._place(event), *self._retract(event)]
        if not (self.model_call and self.model_call.event.seq == event.call_seq):
            self.model_call = ModelCall(e.ModelCallStart(seq=event.call_seq))
        part = "text" if isinstance(event, e.TextDelta) else "thinking"
        if event.offset <= len(held := getattr(self.model_call, part)):
            setattr(self.model_call, part, held[: event.offset] + event.text)
        return [self.model_call]

    def _close(self, event: e.StoredEvent) -> Iterator[Entry]:
        if self.model_call and isinstance(event, e.ModelCallStart | e.TurnEnd | e.Done | e.Forked):
            self.model_call.status = "dropped"
            yield self.model_call
            self.model_call = None
        if isinstance(event, e.Forked):
            self._requests.clear()
            self.usage = NO_USAGE
            for call in list(self._calls.values()):
                started = call.attempts and call.id not in self._parked
                text = (
                    outcome_unknown("the session was forked")
                    if started
                    else "Cancelled: the session was forked before this call could finish."
                )
                self.entries.append(
                    result := self._end(event, call, text, "unknown" if started else "cancelled")
                )
                yield result

    def _deliver(self, event: e.StoredEvent) -> list[Entry]:
        """What is queued joins the conversation at the same events as in the kernel's fold."""
        match event:
            case e.Hidden():
                due = [it for it in self.queued if it.event.seq == event.target_seq]
            case e.TurnStart() | e.ModelCallStart(attempt=1) if (
                self._needs_reply or event.type != "turn_start"
            ):
                due = [it for it in self.queued if not (isinstance(it, Said) and it.mode == "follow_up")]
            case e.TurnStart() | e.RunStart() | e.Forked() | e.Rewound():
                due = self.queued
            case _:
                return []
        self.queued = [it for it in self.queued if it not in due]
        self.entries += due
        self._needs_reply |= bool(due) and not isinstance(event, e.Hidden)
        for entry in due:
            entry.standing = "current"
        return [] if isinstance(event, e.Hidden) else due

    def _place(self, event: e.StoredEvent) -> list[Entry]:
        if not (entry := self._read(event)):
            return []
        if isinstance(event, e.Steer | e.BackgroundCompleted):
            entry.standing = "queued"
        (self.queued if entry.standing == "queued" else self.entries).append(entry)
        return [entry]

    def _read(self, event: e.StoredEvent) -> Entry | None:
        call = self._calls.get(getattr(event, "call_id", ""))
        if isinstance(event, e.ModelCallEnd | e.Compaction | e.SubagentCompleted):
            self.usage += event.usage
        match event:
            case e.SessionCreated():
                self._created = event
            case e.ModelCallStart():
                self.model_call = ModelCall(event)
                return self.model_call
            case e.ModelCallEnd() if self.model_call:
                self.model_call.end = event
            case e.MessageEvent(origin="tool") if results := event.message.tool_results:  # It was imported.
                told = results[0]
                call = self._calls.get(told.call_id) or Call(event, told.call_id, "", "", "")
                return self._end(
                    event, call, told.content, "failed" if told.is_error else "completed", told.images
                )
            case e.MessageEvent():
                return self._said(event)
            case e.Steer():
                return Said(event, event.message, "user", event.by, event.mode)
            case e.Repair():
                self._needs_reply = True
            case e.ToolUse():
                call = Call(event, event.call_id, event.name, event.arguments, event.arguments, self._reply)
                return self._calls.setdefault(call.id, call)
            case e.BackgroundStarted():
                task = Task(event, event.id, event.tool, event.arguments, event.arguments, label=event.label)
                task.continues = event.call_id if event.tool and event.id == f"task-{event.call_id}" else ""
                if call and task.continues:
                    call.moved = True
                return self._calls.setdefault(task.id, task)
            case e.PermissionDecision() if call:
                call.verdict = event
                return None
            case e.ToolCallStart() | e.CallClaimed() if call:
                return self._start(event, call)
            case e.SubagentStarted() if call:
                call.subagent = event
                self._parked.add(call.id)
            case e.StepStarted() | e.StepEnded() if call:
                return self._step(event, call)
            case e.WaitStarted() if call:
                call.status = "waiting"
                self._parked.add(call.id)
                call.waits.append(Wait(event, call, event.deadline))
                return call.waits[-1]
            case e.WaitEnded():
                signal = self._signals.pop(event.signal_seq, None)
                if call and call.waits and (wait := call.waits[-1]).event.id == event.id:
                    wait.end, wait.signal, call.status = event, signal, "pending"
            case e.SignalReceived():
                self._signals[event.seq] = event
            case e.SignalDelivered():
                self._signals.pop(event.signal_seq, None)
            case e.Hidden():
                self._signals.pop(event.target_seq, None)
            case e.ClockMoved():
                for wait in (it for each in self._calls.values() for it in each.waits[-1:] if it.is_open):
                    wait.deadline = wait.deadline and wait.deadline - event.seconds
            case e.ApprovalRequest() | e.InputRequest():
                return self._ask(event, call)
            case e.Vote() | e.Escalated():
                progress = Progress(event, self._requests.get(event.id), call)
                if progress.request:
                    progress.request.progress.append(progress)
                return progress
            case e.ApprovalResolved() | e.InputResolved():
                return self._answer(event, call)
            case e.ToolResult():
                call = call or Call(event, event.call_id, event.name, "", "")
                return self._end(event, call, event.content, event.status, event.images)
            case e.BackgroundCompleted():
                call = self._calls.get(event.id) or Task(event, event.id, "", "", "", label=event.label)
                return self._end(event, call, event.content, event.status)
            case e.Feedback():
                return self._feedback(event)
        return Note(event, call)

    def _feedback(self, event: e.Feedback) -> Feedback:
        given, author = Feedback(event, None), people_in(event.by)[0]
        for entry in reversed(self.entries):
            if isinstance(entry, Feedback) and entry.event.target_seq == event.target_seq:
                entry.replaced |= people_in(entry.event.by)[0] == author
            elif isinstance(entry, Said) and entry.event.seq == event.target_seq:
                given.reply, entry.feedback = (
                    entry,
                    [*(it for it in entry.feedback if not it.replaced), given],
                )
                break
        return given

    def _said(self, event: e.MessageEvent) -> Said:
        credited = credit_parent(event, self._created)
        said = Said(event, event.message, credited.origin, credited.by, interrupted=event.interrupted)
        if said.origin == "model":
            self._reply, self._needs_reply = said, bool(event.message.tool_calls)
            said.model_call, self.model_call = self.model_call, None
            if said.model_call:
                said.model_call.status = "replied"
        self._needs_reply |= said.origin in ("user", "agent")
        return said

    def _start(self, event: e.ToolCallStart | e.CallClaimed, call: Call) -> Attempt | None:
        call.status, call.resumed_seq = "running", event.seq
        if call.id in self._parked:
            self._parked.remove(call.id)
            return None
        call.attempts.append(Attempt(event, call, len(call.attempts) + 1))
        return call.attempts[-1]

    def _step(self, event: e.StepStarted | e.StepEnded, call: Call) -> Entry:
        begun = next((it for it in reversed(call.steps) if it.event.name == event.name), None)
        if isinstance(event, e.StepEnded) and begun and not begun.end:
            begun.end = event
            return Note(event, call)
        call.steps.append(Step(event, call, event if isinstance(event, e.StepEnded) else None))
        return call.steps[-1]

    def _ask(self, event: e.Request, call: Call | None) -> Request:
        request = self._requests[event.id] = Request(event, call)
        if call:
            call.requests.append(request)
            call.status = "waiting"
            is_question = isinstance(event, e.InputRequest) and event.kind == "question"
            if is_question and call.attempts and call.attempts[-1].event.retry_safe:
                self._parked.add(call.id)
        return request

    def _answer(self, event: e.Resolved, call: Call | None) -> Answer:
        answer = Answer(event, self._requests.pop(event.id, None), call)
        if answer.request:
            answer.request.answer = answer
        if call:
            call.status, call.arguments = "pending", answer.edit or call.arguments
        return answer

    def _end(
        self, event: e.StoredEvent, call: Call, content: str, status: str, images: tuple[ImageBlock, ...] = ()
    ) -> Result:
        self._calls.pop(call.id, None)
        self._parked.discard(call.id)
        call.result, call.status = Result(event, call, content, status, images), status
        return call.result

    def _retract(self, event: e.StoredEvent) -> Iterator[Entry]:
        """Walks backwards, because a rewind also undoes the rewinds and hides that it goes back over."""
        if not isinstance(event, e.Rewound | e.Hidden):
            return
        self._retractions.append(event)
        edges: list[int] = []  # Where each stretch that was rewound ends and begins, latest first.
        taken: dict[int, Standing] = {}
        for each in reversed(self._retractions):
            stands = not edges or each.seq < edges[-1]
            if isinstance(each, e.Hidden) and (stands or each.withdrawn):
                taken[each.target_seq] = "withdrawn" if each.withdrawn else "hidden"
            elif isinstance(each, e.Rewound) and stands:
                edges += each.seq, each.to_seq + 1
        edges.reverse()
        for entry in self.entries:
            seq = entry.reply.event.seq if isinstance(entry, Call) and entry.reply else entry.event.seq
            standing = taken.get(seq) or ("rewound" if bisect_right(edges, seq) % 2 else "current")
            if entry.standing != standing:
                entry.standing = standing
                yield entry
