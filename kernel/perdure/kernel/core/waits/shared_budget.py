"""A run waits for a budget that it shares with other sessions, whose spending only the host can know.

However the wait closes, the host is asked again before the run takes a turn.
"""

from dataclasses import dataclass

from perdure.kernel import events as e
from perdure.kernel.core.commands import Answer
from perdure.kernel.core.state import State, Wait
from perdure.kernel.core.waits.budget import checked_caps
from perdure.kernel.core.waits.kind import InputRequestKind
from perdure.kernel.types.errors import RefusedError
from perdure.kernel.types.requirements import Voter
from perdure.kernel.types.text import dump_json

SHARED_BUDGET_MARK = "-budget"
"""Ends the id of such a request, so that a host can find them among all others."""


@dataclass(frozen=True, slots=True)
class Shortfall:
    """Why a budget allows no more model calls before the time `until`, and the `caps` that would."""

    budget: e.SharedBudget
    problem: str
    caps: dict[str, float]
    until: float


class SharedBudgetKind(InputRequestKind):
    name = "budget"

    def answer(self, state: State, wait: Wait, opened: e.InputRequest, answer: Answer) -> list[e.StoredEvent]:
        events, budget = super().answer(state, wait, opened, answer), opened.budget
        assert budget
        if not answer.allow:
            return [*events, e.CancelRequested(reason="the budget was not raised")]
        if not answer.by or Voter(answer.by).is_named(opened.started_by):
            raise RefusedError(
                "forbidden", f"this run is {answer.by}'s, so someone else must raise its budget"
            )
        caps = checked_caps(answer.arguments or opened.arguments, budget.per, budget.tokens, budget.cost_usd)
        if caps.keys() != opened.input.keys():
            raise RefusedError("invalid", f"give {' and '.join(opened.input)}, and no other cap")
        return [*events, e.BudgetRaised(budget, **caps)]


def is_shared_budget(opened: e.WaitOpened | None) -> bool:
    return isinstance(opened, e.InputRequest) and opened.budget is not None


def shared_budget_request(state: State, shortfall: Shortfall, request_id: str) -> e.InputRequest:
    caps = " and ".join(f"{name} to {cap}" for name, cap in shortfall.caps.items())
    return e.InputRequest(
        request_id + SHARED_BUDGET_MARK,
        f"{shortfall.problem} Raise {caps} for {shortfall.budget.window}?",
        "budget",
        arguments=dump_json(shortfall.caps),
        deadline=shortfall.until,
        second_person=True,
        started_by=state.user.name if state.user else state.started_by,
        budget=shortfall.budget,
    )
