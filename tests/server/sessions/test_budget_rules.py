from collections import Counter
from datetime import UTC, date, datetime

from perdure.server.config.budget_table import BudgetConfig
from perdure.server.sessions.budget_rules import shortfall_of
from perdure.storage.usage.spending import Spending
from perdure.storage.usage.tally import Raise

TODAY = date(2026, 12, 31)
DOLLAR = Counter(calls=1, input_tokens=100, cost_nanousd=10**9)


def shortfall(days, window="day", raises=(), tenants=None, **caps):
    budget = BudgetConfig(per="user", window=window, **caps)
    return shortfall_of("b", budget, Spending(days, list(raises), tenants or Counter()), TODAY, "u")


def test_a_window_is_a_calendar_day_or_month_and_a_raise_lasts_for_one():
    days = dict.fromkeys((date(2026, 11, 30), date(2026, 12, 1), TODAY), DOLLAR)
    assert shortfall(days, max_cost_usd=2.0) is None
    spent = shortfall(days, "month", max_cost_usd=2.0)
    assert (spent.caps, spent.until) == ({"max_cost_usd": 4}, datetime(2027, 1, 1, tzinfo=UTC).timestamp())
    assert shortfall(days, "month", [Raise("u", "", "2026-11", "b", None, 4)], max_cost_usd=2.0)
    assert shortfall(days, "month", [Raise("u", "", "2026-12", "b", None, 4)], max_cost_usd=2.0) is None


def test_an_unmetered_call_is_charged_as_an_average_one_or_as_a_tenth():
    def lost(count):
        return {TODAY: Counter(calls=count, unmetered_calls=count)}

    assert shortfall(lost(1), tenants=DOLLAR, max_cost_usd=2.0) is None
    assert "estimate" in shortfall(lost(2), tenants=DOLLAR, max_cost_usd=2.0).problem
    for cap in ({"max_cost_usd": 0.3}, {"max_tokens": 1000}):
        assert shortfall(lost(9), **cap) is None and shortfall(lost(10), **cap)
