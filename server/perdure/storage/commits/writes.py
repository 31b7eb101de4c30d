"""One session's share of a commit, made ready before it joins a batch."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from perdure.kernel import StoredEvent, store_events
from perdure.storage.commits.append_statement import STEP_FIELDS, STEP_PARTS
from perdure.storage.commits.projection import Change, project
from perdure.storage.commits.sharing import SHARED_BYTES_MIN, split_shared
from perdure.storage.errors import WriteTooLargeError
from perdure.wire import abridge, encode_event

Verdict: TypeAlias = Literal["ok", "conflict", "fenced", "new server"]

ROW_BYTES_MAX = 256 * 1024
"""A larger event is kept in `bodies`, and its row holds a preview."""
WRITE_BYTES_MAX = 1_000_000_000
"""Postgres drops a connection that sends it a message of 1 GiB."""


class Outcome(NamedTuple):
    """What became of a write. `head` is the session's before it, and `claim` is (epoch, takeovers)."""

    verdict: Verdict
    head: int
    claim: Sequence[int] | None


class Commit(NamedTuple):
    """Events that are now in a log: whole, as their rows' bytes, and as their effect on the projections."""

    tenant: str
    session: str
    events: Sequence[StoredEvent]
    rows: Sequence[bytes]
    change: Change


@dataclass(slots=True, eq=False)
class Write:
    """`fields` are what `append_statement` reads. With `head` as `None`, any head will do."""

    tenant: str
    session: str
    head: int | None
    fields: dict[str, Any]
    events: Sequence[StoredEvent]
    change: Change
    rows: list[bytes]
    size_bytes: int
    wholes: Sequence[bytes | None] = ()  # If any row may be a preview.
    parts: frozenset[str] = frozenset()
    is_step: bool = False  # `step_statement` can make it, and has not been tried in vain.

    outcome: asyncio.Future[Outcome] = field(init=False)
    deadline: float = 0.0
    unclear: bool = False  # An earlier try may have landed.
    alone: bool = False  # It was in a batch that the database refused.
    times_busy: int = 0
    times_silent: int = 0
    strikes: int = 0  # Tries that failed while the database took other writes.
    server_changes: int | None = None  # If set, it is sent only to the server that `Health` counts so.


def prepare_write(
    tenant: str,
    session: str,
    head: int | None,
    events: Sequence[StoredEvent] = (),
    *,
    announce: bool = False,
    **fields: Any,
) -> Write:
    """Number, encode and project the events that are to follow `head`."""
    events = store_events(events, head or 0)
    change, rows = project(events), list(map(encode_event, events))
    fields |= {
        "tenant": tenant,
        "session": session,
        "head": head,
        "count": len(events),
        "kinds": [event.type for event in events],
        "times": [event.time for event in events],
        **change.columns,
        **change.added,
    }
    write = Write(tenant, session, head, fields, events, change, rows, sum(map(len, rows)))
    if write.size_bytes >= SHARED_BYTES_MIN:
        _set_bodies_aside(write)
    if change.progressed:
        fields["progressed"] = True
    if change.clock_moved_us:
        fields["clock_moved_us"] = change.clock_moved_us
    if change.waits or change.waits_ended:
        fields.update(waits=change.waits, waits_ended=change.waits_ended)
    if change.offers:
        fields["offers"] = [{"id": id, **columns} for id, columns in change.offers.items()]
        write.parts |= {"offers"}
    if change.opened:
        fields["opened"] = change.opened
        write.parts |= {"opened"}
    if change.closed or change.forked:
        fields.update(closed=change.closed, forked=change.forked)
        write.parts |= {"closed", "forked"} if change.forked else {"closed"}
    if change.announced and announce:
        fields["announced"] = change.announced
        write.parts |= {"announced"}
    write.is_step = (
        bool(head and write.events) and write.parts <= STEP_PARTS and fields.keys() <= STEP_FIELDS.keys()
    )
    return write


def _set_bodies_aside(write: Write) -> None:
    """Give each event that is large, or that sessions share, a preview for its row."""
    wholes: list[bytes | None] = [None] * len(write.rows)
    for index, (event, whole) in enumerate(zip(write.events, write.rows, strict=True)):
        if (shared := split_shared(event, whole)) or len(whole) > ROW_BYTES_MAX:
            write.rows[index], wholes[index] = encode_event(shared[0] if shared else abridge(event)), whole
            if shared:
                write.fields.setdefault("cuts", {})[str(event.seq)] = shared[1]
            write.size_bytes += len(write.rows[index])
            write.parts |= {"bodies"}
        if write.size_bytes > WRITE_BYTES_MAX:
            raise WriteTooLargeError(
                f"session {write.session!r} has over {WRITE_BYTES_MAX // 10**6:,} MB of events to store at "
                "once, which is more than Postgres takes"
            )
    write.wholes = wholes
