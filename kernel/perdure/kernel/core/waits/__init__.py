"""The one way to wait: an event opens a `Wait`, the call parks, and another event closes it.

The call then runs again from its top, perhaps in another process, and finds the wait in `call.results`.
Deadlines, escalation, withdrawal and answers are handled here for every kind, and `votes` says whose answer
counts. A fork or a rewind drops all open waits.
A new kind is a file beside this one, a line in `_KINDS`, and its events in `WaitOpened` and `WaitClosed`.
"""

from dataclasses import replace
from typing import Any, get_args

from perdure.kernel import events as e
from perdure.kernel.core.commands import Answer
from perdure.kernel.core.state import State, Wait, remember
from perdure.kernel.core.waits import votes
from perdure.kernel.core.waits.approval import ApprovalKind
from perdure.kernel.core.waits.budget import BudgetKind
from perdure.kernel.core.waits.kind import Kind
from perdure.kernel.core.waits.offer import OfferKind
from perdure.kernel.core.waits.question import QuestionKind
from perdure.kernel.core.waits.shared_budget import SharedBudgetKind
from perdure.kernel.core.waits.subagent import SubagentKind
from perdure.kernel.core.waits.timer import TimerKind
from perdure.kernel.core.waits.unknown_outcome import UnknownOutcomeKind
from perdure.kernel.types.errors import RefusedError
from perdure.kernel.types.text import clean_text

# By the type of the event that opens one, or the `kind` of an `input_request`.
_KINDS: dict[str, Kind[Any, Any]] = {
    "approval_request": ApprovalKind(),
    "question": QuestionKind(),
    "unknown_outcome": UnknownOutcomeKind(),
    "budget": BudgetKind(),
    "shared_budget": SharedBudgetKind(),
    "subagent_started": SubagentKind(),
    "wait_started": TimerKind(),
    "call_offered": OfferKind(),
}


def apply(state: State, event: e.WaitOpened | e.WaitProgressed | e.WaitClosed) -> None:
    if isinstance(event, e.WaitProgressed):
        return votes.apply(state.waits[event.id], event)
    id = event.session if isinstance(event, e.SubagentStarted | e.SubagentCompleted) else event.id
    call = state.calls.get(event.call_id)
    if isinstance(event, e.WaitOpened):
        kind, deadline = _kind_of(event), getattr(event, "deadline", None)
        wait = state.waits[id] = Wait(id, event.call_id, kind.name, event, deadline)
        if call:
            call.wait = wait
            kind.on_open(state, call, event)
        elif state.run:
            state.run.wait = wait
        return
    wait = state.waits.pop(id)
    wait.result = event
    if call:
        call.results[id] = wait
    if isinstance(event, e.Resolved):
        remember(state.resolved, id, (event.decision, event.by))
    _kind_of(wait.payload).on_close(state, call, wait.payload, event)


def answer(state: State, command: Answer) -> list[e.StoredEvent]:
    """The events that a person's answer leads to. One that is too late is told what happened."""
    id = command.request_id
    if (wait := state.waits.get(id)) is None or not isinstance(wait.payload, e.Request):
        if id not in state.resolved:
            raise RefusedError("not_found", f"there is no request {id!r}")
        decision, by = state.resolved[id]
        what = {"allow": "allowed", "deny": "denied"}.get(decision, decision) + (f" by {by}" if by else "")
        raise RefusedError("answered", f"request {id} was already {what}", decision=decision, by=by)
    if command.always not in get_args(e.Always):
        raise RefusedError("invalid", f"always is 'call' or 'tool', not {command.always!r}")
    return _kind_of(wait.payload).answer(
        state, wait, wait.payload, replace(command, text=clean_text(command.text))
    )


def due(state: State, wait: Wait, now: float, call_is_running: bool) -> e.StoredEvent | None:
    """What is to be logged of an open wait now, if anything."""
    kind = _kind_of(wait.payload)
    result: e.StoredEvent | None = kind.result(state, wait.payload)
    if result:
        return result
    if wait.deadline is not None and wait.deadline <= now:
        return kind.ending(wait.payload, "expired")
    return kind.due(state, wait, wait.payload, call_is_running) or votes.due_escalation(wait, now)


def withdraw(state: State, call_id: str) -> list[e.StoredEvent]:
    """Close the waits of one call or, with no id, of the run itself."""
    own = (wait.payload for wait in state.waits.values() if wait.call_id == call_id)
    return [event for opened in own if (event := _kind_of(opened).ending(opened, "withdrawn"))]


def wake_time(state: State) -> float | None:
    """When a waiting session next has something to do unasked."""
    times = (time for wait in state.waits.values() for time in (wait.deadline, votes.escalation_time(wait)))
    return min((time for time in times if time is not None), default=None)


def _kind_of(opened: e.WaitOpened) -> Kind[Any, Any]:
    if isinstance(opened, e.InputRequest):
        return _KINDS["shared_budget" if opened.budget else opened.kind]
    return _KINDS[opened.type]
