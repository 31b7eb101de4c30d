"""What people have written to a session, so that whoever approves a call can read it first."""

from collections.abc import Collection, Sequence

from perdure.kernel import ImageBlock, events as e
from perdure.kernel.internal import DELEGATION_ID, shorten, state_at
from perdure.storage import Database, PostgresCheckpointer
from perdure.storage.queries.inputs import read_at, read_inputs, subagent_start, turn_start_before
from perdure.storage.reads import SEQ_MAX
from perdure.v1.runs_pb2 import ListInputsResponse, SentInput

_TEXT_CHARS_MAX = 2000
_EARLIER_MAX = 3
_LATER_MAX = 20
_EVENTS_MAX = 300  # A full queue, its withdrawals and more.


async def queued_inputs(database: Database, tenant: str, session: str) -> list[SentInput]:
    state = await state_at(PostgresCheckpointer(database, tenant), session)
    seqs = {entry.seq for entry in state.queued_input}
    return _inputs(session, await read_at(database, tenant, session, seqs), left_out=(), queued=True)


async def inputs_around(
    database: Database, tenant: str, lineage: Sequence[str], seq: int
) -> ListInputsResponse:
    """Split people's input by whether it had been read when event `seq` of the last session was decided.

    `lineage` has the root first. In a session above, what counts is the turn that handed the work down.
    """
    earlier: list[SentInput] = []
    later: list[SentInput] = []
    has_more = False
    for index, session in enumerate(lineage):
        place = database, tenant, session
        child = lineage[index + 1 : index + 2]
        turn = await turn_start_before(*place, await subagent_start(*place, child[0]) if child else seq)
        if not child and await _is_shared_budget_request(*place, seq):
            turn = seq  # No turn led to it, and the message that it holds up is no warning.
        before = await read_inputs(*place, 0, turn, _EVENTS_MAX)
        after = await read_inputs(*place, turn, SEQ_MAX, _EVENTS_MAX)
        has_steers = any(isinstance(event, e.Steer) for event in (*before, *after))
        queued = await queued_inputs(*place) if has_steers else []
        left_out = {event.target_seq for event in (*before, *after) if isinstance(event, e.Hidden)}
        left_out |= {each.seq for each in queued} | _rewound(before)
        if index:  # A subagent's prompt is a model's words.
            left_out |= {event.seq for event in (*before, *after) if _is_prompt(event)}
        earlier += _inputs(session, before, left_out)
        later += queued + _inputs(session, after, left_out)
        has_more |= len(after) == _EVENTS_MAX
    earlier.sort(key=_order)
    later.sort(key=_order)
    has_more |= len(later) > _LATER_MAX
    return ListInputsResponse(earlier=earlier[-_EARLIER_MAX:], later=later[-_LATER_MAX:], has_more=has_more)


async def _is_shared_budget_request(database: Database, tenant: str, session: str, seq: int) -> bool:
    events = await read_at(database, tenant, session, [min(seq, SEQ_MAX)])
    return any(isinstance(event, e.InputRequest) and event.budget for event in events)


def _rewound(events: Sequence[e.StoredEvent]) -> set[int]:
    """Walks backwards, because a rewind also undoes the rewinds that it goes back over."""
    gone, last_kept = set(), SEQ_MAX
    for event in reversed(events):
        if event.seq > last_kept:
            gone.add(event.seq)
        elif isinstance(event, e.Rewound):
            last_kept = event.to_seq
    return gone


def _is_prompt(event: e.StoredEvent) -> bool:
    return isinstance(event, e.MessageEvent) and event.command_id == DELEGATION_ID


def _order(input: SentInput) -> tuple[float, int]:
    return input.time, input.seq


def _inputs(
    session: str, events: Sequence[e.StoredEvent], left_out: Collection[int], *, queued: bool = False
) -> list[SentInput]:
    return [
        SentInput(
            session=session,
            seq=event.seq,
            time=event.time,
            by=event.by,
            text=shorten(event.message.text, _TEXT_CHARS_MAX),
            cut=bool(event.full_bytes) or len(event.message.text) > _TEXT_CHARS_MAX,
            images=sum(isinstance(block, ImageBlock) for block in event.message.content),
            documents=len(event.message.documents),
            mode=event.mode if isinstance(event, e.Steer) else "",
            queued=queued,
        )
        for event in events
        if isinstance(event, e.Steer) or (isinstance(event, e.MessageEvent) and event.origin == "user")
        if event.seq not in left_out
    ]
