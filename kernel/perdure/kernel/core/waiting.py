"""Whether a run can only wait, so that a caller who must not block can leave it."""

from perdure.kernel import events as e
from perdure.kernel.core import waits
from perdure.kernel.core.state import State, Wait

_FOR_THE_OUTSIDE = e.Request | e.WaitStarted | e.SubagentStarted


def holding_up(state: State, now: float) -> list[Wait]:
    """The waits that keep the open run from going on, or none if it has work to do or under way.

    A subagent's is among them, and the caller must ask the same of that session.
    """
    run = state.run
    if run is None or run.ending or (state.compaction_request and not run.turn):
        return []
    held: list[Wait | None]
    if run.turn:
        calls = [state.calls[id] for id in run.turn.call_ids]
        held = [call.wait for call in calls if call.result is None]
    elif run.needs_reply or state.queue:
        held = [run.wait]
    else:
        joined = [id for id, task in state.tasks.items() if task.start.kind == "joinable"]
        held = [state.calls[id].wait if id in state.calls else None for id in joined]
    standing = [wait for wait in held if wait and _stands(state, wait, now)]
    return standing if len(standing) == len(held) else []


def _stands(state: State, wait: Wait, now: float) -> bool:
    if wait.result or not isinstance(wait.payload, _FOR_THE_OUTSIDE) or state.is_giving_up(wait.call_id):
        return False
    return waits.due(state, wait, now, call_is_running=True) is None
