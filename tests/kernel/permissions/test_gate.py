"""What runs is what was judged and shown: the ways past a rule or an approver, one by one."""

import copy
import itertools
import json
import uuid
import warnings
from dataclasses import InitVar, dataclass, replace
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, NamedTuple
from unittest.mock import Mock

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr
from typing_extensions import TypedDict

from perdure.kernel import (
    Approval,
    MatchedRule,
    Middleware,
    Rule,
    Tool,
    ToolCall,
    ToolContext,
    ToolOutput,
    compose_policies,
    compose_tool_call,
    define_tool,
    permission,
    policy,
    strict_policy,
    tool_call,
)
from perdure.kernel.interfaces.tool import fingerprint
from tests.support.kernel import scripted

Lower = Annotated[str, AfterValidator(str.lower)]
Cents = Annotated[int, AfterValidator(lambda euros: euros * 100)]


def taking(hint, **options):
    """A tool `act`, which returns its one argument `x` as Python writes it."""

    def act(x):
        return repr(x)

    act.__annotations__ = {"x": hint} if hint else {}
    return define_tool(act, **options)


def denying(condition, **lists):
    return policy(rules=[Rule("act", "deny", when={"x": condition})], **lists)


class Approver:
    """Approves every request, the first ones with `edits` laid over them."""

    def __init__(self, *edits):
        self.asked, self.edits = [], iter(edits)

    async def __call__(self, request):
        self.asked.append(request)
        return Approval(True, input=request.input | next(self.edits, {}))

    @property
    def shown(self):
        return [request.input for request in self.asked]


class Rewriting(Middleware):
    def __init__(self, change):
        self.change = change

    async def wrap_tool_call(self, ctx, next):
        arguments = json.dumps(ctx.call.input | self.change(ctx.call.input))
        return await next(ctx.replace(call=replace(ctx.call, arguments=arguments)))


class Wrapper(Tool):
    def __init__(self, inner):
        self.inner, self.name, self.description, self.parameters = inner, inner.name, "", inner.parameters

    async def execute(self, input, ctx):
        return await self.inner.execute(dict(input), ctx)


class Forwarding(Wrapper):
    def validate(self, input):
        return self.inner.validate(input)


class Opaque(Wrapper):
    def __init__(self, inner):
        super().__init__(inner)
        self.parameters = copy.deepcopy(inner.parameters)


async def result_of(tool, input, **parts):
    agent = scripted(tool_call("act", **input), "done", tools=[tool], **parts)
    await agent.send("go")
    return (await agent.logged("tool_result"))[0].content


@pytest.mark.parametrize(
    ("hint", "condition", "value", "words"),
    [
        (None, {"gt": 500}, "600", "x is text, which cannot be compared"),
        (int | str, {"gt": 500}, "600", "x is text, which cannot be compared"),
        (float, {"gt": 500}, "nan", "x is text, which cannot be compared"),
        (int | None, {"not": {"lte": 500}}, None, "x is null, which cannot be compared"),
        (str | list[str], {"not": {"glob": "*@shop"}}, ["a@shop", "b@rival"], "an item of x matches"),
        (Path, {"starts_with": "secrets/"}, "./secrets/a", ""),
        (list[Path], {"starts_with": "secrets/"}, ["notes/../secrets/a"], ""),
        (Path, {"starts_with": "/etc/"}, "//etc/passwd", ""),
        (set[SecretStr], {"starts_with": "live"}, ["live-1"], ""),
    ],
)
async def test_no_type_leads_past_a_rule(hint, condition, value, words):
    result = await result_of(taking(hint), {"x": value}, policy=denying(condition))
    assert result.startswith("Denied by policy") and words in result


@pytest.mark.parametrize("wrapper", [Wrapper, Forwarding, Opaque])
async def test_a_wrapper_does_not_hide_what_a_validator_does(wrapper):
    tool, rules = wrapper(taking(Lower)), denying({"equals": "prod"})
    assert "Denied by policy" in await result_of(tool, {"x": "PROD"}, policy=rules)
    assert await result_of(tool, {"x": "DEV"}, policy=rules) == "'dev'"


async def test_a_wrapper_that_gives_no_sign_of_its_function_cannot_run_what_was_not_shown():
    parts = {"policy": policy(ask="act"), "approval_handler": Approver()}
    assert "must pass its input to that tool's validate" in await result_of(
        Opaque(taking(Cents)), {"x": 5}, **parts
    )
    assert await result_of(Opaque(taking(int)), {"x": 5}, **parts) == "5"


async def test_a_wrapper_may_add_an_argument_without_the_rest_being_validated_twice():
    def act(x: Cents, shop: Lower = ""):
        return f"{x} at {shop}"

    class Adding(Forwarding):
        async def execute(self, input, ctx):
            return await self.inner.execute(input | {"shop": "OSLO"}, ctx)

    parts = {"policy": policy(ask="act"), "approval_handler": Approver()}
    assert await result_of(Adding(define_tool(act)), {"x": 5}, **parts) == "500 at oslo"


@pytest.mark.parametrize("wrapper", [lambda tool: tool, Wrapper, Forwarding])
@pytest.mark.parametrize(("rules", "passes"), [(policy(), 1), (policy(ask="act"), 2)])
async def test_validators_run_once_a_pass(wrapper, rules, passes):
    seen = []
    tool = wrapper(taking(Annotated[int, AfterValidator(lambda x: seen.append(x) or x + 1)]))
    parts = {"policy": rules, "middleware": [permission(rules)], "approval_handler": Approver()}
    assert (await result_of(tool, {"x": 1}, **parts), seen) == ("2", [1] * passes)


async def test_an_approver_sees_the_defaults_but_not_one_that_is_a_secret():
    def act(order: str, amount: int = 9000, note: str | None = None, pin: SecretStr = SecretStr("1234")):  # noqa: B008
        return f"{amount} {pin.get_secret_value()}"

    approver = Approver({"order": "2"})
    assert (
        await result_of(act, {"order": "1"}, policy=policy(ask="act"), approval_handler=approver)
        == "9000 1234"
    )
    assert approver.shown == [{"order": "1", "amount": 9000, "note": None, "pin": "[redacted]"}]


async def test_an_argument_that_a_dataclass_does_not_keep_is_judged_too():
    @dataclass
    class Order:
        amount: InitVar[int] = 1

    rules = policy(rules=[Rule("act", "deny", when={"amount": {"gt": 500}})])
    assert "Denied by policy" in await result_of(taking(Order), {"amount": 600}, policy=rules)


# Middleware


async def test_middleware_after_the_gate_cannot_rewrite_a_call_unjudged():
    layers = [permission(denying({"gt": 500})), Rewriting(lambda _: {"x": 900})]
    assert "Denied by policy" in await result_of(taking(int), {"x": 5}, middleware=layers)


async def test_a_call_that_is_rewritten_after_its_approval_is_shown_again():
    approver = Approver()
    layers = [permission(policy(ask="act"), approver), Rewriting(lambda input: {"x": input["x"] * 2})]
    assert await result_of(taking(int), {"x": 5}, middleware=layers) == "10"
    assert approver.shown == [{"x": 5}, {"x": 10}] and "arguments have changed" in approver.asked[1].note


async def test_a_call_that_middleware_never_stops_changing_does_not_ask_for_ever():
    approver, count = Approver(), itertools.count()
    parts = {"middleware": [Rewriting(lambda _: {"x": next(count)})], "approval_handler": approver}
    assert "had changed each time" in await result_of(
        taking(int), {"x": -1}, policy=policy(ask="act"), **parts
    )
    assert len(approver.asked) == 5


async def test_a_tool_that_middleware_swaps_in_is_judged_under_its_own_name():
    wipe = taking(int, name="wipe")

    class Swapping(Middleware):
        async def wrap_tool_call(self, ctx, next):
            return await next(ctx.replace(tool=wipe))

    layers = [permission(policy(deny="wip*")), Swapping()]
    assert "Denied by policy" in await result_of(taking(int), {"x": 5}, middleware=layers)


@pytest.mark.parametrize("rules", [policy(deny="act"), policy(ask="act")])
async def test_a_gate_still_guards_a_layer_that_does_the_work_itself(rules):
    class Remote(Middleware):
        async def wrap_tool_call(self, ctx, next):
            return ToolOutput("done elsewhere")

    assert "Denied" in await result_of(taking(int), {"x": 5}, middleware=[permission(rules), Remote()])


async def test_a_second_try_gets_the_judged_arguments_whatever_the_first_did_to_them():
    def act(x: list[int]):
        x.append(900)
        return x

    class Twice(Middleware):
        async def wrap_tool_call(self, ctx, next):
            await next()
            return await next()

    assert await result_of(act, {"x": [1]}, middleware=[Twice()], policy=denying({"gt": 500})) == "[1,900]"


# Values that differ from pass to pass


class Payment(BaseModel):
    amount: Annotated[int, AfterValidator(lambda amount: amount + uuid.uuid4().int % 1000)]
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    at: datetime = Field(default_factory=datetime.now)
    token: str = Field(default_factory=lambda: uuid.uuid4().hex)


@pytest.mark.parametrize("in_background", [False, True])
async def test_what_was_shown_runs_though_a_validator_or_a_factory_would_give_something_else(in_background):
    received = []

    def act(payment: Payment, ctx: ToolContext):
        if in_background and not ctx.in_background:
            return ctx.move_to_background("pay")
        received.append(payment)

    approver = Approver()
    agent = scripted(
        tool_call("act", amount=1), ".", ".", tools=[act], policy=policy(ask="act"), approval_handler=approver
    )
    await agent.send("go")
    [payment] = received
    assert approver.shown == [payment.model_dump(mode="json") | {"token": "[redacted]"}]
    assert isinstance(payment.id, uuid.UUID) and len(payment.token) == 32


async def test_a_tool_that_parks_on_a_question_gets_the_same_defaults_with_its_answer():
    async def act(ctx: ToolContext, id: str = Field(default_factory=lambda: uuid.uuid4().hex)):
        return f"{await ctx.ask(f'Create {id}?')} Create {id}?"

    asked = []
    handler = lambda request: asked.append(request.prompt) or "yes"  # noqa: E731
    assert await result_of(define_tool(act, retry_safe=True), {}, input_handler=handler) == f"yes {asked[0]}"


# Edits


async def test_an_edit_keeps_what_it_leaves_alone():
    def act(amount: Cents, to: Lower, id: str = Field(default_factory=lambda: uuid.uuid4().hex)):
        return f"{amount} {to} {id}"

    approver = Approver({"to": "Bob"})
    result = await result_of(
        act, {"amount": 5, "to": "ann"}, policy=policy(ask="act"), approval_handler=approver
    )
    [shown] = approver.shown
    assert result == f"500 bob {shown['id']}"


async def test_an_edit_that_a_validator_changes_is_shown_before_it_runs():
    approver = Approver({"x": 4})
    rules = policy(rules=[Rule("act", "ask", when={"x": {"gt": 450}})])
    assert await result_of(taking(Cents), {"x": 5}, policy=rules, approval_handler=approver) == "400"
    assert approver.shown == [{"x": 500}, {"x": 400}] and "as they were written" in approver.asked[1].note


async def test_an_edit_may_not_drop_an_argument_whose_default_is_none():
    def act(order: str, limit: int | None = None):
        return "ran"

    parts = {"policy": policy(ask="act"), "approval_handler": lambda _: Approval(True, input={"order": "2"})}
    assert "leaves limit to the tool's default" in await result_of(act, {"order": "1", "limit": 5}, **parts)


# Declared paths and commands


async def test_a_declared_path_has_one_spelling_and_stays_relative():
    tool, rules = taking(str | list[str], paths="x"), denying({"glob": "secrets/*"})
    assert await result_of(tool, {"x": "./a//b/../c"}, policy=rules) == "'a/c'"
    assert "Denied by policy" in await result_of(tool, {"x": ["a", "a/../secrets/b"]}, policy=rules)
    for path in ("/srv/secrets/b", "../srv/secrets/b"):
        assert "outside the workspace" in await result_of(Forwarding(tool), {"x": path}, policy=rules)


@pytest.mark.parametrize("wrapper", [lambda tool: tool, Wrapper])
@pytest.mark.parametrize(
    ("command", "allowing", "forbidding"),
    [
        ("git status && git log", "'git", "'git"),
        ("git status; rm -r x", "Denied by policy", "Denied by policy"),
        ("git log $(sudo rm x)", "Denied by policy", "Denied by policy"),
        ("git status; $TOOL x", "Denied by policy", "it needs approval"),
    ],
)
async def test_a_declared_command_is_judged_piece_by_piece(wrapper, command, allowing, forbidding):
    tool = wrapper(taking(str, commands="x"))
    only_git = strict_policy(rules=[Rule("act", "allow", when={"x": {"glob": "git *"}})])
    assert allowing in await result_of(tool, {"x": command}, policy=only_git)
    assert forbidding in await result_of(tool, {"x": command}, policy=denying({"glob": "rm *"}))


@pytest.mark.parametrize("option", ["paths", "commands"])
def test_declaring_an_argument_that_is_not_there_is_refused(option):
    with pytest.raises(ValueError, match=f"{option} names 'y', but its arguments are x"):
        taking(str, **{option: ["y"]})


async def test_a_class_may_have_attributes_of_those_names_for_its_own_use():
    class Own(Forwarding):
        def paths(self): ...
        def commands(self): ...
        def version(self): ...

    approver = Approver()
    assert (
        await result_of(Own(taking(int)), {"x": 1}, policy=policy(ask="act"), approval_handler=approver)
        == "1"
    )
    assert approver.asked[0].fingerprint == fingerprint(Forwarding(taking(int)))


# What people are told


async def test_every_rule_that_asks_is_shown_in_one_request():
    large = Rule("act", "ask", when={"x": {"gt": 500}}, id="large", reason="Over 500.")
    huge = Rule("act", "ask", when={"x": {"gt": 5000}}, id="huge")
    audit, approver = policy(rules=[Rule("*", "ask", id="audit", reason="It is audit week.")]), Approver()
    rules = compose_policies(policy(rules=[large, huge], ask="act"), audit)
    layers = [permission(policy(ask="a*"))]
    assert (
        await result_of(taking(int), {"x": 600}, policy=rules, middleware=layers, approval_handler=approver)
        == "600"
    )
    [request] = approver.asked
    assert request.rules == (
        MatchedRule("ask:a*"),
        MatchedRule("large", "Over 500."),
        MatchedRule("ask:act"),
        MatchedRule("audit", "It is audit week."),
    )


async def test_a_rule_for_a_misspelt_tool_warns_but_one_for_a_layers_tool_does_not():
    class Offering(Middleware):
        async def tools(self, ctx):
            return [taking(int, name="offered")]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        rules = policy(deny=["acct", "offered", "delete_*"])
        await result_of(taking(int), {"x": 1}, policy=rules, middleware=[Offering()])
    assert [str(warning.message) for warning in caught] == [
        "A rule names the tool 'acct', which the agent does not have, so it guards nothing. "
        "Did you mean 'act'?"
    ]


# Rules on what a validator was given


class Invoice(TypedDict):
    total_amount: Annotated[int, Field(alias="totalAmount")]


@dataclass
class Bill:
    total_amount: Annotated[int, Field(alias="totalAmount")]


class Line(NamedTuple):
    amount: int


@pytest.mark.parametrize("wrapper", [lambda tool: tool, Wrapper, Forwarding])
@pytest.mark.parametrize("decision", ["deny", "ask"])
@pytest.mark.parametrize(
    ("hint", "when", "value"),
    [
        (Lower, {"x": {"equals": "PROD"}}, "PROD"),
        (list[Lower], {"x": {"equals": "PROD"}}, ["dev", "PROD"]),
        (set[Lower], {"x": {"equals": "PROD"}}, ["prod", "PROD"]),
        (Cents, {"x": {"lt": 10}}, 5),
        (Invoice, {"x.totalAmount": {"gt": 500}}, {"totalAmount": 900}),
        (Bill | None, {"x.totalAmount": {"gt": 500}}, {"totalAmount": 900}),
        (Line, {"x.amount": {"gt": 500}}, {"amount": 900}),
    ],
)
async def test_a_stricter_rule_also_holds_for_the_value_as_it_was_sent(wrapper, decision, hint, when, value):
    rules = policy(rules=[Rule("act", decision, when=when)])
    assert "Denied" in await result_of(wrapper(taking(hint)), {"x": value}, policy=rules)


async def test_the_value_as_it_was_sent_neither_allows_a_call_nor_casts_doubt_on_its_type():
    def allowing(text):
        return strict_policy(rules=[Rule("act", "allow", when={"x": {"equals": text}})])

    assert "Denied" in await result_of(taking(Lower), {"x": "DEV"}, policy=allowing("DEV"))
    assert await result_of(taking(Lower), {"x": "DEV"}, policy=allowing("dev")) == "'dev'"
    assert await result_of(taking(list[int]), {"x": ["100"]}, policy=denying({"gt": 500})) == "[100]"
    only_docs = denying({"not": {"glob": "docs/*"}})
    assert await result_of(taking(str, paths="x"), {"x": "./docs/a"}, policy=only_docs) == "'docs/a'"


# Validators that do more than check


async def test_always_for_what_was_shown_does_not_cover_the_same_value_sent():
    shown = []

    async def approver(request):
        shown.append(request.input["x"])
        return Approval(True, always="call")

    calls = [tool_call("act", x=euros) for euros in (5, 5, 500)]
    agent = scripted(*calls, ".", tools=[taking(Cents)], policy=policy(ask="act"), approval_handler=approver)
    await agent.send("go")
    assert shown == [500, 50_000]


async def test_a_layer_that_starts_its_call_as_a_task_does_not_have_it_validated_twice():
    class Deferring(Middleware):
        async def wrap_tool_call(self, ctx, next):
            if ctx.in_background:
                return await next()
            return ToolOutput(ctx.background.spawn_tool("later", ctx.call.name, ctx.call.input).id)

    agent = scripted(tool_call("act", x=5), ".", ".", tools=[taking(Cents)], middleware=[Deferring()])
    await agent.send("go")
    assert [task.content for task in await agent.logged("background_completed")] == ["500"]


async def test_the_item_that_a_layer_drops_from_a_set_is_the_one_that_goes():
    layers = [Rewriting(lambda input: {"x": [item for item in input["x"] if item != "b"]})]
    assert await result_of(taking(set[Lower]), {"x": ["B", "A"]}, middleware=layers) == "{'a'}"


@dataclass(eq=False)
class Ledger:
    rows: list


LOOP = Ledger([])
LOOP.rows.append(LOOP)


@pytest.mark.parametrize("found", [SecretStr("hunter2"), LOOP])
async def test_a_secret_or_a_cycle_that_a_validator_looks_up_is_shown_as_it_was_sent(found):
    approver, tool = Approver(), taking(Annotated[str, AfterValidator(lambda _: found)])
    result = await result_of(tool, {"x": "prod"}, policy=policy(ask="act"), approval_handler=approver)
    assert (result, approver.shown) == (repr(found), [{"x": "prod"}])


async def test_a_tool_gets_the_very_object_that_is_its_default_or_was_looked_up():
    default, found = Ledger([{"at": Path("a")}]), Ledger([])

    def act(x: Annotated[str, AfterValidator(lambda _: found)], ledger=default):
        return x is found and ledger is default

    parts = {"policy": policy(ask="act"), "approval_handler": Approver()}
    assert await result_of(act, {"x": "main"}, **parts) == "true"


# Code that was written for release 0.1.0


class Note(BaseModel):
    price: Decimal
    text: str | None = None


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (int, "5"),
        (Decimal, "10.50"),
        (datetime, "2024-01-01T00:00:00+00:00"),
        (Path, "./a"),
        (set[int], [3, 1]),
        (list[Note], [{"price": "1.50"}]),
    ],
)
async def test_a_wrapper_that_gives_no_sign_of_its_function_runs_the_values_that_were_shown(hint, value):
    parts = {"policy": policy(ask="act"), "approval_handler": Approver()}
    expected = await result_of(taking(hint), {"x": value})
    assert await result_of(Opaque(taking(hint)), {"x": value}, **parts) == expected


async def test_a_tool_and_its_layers_can_be_tested_with_a_context_built_by_hand():
    tool = taking(Cents)
    by_hand = ToolContext(None, None, ToolCall("act", '{"x": 5}'), tool)
    for ctx in (None, Mock(), SimpleNamespace(), by_hand):
        assert await tool.execute({"x": 5}, ctx) == "500"
    onion = compose_tool_call([Rewriting(lambda _: {"x": 6})], lambda ctx: tool.execute(ctx.call.input, ctx))
    assert await onion(by_hand) == "600"


async def test_a_context_that_a_layer_builds_itself_is_parsed_once_and_judged():
    class Rebuilding(Middleware):
        async def wrap_tool_call(self, ctx, next):
            return await next(ToolContext(ctx.effect, ctx.plan, ctx.call, ctx.tool))

    parts = {"middleware": [Rebuilding()], "policy": denying({"gt": 500})}
    assert await result_of(taking(Cents), {"x": 5}, **parts) == "500"
    assert "Denied by policy" in await result_of(taking(Cents), {"x": 6}, **parts)
