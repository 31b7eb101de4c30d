"""Who must approve a call, and how far they have got."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

from perdure.kernel.types.frozen import frozen
from perdure.kernel.types.users import people_in


@frozen
class Escalation:
    """Once a request has waited `after_s` seconds, the groups in `to` may answer it too."""

    after_s: float
    to: tuple[str, ...]


@frozen
class Voter:
    """A person, and the groups that they were in when they answered."""

    name: str
    groups: tuple[str, ...] = ()

    def is_named(self, name: str) -> bool:
        """Whether an event's `by` credits them."""
        return any(self.name.casefold() == person.casefold() for person in people_in(name))


NOBODY = Voter("")


@frozen
class Requirement:
    """What one rule demands: `quorum` different people from the groups in `approvers`, or from anywhere.

    The first `escalated` steps of `escalate` have been taken, and `voters` have approved so far.
    """

    rule: str = ""
    approvers: tuple[str, ...] = ()
    quorum: int = 1
    escalate: tuple[Escalation, ...] = ()
    escalated: int = 0
    voters: tuple[Voter, ...] = ()

    @property
    def groups(self) -> tuple[str, ...]:
        """The groups that may answer now. With none, any approver may."""
        added = [group for step in self.escalate[: self.escalated] for group in step.to]
        return tuple(dict.fromkeys([*self.approvers, *added])) if self.approvers else ()

    @property
    def missing(self) -> int:
        """How many more people must approve."""
        return max(self.quorum - len(self.voters), 0)

    @property
    def next_escalation(self) -> Escalation | None:
        return self.escalate[self.escalated] if self.missing and self.escalated < len(self.escalate) else None

    @property
    def restricts(self) -> bool:
        """Whether it takes more than one answer from any approver."""
        return bool(self.approvers) or self.quorum > 1

    def admits(self, voter: Voter) -> bool:
        return not self.approvers or not set(self.groups).isdisjoint(voter.groups)

    def wants(self, voter: Voter) -> bool:
        """Whether this person's approval would count."""
        has_voted = any(each.is_named(voter.name) for each in self.voters)
        return bool(self.missing and voter.name) and self.admits(voter) and not has_voted

    def counting(self, *voters: Voter) -> Self:
        """This requirement, with the approval of each of `voters` that counts."""
        counted = self
        for voter in voters:
            if counted.wants(voter):
                counted = replace(counted, voters=(*counted.voters, voter))
        return counted


def voters_of(requirements: Iterable[Requirement]) -> list[Voter]:
    """Everyone who has approved, once each."""
    voters = [voter for requirement in requirements for voter in requirement.voters]
    return list({voter.name.casefold(): voter for voter in voters}.values())


def still_needed(requirements: Iterable[Requirement]) -> str:
    """Who has yet to approve, as in "1 more from finance or managers, and 1 from legal". Empty if nobody."""
    parts = [
        f"{each.missing}{' more' if each.voters else ''} from {either(each.groups) or 'any approver'}"
        for each in requirements
        if each.missing
    ]
    return ", and ".join(dict.fromkeys(parts))


def either(names: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
