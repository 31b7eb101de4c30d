"""A transcript as niceeval's normalised stream, which is what assertions query."""

import heapq
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from perdure.client import transcript as t
from perdure.evals.logs import SessionLog
from perdure.kernel import default_redactor, events as e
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
_RUNNING = (t.Attempt, t.Step, t.Wait, t.Result)
_STATUSES = {"completed": "completed", "denied": "rejected"}
_EXIT_CODE = re.compile(r"\[exit code (-?\d{1,9})\]")


def normalise(log: SessionLog, places: Mapping[int, Json] | None = None) -> list[Json]:
    """The stream for a log's events, with what its subagents did, but not what they said.

    `places` holds, by `seq`, where in an eval's source a person's message came from. What was hidden or
    rewound did happen, so it stays, with that as its `standing`.
    """
    return [event for _, event in _timed(log, places or {})]


def _timed(log: SessionLog, places: Mapping[int, Json]) -> list[tuple[float, Json]]:
    own: list[tuple[float, Json]] = []
    below = []
    announced: set[str] = set()
    for entry in t.Transcript(log.history):
        seq, time = entry.event.seq, entry.event.time
        mark = {"standing": entry.standing} if entry.standing in ("hidden", "rewound") else {}
        if isinstance(started := entry.event, e.SubagentStarted) and started.session in log.children:
            nested = _subagent_events(log.children[started.session], started.agent)
            below.append([(max(at, time), event | mark) for at, event in nested])
        if seq <= log.after_seq:
            continue
        events = [*_translate(entry)]
        if isinstance(entry, t.Call):
            announced.add(entry.id)
        elif isinstance(entry, _RUNNING) and entry.call.attempts and entry.call.id not in announced:
            announced.add(entry.call.id)  # It was asked for earlier, but runs in this stretch.
            events = [*_translate(entry.call), *events]
        place = {"loc": places[seq]} if seq in places else {}
        own += [(time, (it | place if it.get("role") == "user" else it) | mark) for it in events]
    return list(heapq.merge(own, *below, key=lambda timed: timed[0]))


def _subagent_events(log: SessionLog, agent: str) -> Iterator[tuple[float, Json]]:
    """A subagent's calls, requests and errors, and people's answers to it."""
    for time, event in _timed(log, {}):
        if event["type"] not in ("thinking", "compaction") and event.get("role") != "assistant":
            is_own_call = event["type"].startswith("action.") and "subagent" not in event
            id = {"callId": f"{log.session}/{event['callId']}"} if is_own_call else {}
            yield time, {**event, **id, "subagent": event.get("subagent", agent)}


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


def _translate(entry: t.Entry) -> Iterator[Json]:
    """A call that moved to the background is one action, whose result is its task's."""
    match entry:
        case t.Said(origin="user" | "agent" | "model") if entry.standing != "withdrawn":
            yield from ({"type": "thinking", "text": text} for text in entry.thinking)
            if entry.message.text or entry.origin == "user":
                role = "user" if entry.origin == "user" else "assistant"
                yield {"type": "message", "role": role, "text": entry.message.text}
        case t.Task() if entry.continues or not entry.name:
            pass
        case t.Call(name=name):
            kind, given = TOOL_CLASSES.get(name, "unknown"), _as_it_ran(entry)
            called = {"type": "action.called", "callId": entry.id, "name": name, "input": given, "tool": kind}
            asked = parsed_input(entry.asked)
            yield called if asked == given else called | {"originalInput": asked}
        case t.Result(call=call) if call.name and not call.moved:
            call_id = call.continues if isinstance(call, t.Task) and call.continues else call.id
            yield _result(call_id, call.name, entry.content, entry.status)
        case t.Request(event=e.ApprovalRequest() as asked):
            yield _request(asked, asked.reason or f"Allow {asked.tool}?", ("approve", "deny"))
        case t.Request(event=e.InputRequest() as asked):
            yield _request(asked, asked.prompt, asked.options)
        case t.Answer() if entry.event.decision == "allow":
            yield {"type": "message", "role": "user", "text": entry.text or "approve"} | _author(entry)
        case t.Answer() if entry.event.decision == "deny":
            text = f"deny: {entry.text}" if entry.text else "deny"
            yield {"type": "message", "role": "user", "text": text} | _author(entry)
        case t.Note(e.SubagentStarted() as started):
            yield {"type": "subagent.called", "callId": started.session, "name": started.agent}
        case t.Note(e.SubagentCompleted(session=session, text=text, reason=reason)):
            status = "completed" if reason == "stop" else "failed"
            yield {"type": "subagent.completed", "callId": session, "output": text, "status": status}
        case t.Note(e.ErrorEvent(message=message)):
            yield {"type": "error", "message": message}
        case t.Note(e.Compaction(reason=cause)):
            yield {"type": "compaction", "reason": cause}


def _as_it_ran(call: t.Call) -> Json | str:
    """Middleware or parsing may have changed the arguments. The log has those changes with secrets masked."""
    given = parsed_input(call.arguments)
    if not (isinstance(given, dict) and call.attempts and (changed := call.attempts[-1].changed_arguments)):
        return given
    masked = default_redactor(given)
    return {
        name: given[name] if name in given and masked[name] == value else value
        for name, value in parse_object(changed).items()
    }


def _author(answer: t.Answer) -> Json:
    return {"by": answer.event.by} if answer.event.by else {}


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


def _ending(call: Json) -> Json:
    if call["status"] == "pending":
        return {}
    exit_code = {"exitCode": call["output"]["exitCode"]} if isinstance(call["output"], dict) else {}
    return {**exit_code, "success": call["status"] == "completed"}
