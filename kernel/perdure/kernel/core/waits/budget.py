"""Caps on what a session spends. Reaching one pauses the run until a person raises it or cancels."""

from typing import Any

from perdure.kernel.core.commands import Answer
from perdure.kernel.core.limits import Limits
from perdure.kernel.core.state import State, Wait
from perdure.kernel.core.waits.kind import InputRequestKind
from perdure.kernel.events import CancelRequested, InputRequest, Reconfigured, StoredEvent
from perdure.kernel.types.errors import RefusedError
from perdure.kernel.types.text import dump_json, parse_object

_CAP_MAX = 2**63 - 1  # The most that a stored event can hold.


class BudgetKind(InputRequestKind):
    name = "budget"

    def answer(self, state: State, wait: Wait, opened: InputRequest, answer: Answer) -> list[StoredEvent]:
        events = super().answer(state, wait, opened, answer)
        if not answer.allow:
            return [*events, CancelRequested(reason="the budget was not raised")]
        spent = state.usage.total_tokens, state.usage.cost_usd or 0.0
        return [
            *events,
            Reconfigured(**checked_caps(answer.arguments or opened.arguments, "session", *spent)),
        ]


def checked_caps(arguments: str, spender: str, tokens: int, cost_usd: float) -> dict[str, Any]:
    """The caps in an answer, which must be above what has been spent."""
    caps = parse_object(arguments)
    kinds = {"max_tokens": (int,), "max_cost_usd": (int, float)}
    if not caps or any(type(cap) not in kinds.get(name, ()) or cap <= 0 for name, cap in caps.items()):
        raise RefusedError("invalid", "give a positive max_tokens, max_cost_usd or both")
    spent = {"max_tokens": tokens, "max_cost_usd": cost_usd}
    for name, cap in caps.items():
        if cap > _CAP_MAX:
            raise RefusedError("invalid", f"{name} is too large: the limit is {_CAP_MAX:,}")
        if cap <= spent[name]:
            problem = f"the {spender} has spent {spent[name]:,.10g}, so {name} must be more"
            raise RefusedError("invalid", problem)
    return caps


def over_budget(state: State, limits: Limits) -> dict[str, float]:
    """For each cap that is used up, a new one that grants as much again."""
    raised: dict[str, float] = {}
    tokens_max = state.max_tokens or limits.max_tokens
    if tokens_max and state.usage.total_tokens >= tokens_max:
        raised["max_tokens"] = state.usage.total_tokens + (limits.max_tokens or tokens_max)
    cost_max, cost = state.max_cost_usd or limits.max_cost_usd, state.usage.cost_usd or 0.0
    if cost_max and cost >= cost_max:
        raised["max_cost_usd"] = round(cost + (limits.max_cost_usd or cost_max), 6)
    return raised


def capped_by_cost_alone(state: State, limits: Limits) -> bool:
    return bool(state.max_cost_usd or limits.max_cost_usd) and not (state.max_tokens or limits.max_tokens)


def budget_request(state: State, limits: Limits, request_id: str) -> InputRequest:
    raised = over_budget(state, limits)
    cost = "" if state.usage.cost_usd is None else f" (about ${state.usage.cost_usd:.2f})"
    caps = " and ".join(f"{name} to {cap}" for name, cap in raised.items())
    prompt = (
        f"The session has used {state.usage.total_tokens} tokens{cost} and reached its cap. Raise {caps}?"
    )
    return InputRequest(request_id, prompt, "budget", arguments=dump_json(raised))
