"""Events and requests in words. The text is not yet safe: `output` makes it so."""

import json
import time
from collections.abc import Sequence
from typing import Any

from perdure.cli.display.output import ago, one_line, span, spent
from perdure.client import ClosedRequest, Inputs, PendingRequest, SentInput
from perdure.client.transcript import answered_by
from perdure.kernel import Requirement, default_redactor, events as e, still_needed, voters_of
from perdure.kernel.internal import shorten
from perdure.wire import event_to_json

_GIST_CHARS = 160
_DECISIONS = {"allow": "allowed", "deny": "denied", "": "closed"}
_TITLES = {
    "approval": "Approval",
    "question": "Question",
    "unknown_outcome": "Outcome unknown",
    "budget": "Budget reached",
}


def gist(text: str) -> str:
    """The start of `text`, on one line."""
    return shorten(" ".join(text[: 8 * _GIST_CHARS].split()), _GIST_CHARS)


def verdict(closed: ClosedRequest | e.Resolved) -> str:
    """What became of a request, such as "allowed by ada"."""
    answered = isinstance(closed, e.InputResolved) and closed.decision == "allow" and closed.text
    decision = "answered" if answered else _DECISIONS.get(closed.decision, closed.decision)
    by = closed.by if isinstance(closed, ClosedRequest) else answered_by(closed)
    return f"{decision} by {by}" if by else decision


def standing(requirements: Sequence[Requirement]) -> str:
    """Who has approved, and who has yet to."""
    voters, needed = ", ".join(voter.name for voter in voters_of(requirements)), still_needed(requirements)
    return " ".join(filter(None, [voters and f"Approved by {voters}.", needed and f"Needs {needed}."]))


def wanted(request: e.Request) -> str:
    """What a request asks, on one line."""
    if isinstance(request, e.ApprovalRequest):
        return gist(f"{request.tool} {request.arguments}")
    return gist(request.prompt + (f" ({', '.join(request.options)})" if request.options else ""))


def sent_line(sent: SentInput) -> str:
    """A person's message, on one line."""
    return gist(f"#{sent.seq} {sent.by or 'user'} › {sent.text}{_attached(sent)}")


def how_to_answer(request: e.Request) -> str:
    kind = request.kind if isinstance(request, e.InputRequest) else "approval"
    approve, answer = f"`perdure approve {request.id}`", f"`perdure answer {request.id} TEXT`"
    ways = {"question": answer, "unknown_outcome": f"{answer}, {approve} to run it again,"}
    return f"{ways.get(kind, approve)} or `perdure deny {request.id}`"


def waiting_line(request: e.Request) -> str:
    what = "approval of" if isinstance(request, e.ApprovalRequest) else "an answer to:"
    needs = f"\n  {standing(request.requirements)}" if request.requirements else ""
    return f"Waiting for {what} {wanted(request)}{needs}\n  Run {how_to_answer(request)}."


def awaited(kind: str, name: str, topic: str, deadline: float | None) -> str:
    """What follows "waiting", such as "for the signal paid until 2030-01-31 09:00:00 CET"."""
    until = "" if deadline is None else time.strftime(" until %Y-%m-%d %X %Z", time.localtime(deadline))
    return (
        gist(
            f"in the sleep {name}"
            if kind == "sleep"
            else f"for the {kind} {topic if kind == 'signal' else name}"
        )
        + until
    )


def queued_lines(queued: Sequence[SentInput], remedy: str = "") -> list[tuple[str, str]]:
    """Input that a cancel left behind, as lines with their styles."""
    if not queued:
        return []
    heading = "This is still queued, and the model will read it with the next message:"
    lines = [(heading, "yellow"), *((f"  {sent_line(sent)}", "") for sent in queued)]
    return [*lines, (remedy, "yellow")] if remedy else lines


def later_lines(later: Sequence[SentInput], *, has_more: bool = False) -> list[tuple[str, str]]:
    """What people wrote that the agent had not read when it asked, as lines with their styles."""
    lines = [("  There are more messages than these; `perdure log` has them all.", "red")] * has_more
    for sent in later:
        who = one_line(sent.by or "user")
        text = default_redactor(sent.text) + _attached(sent) + " [cut short]" * sent.cut
        lines.append((f"  The agent had not read this when it asked, from {who} {ago(sent.time)}:", "red"))
        lines += [(f"  │ {line}", "bold") for line in text.split("\n")]
    return lines


def request_card(request: PendingRequest, inputs: Inputs) -> list[tuple[str, str]]:
    """All that a person needs to answer a request, as lines with their styles. Arguments are never cut."""
    event = request.event
    asker = f"subagent {request.agent}" if request.ancestors else request.agent
    facts = [request.id, asker, ago(event.time)]
    if event.deadline is not None:
        facts.append(f"expires in {span(event.deadline - time.time())}")
    lines = [(one_line(f"{_TITLES.get(request.kind, request.kind)}: {' · '.join(facts)}"), "yellow")]
    for sent in inputs.earlier:
        lines.append((f"  {one_line(sent.by or 'user')} wrote: {gist(default_redactor(sent.text))}", "dim"))
    if isinstance(event, e.ApprovalRequest):
        context = [("The model said", event.preamble)]
        for rule in event.rules or [e.MatchedRule(event.rule, event.reason)]:
            context += [("Rule", rule.id), ("Reason", rule.reason)]
        lines += [(f"  {label}: {gist(text)}", "dim") for label, text in context if text.strip()]
        if event.note:
            lines.append((f"  Asked again: {one_line(event.note)}", "yellow"))
    else:
        lines += [(f"  │ {line}", "bold") for line in event.prompt.split("\n")]
        lines += [(f"  {number}. {one_line(option)}", "") for number, option in enumerate(event.options, 1)]
    if request.kind in ("approval", "unknown_outcome"):
        lines.append((f"  {one_line(event.tool)}", "bold"))
        lines += [
            (f"    {line}", "") for name, value in event.input.items() for line in argument_lines(name, value)
        ]
    if request.requirements:
        lines.append((f"  {one_line(standing(request.requirements))}", "yellow"))
    return lines + later_lines(inputs.later, has_more=inputs.has_more)


def argument_lines(name: str, value: Any) -> list[str]:
    """The gutter keeps a value's lines from passing for other arguments."""
    text = value if _reads_as_text(value) else json.dumps(value, ensure_ascii=False, indent=2)
    if "\n" not in text:
        return [f"{one_line(name)}: {text}"]
    return [f"{one_line(name)}:", *(f"│ {line}" for line in text.split("\n"))]


def _reads_as_text(value: Any) -> bool:
    """Whether a value is a string that needs no quotes to be told from a number or from nothing."""
    if not isinstance(value, str) or "\n" in value:
        return isinstance(value, str)
    try:
        json.loads(value)
    except (ValueError, RecursionError):
        return bool(value) and value == value.strip()
    return False


def summary(event: e.StoredEvent) -> str:
    """What an event says, in a line."""
    match event:
        case e.MessageEvent() | e.Steer():
            calls = [f"[calls {call.name}]" for call in event.message.tool_calls]
            documents = [f"[{document.name}]" for document in event.message.documents]
            is_prompt = isinstance(event, e.MessageEvent) and event.origin == "agent"
            author = f"{event.by} (parent agent)".lstrip() if is_prompt else event.message.role
            texts = [result.content for result in event.message.tool_results] or [event.message.text]
            return gist(" ".join([f"{author}:", *texts, *documents, *calls]))
        case e.ToolUse():
            return gist(f"{event.name} {event.arguments}")
        case e.ToolResult():
            return gist(f"{event.name} {event.status}: {event.content}")
        case e.ApprovalRequest() | e.InputRequest():
            return f"{event.id} {wanted(event)}"
        case e.ApprovalResolved() | e.InputResolved():
            return f"{event.id} {verdict(event)}"
        case e.Vote() | e.Escalated():
            return gist(f"{event.id} {standing(event.requirements)}")
        case e.Configured():
            return gist(f"{event.model}; tools: {', '.join(tool.name for tool in event.tools) or 'none'}")
        case e.ModelCallEnd():
            return gist(event.error) or spent(event.usage)
        case e.Done():
            return gist(f"{event.reason}, {spent(event.usage)} {event.error}")
        case e.Feedback():
            return gist(f"{event.by} scored #{event.target_seq}: {event.score:g} {event.comment}")
        case e.BudgetRaised():
            caps = f"max_tokens={event.max_tokens} max_cost_usd={event.max_cost_usd}"
            return gist(f"{event.by} raised {event.budget.name} for {event.budget.window}: {caps}")
        case e.WorkspaceChanged():
            return gist(" ".join(change.path for change in (*event.changes, *event.git)))
    unsaid = ("seq", "type", "time", "full_bytes", "command_id", "traceparent")
    fields = {name: value for name, value in event_to_json(event).items() if value and name not in unsaid}
    return gist(" ".join(f"{name}={v}" for name, v in fields.items() if not isinstance(v, list | dict)))


def _attached(sent: SentInput) -> str:
    return " [image]" * sent.images + " [document]" * sent.documents
