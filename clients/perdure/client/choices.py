"""What one person may do about a request. The daemon decides; this lets a frontend offer only that."""

from dataclasses import dataclass, replace

from perdure.client.records import PendingRequest, Token
from perdure.kernel import Voter, why_not_approve, why_not_deny
from perdure.kernel.internal import are_met, restricts, why_not_edit, with_vote


@dataclass(frozen=True, slots=True)
class Choices:
    """Whoever may `deny` may also answer a question, or record the result of an unknown outcome."""

    approve: bool = False
    edit: bool = False
    always: bool = False
    deny: bool = False
    why_not: str = ""  # Why this person may not approve.
    needs_others: bool = False  # The request would stay open after this person's approval.


def choices_for(request: PendingRequest, token: Token) -> Choices:
    """What the holder of `token` may do about `request`, as it stands now."""
    roles = {"admin", "approve", "run"} if request.kind == "question" else {"admin", "approve"}
    if roles.isdisjoint(token.roles):
        return Choices(why_not="it needs the role approve, which your token lacks")
    event, voter = replace(request.event, requirements=request.requirements), Voter(token.name, token.groups)
    why_not = why_not_approve(event, voter)
    return Choices(
        approve=not why_not,
        edit=request.kind in ("approval", "budget") and not why_not_edit(event, voter),
        always=request.kind == "approval" and not why_not and not restricts(request.requirements),
        deny=not why_not_deny(event, voter),
        why_not=why_not,
        needs_others=not are_met(with_vote(request.requirements, voter)),
    )
