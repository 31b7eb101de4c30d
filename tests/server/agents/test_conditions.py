"""A rule whose condition no call could meet is a mistake."""

from decimal import Decimal
from typing import Any, Literal

import pytest
from pydantic import BaseModel

from perdure.kernel import define_tool
from perdure.server.agents.conditions import never_met
from perdure.server.agents.rules import Toolkit, _unmet_condition


class Item(BaseModel):
    price: float
    part_of: "Item | None" = None


@define_tool
def ship(
    order: int,
    env: Literal["prod", "test"],
    force: bool,
    items: list[Item],
    fee: Decimal,
    extra: dict[str, Any],
) -> str:
    return ""


@pytest.mark.parametrize(
    ("path", "condition", "problem"),
    [
        ("order", {"equals": "5"}, "equals \"5\" does not fit ship's 'order', which is a number"),
        ("order", {"in": [4, "5"]}, "which is a number"),
        ("order", {"not": {"starts_with": "5"}}, "which is a number"),
        ("force", {"equals": "true"}, "which is true or false"),
        ("env", {"equals": "Prod"}, 'which is one of "prod", "test"'),
        ("env", {"gt": 5}, "which is text"),
        ("items", {"equals": "x"}, "which is a table"),
        ("items.prize", {"gt": 5}, "no argument 'items.prize'"),
        ("items.0.part_of.prise", {"gt": 5}, "Did you mean 'items.0.part_of.price'?"),
    ],
)
def test_a_condition_that_cannot_hold_is_explained(path, condition, problem):
    assert problem in never_met("ship", [ship.parameters], path, condition)


@pytest.mark.parametrize(
    ("path", "condition"),
    [
        ("order", {"gt": 1.5, "not": {"in": [7]}}),
        ("force", {"equals": False}),
        ("env", {"in": ["prod"], "glob": "p*"}),
        ("items", {"contains": {"price": 1}}),
        ("items.0.part_of.price", {"gt": 5}),
        ("fee", {"gt": 5}),
        ("extra.any.thing", {"equals": 1}),
    ],
)
def test_a_condition_that_may_hold_is_accepted(path, condition):
    assert never_met("ship", [ship.parameters], path, condition) == ""


def test_a_rule_for_several_tools_may_list_a_value_that_only_one_takes():
    @define_tool
    def deploy(env: Literal["prod", "canary"]) -> str:
        return ""

    kits = [Toolkit({"ship": ship, "deploy": deploy})]
    assert _unmet_condition(["ship", "deploy"], {"env": {"in": ["prod", "canary"]}}, kits) == ""
    assert "does not fit" in _unmet_condition(["ship", "deploy"], {"env": {"in": ["live"]}}, kits)
    assert "deploy has no argument" in _unmet_condition(["ship", "deploy"], {"order": {"gt": 1}}, kits)
