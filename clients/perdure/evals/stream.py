"""Stored events as niceeval's normalised stream, which is what assertions query."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from perdure.kernel import Message, ThinkingBlock, events as e
from perdure.kernel.internal import parse_object

Json: TypeAlias = dict[str, Any]

TOOL_CLASSES = {
    "read_file": "file_read",
    "write_file": "file_write",
    "edit_file": "file_edit",
    "delete_file": "file_edit",
    "bash": "shell",
    "glob": "glob",
    "grep": "grep",
    "subagent": "agent_task",
    "web_fetch": "web_fetch",
    "web_search": "web_search",
    "list_dir": "list_dir",
}
_STATUSES = {"completed": "completed", "denied": "rejected"}
_EXIT_CODE = re.compile(r"\[exit code (-?\d{1,9})\]")


def normalise(events: Sequence[e.StoredEvent], places: Mapping[int, Json] | None = None) -> list[Json]:
    """The stream for some of one session's events.

    A call that moved to the background is one action, whose result is its task's. `places` holds, by `seq`,
    where in an eval's source a person's message came from.
    """
    tasks = [event for event in events if isinstance(event, e.BackgroundStarted) and event.tool]
    moved = {task.id: task.call_id for task in tasks if task.id == f"task-{task.call_id}"}
    tools = {task.id: task.tool for task in tasks}
    answered_later = set(moved.values())
    stream: list[Json] = []
    for event in without_withdrawn(events):
        match event:
            case e.ToolResult() if event.call_id not in answered_later:
                stream.append(_result(event.call_id, event.name, event.content, event.status))
            case e.BackgroundStarted() if event.tool and event.id not in moved:
                stream.append(_called(event.id, event.tool, event.arguments))
            case e.BackgroundCompleted() if event.id in tools:
                call_id = moved.get(event.id, event.id)
                stream.append(_result(call_id, tools[event.id], event.content, event.status))
            case _:
                place = {"loc": places[event.seq]} if places and event.seq in places else {}
                stream += [it | place if it.get("role") == "user" else it for it in _translate(event)]
    return stream


def parsed_input(arguments: str) -> Json | str:
    """A call's arguments as an object, or as the text that the model wrote if that is not one."""
    try:
        return parse_object(arguments or "{}")
    except ValueError:
        return arguments


def actions(stream: Sequence[Json], kind: str = "action") -> list[Json]:
    """Each `action` or `subagent` call merged with its result. One that has none yet is `pending`."""
    calls: dict[str, Json] = {}
    for event in stream:
        if event["type"] == f"{kind}.called":
            calls[event["callId"]] = {**event, "status": "pending"}
        elif event["type"].startswith(f"{kind}.") and event["callId"] in calls:
            calls[event["callId"]] |= {"status": event["status"], "output": event["output"]}
    return list(calls.values())


def observations(stream: Sequence[Json]) -> Json:
    """What the agent did, in the shape of niceeval's `o11y`."""
    calls, types = actions(stream), Counter(event["type"] for event in stream)

    def inputs(classes: Sequence[str], *keys: str) -> Iterator[tuple[str, Json]]:
        for call in calls:
            given = call["input"] if isinstance(call["input"], dict) else {}
            values = [given[key] for key in keys if isinstance(given.get(key), str)]
            if call["tool"] in classes and values:
                yield values[0], call

    def files(*classes: str) -> list[str]:
        found = inputs(classes, "path", "file", "file_path", "filename")
        return list(dict.fromkeys(path for path, call in found if call["status"] != "rejected"))

    return {
        "totalTurns": sum(event.get("role") == "assistant" for event in stream),
        "toolCalls": dict(Counter(call["tool"] for call in calls)),
        "totalToolCalls": len(calls),
        "filesRead": files("file_read"),
        "filesModified": files("file_write", "file_edit"),
        "shellCommands": [{"command": text, **_ending(call)} for text, call in inputs(["shell"], "command")],
        "webFetches": [{"url": url, **_ending(call)} for url, call in inputs(["web_fetch"], "url", "uri")],
        "errors": [event["message"] for event in stream if event["type"] == "error"],
        "thinkingBlocks": types["thinking"],
        "compactions": types["compaction"],
    }


def without_withdrawn(events: Sequence[e.StoredEvent]) -> list[e.StoredEvent]:
    """The events, less any input that was taken back before the model read it."""
    withdrawn = {event.target_seq for event in events if isinstance(event, e.Hidden) and event.withdrawn}
    return [event for event in events if event.seq not in withdrawn]


def _translate(event: e.StoredEvent) -> Iterator[Json]:
    match event:
        case e.MessageEvent(origin="user" | "agent" | "model") | e.Steer():
            yield from _said(event.message)
        case e.ToolUse():
            yield _called(event.call_id, event.name, event.arguments)
        case e.ApprovalRequest():
            yield _request(event, event.reason or f"Allow {event.tool}?", ("approve", "deny"))
        case e.InputRequest():
            yield _request(event, event.prompt, event.options)
        case e.ApprovalResolved(decision="allow" | "deny") | e.InputResolved(decision="allow" | "deny"):
            yield {"type": "message", "role": "user", "text": _answer(event)}
        case e.SubagentStarted():
            yield {"type": "subagent.called", "callId": event.session, "name": event.agent}
        case e.SubagentCompleted():
            status = "completed" if event.reason == "stop" else "failed"
            yield {
                "type": "subagent.completed",
                "callId": event.session,
                "output": event.text,
                "status": status,
            }
        case e.ErrorEvent():
            yield {"type": "error", "message": event.message}
        case e.Compaction():
            yield {"type": "compaction", "reason": event.reason}


def _said(message: Message) -> Iterator[Json]:
    for block in message.content:
        if isinstance(block, ThinkingBlock) and block.text:
            yield {"type": "thinking", "text": block.text}
    if message.text or message.role == "user":
        yield {"type": "message", "role": message.role, "text": message.text}


def _called(call_id: str, name: str, arguments: str) -> Json:
    kind, given = TOOL_CLASSES.get(name, "unknown"), parsed_input(arguments)
    return {"type": "action.called", "callId": call_id, "name": name, "input": given, "tool": kind}


def _result(call_id: str, name: str, content: str, status: str) -> Json:
    output: Json | str = content
    printed, _, last_line = content.rpartition("\n")
    if TOOL_CLASSES.get(name) == "shell" and (exit_code := _EXIT_CODE.fullmatch(last_line)):
        output = {"output": printed, "exitCode": int(exit_code[1])}
    status = _STATUSES.get(status, "failed")
    return {"type": "action.result", "callId": call_id, "output": output, "status": status}


def _request(event: e.Request, prompt: str, options: Sequence[str]) -> Json:
    request: Json = {"id": event.id, "prompt": prompt}
    if event.tool:
        request["action"] = event.tool
    if event.arguments:
        request["input"] = parsed_input(event.arguments)
    if options:
        request["options"] = [{"id": option, "label": option} for option in options]
    return {"type": "input.requested", "request": request}


def _answer(event: e.Resolved) -> str:
    text = event.reason if isinstance(event, e.ApprovalResolved) else event.text
    if event.decision == "deny":
        return f"deny: {text}" if text else "deny"
    return text or "approve"


def _ending(call: Json) -> Json:
    if call["status"] == "pending":
        return {}
    exit_code = {"exitCode": call["output"]["exitCode"]} if isinstance(call["output"], dict) else {}
    return {**exit_code, "success": call["status"] == "completed"}
