"""Reading a bounded stretch of a log, so that a long session costs no more to show than a short one."""

from perdure.client import Client
from perdure.kernel import RunStart, StoredEvent, TurnEnd

WINDOW_EVENTS = 400

_RETRACTIONS_MAX = 5000


async def read_between(client: Client, session: str, after_seq: int, last_seq: int) -> list[StoredEvent]:
    """The events after `after_seq`, up to and including `last_seq`. Large ones are previews."""
    events: list[StoredEvent] = []
    while (
        after_seq < last_seq
        and (page := await client.log_page(session, after_seq, last_seq - after_seq)).events
    ):
        events += page.events
        after_seq = events[-1].seq
    return events


async def read_window(client: Client, session: str, last_seq: int) -> list[StoredEvent]:
    return as_window(await read_between(client, session, max(last_seq - WINDOW_EVENTS, 0), last_seq))


async def read_window_after(client: Client, session: str, after_seq: int, last_seq: int) -> list[StoredEvent]:
    """A full window ends between turns if it can, so calls keep their results."""
    events = await read_between(client, session, after_seq, min(after_seq + WINDOW_EVENTS, last_seq))
    ends = [index + 1 for index, event in enumerate(events) if isinstance(event, TurnEnd)]
    return events[: ends[-1]] if ends and len(events) == WINDOW_EVENTS else events


async def read_retractions(client: Client, session: str, after_seq: int) -> list[StoredEvent]:
    """The rewinds and hides after a window, which change what the model sees of it."""
    events: list[StoredEvent] = []
    while len(events) < _RETRACTIONS_MAX and (
        found := (await client.log_page(session, after_seq, types=("rewound", "hidden"))).events
    ):
        events += found
        after_seq = found[-1].seq
    return events


def as_window(events: list[StoredEvent]) -> list[StoredEvent]:
    """The last `WINDOW_EVENTS` at most. It starts between turns if it can, so calls keep their results."""
    events = events[-WINDOW_EVENTS:]
    if events and events[0].seq > 1:
        for index, event in enumerate(events[: WINDOW_EVENTS // 2]):
            if isinstance(event, RunStart | TurnEnd):
                return events[index + isinstance(event, TurnEnd) :]
    return events
