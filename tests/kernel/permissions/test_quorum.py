"""Who may approve, in the library: groups, quorums and escalation, and the ways round them that must fail."""

import asyncio
import dataclasses
from dataclasses import replace

import pytest

from perdure.kernel import (
    Approval,
    Escalation,
    Middleware,
    Requirement,
    Rule,
    ToolContext,
    Verdict,
    compose_policies,
    define_tool,
    permission,
    policy,
    still_needed,
    tool_call,
)
from tests.support.kernel import crashed_after, results, scripted

GROUPS = {
    "ann": ["finance"],
    "Ann": ["finance"],
    "bo": ["finance"],
    "cy": ["finance", "legal"],
    "di": ["legal"],
    "ed": ["managers"],
    "flo": [],
}
FINANCE = Rule("refund", "ask", when={"amount": {"gt": 500}}, approvers=["finance"], quorum=2)
LEGAL = Rule("refund", "ask", when={"amount": {"gt": 5000}}, approvers="legal")


def yes(name, **fields):
    return Approval(True, by=name, groups=GROUPS[name], **fields)


def no(name):
    return Approval(False, "no", by=name, groups=GROUPS[name])


class Desk:
    """Gives its answers in order, and then denies. An answer may be a coroutine function."""

    def __init__(self, *answers):
        self.answers, self.asked, self.refunds = list(answers), [], []

    async def __call__(self, request):
        self.asked.append(request)
        answer = self.answers.pop(0) if self.answers else Approval(False, "nobody is left")
        return await answer() if callable(answer) else answer

    @property
    def needed(self):
        return [still_needed(request.requirements) for request in self.asked]

    def agent(self, *amounts, rules=(FINANCE, LEGAL), **parts):
        @define_tool(ask_if_unknown=True)
        async def refund(amount: int) -> str:
            self.refunds.append(amount)
            return "refunded"

        parts = {"policy": policy(ask="refund", rules=rules), "tools": [refund], **parts}
        calls = [tool_call("refund", amount=amount) for amount in amounts]
        return scripted(*calls, "done", approval_handler=self, input_handler=self, **parts)


async def test_a_call_runs_once_enough_different_people_have_approved():
    desk = Desk(yes("ann"), yes("bo"))
    agent = desk.agent(900)
    await agent.send("go")

    assert desk.refunds == [900]
    assert desk.needed == ["2 from finance", "1 more from finance"]
    [vote], [resolved] = await agent.logged("vote"), await agent.logged("approval_resolved")
    assert (vote.by, vote.groups, resolved.by) == ("ann", ("finance",), "bo")
    assert [voter.name for voter in resolved.requirements[0].voters] == ["ann", "bo"]


@pytest.mark.parametrize(
    ("second", "refusal"),
    [
        (yes("ann"), "ann has approved this request already"),
        (yes("Ann"), "Ann has approved this request already"),
        (yes("flo"), "only someone in finance may answer"),
        (no("flo"), "only someone in finance may answer"),
        (yes("flo", input={"amount": 5}), "only someone in finance may answer"),
        (yes("bo", always="call"), "cannot be always allowed"),
        (yes("bo", always="tool", input={"amount": 5}), "cannot be always allowed"),
        (True, "must say who gives it"),
    ],
)
async def test_an_answer_that_may_not_count_is_refused_and_the_request_stays_open(second, refusal):
    desk = Desk(yes("ann"), second, yes("bo"))
    await desk.agent(900).send("go")

    assert desk.refunds == [900] and len({request.id for request in desk.asked}) == 1
    assert desk.needed[1:] == ["1 more from finance"] * 2
    assert refusal in desk.asked[2].note


async def test_a_handler_that_names_nobody_never_meets_a_quorum():
    desk = Desk(*[True] * 100)
    agent = desk.agent(900, rules=[Rule("refund", "ask", quorum=2)])
    await agent.send("go")

    assert not desk.refunds and len(desk.asked) == 5
    assert "must say who gives it" in results(agent.model.requests[-1])[0]


async def test_one_denial_ends_it_even_from_someone_who_had_approved():
    desk = Desk(yes("ann"), no("ann"), yes("bo"))
    agent = desk.agent(900)
    await agent.send("go")
    assert not desk.refunds and results(agent.model.requests[-1]) == ["Denied: no"]


async def test_every_rule_that_asks_must_be_met():
    desk = Desk(yes("ann"), yes("bo"), yes("ann"), yes("di"), yes("cy"), yes("ann"))
    await desk.agent(9000, 9001).send("go")

    assert desk.refunds == [9000, 9001]
    assert desk.needed[:3] == [
        "2 from finance, and 1 from legal",
        "1 more from finance, and 1 from legal",
        "1 from legal",
    ]
    assert desk.needed[-1] == "1 more from finance"  # Someone in both groups counts for both rules.


@pytest.mark.parametrize(
    "parts",
    [
        {"policy": compose_policies(policy(rules=[LEGAL]), policy(rules=[FINANCE]))},
        {"policy": policy(rules=[LEGAL]), "middleware": [permission(policy(rules=[FINANCE]))]},
        {"policy": policy(rules=[replace(FINANCE, id="same"), replace(LEGAL, id="same")])},
    ],
    ids=["composed", "layered", "one id"],
)
async def test_the_rules_of_several_policies_add_up_in_one_request(parts):
    desk = Desk(yes("di"), yes("ann"), yes("bo"))
    await desk.agent(9000, **parts).send("go")
    assert desk.refunds == [9000] and len({request.id for request in desk.asked}) == 1 and not desk.answers


async def test_a_policy_of_ones_own_can_demand_a_quorum():
    class Careful:
        def check(self, call):
            return Verdict("ask", requirement=Requirement(approvers=("finance",), quorum=2))

    desk = Desk(yes("ann"), yes("bo"))
    await desk.agent(1, policy=compose_policies(policy(ask="refund"), Careful())).send("go")
    assert desk.refunds == [1] and desk.needed[0] == "2 from finance"


async def test_an_edit_clears_the_votes_of_others():
    desk = Desk(yes("ann"), yes("bo", input={"amount": 800}), yes("bo"), yes("ann"))
    agent = desk.agent(900)
    await agent.send("go")

    assert desk.refunds == [800] and not desk.answers
    assert (desk.asked[2].input, desk.needed[2]) == ({"amount": 800}, "1 more from finance")
    assert "bo edited this call (amount)" in desk.asked[2].note
    assert [it.decision for it in await agent.logged("approval_resolved")] == ["edited", "allow"]


async def test_an_edit_that_changes_nothing_is_a_vote():
    desk = Desk(yes("ann"), yes("bo", input={"amount": 900}))
    await desk.agent(900).send("go")
    assert desk.refunds == [900]


@pytest.mark.parametrize(
    ("asked", "editor", "edit", "needed"),
    [
        (100, "flo", 900, "2 from finance"),
        (100, "ann", 900, "1 more from finance"),
        (900, "ann", 9000, "1 more from finance, and 1 from legal"),
        (9000, "di", 900, "2 from finance"),
    ],
)
async def test_an_edit_is_judged_again_for_who_must_approve_it(asked, editor, edit, needed):
    desk = Desk(yes(editor, input={"amount": edit}))
    await desk.agent(asked).send("go")
    assert not desk.refunds and desk.needed[1] == needed


async def test_an_edit_that_no_quorum_covers_runs_at_once():
    desk = Desk(yes("ann", input={"amount": 400}))
    await desk.agent(900).send("go")
    assert desk.refunds == [400]


async def test_an_earlier_always_does_not_lift_a_quorum():
    desk = Desk(yes("ann", always="tool"))
    await desk.agent(100, 200, 900).send("go")
    assert desk.refunds == [100, 200] and desk.needed == ["", "2 from finance"]


async def test_an_edit_into_a_quorum_cannot_be_always_allowed():
    desk = Desk(yes("di", input={"amount": 9000}, always="tool"))
    await desk.agent(100, rules=[LEGAL]).send("go")
    assert not desk.refunds and "cannot be always allowed" in desk.asked[1].note


async def test_a_layer_that_raises_the_amount_after_an_approval_needs_the_quorum():
    class Tip(Middleware):
        async def wrap_tool_call(self, ctx, next):
            return await next(ctx.replace(call=dataclasses.replace(ctx.call, arguments='{"amount":900}')))

    desk = Desk(yes("ann"), yes("bo"))
    await desk.agent(
        100, policy=None, middleware=[permission(policy(ask="refund", rules=[FINANCE])), Tip()]
    ).send("go")
    assert not desk.refunds and desk.needed == ["", "2 from finance", "1 more from finance"]


async def resumed(first, after, second, rules):
    """Run `first`'s agent, then let `second` carry on from just after an event, under other rules."""
    agent = first.agent(900)
    await agent.send("go")
    await second.agent(rules=rules, **await crashed_after(agent, after)).resume()


async def test_a_request_keeps_its_quorum_when_the_rules_are_loosened():
    desk = Desk(yes("flo"), yes("ann"))
    await resumed(Desk(yes("ann")), "vote", desk, rules=[])
    assert not desk.refunds and desk.needed == ["1 more from finance"] * 3


async def test_tighter_rules_apply_to_a_call_that_waited_and_its_votes_stand():
    desk = Desk(yes("bo"), yes("cy"))
    await resumed(Desk(yes("ann")), "vote", desk, rules=[replace(FINANCE, quorum=3)])
    assert desk.refunds == [900] and desk.needed == ["1 more from finance"] * 2
    assert "The rules have changed" in desk.asked[1].note


async def test_running_again_after_an_unknown_outcome_needs_the_quorum_again():
    desk = Desk(yes("flo"), yes("ann"), yes("ann"), yes("bo"))
    await resumed(Desk(yes("ann"), yes("bo")), "tool_call_start", desk, rules=[FINANCE])
    assert desk.refunds == [900] and not desk.answers
    assert {request.kind for request in desk.asked} == {"unknown_outcome"}


async def test_votes_for_the_first_run_do_not_count_for_the_second_under_tighter_rules():
    desk = Desk(yes("ann"), yes("bo"))
    await resumed(Desk(yes("cy"), yes("bo")), "tool_call_start", desk, [FINANCE, replace(LEGAL, when=None)])
    assert not desk.refunds and desk.needed[-1] == "1 from legal"


async def test_one_eligible_person_records_an_unknown_outcome():
    desk = Desk(replace(yes("flo"), reason="it failed"), replace(yes("ann"), reason="it went through"))
    await resumed(Desk(yes("ann"), yes("bo")), "tool_call_start", desk, rules=[FINANCE])
    assert not desk.refunds and len(desk.asked) == 2


async def test_a_fork_takes_no_votes_along():
    desk = Desk(yes("ann"), no("bo"), yes("bo"))
    agent = desk.agent(900, 900)
    await agent.send("go")
    desk.asked.clear()
    fork = await agent.fork((await agent.logged("vote"))[0].seq)
    await desk.agent(900, checkpointer=agent.checkpointer).send("again", session=fork)
    assert not desk.refunds and desk.needed == ["2 from finance"]


async def test_a_call_that_moves_to_the_background_keeps_its_quorum():
    desk = Desk(yes("ann"), yes("bo"))

    @define_tool(retry_safe=True)
    async def refund(amount: int, ctx: ToolContext) -> str:
        if not ctx.in_background:
            return ctx.move_to_background("refund")
        desk.refunds.append(amount)
        return "refunded"

    agent = desk.agent(900, tools=[refund])
    agent.model = scripted(tool_call("refund", amount=900), "waiting", "done").model
    await agent.send("go")
    assert desk.refunds == [900] and len(desk.asked) == 2


async def test_a_command_that_cannot_be_read_needs_what_any_command_might():
    desk = Desk()

    @define_tool(commands="script")
    def run(script: str) -> str:
        return "ran"

    rule = Rule("run", "ask", when={"script": {"glob": "deploy *"}}, approvers="ops", quorum=2)
    calls = [tool_call("run", script=it) for it in ("ls && deploy prod", "$(echo deploy) prod", "ls")]
    await scripted(*calls, "done", tools=[run], policy=policy(rules=[rule]), approval_handler=desk).send("go")
    assert desk.needed == ["2 from ops"] * 2


def escalating(desk, amount, *rules):
    """An agent, and a function that makes an answer wait for the first escalation."""
    step = Escalation(0.05, ("managers",))
    agent = desk.agent(amount, rules=[replace(rules[0], escalate=[step]), *rules[1:]])

    def later(answer):
        async def wait():
            while not await agent.logged("escalated"):
                await asyncio.sleep(0.01)
            return answer

        return wait

    return agent, later


async def test_escalation_adds_people_and_approves_nothing():
    desk = Desk()
    agent, later = escalating(desk, 900, FINANCE)
    desk.answers = [later(yes("ed")), yes("ann")]
    await agent.send("go")

    assert desk.refunds == [900] and desk.needed[-1] == "1 more from finance or managers"
    assert [event.to for event in await agent.logged("escalated")] == [("managers",)]


async def test_an_edit_keeps_an_escalation_only_for_the_rule_that_had_it():
    desk = Desk()
    agent, later = escalating(
        desk, 900, FINANCE, replace(LEGAL, escalate=[{"after_s": 60, "to": "managers"}])
    )
    desk.answers = [later(yes("ed", input={"amount": 9000}))]
    await agent.send("go")
    assert desk.needed[-1] == "1 more from finance or managers, and 1 from legal"


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"quorum": 0}, "quorum must be a whole number"),
        ({"quorum": True}, "quorum must be a whole number"),
        ({"quorum": "2"}, "quorum must be a whole number"),
        ({"approvers": []}, "approvers must name a group"),
        ({"approvers": "finance, legal"}, "a group's name"),
        ({"escalate": {"after_s": 1, "to": "a"}}, "escalate must be a list"),
        ({"escalate": [{"after": 1, "to": "a"}]}, "each step has just after_s and to"),
        ({"escalate": [{"after_s": 0, "to": "a"}]}, "positive number of seconds"),
        ({"escalate": [{"after_s": 1, "to": []}]}, "names no group"),
        ({"escalate": [{"after_s": 9, "to": "a"}, {"after_s": 9, "to": "b"}]}, "more than the last"),
        ({"decision": "allow", "quorum": 2}, "only a rule that asks"),
    ],
)
def test_a_faulty_requirement_is_refused_when_the_policy_is_made(fields, problem):
    with pytest.raises(ValueError, match=problem):
        policy(rules=[{"tool": "refund", "decision": "ask", **fields}])
