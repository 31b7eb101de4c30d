"""An attempt's conversation with its subagents', alone or beside another attempt's."""

import difflib
import itertools
import json
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from perdure.client import transcript as t
from perdure.evals.comparison.files import Folder
from perdure.evals.errors import EvalError
from perdure.evals.reports.artifacts import subagent_folder
from perdure.kernel import events as e
from perdure.web.text import as_json
from perdure.web.transcript import Aside, Call, Item, Note, Said, items
from perdure.wire import event_from_json

_Json: TypeAlias = dict[str, Any]

STORED, EVENTS = "transcript.jsonl", ("events.jsonl", "events.json")
_DEPTH_MAX = 16
_PAIRS_MAX = 4_000_000  # Matching is quadratic at worst.


@dataclass(frozen=True)
class Line:
    """An item, in the conversation of the subagent `agent` unless `depth` is 0."""

    item: Item
    agent: str = ""
    depth: int = 0
    standing: t.Standing = "current"


@dataclass(frozen=True)
class Pair:
    left: Line | None
    right: Line | None
    is_same: bool


def conversation(folder: Folder, name: str) -> list[Line]:
    """perdure's stored events tell more than the stream in `name`, which is all that other writers leave."""
    if stored := _stored_events(folder):
        return list(_lines(folder, stored, "", 0))
    return [Line(item) for item in _stream_items(folder.read(name, list[_Json]))]


def side_by_side(left: Sequence[Line], right: Sequence[Line]) -> list[Pair]:
    """What both have stands on one row."""
    keys = [[*map(_key, side)] for side in (left, right)]
    stretches: Sequence[tuple[str, int, int, int, int]] = [("replace", 0, len(left), 0, len(right))]
    if len(left) * len(right) <= _PAIRS_MAX:
        stretches = difflib.SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_opcodes()
    return [
        Pair(one, other, bool(one and other and _key(one) == _key(other)))
        for _, left_from, left_to, right_from, right_to in stretches
        for one, other in itertools.zip_longest(left[left_from:left_to], right[right_from:right_to])
    ]


def _key(line: Line) -> Hashable:
    match item := line.item:
        case Call():
            stages = tuple(replace(stage, until=None, duration_s=None) for stage in item.stages)
            course = item.status, item.result, item.remarks, stages
            return item.name, json.dumps(item.input, sort_keys=True), course, line.depth, line.standing
        case _:
            return item.macro, item.text, line.depth, line.standing


def _stored_events(folder: Folder) -> list[e.StoredEvent]:
    """Nothing, if the file is missing or in another format. The tab with the raw log reports its faults."""
    try:
        return [event_from_json(record) for record in folder.read(STORED, list[_Json])]
    except (EvalError, ValueError):
        return []


def _lines(folder: Folder, events: Sequence[e.StoredEvent], agent: str, depth: int) -> Iterator[Line]:
    entries = list(t.Transcript(events))
    standings = {entry.event.seq: entry.standing for entry in entries}
    calls = {entry.event.seq: entry for entry in entries if isinstance(entry, t.Call)}
    for item in items(entries):
        standing, call = standings.get(item.seq, "current"), calls.get(item.seq)
        if isinstance(item, Call):
            item = replace(item, child="")  # There is no daemon to link to.
            if call and call.attempts and (changed := call.attempts[-1].changed_arguments):
                item = replace(item, arguments=changed)
            if call and call.asked not in ("", item.arguments):
                asked = f"The model asked for {Call(call.name, call.asked).gist}"
                item = replace(item, remarks=(*item.remarks, asked))
        elif isinstance(item, Note) and item.session:
            item = replace(item, text=f"{item.text} {item.session}", session="")
        yield Line(replace(item, unseen=False), agent, depth, standing)
        if call and (started := call.subagent):
            for line in _subagent_lines(folder.below(subagent_folder(started.session)), started, depth + 1):
                yield line if standing == "current" else replace(line, standing=standing)


def _subagent_lines(folder: Folder, started: e.SubagentStarted, depth: int) -> Iterator[Line]:
    if depth <= _DEPTH_MAX and (events := _stored_events(folder)):
        yield Line(Note(f"Subagent {started.agent}"), started.agent, depth)
        yield from _lines(folder, events, started.agent, depth)
    else:
        yield Line(Note(f"The log of the subagent {started.agent} cannot be read.", "warn"), "", depth)


def _stream_items(stream: Sequence[_Json]) -> list[Item]:
    found: list[Item] = []
    calls: dict[str, int] = {}
    for event in stream:
        call_id = str(event.get("callId"))
        if event.get("type") in ("action.called", "subagent.called"):
            calls[call_id] = len(found)
        if event.get("type") not in ("action.result", "subagent.completed"):
            found.append(_item(event))
            continue
        if call_id not in calls:
            calls[call_id] = len(found)
            found.append(Call("(call not recorded)"))
        if isinstance(call := found[calls[call_id]], Call):
            status = str(event.get("status", "completed")).replace("rejected", "denied")
            found[calls[call_id]] = replace(call, status=status, result=_output(event.get("output", "")))
    return found


def _item(event: _Json) -> Item:
    match event:
        case {"type": "message", "role": "user" | "assistant" as role, "text": str(text)}:
            return Said(role, text)
        case {"type": "thinking", "text": str(text)}:
            return Aside("Thinking", text)
        case {"type": "action.called", "name": str(name)}:
            given = event.get("input", {})
            return Call(name, given if isinstance(given, str) else json.dumps(given))
        case {"type": "subagent.called", "name": str(name)}:
            return Call(f"subagent {name}")
        case {"type": "input.requested", "request": dict(request)}:
            about = f" about {request['action']}" if request.get("action") else ""
            about += f" {json.dumps(request['input'], ensure_ascii=False)}" if request.get("input") else ""
            return Note(f"Asked a person{about}: {request.get('prompt', '')}".removesuffix(": "))
        case {"type": "error"}:
            return Note(str(event.get("message", "An error")), "bad")
        case {"type": "compaction"}:
            return Note("Context compacted")
    return Aside(f"An event that this viewer does not know: {event.get('type', 'no type')}", as_json(event))


def _output(value: Any) -> str:
    match value:
        case str():
            return value
        case {"output": str(printed), "exitCode": int(code)} if len(value) == 2:
            return f"{printed}\n[exit code {code}]".lstrip("\n")
    return as_json(value)
