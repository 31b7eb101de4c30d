"""Whether some spending has used a budget up. What is not known counts against it."""

import math
from collections import Counter
from datetime import UTC, date, datetime, time, timedelta

from perdure.kernel import SharedBudget
from perdure.kernel.internal import Shortfall
from perdure.server.config.budget_table import BudgetConfig
from perdure.storage.usage.spending import Spending
from perdure.storage.usage.tally import Sums

_BLIND_CALLS_MAX = 10  # How many unmetered calls use a budget up, if no metered one shows what a call takes.
_TOKENS_OFFERED_MIN = 100_000


def shortfall_of(
    name: str, budget: BudgetConfig, spending: Spending, today: date, spender: str
) -> Shortfall | None:
    """`spender` is the id of the user or the tenant whose `spending` it is."""
    window, first, after = _window(budget, today)
    sums = sum((each for day, each in spending.days.items() if first <= day < after), Counter[str]())
    tokens, cost_usd = _charged(budget, sums, spending)
    raises = [it for it in spending.raises if (it.budget, it.period) == (name, window)]
    tokens_max = max([budget.max_tokens or 0, *(it.max_tokens or 0 for it in raises)])
    cost_max = max([budget.max_cost_usd or 0.0, *(it.max_cost_usd or 0.0 for it in raises)])

    caps: dict[str, float] = {}
    facts: list[str] = []
    if budget.max_cost_usd and cost_usd >= cost_max:
        caps["max_cost_usd"] = math.ceil((cost_usd + budget.max_cost_usd) * 1e6) / 1e6
        facts.append(f"about {_money(cost_usd)} of {_money(cost_max)}")
    is_blind = not tokens_max and sums["unpriced_calls"]
    if is_blind or (tokens_max and tokens >= tokens_max):
        caps["max_tokens"] = tokens + (budget.max_tokens or max(tokens, _TOKENS_OFFERED_MIN))
        facts.append(f"{tokens:,} tokens" if is_blind else f"{tokens:,} of {tokens_max:,} tokens")
    if not caps:
        return None
    problem = f"The {budget.per} {spender!r} has used {' and '.join(facts)} under the budget {name!r}."
    if is_blind:
        problem += " Some went to a model with no known price, which only a cap on tokens can bound."
    if sums["unmetered_calls"]:
        problem += f" That includes an estimate for unmetered calls: {sums['unmetered_calls']:,}."
    until = datetime.combine(after, time(), UTC).timestamp()
    return Shortfall(SharedBudget(name, budget.per, window, tokens, cost_usd), problem, caps, until)


def _window(budget: BudgetConfig, today: date) -> tuple[str, date, date]:
    """Its name, its first day, and the first day of the next."""
    if budget.window == "day":
        return today.isoformat(), today, today + timedelta(1)
    first = today.replace(day=1)
    return f"{first:%Y-%m}", first, (first + timedelta(31)).replace(day=1)


def _charged(budget: BudgetConfig, sums: Sums, spending: Spending) -> tuple[int, float]:
    """Tokens and dollars, with an average call for each unmetered one. Or cancelling would be free."""
    tokens, cost_usd = _tokens(sums), sums["cost_nanousd"] / 1e9
    if unknown := sums["unmetered_calls"]:
        known = [(it, it["calls"] - it["unmetered_calls"]) for it in _histories(spending)]
        priced = [(it, calls - it["unpriced_calls"]) for it, calls in known]
        tokens_each = max(
            (_tokens(it) / calls for it, calls in known if calls),
            default=(budget.max_tokens or 0) / _BLIND_CALLS_MAX,
        )
        cost_each = max(
            (it["cost_nanousd"] / 1e9 / calls for it, calls in priced if calls),
            default=(budget.max_cost_usd or 0.0) / _BLIND_CALLS_MAX,
        )
        tokens, cost_usd = tokens + math.ceil(unknown * tokens_each), cost_usd + unknown * cost_each
    return tokens, round(cost_usd, 9)


def _histories(spending: Spending) -> tuple[Sums, Sums]:
    return sum(spending.days.values(), Counter[str]()), spending.tenants


def _tokens(sums: Sums) -> int:
    return sums["input_tokens"] + sums["output_tokens"]


def _money(usd: float) -> str:
    return f"${usd:,.2f}" if usd >= 0.1 else f"${usd:.4f}"
