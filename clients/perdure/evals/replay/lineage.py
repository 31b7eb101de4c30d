"""A log as its conversation now stands: without what was rewound away."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from perdure.kernel import events as e


def as_it_stands(history: Sequence[e.StoredEvent]) -> list[e.StoredEvent]:
    """The events that lead to the present. A rewind is a `Forked` with no source: both close what is open.

    It walks backwards, because a rewind may return into turns that an earlier one took away.
    """
    kept: list[e.StoredEvent] = []
    last = history[-1].seq if history else 0
    for event in reversed(history):
        if event.seq <= last and isinstance(event, e.Rewound):
            kept.append(e.Forked("", event.to_seq, seq=event.seq, time=event.time))
            last = event.to_seq
        elif event.seq <= last or isinstance(event, e.Reconfigured):  # A rewind leaves the settings alone.
            kept.append(event)
    return list(_with_every_call(kept[::-1]))


def _with_every_call(events: Sequence[e.StoredEvent]) -> Iterator[e.StoredEvent]:
    """A cut just after a reply leaves its calls in the conversation, but not their `tool_use` events."""
    unannounced: dict[str, e.ToolUse] = {}
    for event in events:
        match event:
            case e.MessageEvent(origin="model", interrupted=False):
                calls = event.message.tool_calls
                unannounced = {it.id: e.ToolUse(it.id, it.name, it.arguments) for it in calls}
            case e.ToolUse():
                unannounced.pop(event.call_id, None)
            case e.Forked():
                yield from (replace(use, seq=event.seq) for use in unannounced.values())
                unannounced = {}
        yield event
