"""A log as the steps of a recording: what was said, called and returned, without ids, times or costs."""

from base64 import b64encode
from collections.abc import Sequence

from perdure.evals.stream import Json, parsed_input, without_withdrawn
from perdure.kernel import ContentBlock, ImageBlock, Message, events as e


def steps_of(events: Sequence[e.StoredEvent]) -> list[Json]:
    """The steps. A steer or a task's end stands just before the first model call after it."""
    steps: list[Json] = []
    arrived: list[Json] = []
    interrupts: list[Json] = []
    calls: dict[str, Json] = {}
    for event in without_withdrawn(events):
        match event:
            case e.MessageEvent(origin="user" | "agent"):
                steps.append(_said("user", event.message))
            case e.MessageEvent(origin="model", interrupted=False):
                made = event.message.tool_calls
                calls = {call.id: {"tool": call.name, "input": parsed_input(call.arguments)} for call in made}
                steps.append({"model": event.message.text} | ({"calls": [*calls.values()]} if calls else {}))
            case e.ApprovalRequest() if event.call_id in calls:
                calls[event.call_id]["approval"] = True
            case e.InputRequest(kind="question") if event.call_id in calls:
                options = {"options": [*event.options]} if event.options else {}
                calls[event.call_id].setdefault("questions", []).append({"prompt": event.prompt, **options})
            case e.ToolResult() if event.call_id in calls:
                calls[event.call_id] |= _outcome(event.status, event.content) | _images(event.images)
            case e.Steer(mode="interrupt"):
                interrupts.append(_said("user", event.message))
            case e.Steer():
                mode = {"mode": event.mode} if event.mode == "follow_up" else {}
                arrived.append(_said("steer", event.message) | mode)
            case e.BackgroundCompleted():
                arrived.append({"task": event.label, "id": event.id, **_outcome(event.status, event.content)})
            case e.ModelCallStart(attempt=1):
                steps += arrived
                arrived = []
            case e.Done():
                # After the final answer a run can only have been waiting, which a replay does not.
                answered = steps and "model" in steps[-1] and "calls" not in steps[-1]
                if event.reason != "stop" and not answered:
                    steps.append({"end": event.reason} | ({"error": event.error} if event.error else {}))
                arrived += [{"steer": it.pop("user"), **it} for it in interrupts[1:]]
                steps += interrupts[:1]
                interrupts = []
    return steps


def _said(kind: str, message: Message) -> Json:
    return {kind: message.text} | _images(message.content)


def _outcome(status: str, result: str) -> Json:
    return ({} if status == "completed" else {"status": status}) | {"result": result}


def _images(blocks: Sequence[ContentBlock]) -> Json:
    images = [block for block in blocks if isinstance(block, ImageBlock)]
    encoded = [{"media_type": it.media_type, "base64": b64encode(it.data).decode()} for it in images]
    return {"images": encoded} if encoded else {}
