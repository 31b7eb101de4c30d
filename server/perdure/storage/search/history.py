"""What became of each request of a session: who answered, with what edit, and how the call ended."""

from collections.abc import Iterable, Iterator
from typing import Any

from perdure.kernel import Requirement, default_redactor, events as e, voters_of
from perdure.kernel.internal import MASK, dump_json, parse_object, people_in, shorten
from perdure.storage.search.words import tag, words_of
from perdure.v1 import events_pb2
from perdure.v1.decisions_pb2 import Decision
from perdure.wire import from_proto, to_proto

REQUEST_KINDS = (
    "session_created",
    "reconfigured",
    "approval_request",
    "input_request",
    "vote",
    "escalated",
    "approval_resolved",
    "input_resolved",
)
CALL_KINDS = ("tool_call_start", "call_claimed", "tool_result", "background_started", "background_completed")

_WORDS_MAX = 5_000  # A `tsvector` holds a megabyte.
_REASON_CHARS_MAX = 10_000
_UNDER_WAY = ("pending", "running")


class History:
    """Folds events into `entries`, by the `seq` of each request. It begins with the unfinished ones."""

    def __init__(
        self, session: str, ancestors: Iterable[str], agent: str = "", unfinished: Iterable[Decision] = ()
    ) -> None:
        self.agent = agent
        self.entries: dict[int, Decision] = {}
        self._session = session
        self._ancestors = tuple(ancestors)
        self._unfinished = list(unfinished)

    def apply(self, event: e.StoredEvent) -> None:
        match event.type:
            case "session_created" | "reconfigured":
                self.agent = event.agent or self.agent
                for entry in self._changing(it for it in self._unfinished if not it.decision):
                    entry.agent = self.agent
            case "approval_request" | "input_request":
                self._open(event)
            case "vote":
                for entry in self._of_request(event.id):
                    entry.votes.add(by=event.by, groups=event.groups, time=event.time, decision="allow")
                    _set_requirements(entry, event.requirements)
            case "escalated":
                for entry in self._of_request(event.id):
                    entry.escalations.add(to=event.to, time=event.time)
                    _set_requirements(entry, event.requirements)
            case "approval_resolved" | "input_resolved":
                for entry in self._of_request(event.id):
                    _close(entry, event)
            case "tool_call_start" | "call_claimed":
                for entry in self._of_call(event.call_id):
                    entry.outcome, entry.ran = "running", entry.ran or entry.decision == "allow"
            case "background_started" if event.call_id:
                for entry in self._of_call(event.call_id):
                    if entry.tool == event.tool:  # The call itself has moved to the background.
                        entry.call_id = event.id
            case "tool_result":
                self._end(event.call_id, event.status, event)
            case "background_completed":
                self._end(event.id, event.status, event)

    def _open(self, request: e.Request) -> None:
        entry = Decision(
            id=request.id,
            session=self._session,
            agent=self.agent,
            ancestors=self._ancestors,
            seq=request.seq,
            asked_at=request.time,
            call_id=request.call_id,
            tool=request.tool,
            arguments=request.arguments,
            shortened=bool(request.full_bytes),
            started_by=request.started_by if request.second_person else "",
        )
        _set_requirements(entry, request.requirements)
        for voter in voters_of(request.requirements):  # An editor's vote is carried to the edited call.
            entry.votes.add(by=voter.name, groups=voter.groups, time=request.time, decision="allow")
        if isinstance(request, e.ApprovalRequest):
            entry.kind, entry.prompt = "approval", request.preamble
            for rule in request.rules or [e.MatchedRule(request.rule, request.reason)]:
                if rule.id or rule.reason:
                    entry.rules.add(id=rule.id, reason=rule.reason)
        else:
            entry.kind, entry.prompt = request.kind, default_redactor(request.prompt)
        if entry.kind in ("approval", "unknown_outcome"):
            self._end(request.call_id, "asked_again" if entry.kind == "approval" else "unknown", request)
        self._unfinished.append(entry)
        self.entries[entry.seq] = entry

    def _end(self, call_id: str, outcome: str, event: e.StoredEvent) -> None:
        for entry in self._of_call(call_id):
            entry.outcome, entry.ended_at, entry.ended_seq = outcome, event.time, event.seq

    def _of_request(self, id: str) -> list[Decision]:
        return self._changing(it for it in self._unfinished if it.id == id and not it.decision)

    def _of_call(self, call_id: str) -> list[Decision]:
        return self._changing(it for it in self._unfinished if it.call_id == call_id and it.decision)

    def _changing(self, entries: Iterable[Decision]) -> list[Decision]:
        found = [entry for entry in entries if is_unfinished(entry)]
        self._unfinished = list(filter(is_unfinished, self._unfinished))
        self.entries.update((entry.seq, entry) for entry in found)
        return found


def is_unfinished(entry: Decision) -> bool:
    return not entry.decision or entry.outcome in _UNDER_WAY


def lexemes_of(entry: Decision, tenant: str, agents_above: Iterable[str]) -> list[str]:
    """What finds a request: a tag for each filter, and its words, which are redacted as it is."""
    people = [vote.by for vote in entry.votes]
    tags = [
        tag("decided" if entry.decision else "open", tenant),
        tag("kind", entry.kind),
        tag("tool", entry.tool),
        *(tag("agent", name) for name in (entry.agent, *agents_above)),
    ]
    if entry.decision:
        tags += [tag("decision", entry.decision), *(tag("by", name.casefold()) for name in people)]
    else:
        tags += _who_may_approve(entry)
    texts = [entry.id, entry.agent, entry.tool, *people, entry.reason]
    texts += [text for rule in entry.rules for text in (rule.id, rule.reason)]
    texts += [*_texts(_parsed(entry.edited_arguments)), *_texts(_parsed(entry.arguments)), entry.prompt]
    return [*tags, *words_of("\n".join(texts))[:_WORDS_MAX]]


def _who_may_approve(entry: Decision) -> list[str]:
    requirements = [from_proto(each, Requirement) for each in entry.requirements]
    unmet = [each for each in requirements if each.restricts and each.missing]
    groups = [group for each in unmet for group in each.groups or [""]] or [""]  # Empty stands for anyone.
    barred = filter(None, [*people_in(entry.started_by), *(vote.by for vote in entry.votes if unmet)])
    return [*(tag("for", group) for group in groups), *(tag("not", name.casefold()) for name in barred)]


def _set_requirements(entry: Decision, requirements: Iterable[Requirement]) -> None:
    del entry.requirements[:]
    entry.requirements.extend(to_proto(each, events_pb2.Requirement) for each in requirements)


def _close(entry: Decision, event: e.Resolved) -> None:
    entry.decision, entry.by, entry.decided_at = event.decision, event.by, event.time
    entry.shortened |= bool(event.full_bytes)
    if isinstance(event, e.ApprovalResolved):
        reason, entry.always = event.reason, event.always
        if event.arguments:
            shown = "" if event.full_bytes else event.shown  # In a preview it is cut, and is no longer JSON.
            entry.edited_arguments = shown or _redacted_edit(event.arguments, entry.arguments)
    else:
        reason = event.text
    reason = default_redactor(reason)
    entry.reason = shorten(reason, _REASON_CHARS_MAX)
    entry.shortened |= entry.reason != reason
    if event.by and event.decision not in ("expired", "withdrawn"):
        entry.votes.add(by=event.by, groups=event.groups, time=event.time, decision=event.decision)
    if entry.kind in ("approval", "unknown_outcome"):
        entry.outcome = "pending"


def _redacted_edit(edit: str, asked: str) -> str:
    """Release 0.1.0 stored an edit only with its secrets, and the agent's own redactor is not at hand."""
    shown = _parsed(asked)
    masked = {
        key: MASK if value != shown.get(key) and MASK in dump_json(shown.get(key)) else value
        for key, value in default_redactor(_parsed(edit)).items()
    }
    return dump_json(masked)


def _parsed(arguments: str) -> dict[str, Any]:
    try:
        return parse_object(arguments or "{}")
    except ValueError:  # A library may log anything.
        return {"": arguments}


def _texts(value: object) -> Iterator[str]:
    """The names and values in JSON, whose escapes would otherwise join the next word."""
    if isinstance(value, dict):
        value = [part for pair in value.items() for part in pair]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    else:
        yield value if isinstance(value, str) else dump_json(value)
