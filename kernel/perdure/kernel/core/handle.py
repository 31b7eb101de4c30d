"""From a command to events. A command may be refused; the events that it leads to may not."""

from collections.abc import Mapping
from dataclasses import replace
from typing import assert_never

from perdure.kernel import events as e
from perdure.kernel.core import attachments, signals, waits
from perdure.kernel.core.commands import (
    Answer,
    CallBack,
    Cancel,
    ClaimCall,
    ExpelExecutor,
    Import,
    Log,
    ReturnCall,
    Rewind,
    Send,
    SendSignal,
    SessionCommand,
    Withdraw,
)
from perdure.kernel.core.fold import credit_parent
from perdure.kernel.core.limits import (
    COMMENT_CHARS_MAX,
    QUEUED_BYTES_MAX,
    QUEUED_INPUTS_MAX,
    SCORE_MAX,
    SMALL_INPUT_BYTES,
    WAIT_S_MAX,
)
from perdure.kernel.core.state import State
from perdure.kernel.core.waits import offer
from perdure.kernel.core.waits.shared_budget import is_shared_budget
from perdure.kernel.types import users
from perdure.kernel.types.documents import checked_document
from perdure.kernel.types.errors import RefusedError
from perdure.kernel.types.messages import DocumentBlock, ImageBlock, Message, TextBlock
from perdure.kernel.types.remote import RemoteToolSpec, check_remote_tools
from perdure.kernel.types.users import User
from perdure.kernel.types.view import changes_between


def handle(state: State, command: SessionCommand) -> list[e.StoredEvent]:
    """Return the events that a command leads to, none if it changes nothing, or raise `RefusedError`."""
    if command.id and command.id in state.commands:
        return []
    if state.unknown_seq:
        raise RefusedError("state", too_new(state))
    events: list[e.StoredEvent]
    match command:
        case Send():
            events = [*_declare_tools(state, command), *_send(state, command)]
        case Cancel():
            events = _cancel(state, command) + (_withdraw(state, command, None) if command.withdraw else [])
        case Withdraw():
            events = _withdraw(state, command, command.seq)
        case Answer():
            events = waits.answer(state, command)
        case SendSignal():
            events = signals.receive(state, command)
        case CallBack():
            events = signals.receive_callback(state, command)
        case ClaimCall():
            events = offer.claim(state, command)
        case ReturnCall():
            events = offer.accept_result(state, command)
        case ExpelExecutor():
            events = offer.expel(state, command)
        case Rewind():
            events = [_rewind(state, command)]
        case Import():
            if state.seq:
                raise RefusedError("state", "the session already exists")
            events = [*command.events]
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
    require_user_input(message)
    if not message.text.strip() and all(isinstance(block, TextBlock) for block in message.content):
        raise RefusedError("invalid", "the input is empty")
    if not message.documents:
        return message
    return Message.user(
        *[checked_document(b) if isinstance(b, DocumentBlock) else b for b in message.content]
    )


def require_user_input(message: Message) -> None:
    kinds = TextBlock | ImageBlock | DocumentBlock
    if message.role != "user" or not all(isinstance(block, kinds) for block in message.content):
        raise RefusedError("invalid", "input must be a user message of text, images and documents")


def session_created(
    agent: str, user: User | None, context: str, labels: Mapping[str, str], title: str
) -> e.SessionCreated:
    """Return a session's first event, or raise `RefusedError`."""
    return e.SessionCreated(
        agent,
        user=user and users.checked_user(user),
        context=users.checked_context(context),
        labels=users.checked_labels(labels),
        title=users.checked_title(title),
    )


def _signed(event: e.StoredEvent, command: SessionCommand) -> e.StoredEvent:
    if isinstance(event, e.CommandEvent):
        event = replace(event, command_id=command.id, by=command.by)
    return credit_parent(event, command.creates) if isinstance(event, e.MessageEvent) else event


def _declare_tools(state: State, command: Send) -> list[e.StoredEvent]:
    if command.client_tools is None or command.client_tools == state.client_tools:
        return []
    _check_client_tools(command.client_tools)
    return [e.ClientToolsDeclared(command.client_tools)]


def _check_client_tools(tools: tuple[RemoteToolSpec, ...]) -> None:
    check_remote_tools(tools)
    if asking := [spec.name for spec in tools if spec.needs_approval]:
        # A customer's frontend does not get to fill the staff's inbox.
        raise RefusedError("invalid", f"{asking[0]} needs approval, which a frontend's tool cannot demand")


def _send(state: State, command: Send) -> list[e.StoredEvent]:
    message = checked_input(command.message)
    if command.keeps_documents and message.documents:
        message = attachments.with_paths(state, message)
    if state.run is None:
        start = e.RunStart(state.runs + 1, command.traceparent, command.output_schema)
        return [start, e.MessageEvent(message, "user", client_data=command.client_data)]
    if command.output_schema:
        raise RefusedError("busy", "a run is open, and an output schema is for a new one; wait or cancel")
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
    return [e.Steer(message, command.if_busy, command.client_data)]


def _size_bytes(message: Message) -> int:
    files = sum(len(block.data) for block in message.content if isinstance(block, ImageBlock | DocumentBlock))
    return files + len(message.text.encode(errors="replace"))


def _cancel(state: State, command: Cancel) -> list[e.StoredEvent]:
    if command.task_id and command.task_id not in state.tasks:
        raise RefusedError("not_found", f"no task {command.task_id!r} is running")
    if command.creates and state.seq == 0:  # A subagent that is stopped before it starts still reports.
        return [e.RunStart(1), e.CancelRequested(reason=command.reason)]
    nothing_to_stop = state.idle and state.compaction_request is None
    return [] if nothing_to_stop else [e.CancelRequested(command.task_id, command.reason)]


def _withdraw(state: State, command: Cancel | Withdraw, seq: int | None) -> list[e.StoredEvent]:
    others = {it.entry.seq for it in state.queue if command.own_only and it.by != command.by}
    queued = [entry.seq for entry in state.queued_input if entry.seq not in others]
    if seq is None:
        return [e.Hidden(each, withdrawn=True) for each in queued]
    if seq in state.withdrawn:
        return []
    if seq not in queued and (command.own_only or seq not in state.signals):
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
        case e.ClientToolsDeclared():
            _check_client_tools(event.tools)
            return event.tools != state.client_tools
        case e.SubagentCompleted():
            return event.session in state.waits
        case e.ClockMoved() if not 0 < event.seconds <= WAIT_S_MAX:
            raise RefusedError(
                "invalid", f"the clock moves forward, by up to ten years, not by {event.seconds} s"
            )
        case e.Feedback() if not abs(event.score) <= SCORE_MAX:
            raise RefusedError("invalid", f"a score is from -{SCORE_MAX} to {SCORE_MAX}, not {event.score}")
        case e.Feedback() if (size := len(event.comment)) > COMMENT_CHARS_MAX:
            raise RefusedError(
                "limit", f"comment has {size}, over the limit of {COMMENT_CHARS_MAX} characters"
            )
        case e.InputResolved():  # The host has found room in a budget. Any other request takes an `Answer`.
            return event.decision == "withdrawn" and is_shared_budget(state.requests.get(event.id))
        case e.ErrorEvent():
            return state.run is not None
    return True


def _require_idle(state: State, action: str) -> None:
    if not state.idle:
        raise RefusedError("busy", f"the session has a run or task open; wait or cancel, then {action}")
