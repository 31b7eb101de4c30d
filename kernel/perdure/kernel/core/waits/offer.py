"""A call waits for an executor elsewhere to claim it, and then for that executor's result.

The claim is the call's committed start: before it the call has certainly not run, and after it may have.
"""

from typing import Literal

from perdure.kernel import events as e
from perdure.kernel.core.commands import ClaimCall, ExpelExecutor, ReturnCall
from perdure.kernel.core.limits import LATE_RESULT_CHARS_MAX
from perdure.kernel.core.state import Call, State, Wait, remember
from perdure.kernel.core.waits.kind import Kind
from perdure.kernel.core.waits.unknown_outcome import runs_again
from perdure.kernel.types.errors import RefusedError
from perdure.kernel.types.text import clean_text, shorten


class OfferKind(Kind[e.CallOffered, e.OfferClosed]):
    name = "offer"

    def on_open(self, state: State, call: Call, opened: e.CallOffered) -> None:
        if not call.started:  # An earlier attempt stays in doubt.
            call.phase = "parked"

    def on_close(self, state: State, call: Call | None, opened: e.CallOffered, closed: e.OfferClosed) -> None:
        if call is None or not (claim := call.results[opened.id].claim):
            return
        if closed.outcome == "released":
            if not (call.started_here or any(map(may_have_run, attempts(call)))):
                call.phase = "parked"
        elif closed.outcome != "returned" or closed.status == "unknown":
            remember(state.unsettled_claims, opened.id, (claim.claim, opened.pool, opened.call_id))

    def due(
        self, state: State, wait: Wait, opened: e.CallOffered, call_is_running: bool
    ) -> e.OfferClosed | None:
        """A frontend has replaced its tools, and will never claim this one."""
        if opened.pool or wait.claim or any(spec.digest == opened.digest for spec in state.client_tools):
            return None
        return e.OfferClosed(opened.id, opened.call_id, "released")

    def ending(self, opened: e.CallOffered, why: Literal["expired", "withdrawn"]) -> e.OfferClosed:
        return e.OfferClosed(opened.id, opened.call_id, why)


def apply_claim(state: State, event: e.CallClaimed) -> None:
    wait, call = state.waits[event.id], state.calls[event.call_id]
    assert isinstance(wait.payload, e.CallOffered)
    wait.claim, wait.deadline = event, event.time + wait.payload.timeout_s
    call.phase = "started"
    if not call.started_here:  # Otherwise it tells of that tool, which running from the top would repeat.
        call.retry_safe = event.retry_safe


def apply_late_result(state: State, event: e.OfferClosed) -> None:
    state.calls[event.call_id].results[event.id].result = event
    state.unsettled_claims.pop(event.id, None)


def attempts(call: Call) -> list[Wait]:
    """The call's closed offers, since a person last had it run again."""
    found: list[Wait] = []
    for wait in call.results.values():
        if wait.kind == "offer":
            found.append(wait)
        elif wait.kind == "unknown_outcome" and runs_again(wait.result):
            found.clear()
    return found


def may_have_run(attempt: Wait) -> bool:
    return bool(attempt.claim) and getattr(attempt.result, "outcome", "") != "released"


def next_outcome(call: Call, used: set[str]) -> Wait | None:
    """The first attempt that this pass has not `used`, and that is not simply to be made again."""
    for wait in attempts(call) if call.results else ():
        assert isinstance(wait.result, e.OfferClosed)
        is_repeatable = wait.result.outcome == "lost" and wait.claim and wait.claim.retry_safe
        if wait.id not in used and not (is_repeatable or wait.result.outcome == "released"):
            return wait
    return None


def claim(state: State, command: ClaimCall) -> list[e.StoredEvent]:
    wait, offer = _open_offer(state, command.offer, command.pool)
    if wait.claim and wait.claim.claim == command.claim:
        return []
    if wait.claim or state.is_giving_up(offer.call_id):
        raise RefusedError("state", f"call {offer.id} has been {'claimed' if wait.claim else 'cancelled'}")
    if offer.digest not in command.digests:
        raise RefusedError("state", f"call {offer.id} is for another version of {offer.tool}")
    return [e.CallClaimed(offer.id, offer.call_id, command.claim, command.executor, offer.retry_safe)]


def accept_result(state: State, command: ReturnCall) -> list[e.StoredEvent]:
    if command.offer in state.unsettled_claims:
        return _accept_late_result(state, command)
    wait, offer = _open_offer(state, command.offer, command.pool)
    if not (wait.claim and wait.claim.claim == command.claim):
        raise _not_its_claim(command)
    if command.status == "released" or command.status == "lost":
        return [e.OfferClosed(offer.id, offer.call_id, command.status)]
    return [_returned(command, offer.call_id, command.status)]


def expel(state: State, command: ExpelExecutor) -> list[e.StoredEvent]:
    wait = state.waits.get(command.offer)
    if not (wait and wait.kind == "offer") or command.claim != (wait.claim.claim if wait.claim else ""):
        return []
    return [e.OfferClosed(wait.id, wait.call_id, "lost" if wait.claim else "released")]


def _accept_late_result(state: State, command: ReturnCall) -> list[e.StoredEvent]:
    """It settles an unknown outcome that waits for a person. Otherwise it is logged for people alone."""
    claim, pool, call_id = state.unsettled_claims[command.offer]
    if (claim, pool) != (command.claim, command.pool):
        raise _not_its_claim(command)
    if command.status == "released" or command.status == "lost" or command.status == "unknown":
        return []
    call = state.calls.get(call_id)
    asked = call and state.waits.get(call.waits_for)
    is_open = call and asked and asked.kind == "unknown_outcome" and not state.is_giving_up(call_id)
    if is_open and call and [wait.id for wait in attempts(call)[-1:]] == [command.offer]:
        withdrawn = e.InputResolved(call.waits_for, "withdrawn", "Its result has arrived.", call_id)
        return [withdrawn, _returned(command, call_id, command.status, late=True)]
    shown = clean_text(shorten(command.content, LATE_RESULT_CHARS_MAX))
    return [e.Diagnostic(f"{call_id} returned late: {shown}", "late_result")]


def _returned(command: ReturnCall, call_id: str, status: e.ToolStatus, late: bool = False) -> e.OfferClosed:
    content = clean_text(command.content)
    return e.OfferClosed(command.offer, call_id, "returned", content, status, command.images, late)


def _open_offer(state: State, id: str, pool: str) -> tuple[Wait, e.CallOffered]:
    wait = state.waits.get(id)
    if not (wait and isinstance(wait.payload, e.CallOffered) and wait.payload.pool == pool):
        whom = f"the pool {pool!r}" if pool else "a frontend"
        raise RefusedError("not_found", f"no call {id!r} is open to {whom}")
    return wait, wait.payload


def _not_its_claim(command: ReturnCall) -> RefusedError:
    return RefusedError("state", f"call {command.offer} is not held by this claim")
