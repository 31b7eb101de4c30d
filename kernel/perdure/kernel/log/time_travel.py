"""Forking and rewinding. Neither removes an event or repeats an effect."""

from perdure.kernel.core.commands import Rewind
from perdure.kernel.core.fold import come_to_rest
from perdure.kernel.core.state import State
from perdure.kernel.events import Forked, StoredEvent
from perdure.kernel.interfaces.strategies import Checkpointer
from perdure.kernel.log.checkpointer import read_page
from perdure.kernel.log.snapshots import load_state
from perdure.kernel.types.errors import CheckpointConflictError, RefusedError


async def state_at(log: Checkpointer, session: str, seq: int | None = None) -> State:
    """The state of a session just after event `seq`, or now."""
    if seq is not None:
        await _check_place(log, session, seq)
    return (await load_state(log, session, seq))[0]


async def fork_session(
    log: Checkpointer, source: str, at_seq: int, into: str, *, command_id: str = "", by: str = ""
) -> int:
    """Make the idle session `into` from a copy of `source` up to `at_seq`, and return its head."""
    await _check_place(log, source, at_seq)
    forked = Forked(source, at_seq, command_id=command_id, by=by)
    events: list[StoredEvent] = [*await read_page(log, source, 0, at_seq), forked]
    if len(events) <= at_seq:
        raise RefusedError("not_found", f"there is no session {source!r}: it was deleted as it was forked")
    try:
        return await log.append(into, events, expected_head=0)
    except CheckpointConflictError:
        retried = command_id, source
        for event in await read_page(log, into, at_seq, 1):
            if command_id and isinstance(event, Forked) and (event.command_id, event.source) == retried:
                return event.seq
        raise RefusedError("state", f"session {into!r} already exists") from None


async def rewind_command(
    log: Checkpointer,
    session: str,
    to_seq: int,
    *,
    expected_head: int | None = None,
    command_id: str = "",
    by: str = "",
) -> Rewind:
    then = await state_at(log, session, to_seq)
    come_to_rest(then, "the session was rewound")
    return Rewind(to_seq, then.view, expected_head, id=command_id, by=by)


async def _check_place(log: Checkpointer, session: str, seq: int) -> None:
    head = await log.head(session)
    if head == 0:
        raise RefusedError("not_found", f"there is no session {session!r}")
    if not 1 <= seq <= head:
        raise RefusedError("invalid", f"session {session!r} has events 1 to {head}, not {seq}")
