"""One attempt's files, as the parts that the console draws too."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from perdure.web.diffs import Diff, compare
from perdure.web.eval_viewer.files import Folder
from perdure.web.eval_viewer.records import Changes, TraceSpan
from perdure.web.text import as_json
from perdure.web.transcript import Aside, Call, Item, Note, Said
from perdure.web.waterfall import Span, Waterfall

_Json: TypeAlias = dict[str, Any]

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_OPERATION = re.compile(r"^(execute_tool|invoke_agent|chat) ")  # A bar's colour says as much.
_SPAN_KINDS = ("model", "tool", "agent", "turn")


@dataclass(frozen=True)
class View:
    """A tab. It reads the first of its `files` that exists, into rows shown `page_size` at a time."""

    label: str
    files: tuple[str, ...]
    read: Callable[[Folder, str], Sequence[Any]]
    page_size: int

    def file_in(self, folder: Folder) -> str | None:
        return next(filter(folder.has, self.files), None)


def _records(folder: Folder, name: str) -> list[_Json]:
    return folder.read(name, list[_Json])


def _conversation(folder: Folder, name: str) -> list[Item]:
    items: list[Item] = []
    calls: dict[str, int] = {}
    for event in _records(folder, name):
        call_id = str(event.get("callId"))
        if event.get("type") in ("action.called", "subagent.called"):
            calls[call_id] = len(items)
        if event.get("type") not in ("action.result", "subagent.completed"):
            items.append(_item(event))
            continue
        if call_id not in calls:
            calls[call_id] = len(items)
            items.append(Call("(call not recorded)"))
        if isinstance(call := items[calls[call_id]], Call):
            status = str(event.get("status", "completed")).replace("rejected", "denied")
            items[calls[call_id]] = replace(call, status=status, result=_output(event.get("output", "")))
    return items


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


def _diffs(folder: Folder, name: str) -> list[Diff]:
    changes = folder.read(name, Changes)
    before = changes.original_files or {}

    def note(path: str) -> str:
        if path not in changes.generated_files:
            return "Deleted."
        if changes.original_files is None:
            return "The file's final text. The run did not record what it held before."
        return "" if path in before else "A new file."

    paths = sorted({*changes.generated_files, *changes.deleted_files})
    return [compare(it, before.get(it, ""), changes.generated_files.get(it, ""), note(it)) for it in paths]


def _test_output(folder: Folder, name: str) -> list[str]:
    return _COLOUR.sub("", folder.text(name)).splitlines(keepends=True)


def _timing(folder: Folder, name: str) -> list[Span]:
    return list(_nested(folder.read(name, list[TraceSpan])))


def _nested(spans: Sequence[TraceSpan]) -> Iterator[Span]:
    """Each span below its parent. One whose parent comes later, or never, stands at the top level."""
    roots: list[int] = []
    children: dict[int, list[int]] = {}
    places: dict[str | None, int] = {}
    spans = sorted(spans, key=lambda span: (span.start_ms, -span.end_ms))
    for place, span in enumerate(spans):
        parent = places.get(span.parent_span_id)
        (roots if parent is None else children.setdefault(parent, [])).append(place)
        places[span.span_id] = place
    stack = [(place, 0) for place in reversed(roots)]
    while stack:
        place, depth = stack.pop()
        span = spans[place]
        kind = span.kind if span.kind in _SPAN_KINDS else "wait" if span.name.startswith("wait") else "other"
        name, failed = _OPERATION.sub("", span.name), span.status == "error"
        yield Span(name, kind, span.start_ms / 1000, span.end_ms / 1000, failed, depth=depth)
        stack += [(child, depth + 1) for child in reversed(children.get(place, ()))]


def waterfall_of(spans: Sequence[Span]) -> Waterfall:
    return Waterfall("Where the time went", tuple(spans))


_EVENTS = ("events.jsonl", "events.json")
VIEWS = {
    "": View("Transcript", _EVENTS, _conversation, 200),
    "events": View("Events", _EVENTS, _records, 400),
    "diff": View("Diff", ("diff.json",), _diffs, 20),
    "tests": View("Test output", ("test-output.txt",), _test_output, 5000),
    "timing": View("Timing", ("trace.json",), _timing, 400),
    "log": View("Raw log", ("transcript.jsonl",), _records, 400),
}
