"""A decision in words. The text is not yet safe for a page or a terminal."""

from perdure.client.desk.decisions import Decision, RecordedVote
from perdure.kernel import Requirement, still_needed

_ALWAYS = {"call": ", and always allowed this exact call", "tool": ", and always allowed this tool"}
_ENDINGS = {
    "denied": "The call was refused",
    "cancelled": "The call was cancelled",
    "partial": "The call completed in part",
    "unknown": "The call's outcome is unknown",
    "asked_again": "The call was asked about again",
}


def verb(entry: Decision, decision: str) -> str:
    """The decision on a request, or a vote on it, in a word such as "approved"."""
    if entry.kind == "question" or (entry.kind == "unknown_outcome" and entry.reason and decision == "allow"):
        return {"allow": "answered", "deny": "declined"}.get(decision, decision)
    return {"allow": "approved", "deny": "denied"}.get(decision, decision)


def verdict(entry: Decision) -> str:
    is_edited = entry.decision == "allow" and bool(entry.edited_arguments)
    return verb(entry, entry.decision) + " as edited" * is_edited


def deciders(entry: Decision) -> list[str]:
    """Those who voted as it was decided. Someone who approved a call that another denied is not one."""
    return [vote.by for vote in entry.votes if vote.decision == entry.decision]


def voter(vote: RecordedVote) -> str:
    return f"{vote.by} ({', '.join(vote.groups)})" if vote.groups else vote.by


def required(entry: Decision) -> str:
    """Who had to approve when it was asked, as in "2 from finance". Empty if any one approver would do."""
    return still_needed(Requirement(it.rule, it.approvers, it.quorum) for it in entry.requirements)


def timeline(entry: Decision) -> list[tuple[float, str]]:
    """All that happened to a request, in order, each with its time."""
    steps = [(vote.time, f"{voter(vote)} {verb(entry, vote.decision)}") for vote in entry.votes]
    if steps and entry.always:
        steps[-1] = steps[-1][0], steps[-1][1] + _ALWAYS.get(entry.always, "")
    steps += [(each.time, f"Escalated to {', '.join(each.to)}") for each in entry.escalations]
    asked = f"{entry.agent or 'The agent'} asked" + f" for {required(entry)}" * bool(entry.requirements)
    steps = [(entry.asked_at, asked), *sorted(steps, key=lambda step: step[0])]
    if not deciders(entry):
        steps.append((entry.decided_at, verdict(entry).capitalize() + f" by {entry.by}" * bool(entry.by)))
    if entry.ended_at:
        steps.append((entry.ended_at, _ENDINGS.get(entry.outcome, f"The call {entry.outcome}")))
    return steps
