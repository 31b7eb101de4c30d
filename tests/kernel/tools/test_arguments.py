"""A policy judges what the tool will get, and an edit changes only what the approver wrote."""

from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal

import pytest
from hypothesis import given, strategies as st
from pydantic import AfterValidator, BaseModel, Field, SecretStr, StringConstraints

from perdure.kernel import Approval, Rule, Tool, define_tool, policy, tool_call
from perdure.kernel.tools.prepared import prepare
from tests.support.kernel import scripted


class Card(BaseModel):
    kind: Literal["card"]
    fee: Decimal = Decimal(3)


class Bank(BaseModel):
    kind: Literal["bank"]
    fee: Decimal = Decimal(0)
    live: bool = True


def refund(
    order: str, amount: Decimal = Decimal(1000), via: list[Card | Bank] | None = None, note: str = ""
) -> str:
    return f"paid {amount}"


async def result_of(call, **parts):
    agent = scripted(call, "done", tools=[refund], **parts)
    await agent.send("go")
    return (await agent.logged("tool_result"))[0]


@pytest.mark.parametrize("amount", [None, 600, "600", " 6e2 ", "500.01", "500.00000000000000000001", "1e999"])
async def test_a_limit_holds_for_a_default_and_for_a_decimal_sent_as_text(amount):
    limit = policy(rules=[Rule("refund", "deny", when={"amount": {"gt": 500}})])
    call = tool_call("refund", order="1", **({"amount": amount} if amount else {}))
    assert (await result_of(call, policy=limit)).status == "denied"


async def test_the_tool_still_gets_a_decimal_to_the_last_digit():
    call = tool_call("refund", order="1", amount="0.100000000000000000010")
    assert (await result_of(call, policy=policy())).content == "paid 0.100000000000000000010"


def test_nested_defaults_follow_the_tag_and_other_text_stays_text():
    call = tool_call("refund", order="007", via=[{"kind": "card"}, {"kind": "bank", "fee": "1.5"}])
    assert prepare(define_tool(refund), call).call.input == {
        "order": "007",
        "via": [{"kind": "card", "fee": 3}, {"kind": "bank", "fee": 1.5, "live": True}],
        "amount": 1000,
        "note": "",
    }


@pytest.mark.parametrize(
    ("edit", "outcome"),
    [
        ({"order": "2"}, "leaves amount, note to the tool's default"),
        ({"order": "2", "amount": 20}, "leaves note to the tool's default"),
        ({"order": "2", "amount": 20, "note": ""}, "paid 20"),  # `via` was never sent, and stays as shown.
    ],
)
async def test_an_edit_may_not_leave_an_argument_to_a_default_unseen(edit, outcome):
    call = tool_call("refund", order="1", amount=20, note="Sorry.")
    parts = {"policy": policy(ask="refund"), "approval_handler": lambda _: Approval(True, input=edit)}
    assert outcome in (await result_of(call, **parts)).content


class Stage(Enum):
    PROD = "prod"

    @classmethod
    def _missing_(cls, value):
        return cls.__members__.get(value.upper())


@dataclass
class Target:
    host: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]


class Release(BaseModel, populate_by_name=True):
    stage: Stage | None = None
    targets: tuple[Target, ...] = ()
    max_hosts: int = Field(1, alias="maxHosts")
    regions: list[str] = Field(default_factory=lambda: ["all"])
    key: SecretStr | None = None


def deploy(release: Release) -> str:
    return "deployed"


async def outcome_of(tool, input, **parts):
    agent = scripted(tool_call(tool.__name__, **input), "done", tools=[tool], **parts)
    await agent.send("go")
    return (await agent.logged("tool_result"))[0]


@pytest.mark.parametrize(
    ("input", "when"),
    [
        ({"stage": "Prod"}, {"stage": {"equals": "prod"}}),
        ({"targets": [{"host": " DB1"}]}, {"targets.0.host": {"equals": "db1"}}),
        ({"max_hosts": "600"}, {"maxHosts": {"gt": 500}}),
        ({}, {"regions": {"contains": "all"}}),
        ({"key": "live-1"}, {"key": {"starts_with": "live"}}),
    ],
)
async def test_a_rule_sees_what_validation_makes_of_an_argument(input, when):
    rules = policy(rules=[Rule("deploy", "deny", when=when)])
    assert (await outcome_of(deploy, input, policy=rules)).content == "Denied by policy (rule deny:deploy)."


async def test_a_misspelt_field_of_a_model_is_refused_and_not_dropped():
    assert "it has no 'region'. It takes stage," in (await outcome_of(deploy, {"region": ["eu"]})).content


@pytest.mark.parametrize("amount", [5, "5", 5.0])
async def test_a_validator_changes_a_number_only_once(amount):
    def pay(amount: Annotated[int, AfterValidator(lambda euros: euros * 100)]) -> int:
        return amount

    assert (await outcome_of(pay, {"amount": amount}, policy=policy())).content == "500"


KEYWORDS = "properties items anyOf oneOf $ref required default const format decimal additionalProperties # a"
WORDS = st.sampled_from(KEYWORDS.split())
JSON = st.recursive(
    st.none() | st.booleans() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
)


@given(st.dictionaries(WORDS, JSON), JSON)
def test_no_schema_however_odd_fails_a_call_or_loses_an_argument(schema, value):
    class Remote(Tool):
        name = "remote"
        parameters = {"properties": {"a": schema, "b": {"$ref": "#", "default": {}}}}  # noqa: RUF012

    understood = prepare(Remote(), tool_call("remote", a=value)).call.input
    assert understood.keys() == {"a", "b"} and type(understood["a"]) is type(value)


@pytest.mark.parametrize("condition", [{"equals": "600"}, {"regex": r"^\d{3,}"}])
async def test_a_denial_that_takes_a_decimal_for_text_holds(condition):
    rules = policy(rules=[Rule("refund", "deny", when={"amount": condition})])
    assert (await result_of(tool_call("refund", order="1", amount="600"), policy=rules)).status == "denied"


async def test_an_edit_may_not_leave_an_items_field_to_its_default_unseen():
    call = tool_call("refund", order="1", via=[{"kind": "bank", "live": False}])
    edit = Approval(True, input={"order": "1", "via": [{"kind": "bank"}]})
    result = await result_of(call, policy=policy(ask="refund"), approval_handler=lambda _: edit)
    assert "leaves via.0.live to the tool's default" in result.content
