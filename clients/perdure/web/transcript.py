"""A conversation as a person reads it. The console and the eval viewer both draw these items."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeAlias

from perdure.kernel import ImageBlock, Message, ThinkingBlock, events as e
from perdure.kernel.internal import credit_parent, parse_object, shorten

_GIST_CHARS_MAX = 160
_ORIGINS = {"task": "Task report", "notice": "Notice to the model", "summary": "Summary"}
_STEERS = {"steer": "steer", "follow_up": "follow-up", "interrupt": "interrupt"}
_RESOLUTIONS = {"allow": "Approved", "deny": "Denied", "expired": "Expired", "withdrawn": "Withdrawn"}
_ENDINGS = {"aborted": "The run was cancelled.", "max_turns": "The run used all its turns."}


@dataclass(frozen=True, slots=True, kw_only=True)
class _Item:
    seq: int = 0
    time: float = 0.0
    cut: bool = False  # Its event is a preview.
    unseen: bool = False  # A rewind or a hide took it from the model's view.


@dataclass(frozen=True, slots=True)
class Said(_Item):
    macro: ClassVar[str] = "said"
    role: Literal["user", "agent", "assistant"]
    text: str
    by: str = ""
    tag: str = ""
    images: int = 0


@dataclass(frozen=True, slots=True)
class Aside(_Item):
    """Text that starts folded away, such as thinking."""

    macro: ClassVar[str] = "aside"
    title: str
    text: str


@dataclass(frozen=True, slots=True)
class Note(_Item):
    macro: ClassVar[str] = "note"
    text: str
    tone: Literal["plain", "warn", "bad"] = "plain"
    session: str = ""


@dataclass(frozen=True, slots=True)
class Call(_Item):
    """A tool call and all that became of it. `child` is the session of a subagent."""

    macro: ClassVar[str] = "call"
    name: str
    arguments: str = "{}"
    status: str = "pending"
    result: str | None = None
    result_seq: int = 0
    images: int = 0
    remarks: tuple[str, ...] = ()
    child: str = ""
    started_at: float = 0.0
    duration_s: float | None = None

    @property
    def input(self) -> dict[str, Any]:
        try:
            return parse_object(self.arguments or "{}")
        except ValueError:
            return {"(not a JSON object)": self.arguments}

    @property
    def gist(self) -> str:
        """The arguments on one line."""
        input = self.input
        main = input.get("command") or input.get("path")
        pairs = (f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in input.items())
        return shorten(main if isinstance(main, str) else ", ".join(pairs), _GIST_CHARS_MAX)


Item: TypeAlias = Said | Aside | Note | Call


def transcript(events: Sequence[e.StoredEvent], created: e.SessionCreated | None = None) -> list[Item]:
    """The items for any stretch of a log. A call takes the place of the first event that names it.

    `created` stands in for the log's first event, if the stretch begins after it.
    """
    items: list[Item] = []
    calls: dict[str, int] = {}
    withdrawn = {event.target_seq for event in events if isinstance(event, e.Hidden) and event.withdrawn}
    for event in events:
        created = event if isinstance(event, e.SessionCreated) else created
        event = credit_parent(event, created) if isinstance(event, e.MessageEvent) else event
        if isinstance(event, e.Steer) and event.seq in withdrawn:
            items.append(_placed(_from_user(event.message, event.by, "withdrawn"), event))
            continue
        if isinstance(event, e.ToolUse) or (isinstance(event, e.ToolResult) and event.call_id not in calls):
            calls[event.call_id] = len(items)
            items.append(_placed(Call(event.name, getattr(event, "arguments", "{}")), event))
        place = calls.get(getattr(event, "call_id", ""))
        if place is not None and isinstance(call := items[place], Call) and (later := _updated(call, event)):
            items[place] = later
        else:
            if isinstance(event, e.ErrorEvent) and items and _says(items[-1], event.message):
                items.pop()  # The model call's failure, which the run's now repeats.
            items += [_placed(item, event) for item in _items_of(event)]
    unseen = _unseen(events)
    return [
        replace(item, unseen=True) if {item.seq, getattr(item, "result_seq", 0)} & unseen else item
        for item in items
    ]


def _says(item: Item, text: str) -> bool:
    return isinstance(item, Note) and item.tone == "warn" and item.text.endswith(text)


def _placed(item: Item, event: e.StoredEvent) -> Item:
    return replace(item, seq=event.seq, time=event.time, cut=bool(event.full_bytes))


def _updated(call: Call, event: e.StoredEvent) -> Call | None:
    def remarked(remark: str, **changes: Any) -> Call:
        return replace(call, remarks=(*call.remarks, remark), **changes)

    match event:
        case e.PermissionDecision(dry_run=True, decision="ask" | "deny"):
            return remarked(f"Dry run: the policy would {event.decision}")
        case e.ApprovalRequest():
            return replace(call, status="waiting")
        case e.InputRequest():
            return remarked(f"Asked: {event.prompt}", status="waiting")
        case e.ApprovalResolved():
            return remarked(resolution(event), status="pending", arguments=event.arguments or call.arguments)
        case e.InputResolved():
            return remarked(resolution(event), status="pending")
        case e.ToolCallStart():
            return replace(call, status="running", started_at=call.started_at or event.time)
        case e.SubagentStarted():
            return replace(call, child=event.session)
        case e.ToolResult():
            return replace(
                call,
                status=event.status,
                result=event.content,
                result_seq=event.seq,
                images=len(event.images),
                cut=call.cut or bool(event.full_bytes),
                duration_s=event.time - call.started_at if call.started_at else None,
            )
    return None


def resolution(event: e.Resolved) -> str:
    """What became of a request, such as "Denied by ada: too much"."""
    what = _RESOLUTIONS.get(event.decision, event.decision)
    if isinstance(event, e.InputResolved):
        what, words = {"allow": "Answered", "deny": "Declined"}.get(event.decision, what), event.text
    else:
        what, words = "Edited and approved" if event.arguments else what, event.reason
        what += f", always for this {event.always}," if event.always else ""
    return f"{what}{_by(event)}".rstrip(",") + (f": {words}" if words else "")


def _by(event: e.CommandEvent) -> str:
    return f" by {event.by}" if event.by else ""


def _items_of(event: e.StoredEvent) -> Iterator[Item]:
    match event:
        case e.MessageEvent(origin="user"):
            yield _from_user(event.message, event.by)
        case e.MessageEvent(origin="agent"):
            yield Said("agent", event.message.text, event.by or "its parent", "written by the parent agent")
        case e.Steer():
            yield _from_user(event.message, event.by, _STEERS.get(event.mode, event.mode))
        case e.MessageEvent(origin="model"):
            blocks = event.message.content
            if thinking := "\n\n".join(b.text for b in blocks if isinstance(b, ThinkingBlock) and b.text):
                yield Aside("Thinking", thinking)
            if event.message.text.strip():
                yield Said("assistant", event.message.text, tag="interrupted" if event.interrupted else "")
        case e.MessageEvent():
            yield Aside(_ORIGINS.get(event.origin, event.origin), event.message.text)
        case e.BackgroundCompleted():
            yield Aside(f"Task {event.status}: {event.label}", event.content)
        case e.Repair():
            yield Aside("The model was asked to mend its reply", event.problem)
        case _:
            if note := _note_of(event):
                yield note


def _from_user(message: Message, by: str, tag: str = "") -> Said:
    return Said("user", message.text, by, tag, sum(isinstance(b, ImageBlock) for b in message.content))


def _note_of(event: e.StoredEvent) -> Note | None:
    match event:
        case e.ErrorEvent():
            return Note(f"The run failed: {event.message}", "bad")
        case e.ModelCallEnd() if event.error:
            return Note(f"A model call failed: {event.error}", "warn")
        case e.Done() if event.reason in _ENDINGS:
            return Note(_ENDINGS[event.reason], "warn")
        case e.CancelRequested():
            what = f"Stop of {event.task_id}" if event.task_id else "Stop"
            return Note(f"{what} requested{_by(event)}" + (f": {event.reason}" if event.reason else ""))
        case e.ApprovalRequest():
            return Note(f"{event.tool} asked for approval")
        case e.InputRequest():
            return Note(f"Asked: {event.prompt}")
        case e.ApprovalResolved() | e.InputResolved():
            return Note(resolution(event))
        case e.BackgroundStarted():
            return Note(f"Background task started{_by(event)}: {event.label}")
        case e.SubagentStarted():
            return Note(f"Handed work to {event.agent} in", session=event.session)
        case e.Forked():
            return Note(f"Forked{_by(event)} at event {event.at_seq} of", session=event.source)
        case e.Rewound():
            return Note(f"Rewound{_by(event)} to event {event.to_seq}")
        case e.Hidden(withdrawn=True):
            return Note(f"Message #{event.target_seq} was withdrawn{_by(event)}")
        case e.Hidden():
            return Note(f"Event {event.target_seq} was hidden from the model{_by(event)}")
        case e.Reconfigured():
            names = ("agent", "model", "max_tokens", "max_cost_usd")
            changes = ", ".join(f"{name} {value}" for name in names if (value := getattr(event, name)))
            return Note(f"Reconfigured{_by(event)}: {changes}")
        case e.Compaction():
            return Note(f"Context compacted from {event.tokens_before:,} to {event.tokens_after:,} tokens")
        case e.WorkspaceChanged() if not event.baseline:
            return Note("Files changed: " + shorten(", ".join(change.path for change in event.changes), 200))
        case e.Diagnostic():
            return Note(event.message, "plain" if event.level == "info" else "warn")
        case e.UnknownEvent():
            return Note("An event from a newer version of perdure", "warn")
    return None


def _unseen(events: Sequence[e.StoredEvent]) -> set[int]:
    """Walks backwards, because a rewind also undoes the rewinds that it goes back over."""
    unseen: set[int] = set()
    seen_up_to = events[-1].seq if events else 0
    for event in reversed(events):
        if event.seq > seen_up_to:
            unseen.add(event.seq)
        elif isinstance(event, e.Rewound):
            seen_up_to = event.to_seq
        if isinstance(event, e.Hidden):
            unseen.add(event.target_seq)
    return unseen
