import json
import tomllib
from itertools import permutations

import pytest

from perdure.kernel.interfaces.strategies import Verdict
from perdure.kernel.permissions.policies import Rule, compose_policies, policy, strict_policy
from perdure.kernel.types.messages import ToolCall


def call(name="refund", **input):
    return ToolCall(name, json.dumps(input))


def matches(condition, value, decision="deny"):
    rules = [Rule("*", decision, when={"field": condition})]
    return bool(policy(rules=rules).check(call(field=value)).rule)


class Later:
    def __init__(self, outcome):
        self.outcome = outcome

    async def check(self, call):
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


class Broken:
    def check(self, call):
        raise RuntimeError("no database")


def test_a_default_verdict_names_no_rule():
    assert policy().check(call()) == Verdict("allow")
    assert policy(default="ask").check(call()) == Verdict("ask")
    denied = strict_policy(allow=["read_*"]).check(call())
    assert (denied.decision, denied.rule) == ("deny", "")


def test_deny_beats_ask_beats_allow_in_any_order():
    for rules in permutations([Rule("*", "allow"), Rule("re*", "ask"), Rule("refund", "deny")]):
        verdicts = [strict_policy(rules=rules).check(call(name)) for name in ("refund", "read", "ls")]
        assert [verdict.rule for verdict in verdicts] == ["deny:refund", "ask:re*", "allow:*"]


def test_a_glob_matches_the_whole_name_and_a_lone_string_is_one_glob():
    check = strict_policy(allow="read").check
    names = ("read", "r", "read_all", "Read", "read\n")
    assert [name for name in names if check(call(name)).decision == "allow"] == ["read"]


def test_rules_that_would_share_an_id_are_numbered():
    check = policy(rules=[Rule("refund", "ask", when={"n": {"equals": n}}) for n in (1, 2)]).check
    assert [check(call(n=n)).rule for n in (1, 2)] == ["ask:refund", "ask:refund#2"]


def test_a_rule_from_toml_holds_only_when_all_its_conditions_do():
    config = """
    [[rules]]
    tool = ["refund", "credit"]
    decision = "ask"
    id = "large"
    reason = "Over the limit."
    when = { "items.0.price" = { gt = 100, lte = 500 }, currency = { in = ["EUR"] } }
    """
    check = policy(**tomllib.loads(config)).check
    assert check(call(items=[{"price": 101}], currency="EUR")) == Verdict("ask", "large", "Over the limit.")
    for items, currency in [([{"price": 100}], "EUR"), ([{"price": 501}], "EUR"), ([{"price": 101}], "USD")]:
        assert check(call(items=items, currency=currency)).decision == "allow"


@pytest.mark.parametrize(
    ("condition", "hit", "miss", "wrong_type"),
    [
        ({"regex": r"rm\s+-rf"}, "sudo rm  -rf /", "ls", {"rm -rf": 1}),
        ({"glob": "**/.env"}, ".env", "a.env", 1),
        ({"glob": "src/**/*.py"}, "src/a/b/c.py", "lib/src/c.py", 1),
        ({"starts_with": "git "}, "git log", "a git ", 1),
        ({"contains": "@"}, "a@b", "ab", 1),
        ({"contains": 1}, [0, 1], [True], "1"),
        ({"equals": 1}, 1.0, 2, True),
        ({"equals": True}, True, False, 1),
        ({"equals": {"a": [1]}}, {"a": [1]}, {"a": [True]}, 1),
        ({"equals": 9007199254740993}, 9007199254740993, 9007199254740992, "9007199254740993"),
        ({"in": [0, 1, "a"]}, "a", "b", False),
        ({"gt": 0}, 0.5, 0, True),
        ({"gte": 5}, 5, 4.9, "5"),
        ({"lt": 5}, 4, 5, "4"),
        ({"lte": 5}, 5, 10**400, ["1"]),
    ],
)
def test_what_cannot_be_compared_is_denied_or_asked_about_and_never_allowed(condition, hit, miss, wrong_type):
    values = (hit, miss, wrong_type, None)
    for decision in ("deny", "ask"):
        assert [matches(condition, value, decision) for value in values] == [True, False, True, False]
        assert [matches({"not": condition}, value, decision) for value in values] == [False, True, True, True]
    assert [matches(condition, value, "allow") for value in values] == [True, False, False, False]
    assert [matches({"not": condition}, value, "allow") for value in values] == [False, True, False, False]
    rules = [Rule("*", "deny", when={"a.0.b": test}) for test in (condition, {"not": condition})]
    for input in ({}, {"a": []}, {"a": "text"}, {"a": [{}]}):
        assert policy(rules=rules).check(call(**input)).decision == "allow"


OURS, THEIRS = "ann@shop.example", "bob@rival.example"


@pytest.mark.parametrize(
    ("condition", "value", "denies", "allows"),
    [
        ({"glob": "*@shop.example"}, [OURS, OURS], True, True),
        ({"glob": "*@shop.example"}, [OURS, THEIRS], True, False),
        ({"glob": "*@shop.example"}, [[THEIRS], [[OURS]]], True, False),
        ({"glob": "*@shop.example"}, [], False, False),
        ({"not": {"glob": "*@shop.example"}}, [OURS, THEIRS], True, False),
        ({"not": {"glob": "*@shop.example"}}, [OURS], False, False),
        ({"not": {"glob": "*@shop.example"}}, [OURS, None], True, False),
        ({"gt": 1, "lt": 5}, [0, 9], False, False),  # One item must meet them all.
        ({"contains": "@rival"}, [OURS, THEIRS], True, False),
        ({"contains": "@rival"}, [THEIRS], True, True),
        ({"contains": "urgent"}, ["urgent", "late"], True, True),
        ({"not": {"contains": "approved"}}, ["unapproved"], True, False),
        ({"not": {"contains": "approved"}}, [], True, True),
        ({"equals": [1, 2]}, [1, 2], True, True),
        ({"in": [1, 2]}, [2, 3], True, False),
        ({"equals": None}, "text", False, False),
        ({"not": {"in": [None, 1]}}, None, False, False),
        (
            {"glob": "*", "not": {"glob": "*@shop.example"}},
            None,
            False,
            False,
        ),  # How to spare an optional one.
    ],
)
def test_on_a_list_a_denial_needs_any_item_and_an_allowance_all(condition, value, denies, allows):
    assert (matches(condition, value), matches(condition, value, "allow")) == (denies, allows)


def test_a_path_leads_into_each_item_of_a_list():
    denies = policy(rules=[Rule("*", "deny", when={"items.price": {"gt": 5}})]).check
    allows = strict_policy(rules=[Rule("*", "allow", when={"items.price": {"lte": 5}})]).check
    for items, denied, allowed in [
        ([{"price": 1}, {"price": 9}], "deny", "deny"),
        ([{"price": 1}, {}], "allow", "deny"),
        ([{"price": 1}], "allow", "allow"),
    ]:
        assert (denies(call(items=items)).decision, allows(call(items=items)).decision) == (denied, allowed)


@pytest.mark.parametrize(
    ("decision", "value", "reason"),
    [
        ("deny", 600, "Too much."),
        ("deny", "600", "Too much. (amount is text, which cannot be compared)"),
        ("ask", None, "Too much. (amount is null, which cannot be compared)"),
        ("deny", [1, 600], "Too much. (an item of amount matches)"),
        ("deny", [1, "a"], "Too much. (an item of amount cannot be compared)"),
        (
            "allow",
            "600",
            "no rule allows this call (r does not apply: amount is text, which cannot be compared)",
        ),
        ("allow", [1, 600], "no rule allows this call (r does not apply: not every item of amount matches)"),
    ],
)
def test_the_reason_says_when_a_value_could_not_be_compared(decision, value, reason):
    rule = Rule("*", decision, when={"amount": {"not": {"lte": 500}}}, id="r", reason="Too much.")
    assert strict_policy(rules=[rule]).check(call(amount=value)).reason == reason


def test_where_sees_the_call():
    check = policy(rules=[Rule("*", "ask", where=lambda call: call.input["n"] % 2)]).check
    assert [check(call(n=n)).decision for n in (1, 2)] == ["ask", "allow"]


@pytest.mark.parametrize("where", [lambda call: call.input["absent"], lambda call: Later(True).check(call)])
def test_a_where_that_gives_no_answer_denies_wherever_it_stands(where):
    for rules in permutations([Rule("*", "allow"), Rule("*", "allow", where=where, id="faulty")]):
        verdict = policy(rules=rules).check(call())
        assert (verdict.decision, verdict.rule) == ("deny", "faulty")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wen": {}}, "unknown key 'wen'"),
        ({"tool": []}, "tool must be"),
        ({"decision": "block"}, "'allow', 'ask' or 'deny'"),
        ({"where": "amount > 5"}, "where must be"),
        ({"where": Later(True).check}, "not async"),
        ({"when": {"a": 5}}, "needs a condition"),
        ({"when": {"a": {}}}, "needs a condition"),
        ({"when": {"a..b": {"equals": 1}}}, "dot path"),
        ({"when": {"a": {"not": {"startsWith": "x"}}}}, "unknown operator 'startsWith'.*starts_with"),
        ({"when": {"a": {"regex": "("}}}, "regex .* is invalid"),
        ({"when": {"a": {"in": "abc"}}}, "needs a list"),
        ({"when": {"a": {"gt": "5"}}}, "needs a number"),
        ({"when": {"a": {"gt": float("nan")}}}, "needs a number"),
    ],
)
def test_a_faulty_rule_is_refused_when_the_policy_is_made(change, message):
    with pytest.raises(ValueError, match=message):
        policy(rules=[{"tool": "refund", "decision": "deny", **change}])


def test_a_rule_without_a_decision_and_an_unknown_default_are_refused():
    with pytest.raises(ValueError, match="'decision' is missing"):
        policy(rules=[{"tool": "refund"}])
    with pytest.raises(ValueError, match="default must be"):
        policy(default="yes")


def test_the_strictest_composed_verdict_wins_and_a_rule_outranks_a_default():
    for members in permutations([policy(), policy(allow="*"), policy(ask="refund")]):
        check = compose_policies(*members).check
        assert [check(call(name)).rule for name in ("refund", "ls")] == ["ask:refund", "allow:*"]


async def test_composed_policies_wait_for_async_members():
    for members in permutations([Later(Verdict("ask")), Later(Verdict("deny", "remote")), policy(ask="*")]):
        assert await compose_policies(*members).check(call()) == Verdict("deny", "remote")


@pytest.mark.parametrize("member", [Broken(), Later(OSError("down")), Later(None), Later(Verdict("maybe"))])
async def test_a_composed_member_that_fails_denies(member):
    assert (await compose_policies(Later(Verdict("allow")), member).check(call())).decision == "deny"
