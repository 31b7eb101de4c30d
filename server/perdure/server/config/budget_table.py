"""`[budgets.NAME]`: a cap on what the sessions of one user, or of one tenant, spend together."""

from typing import Annotated, Literal, Self

import pydantic

from perdure.server.config import values

BUDGETS_MAX = 100


class BudgetConfig(values.Table):
    """`[budgets.NAME]`."""

    per: Literal["user", "tenant"]
    window: Literal["day", "month"]
    max_cost_usd: Annotated[values.Amount, pydantic.Field(lt=1e12)] | None = None
    max_tokens: Annotated[values.Count, pydantic.Field(lt=10**18)] | None = None

    @pydantic.model_validator(mode="after")
    def _has_a_cap(self) -> Self:
        if self.max_cost_usd is None and self.max_tokens is None:
            raise ValueError("a budget needs max_cost_usd, max_tokens or both")
        return self
