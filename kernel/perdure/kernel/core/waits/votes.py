"""Who may answer a request, how approvals add up, and when more people are asked.

A request carries one `Requirement` for each rule that says who must approve. Each vote and each escalation
is an event with the requirements as they then stand, so no reader has to count. The answer that meets
them all closes the request, and the permission gate checks them once more against today's rules.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from perdure.kernel import events as e
from perdure.kernel.core.commands import Answer
from perdure.kernel.core.state import Shown, State, Wait
from perdure.kernel.types.errors import RefusedError
from perdure.kernel.types.requirements import Escalation, Requirement, Voter, either, still_needed, voters_of

Requirements = tuple[Requirement, ...]

HANDLER = "handler"
"""The name on an answer from an agent's handler that names no person."""


def why_not_deny(request: e.Request, voter: Voter) -> str:
    """Why this person may not answer the request at all, or nothing if they may. Roles are not checked."""
    restricting = [each for each in request.requirements if each.restricts]
    if restricting and not voter.name:
        return "this request counts people, so an answer must say who gives it"
    if restricting and not any(each.admits(voter) for each in restricting):
        groups = either(list(dict.fromkeys(group for each in restricting for group in each.groups)))
        return f"only someone in {groups} may answer this request, and {voter.name} is not"
    return ""


def why_not_edit(request: e.Request, voter: Voter) -> str:
    """Why this person may not approve the call with other arguments, or nothing if they may."""
    if request.second_person and request.started_by and voter.is_named(request.started_by):
        return f"{voter.name} started this run, so someone else must approve"
    return why_not_deny(request, voter)


def why_not_approve(request: e.Request, voter: Voter) -> str:
    """Why this person's approval of the call would be refused, or nothing if it would count."""
    if problem := why_not_edit(request, voter):
        return problem
    restricting = [each for each in request.requirements if each.restricts]
    if not restricting or any(each.wants(voter) for each in restricting):
        return ""
    needs = f"it still needs {still_needed(restricting)}"
    if any(each.is_named(voter.name) for each in voters_of(restricting)):
        return f"{voter.name} has approved this request already, and {needs}"
    return f"an approval by {voter.name} would add nothing to this request: {needs}"


def restricts(requirements: Iterable[Requirement]) -> bool:
    """Whether it takes more than one answer from any approver. `always` neither meets nor lifts those."""
    return any(each.restricts for each in requirements)


def are_met(requirements: Iterable[Requirement]) -> bool:
    """Whether an approval that stands at these requirements lets its call run."""
    return not any(each.restricts and each.missing for each in requirements)


def with_vote(requirements: Iterable[Requirement], voter: Voter) -> Requirements:
    """One approval counts towards every rule that admits its giver."""
    return tuple(each.counting(voter) for each in requirements)


def afresh(requirements: Iterable[Requirement]) -> Requirements:
    return tuple(replace(each, escalated=0, voters=()) for each in requirements)


def without(requirements: Iterable[Requirement], others: Iterable[Requirement]) -> Requirements:
    """The requirements that demand something else than any of `others` does."""
    known = set(map(_terms, others))
    return tuple(each for each in requirements if _terms(each) not in known)


def standing(demanded: Sequence[Requirement], approval: Shown) -> Requirements:
    """How far an approval goes towards what today's rules demand, and what it still owed to earlier ones."""
    earlier = {_terms(each): each for each in approval.requirements}
    voters = [*voters_of(approval.requirements), approval.last_voter]
    today = [
        replace(earlier[_terms(each)], rule=each.rule) if _terms(each) in earlier else each.counting(*voters)
        for each in demanded
    ]
    return (*today, *(each for each in without(approval.requirements, demanded) if not are_met([each])))


def starter_of(state: State, call_id: str) -> str:
    """Who started the task or run that a call is part of."""
    task = state.tasks.get(call_id)
    return task.start.by if task and task.start.by else state.started_by


def count(state: State, wait: Wait, request: e.Request, answer: Answer) -> Requirements:
    """The requirements once an approval is counted. Raise `RefusedError` if it may not be."""
    voter = Voter("" if answer.by == HANDLER else answer.by, answer.groups)
    if answer.second_person or request.second_person:
        request = replace(request, second_person=True, started_by=starter_of(state, wait.call_id))
    _refuse(request, (why_not_edit if answer.arguments else why_not_approve)(request, voter))
    if answer.always and restricts([*request.requirements, *answer.demanded]):
        _refuse(request, "a call that needs named approvers or a quorum cannot be always allowed")
    if not answer.arguments:
        return with_vote(request.requirements, voter)
    # Only the editor has seen the edit. A rule that had escalated stays so.
    escalated = {_terms(each): each.escalated for each in request.requirements}
    return with_vote((replace(it, escalated=escalated.get(_terms(it), 0)) for it in answer.demanded), voter)


def check_may_end(request: e.Request, answer: Answer) -> None:
    """Refuse an answer that runs nothing from someone who has no say. The agent's own code always has."""
    if answer.by not in ("", HANDLER):
        _refuse(request, why_not_deny(request, Voter(answer.by, answer.groups)))


def apply(wait: Wait, event: e.WaitProgressed) -> None:
    if isinstance(wait.payload, e.Request):
        wait.payload = replace(wait.payload, requirements=event.requirements)


def escalation_time(wait: Wait) -> float | None:
    """When the wait next escalates, unless it is answered first."""
    steps = filter(None, (each.next_escalation for each in _requirements_of(wait)))
    return min((_time_of(wait, step) for step in steps), default=None)


def due_escalation(wait: Wait, now: float) -> e.Escalated | None:
    """The next step of a rule that is still short. It lets more people answer, and counts nobody."""
    for index, requirement in enumerate(after := list(_requirements_of(wait))):
        if (step := requirement.next_escalation) and _time_of(wait, step) <= now:
            after[index] = replace(requirement, escalated=requirement.escalated + 1)
            return e.Escalated(wait.id, wait.call_id, requirement.rule, step.to, tuple(after))
    return None


def _time_of(wait: Wait, step: Escalation) -> float:
    return wait.payload.time + step.after_s - wait.moved_s


def _requirements_of(wait: Wait) -> Requirements:
    return wait.payload.requirements if isinstance(wait.payload, e.Request) else ()


def _refuse(request: e.Request, problem: str) -> None:
    if problem:
        raise RefusedError("forbidden", problem, needs=still_needed(request.requirements))


def _terms(requirement: Requirement) -> object:
    """What a rule demands. Its id is no part of that, since a generated one moves with its neighbours."""
    return frozenset(requirement.approvers), requirement.quorum, requirement.escalate
