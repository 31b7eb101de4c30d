"""What can be asked of a session from outside. A command may be refused; the events it leads to may not."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, assert_never, get_args

from perdure.kernel import events as e
from perdure.kernel.core.fold import credit_parent
from perdure.kernel.core.limits import QUEUED_BYTES_MAX, QUEUED_INPUTS_MAX, SMALL_INPUT_BYTES
from perdure.kernel.core.state import State
from perdure.kernel.types.errors import RefusedError
from perdure.kernel.types.messages import ImageBlock, Message, TextBlock
from perdure.kernel.types.text import clean_text, parse_object
from perdure.kernel.types.view import View, changes_between


@dataclass(frozen=True, slots=True, kw_only=True)
class _Command:
    id: str = ""  # A command with an id applies once, however often it is sent.
    by: str = ""
    creates: e.SessionCreated | None = None  # Logged first if the session is new.


@dataclass(frozen=True, slots=True)
class Send(_Command):
    """Start a run. If one is open, `if_busy` says what becomes of the message."""

    message: Message
    if_busy: e.SteerMode | Literal["reject"] = "steer"
    traceparent: str = ""


@dataclass(frozen=True, slots=True)
class Cancel(_Command):
    """Stop one background task, or everything. Queued input is kept for the next run, unless `withdraw`."""

    task_id: str = ""
    reason: str = ""
    withdraw: bool = False


@dataclass(frozen=True, slots=True)
class Withdraw(_Command):
    """Take back the input that event `seq` queued, or with no `seq` all queued input."""

    seq: int | None = None


@dataclass(frozen=True, slots=True)
class Answer(_Command):
    """Close a request. `text` is the answer to a question, a call's real result, or why it is denied."""

    request_id: str
    allow: bool
    text: str = ""
    arguments: str = ""
    always: e.Always = ""
    second_person: bool = False  # Refuse an approval from whoever started the work.
    shown: str = ""  # An edit as the approver saw it, which is set when it has been checked.


@dataclass(frozen=True, slots=True)
class Rewind(_Command):
    """Give the model `view` again, which it had at `to_seq`. Refused if the log is past `expected_head`."""

    to_seq: int
    view: View
    expected_head: int | None = None


@dataclass(frozen=True, slots=True)
class Log(_Command):
    """Log an event that says all there is to say, if the session's state allows it."""

    event: (
        e.SessionCreated
        | e.Reconfigured
        | e.Hidden
        | e.CompactionRequested
        | e.BackgroundStarted
        | e.SubagentCompleted
        | e.WorkspaceChanged
        | e.ErrorEvent
        | e.Diagnostic
    )


SessionCommand: TypeAlias = Send | Cancel | Withdraw | Answer | Rewind | Log


def handle(state: State, command: SessionCommand) -> list[e.StoredEvent]:
    """Return the events that a command leads to, none if it changes nothing, or raise `RefusedError`."""
    if command.id and command.id in state.commands:
        return []
    if state.unknown_seq:
        raise RefusedError("state", too_new(state))
    events: list[e.StoredEvent]
    match command:
        case Send():
            events = _send(state, command)
        case Cancel():
            events = _cancel(state, command) + (_withdraw(state, None) if command.withdraw else [])
        case Withdraw():
            events = _withdraw(state, command.seq)
        case Answer():
            events = _answer(state, command)
        case Rewind():
            events = [_rewind(state, command)]
        case Log():
            events = [command.event] if _admits(state, command.event) else []
        case _:
            assert_never(command)
    if events and command.creates and state.seq == 0:
        events.insert(0, command.creates)
    return [_signed(event, command) for event in events]


def too_new(state: State) -> str:
    return f"event {state.unknown_seq} was written by a newer perdure; upgrade to run this session"


def checked_input(message: Message) -> Message:
    """Return a message that a person may send, or raise `RefusedError`."""
    if message.role != "user" or not all(isinstance(b, TextBlock | ImageBlock) for b in message.content):
        raise RefusedError("invalid", "input must be a user message of text and images")
    if not message.text.strip() and not any(isinstance(block, ImageBlock) for block in message.content):
        raise RefusedError("invalid", "the input is empty")
    return message


def _signed(event: e.StoredEvent, command: SessionCommand) -> e.StoredEvent:
    if isinstance(event, e.CommandEvent):
        event = replace(event, command_id=command.id, by=command.by)
    return credit_parent(event, command.creates) if isinstance(event, e.MessageEvent) else event


def _send(state: State, command: Send) -> list[e.StoredEvent]:
    message = checked_input(command.message)
    if state.run is None:
        return [e.RunStart(state.runs + 1, command.traceparent), e.MessageEvent(message, "user")]
    if command.if_busy == "reject":
        raise RefusedError("busy", "a run is open; steer it, follow it up, interrupt it or wait")
    if len(state.queue) >= QUEUED_INPUTS_MAX:
        raise RefusedError("limit", f"{QUEUED_INPUTS_MAX} inputs are already queued, which is the limit")
    if state.queue and (size := _size_bytes(message)) > SMALL_INPUT_BYTES:
        queued = sum(_size_bytes(each.entry.message) for each in state.queue)
        if queued + size > QUEUED_BYTES_MAX:
            raise RefusedError(
                "limit",
                f"{queued} bytes of input are already queued, and {size} more would pass the limit of "
                f"{QUEUED_BYTES_MAX}; wait until the model has read them, or withdraw some",
            )
    return [e.Steer(message, command.if_busy)]


def _size_bytes(message: Message) -> int:
    images = sum(len(block.data) for block in message.content if isinstance(block, ImageBlock))
    return images + len(message.text.encode(errors="replace"))


def _cancel(state: State, command: Cancel) -> list[e.StoredEvent]:
    if command.task_id and command.task_id not in state.tasks:
        raise RefusedError("not_found", f"no task {command.task_id!r} is running")
    if command.creates and state.seq == 0:  # A subagent that is stopped before it starts still reports.
        return [e.RunStart(1), e.CancelRequested(reason=command.reason)]
    nothing_to_stop = state.idle and state.compaction_request is None
    return [] if nothing_to_stop else [e.CancelRequested(command.task_id, command.reason)]


def _withdraw(state: State, seq: int | None) -> list[e.StoredEvent]:
    queued = [entry.seq for entry in state.queued_input]
    if seq is None:
        return [e.Hidden(each, withdrawn=True) for each in queued]
    if seq in state.withdrawn:
        return []
    if seq not in queued:
        problem = f"event {seq} is not queued input; if the model has been given it, hide it or rewind"
        raise RefusedError("state", problem)
    return [e.Hidden(seq, withdrawn=True)]


def _rewind(state: State, command: Rewind) -> e.Rewound:
    if command.expected_head not in (None, state.seq):
        problem = f"the session is at event {state.seq}, not {command.expected_head}"
        raise RefusedError("state", f"{problem}; read what is new, then rewind it", head=str(state.seq))
    _require_idle(state, "rewind it")
    if state.compaction_request:
        raise RefusedError("busy", "the session is being compacted; wait or cancel, then rewind it")
    # Input that was queued at that point joins the view, but not if it has been withdrawn since.
    entries = [entry for entry in command.view.entries if entry.seq not in state.withdrawn]
    return e.Rewound(command.to_seq, changes_between(state.view.entries, entries), command.view.working_state)


def _answer(state: State, command: Answer) -> list[e.StoredEvent]:
    request = open_request(state, command.request_id)
    if command.always not in get_args(e.Always):
        raise RefusedError("invalid", f"always is 'call' or 'tool', not {command.always!r}")
    command = replace(command, text=clean_text(command.text))
    decision: e.Resolution = "allow" if command.allow else "deny"
    if isinstance(request, e.ApprovalRequest) or (request.kind == "unknown_outcome" and not command.text):
        task = state.tasks.get(request.call_id)  # To have a call run again is to allow it too.
        starter = task.start.by if task and task.start.by else state.started_by
        if command.allow and command.second_person and command.by == starter:
            raise RefusedError("forbidden", f"{command.by} started this run, so someone else must approve")
    if isinstance(request, e.ApprovalRequest):
        if not command.allow:
            return [e.ApprovalResolved(request.id, request.call_id, "deny", command.text)]
        edit, always, shown = command.arguments, command.always, command.shown
        return [e.ApprovalResolved(request.id, request.call_id, "allow", command.text, edit, always, shown)]
    if request.kind == "question" and command.allow and not command.text.strip():
        raise RefusedError("invalid", f"request {request.id} is a question; answer it with text")
    events: list[e.StoredEvent] = [e.InputResolved(request.id, decision, command.text, request.call_id)]
    if request.kind == "budget":
        stop = e.CancelRequested(reason="the budget was not raised")
        events.append(_raise_budget(command.arguments or request.arguments) if command.allow else stop)
    return events


def open_request(state: State, request_id: str) -> e.Request:
    """Find a pending request, or refuse with what became of it."""
    if request := state.requests.get(request_id):
        return request
    if request_id not in state.resolved:
        raise RefusedError("not_found", f"there is no request {request_id!r}")
    decision, by = state.resolved[request_id]
    what = {"allow": "allowed", "deny": "denied"}.get(decision, decision) + (f" by {by}" if by else "")
    raise RefusedError("answered", f"request {request_id} was already {what}", decision=decision, by=by)


def _raise_budget(arguments: str) -> e.Reconfigured:
    caps = parse_object(arguments)
    kinds = {"max_tokens": (int,), "max_cost_usd": (int, float)}
    if not caps or any(type(cap) not in kinds.get(name, ()) or cap <= 0 for name, cap in caps.items()):
        raise RefusedError("invalid", "give a positive max_tokens, max_cost_usd or both")
    return e.Reconfigured(**caps)


def _admits(state: State, event: e.StoredEvent) -> bool:
    match event:
        case e.SessionCreated() if state.seq:
            raise RefusedError("state", "the session already exists")
        case e.Hidden():
            entries = [*state.view.entries, *(queued.entry for queued in state.queue)]
            if state.run and state.run.turn:
                raise RefusedError("busy", "a turn is open; wait for it or cancel it, then hide the event")
            if not any(entry.seq == event.target_seq for entry in entries):
                raise RefusedError("invalid", f"event {event.target_seq} is not in the model's view")
        case e.WorkspaceChanged():
            _require_idle(state, "change its files")
        case e.BackgroundStarted() if event.id in state.tasks or event.id in state.calls:
            raise RefusedError("state", f"a task or call with the id {event.id!r} is already running")
        case e.SubagentCompleted():
            return event.session in state.children
        case e.ErrorEvent():
            return state.run is not None
    return True


def _require_idle(state: State, action: str) -> None:
    if not state.idle:
        raise RefusedError("busy", f"the session has a run or task open; wait or cancel, then {action}")
