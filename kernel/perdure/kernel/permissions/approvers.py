"""Reading who must approve from a rule's `approvers`, `quorum` and `escalate`."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise

from perdure.kernel.types.requirements import Escalation, Requirement

QUORUM_MAX = 20
GROUPS_MAX = 50
_STEPS_MAX = 10
_GROUP = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:@/-]{0,127}")


def read_requirement(approvers: object, quorum: object, escalate: object) -> Requirement | None:
    """What a rule demands, or `None` if any one approver will do. Raise `ValueError` if faulty."""
    if type(quorum) is not int or not 1 <= quorum <= QUORUM_MAX:
        raise ValueError(f"quorum must be a whole number from 1 to {QUORUM_MAX}, not {quorum!r}")
    if isinstance(escalate, str) or not isinstance(escalate, Sequence) or len(escalate) > _STEPS_MAX:
        raise ValueError(f"escalate must be a list of at most {_STEPS_MAX} steps, each with after_s and to")
    steps = tuple(map(_read_step, escalate))
    if any(later.after_s <= earlier.after_s for earlier, later in pairwise(steps)):
        raise ValueError("escalate counts each after_s from the request, so each must be more than the last")
    groups = () if approvers is None else read_groups(approvers, "approvers")
    if approvers is not None and not groups:  # It reads as "nobody", and would mean "anybody".
        raise ValueError("approvers must name a group; leave it out to let any approver answer")
    return Requirement("", groups, quorum, steps) if groups or quorum > 1 or steps else None


def read_groups(groups: object, name: str) -> tuple[str, ...]:
    """The names of one group or several, once each. Raise `ValueError` for one that no token could have."""
    listed = [groups] if isinstance(groups, str) else groups
    if not isinstance(listed, Sequence) or len(listed) > GROUPS_MAX:
        raise ValueError(f"{name} must be the name of a group, or a list of at most {GROUPS_MAX}")
    for group in listed:
        if not (isinstance(group, str) and _GROUP.fullmatch(group)):
            raise ValueError(
                f"{name} has {group!r:.200}, but a group's name is up to 128 letters, digits "
                "and _ . : @ / -, and starts with a letter or digit"
            )
    return tuple(dict.fromkeys(listed))


def _read_step(step: object) -> Escalation:
    entries = asdict(step) if isinstance(step, Escalation) else step
    if not isinstance(entries, Mapping) or entries.keys() != {"after_s", "to"}:
        raise ValueError(f"escalate has {step!r:.200}, but each step has just after_s and to")
    after_s, groups = entries["after_s"], read_groups(entries["to"], "escalate")
    if type(after_s) not in (int, float) or not 0 < after_s < math.inf:
        raise ValueError(f"escalate has after_s = {after_s!r}, which must be a positive number of seconds")
    if not groups:
        raise ValueError("escalate has a step whose `to` names no group")
    return Escalation(float(after_s), groups)
