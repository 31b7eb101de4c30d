"""A log as the steps of a recording: what was said, called and returned, without ids, times or costs."""

import json
from base64 import b64encode
from collections.abc import Sequence

from perdure.client import transcript as t
from perdure.evals.stream import Json, parsed_input
from perdure.kernel import ImageBlock, events as e


def steps_of(events: Sequence[e.StoredEvent]) -> list[Json]:
    """The steps. A steer or a task's end stands just before the first model call after it.

    A call's own steps and waits are not among them, as its result stands for all that it did.
    """
    steps: list[Json] = []
    arrived: list[Json] = []
    interrupts: list[Json] = []
    signals = {it.seq: it for it in events if isinstance(it, e.SignalReceived)}
    for entry in as_they_came(events):
        match entry:
            case t.Said(mode="interrupt"):
                interrupts.append(_said("user", entry))
            case t.Said(mode="steer" | "follow_up" as mode):
                arrived.append(_said("steer", entry) | ({"mode": mode} if mode == "follow_up" else {}))
            case t.Said(origin="user" | "agent"):
                steps.append(_said("user", entry))
            case t.Note(e.SignalDelivered(signal_seq=seq)):
                steps.append({"signal": signals[seq].topic, "data": json.loads(signals[seq].data)})
            case t.Said(origin="model", interrupted=False):
                steps.append({"model": entry.message.text})
            case t.Call(reply=t.Said(interrupted=False)):
                steps[-1].setdefault("calls", []).append(_call(entry))
            case t.Result(call=t.Task() as task):
                arrived.append({"task": task.label, "id": task.id, **_outcome(entry)})
            case t.ModelCall(e.ModelCallStart(attempt=1)):
                steps += arrived
                arrived = []
            case t.Note(e.Done() | e.Forked() as event):
                # After the final answer a run can only have been waiting, which a replay does not.
                answered = steps and "model" in steps[-1] and "calls" not in steps[-1]
                if isinstance(event, e.Forked):
                    steps += [{"end": "aborted"}] if steps and not (answered or "end" in steps[-1]) else []
                elif event.reason != "stop" and not answered:
                    steps.append({"end": event.reason} | ({"error": event.error} if event.error else {}))
                arrived += [{"steer": it.pop("user"), **it} for it in interrupts[1:]]
                steps += interrupts[:1]
                interrupts = []
    return steps


def as_they_came(events: Sequence[e.StoredEvent]) -> list[t.Entry]:
    """A replay must send each input when it arrived, not when it was read."""
    entries = [entry for entry in t.Transcript(events) if entry.standing != "withdrawn"]
    return sorted(entries, key=lambda entry: entry.event.seq)


def is_cut_off(call: t.Call) -> bool:
    """Whether a fork or a rewind closed it."""
    return call.result is not None and isinstance(call.result.event, e.Forked)


def _call(call: t.Call) -> Json:
    step: Json = {"tool": call.name, "input": parsed_input(call.asked)}
    if call.result and is_cut_off(call):
        return step | {"cut_off": True} | _outcome(call.result)
    for asked in (request.event for request in call.requests):
        if isinstance(asked, e.ApprovalRequest):
            step["approval"] = True
        elif asked.kind == "question":
            options = {"options": [*asked.options]} if asked.options else {}
            step.setdefault("questions", []).append({"prompt": asked.prompt, **options})
    return step | (_outcome(call.result) if call.result else {})


def _said(kind: str, said: t.Said) -> Json:
    documents = [
        {"name": it.name, "media_type": it.media_type, "base64": b64encode(it.data).decode()}
        for it in said.message.documents
    ]
    return {kind: said.message.text} | _images(said.images) | ({"documents": documents} if documents else {})


def _outcome(result: t.Result) -> Json:
    status = {} if result.status == "completed" else {"status": result.status}
    was_rewound = isinstance(result.event, e.Forked) and not result.event.source
    content = result.content.replace("was forked", "was rewound") if was_rewound else result.content
    return status | {"result": content} | _images(result.images)


def _images(images: Sequence[ImageBlock]) -> Json:
    encoded = [{"media_type": it.media_type, "base64": b64encode(it.data).decode()} for it in images]
    return {"images": encoded} if encoded else {}
