"""From events to state: the one function that a live run, a resumed run and a replay all use.

A session is idle or has one open run; a run has at most one open turn; a turn is a model call and
then its tool calls. Whatever arrives meanwhile (steers, follow-ups, task completions) waits in a
queue and joins the view just before a model call, so nothing ever parts a call from its result.
Results join the view when the turn ends, in the order of the calls.

Nothing here reads a clock, draws a number or does I/O, and a step's events cost the same however
long the log is. `decide` reads the state and says what happens next.
"""

from collections.abc import Iterable
from dataclasses import replace

from perdure.kernel import events as e
from perdure.kernel.core import attachments, notices, waits
from perdure.kernel.core.state import Call, Queued, Run, Shown, Signal, State, Step, Task, Turn, remember
from perdure.kernel.core.waits import offer
from perdure.kernel.core.waits.approval import call_digest
from perdure.kernel.types.errors import InvalidLogError
from perdure.kernel.types.messages import NO_USAGE, Message, ToolCall, ToolResultBlock, call_number
from perdure.kernel.types.text import parse_object
from perdure.kernel.types.tokens import estimate_tokens
from perdure.kernel.types.view import INPUT_ORIGINS, ORIGIN_OF_ROLE, Entry

DELEGATION_ID = "delegate"
"""The id of the command with which a parent starts a subagent."""


def fold_events(events: Iterable[e.StoredEvent], up_to: int | None = None) -> State:
    """Return the state that a log leads to, or led to at sequence number `up_to`.

    `state.view.messages` is the conversation as the model would see it. A list of nothing but
    `MessageEvent`s folds too, into that conversation. Raise `InvalidLogError` for an event out of place.
    """
    state = State()
    for event in events:
        if up_to is not None and state.seq >= up_to:
            break
        if not isinstance(event, e.Event):
            raise TypeError(f"fold_events takes events, such as MessageEvent(message), not {event!r:.200}")
        try:
            apply(state, event)
        except KeyError as missing:
            raise InvalidLogError(
                f"event {state.seq} ({event.type}) names {missing}, which is not open"
            ) from None
    return state


def credit_parent(event: e.MessageEvent, created: e.SessionCreated | None) -> e.MessageEvent:
    """Put a subagent's prompt under its parent agent's name. Any other message is returned as it is.

    Readers need this too, because release 0.1.0 stored the prompt as the words of whoever started the work.
    """
    if event.origin == "user" and event.command_id == DELEGATION_ID and created and created.ancestors:
        return replace(event, origin="agent", by="".join(created.ancestor_agents[-1:]))
    return event


def apply(state: State, event: e.StoredEvent) -> None:
    """Advance `state` by one event, in place."""
    state.seq += 1
    if isinstance(event, e.CommandEvent) and event.command_id and event.command_id not in state.commands:
        remember(state.commands, event.command_id, state.seq)
    # Matching on the tag, with a step's own events first, is the quickest form that mypy can check.
    match event.type:
        case "tool_use" | "permission_decision" | "context_status" | "diagnostic":
            pass
        case "turn_start":
            run = _run(state)
            run.turns, run.turn, run.wait = event.turn, Turn(event.turn), None
            state.turn_traceparent = event.traceparent
            _deliver(state, follow_ups=not run.needs_reply)
        case "model_call_start":
            turn = _turn(state)
            state.unmetered_calls += turn.awaits_usage
            turn.attempts, turn.awaits_usage = event.attempt, True
            if event.attempt == 1:  # A later attempt repeats the request exactly.
                _deliver(state, follow_ups=False)
        case "model_call_end":
            state.spend(event.usage)
            state.unmetered_calls += event.finish_reason in ("interrupted", "broken")
            if state.run and state.run.turn:
                state.run.turn.awaits_usage = False
            if event.estimated_tokens and event.usage.input_tokens:
                state.view.calibrate(event.estimated_tokens, event.usage.input_tokens)
        case "message":
            _add_message(state, credit_parent(event, state.created))
        case "tool_call_start":
            call = state.calls[event.call_id]
            call.phase, call.retry_safe, call.started_here = "started", event.retry_safe, True
        case "tool_result":
            call = state.calls[event.call_id]
            call.phase, call.result = "done", event
        case "call_claimed":
            offer.apply_claim(state, event)
        case "offer_closed" if event.late:
            offer.apply_late_result(state, event)
        case "turn_end":
            _end_turn(state, "the turn ended")
        case "run_start":
            state.runs, state.started_by = event.run, event.by
            state.run = Run(event.run, event.traceparent, event.output_schema)
            _deliver(state, follow_ups=True)
        case "done":
            state.run, state.last_done = None, event
            for queued in state.queue if event.reason in ("max_turns", "error") else ():
                queued.wakes &= queued.entry.origin == "user"  # Or tasks could keep a failing agent going.
        case "run_stopping":
            _run(state).stopping = event.reason
        case "error":
            if state.run:
                state.run.error = event
        case "repair":
            run = _run(state)
            run.repairs += 1
            run.needs_reply = _turn(state).replied = True
            state.view.add_message(Message.user(event.prompt), "notice", state.seq)
        case "workspace_changed":
            if state.attachments:
                attachments.follow_workspace(state, event)
        case "steer":
            attachments.receive(state, event.message)
            entry = Entry(event.message, "user", state.seq)
            state.queue.append(Queued(entry, event.mode == "follow_up", by=event.by))
            if event.mode == "interrupt" and state.run:
                state.run.aborting = True
        case "cancel_requested":
            if event.task_id:
                state.tasks[event.task_id].cancelling = True
            else:
                _cancel_everything(state)
        case "background_started":
            _start_task(state, event)
        case "background_completed":
            _complete_task(state, event)
        case "step_started":
            call = state.calls[event.call_id]
            call.steps[event.name] = Step(event)
            call.versions.add(event.fingerprint)
        case "step_ended":
            call = state.calls[event.call_id]
            call.steps.setdefault(event.name, Step()).end = event
            call.step_chars += len(event.result) + len(event.error)
        case "callback_created":
            state.calls[event.call_id].callbacks.setdefault(event.id, False)
        case "signal_received":
            _queue_signal(state, event)
        case "signal_delivered":
            del state.signals[event.signal_seq]
            _run(state).needs_reply = True
        case "clock_moved":
            state.clock_offset_s += event.seconds
            for wait in state.waits.values():
                wait.deadline = wait.deadline and wait.deadline - event.seconds
                wait.moved_s += event.seconds
        case "parent_notified":
            state.owes_parent = False
        case "compaction_requested":
            state.compaction_request = event
        case "compaction" | "rewound":
            state.view.splice(event.splices)
            if event.working_state is not None:
                state.view.working_state = event.working_state
            if isinstance(event, e.Rewound):
                state.queue.clear()
                state.signals.clear()
                attachments.rewind(state, event)
                state.always_allowed = {}  # What the approver saw may have been taken back.
                return
            state.spend(event.usage)
            if state.seq == 1:  # A conversation from a `Store`, whose call ids must not be given out again.
                ids = [call.id for message in state.view.messages for call in message.tool_calls]
                state.calls_made = max(map(call_number, ids), default=0)
            if event.reason == "requested":
                state.compaction_request = None
        case "hidden":
            state.view.hide(event.target_seq)
            attachments.hide(state, event.target_seq)
            state.queue = [queued for queued in state.queue if queued.entry.seq != event.target_seq]
            if event.withdrawn:
                state.signals.pop(event.target_seq, None)
                remember(state.withdrawn, event.target_seq, event.by)
        case "session_created":
            state.created, state.agent, state.owes_parent = event, event.agent, bool(event.ancestors)
            state.model = event.model
        case "configured":
            state.config_digest = event.digest
            specs = "".join(tool.name + tool.description + tool.parameters for tool in event.tools)
            state.view.overhead_tokens = estimate_tokens(event.system + specs)
        case "client_tools_declared":
            state.client_tools = event.tools
        case "reconfigured":
            _reconfigure(state, event)
        case "forked":
            come_to_rest(state, "the session was forked")
            state.usage, state.unmetered_calls, state.owes_parent, state.last_done = NO_USAGE, 0, False, None
            state.always_allowed = {}  # The approver allowed it for the source alone.
            state.unsettled_claims = {}
            state.attachments = dict.fromkeys(state.attachments, False)  # Its workspace is a new one.
            if state.created:  # A subagent's fork has no parent, but is still bound by its policies.
                state.created = replace(state.created, ancestors=(), parent_call_id="")
            state.commands = {event.command_id: state.seq} if event.command_id else {}
        case "custom":
            state.custom[event.name] = event.data
        case "feedback" | "budget_raised":
            pass
        case "unknown":
            if not event.informational and not state.unknown_seq:
                state.unknown_seq = state.seq
        case _:
            waits.apply(state, event)


def come_to_rest(state: State, cause: str) -> None:
    """Close whatever is open, without running any of it: how a fork or a rewind begins."""
    if state.run and state.run.turn:
        _end_turn(state, cause)
    if not state.runs:
        _close_imported_calls(state, cause)
    for task in state.tasks.values():
        ended = notices.BackgroundCompletion(
            task.start.id, task.start.label, f"Cancelled: {cause}.", "cancelled"
        )
        state.queue.append(
            Queued(Entry(notices.background_completion_message(ended), "task", task.start.seq))
        )
    _deliver(state, follow_ups=True)
    state.run = state.compaction_request = None
    state.calls, state.waits, state.tasks, state.signals = {}, {}, {}, {}


def _close_imported_calls(state: State, cause: str) -> None:
    """A cut in an imported history may part calls from their results, which every provider refuses."""
    unanswered: list[ToolCall] = []
    for message in state.view.messages:
        unanswered = unanswered[1:] if message.role == "tool" else message.tool_calls
    for call in unanswered:
        block = ToolResultBlock(call.id, f"The result is not known: {cause} before it.", is_error=True)
        state.view.add_message(Message("tool", (block,)), "tool", 0)


def _add_message(state: State, event: e.MessageEvent) -> None:
    if event.origin == "model" and not state.runs:  # A conversation that was put together by hand.
        event = replace(event, origin=ORIGIN_OF_ROLE[event.message.role])
        state.calls_made += len(event.message.tool_calls)
        return state.view.add_message(event.message, event.origin, state.seq)
    state.view.add_message(event.message, event.origin, state.seq)
    if event.origin in INPUT_ORIGINS and state.run:
        state.run.needs_reply = True
    if event.origin != "model":
        return attachments.receive(state, event.message)
    run, turn = _run(state), _turn(state)
    turn.replied = True
    for call in event.message.tool_calls:
        state.calls[call.id] = Call(call, event.time)
        turn.call_ids.append(call.id)
    state.calls_made += len(turn.call_ids)
    run.text, run.needs_reply = event.message.text, bool(turn.call_ids)
    if turn.call_ids:
        run.repairs = 0


def _end_turn(state: State, cause: str) -> None:
    turn = _turn(state)
    state.unmetered_calls += turn.awaits_usage
    for call_id in turn.call_ids:
        call = state.calls.pop(call_id)
        result = call.result or notices.closing_result(call, cause)
        block = ToolResultBlock(call_id, notices.told_to_model(call, result), result.is_error, result.images)
        state.view.add_message(Message("tool", (block,)), "tool", result.seq)
    _run(state).turn = None


def _deliver(state: State, *, follow_ups: bool) -> None:
    if not state.queue:
        return
    arrived, state.queue = state.queue, []
    for queued in arrived:
        if queued.follow_up and not follow_ups:
            state.queue.append(queued)
            continue
        state.view.add(queued.entry)
        if state.run:
            state.run.needs_reply, state.run.repairs = True, 0


def _cancel_everything(state: State) -> None:
    """Queued input is kept for the next run, but no longer starts one."""
    if state.run:
        state.run.aborting = state.run.cancelled = True
    for task in state.tasks.values():
        task.cancelling = True
    for queued in state.queue:
        queued.wakes = False
    for signal in state.signals.values():
        signal.wakes = False
    state.compaction_request = None


def _queue_signal(state: State, event: e.SignalReceived) -> None:
    signal = Signal(event, event.wakes, state.clock_offset_s)
    if event.call_id:
        call = state.calls[event.call_id]
        call.callbacks[event.topic], call.signals[state.seq] = True, signal
    else:
        state.signals[state.seq] = signal


def _start_task(state: State, event: e.BackgroundStarted) -> None:
    state.tasks[event.id] = Task(event, cancelling=_is_cancelled(state, event.call_id))
    if event.tool:
        call, starter = ToolCall(event.tool, event.arguments, event.id), state.calls.get(event.call_id)
        approvals = (
            [each for each in starter.approvals if _carries_on(call, starter, each)] if starter else []
        )
        state.calls[event.id] = Call(call, event.time, approvals=approvals)


def _carries_on(task: ToolCall, starter: Call, approval: Shown) -> bool:
    """Whether a task is the approved call itself, moved to the background."""
    if call_digest(task) == approval.digest:
        return True
    same = (starter.call.arguments, approval.edit or approval.arguments)
    return task.name == starter.call.name and task.input in map(parse_object, same)


def _is_cancelled(state: State, call_id: str) -> bool:
    """A call may start a task just after it was cancelled, before it has heard. The task shares its fate."""
    if task := state.tasks.get(call_id):
        return task.cancelling
    return call_id in state.calls and _run(state).cancelled


def _complete_task(state: State, event: e.BackgroundCompleted) -> None:
    task = state.tasks.pop(event.id)
    state.calls.pop(event.id, None)
    completion = notices.BackgroundCompletion(event.id, event.label, event.content, event.status)
    entry = Entry(notices.background_completion_message(completion), "task", state.seq)
    joined = task.start.kind == "joinable" and state.run is not None and not state.run.ending
    state.queue.append(Queued(entry, wakes=joined or (task.start.wakes and not task.cancelling)))


def _reconfigure(state: State, event: e.Reconfigured) -> None:
    if event.agent:
        if event.agent != state.agent:  # Another agent's tool of the same name may do something else.
            state.always_allowed = {}
        state.agent, state.model = event.agent, ""
    state.model = event.model or state.model
    if event.max_tokens is not None:
        state.max_tokens = event.max_tokens
    if event.max_cost_usd is not None:
        state.max_cost_usd = event.max_cost_usd


def _run(state: State) -> Run:
    if state.run is None:
        raise InvalidLogError(f"event {state.seq} belongs in a run, but none is open")
    return state.run


def _turn(state: State) -> Turn:
    if state.run is None or state.run.turn is None:
        raise InvalidLogError(f"event {state.seq} belongs in a turn, but none is open")
    return state.run.turn
