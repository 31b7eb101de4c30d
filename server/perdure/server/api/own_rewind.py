"""A rewind that takes back nothing but the caller's own words and the model's plain replies to them.

It cannot make the model forget an effect or undo what someone else did, so even a customer may ask for it.
"""

from dataclasses import replace

from perdure.kernel import Checkpointer, RefusedError, events as e
from perdure.kernel.internal import Rewind, handle, state_at

# This names what may go, so a new kind of event is kept until it is added.
_ROUTINE = frozenset(
    {"turn_start", "turn_end", "model_call_start", "model_call_end", "repair", "error", "run_stopping"}
    | {"done", "configured", "context_status", "diagnostic", "feedback"}
)
_OWN = frozenset({"run_start", "message", "steer", "cancel_requested", "hidden", "client_tools_declared"})


async def checked_as_own(log: Checkpointer, session: str, command: Rewind) -> Rewind:
    """Return the command, bound to the log as it was checked, or refuse it."""
    state = await state_at(log, session)
    bound = replace(command, expected_head=state.seq)  # A repeat too, as its id may be forgotten meanwhile.
    if not handle(state, command):  # It is a repeat. This also gives any plainer refusal first.
        return bound
    then = await state_at(log, session, command.to_seq)
    cuts_anothers_run = then.run is not None and then.started_by != command.by
    taken = await log.read(session, command.to_seq)
    drops_queued = state.signals or any(each.entry.seq <= command.to_seq for each in state.queue)
    if cuts_anothers_run or drops_queued or not all(_may_go(event, command) for event in taken):
        problem = "that would take back more than your own messages and plain replies, such as a tool call"
        raise RefusedError("state", problem)
    return bound


def _may_go(event: e.StoredEvent, command: Rewind) -> bool:
    match event:
        case e.MessageEvent(origin="model"):  # An imported one is the words of whoever imported it.
            return not event.message.tool_calls and event.by in ("", command.by)
        case e.Compaction():
            return event.reason != "requested"
        case e.Rewound():  # Or a few bytes could have a whole conversation stored again, time after time.
            return event.by == command.by and event.to_seq >= command.to_seq
    return event.type in _ROUTINE or (event.type in _OWN and getattr(event, "by", "") == command.by)
