"""Events of the budgets that sessions share."""

from typing import ClassVar, Literal

from perdure.kernel.events.base import CommandEvent
from perdure.kernel.types.frozen import frozen


@frozen
class SharedBudget:
    """The budget `name` of a session's user or tenant, and what all of their sessions had spent of it.

    `window` is a day or a month in UTC, such as "2026-01-31" or "2026-01".
    """

    name: str
    per: Literal["user", "tenant"]
    window: str
    tokens: int = 0
    cost_usd: float = 0.0


@frozen
class BudgetRaised(CommandEvent):
    """Someone raised the caps of a budget until its window ends, for every session that shares it."""

    type: ClassVar[Literal["budget_raised"]] = "budget_raised"
    informational: ClassVar[bool] = True
    budget: SharedBudget
    max_tokens: int | None = None
    max_cost_usd: float | None = None
