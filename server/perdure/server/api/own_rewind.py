"""A rewind that takes back nothing but the caller's own words and the model's plain replies.

It cannot make the model forget an effect or undo what someone else did, so even a customer may ask for it.
"""

from dataclasses import replace

from perdure.kernel import Checkpointer, RefusedError, events as e
from perdure.kernel.internal import Rewind, handle, state_at

# This names what may go, so a new kind of event is kept until it is added.
_ROUTINE = frozenset(
    {"turn_start", "turn_end", "model_call_start", "model_call_end", "repair", "error", "run_stopping"}
    | {"done", "configured", "context_status", "compaction", "diagnostic", "feedback"}
)
_OWN = frozenset(
    {"run_start", "message", "steer", "cancel_requested", "hidden", "rewound", "client_tools_declared"}
)


async def checked_as_own(log: Checkpointer, session: str, command: Rewind) -> Rewind:
    """Return the command, bound to the log as it was checked, or refuse it."""
    state = await state_at(log, session)
    if not handle(state, command):  # It is a repeat. This also gives any plainer refusal first.
        return command
    taken = await log.read(session, command.to_seq)
    drops_queued = state.signals or any(each.entry.seq <= command.to_seq for each in state.queue)
    if drops_queued or not all(_may_go(event, command.by) for event in taken):
        problem = "that would take back more than your own messages and plain replies, such as a tool call"
        raise RefusedError("state", problem)
    return replace(command, expected_head=state.seq)


def _may_go(event: e.StoredEvent, by: str) -> bool:
    if isinstance(event, e.MessageEvent) and event.origin == "model":
        return not event.message.tool_calls
    return event.type in _ROUTINE or (event.type in _OWN and getattr(event, "by", "") == by)
