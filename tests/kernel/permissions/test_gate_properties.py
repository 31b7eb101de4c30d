"""What runs is what was judged and shown, for any signature, wrapper, middleware, rule and edit."""

import asyncio
import copy
import dataclasses
import inspect
import itertools
import json
import os
from collections import Counter
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import pytest
from hypothesis import HealthCheck, Phase, given, settings, strategies as st
from mcp.types import Tool as Listed
from pydantic import AfterValidator, BaseModel, Field, create_model

from perdure.kernel import Approval, Middleware, Rule, Tool, define_tool, permission, policy, tool_call
from perdure.kernel.permissions import conditions, gate
from perdure.kernel.runtime import call_tool
from perdure.kernel.tools import signatures
from perdure.tools.mcp.tools import _McpTool
from tests.support.kernel import scripted

REQUIRED = inspect.Parameter.empty
serial = itertools.count()
Lower = Annotated[str, AfterValidator(str.lower)]


class Item(BaseModel):
    price: Decimal = Decimal(700)
    file: Path | None = None
    tag: int = Field(default_factory=lambda: next(serial))


@dataclasses.dataclass
class PlainItem:
    price: int | str = 1


NUMBERS = [1, 5, "5", 6, 500, 600, "600", 499.5, "500.0000000000000000001", None, [5, 600], [5]]
ADDRESSES = ["a@shop", "b@rival", "A@SHOP", ["a@shop"], ["a@shop", "b@rival"], [], None]
PATHS = ["notes/a", "./notes//a", "secrets/a", "./secrets/a", "notes/../secrets/a"]
ITEMS = [{"price": 5}, {"price": "600"}, {}, [{"price": 5, "file": "./a"}], [{"price": 5}, {}], []]
# For each argument: its possible types, its possible defaults, and what may be sent for it.
ARGUMENTS = {
    "amount": (
        [
            *(Any, int, float, Decimal, int | str, int | None, int | list[int]),
            Annotated[int, AfterValidator(lambda euros: euros * 100)],
            Annotated[int, AfterValidator(lambda amount: amount + next(serial) % 3)],
        ],
        [REQUIRED, 5, 9000, None],
        NUMBERS,
    ),
    "to": ([str, Lower, str | list[str], set[Lower], str | None], [REQUIRED, "b@rival", None], ADDRESSES),
    "path": ([Path, Path | None, str], [REQUIRED, Path("notes/b"), Path("x/../secrets/b")], PATHS),
    "stage": ([Lower, str], [REQUIRED, "prod", "dev"], ["dev", "DEV", "prod", "PROD"]),
    "items": ([Item, list[Item], Item | list[Item], PlainItem, dict[str, Any]], [REQUIRED], ITEMS),
    "key": ([str], [Field(default_factory=lambda: f"key-{next(serial)}")], ["mine"]),
}


def each(value):
    return value if isinstance(value, list) else [value]


def is_large(value):
    return value is not None and Decimal(str(value)) > 500


# Each rule, and the same in plain Python over what the tool received.
RULES = [
    ("amount", {"gt": 500}, lambda value: any(map(is_large, each(value)))),
    ("amount", {"not": {"lte": 500}}, lambda value: any(it is None or is_large(it) for it in each(value))),
    (
        "to",
        {"not": {"glob": "*@shop"}},
        lambda value: any(not str(it).endswith("@shop") for it in each(value)),
    ),
    ("path", {"starts_with": "secrets/"}, lambda value: os.path.normpath(value or "").startswith("secrets/")),
    ("stage", {"equals": "prod"}, lambda value: value == "prod"),
    ("items.price", {"gt": 500}, lambda value: any(is_large(item.get("price")) for item in each(value))),
]


def plain(value):
    """What a function received, as JSON would hold it. This shares no code with the kernel."""
    match value:
        case BaseModel() | PlainItem():
            return plain(vars(value))
        case dict():
            return {key: plain(item) for key, item in value.items()}
        case list():
            return [plain(item) for item in value]
        case set():
            return sorted(value)
        case Path():
            return str(value)
        case Decimal():
            return float(value) if Decimal(str(float(value))) == value else str(value)
    return value


def loosely(value):
    """Without what an approver need not spell as the tool does."""
    if isinstance(value, dict):
        return {key: loosely(item) for key, item in value.items()}
    if isinstance(value, list):
        return [loosely(item) for item in value]
    try:
        return Decimal(str(value))
    except ArithmeticError:
        return os.path.normpath(str(value).lower())


def meant(edit, shown, got):
    """An edit means what was shown for a field that it omits, unless the field is gone."""
    if isinstance(edit, list) and isinstance(shown, list) and isinstance(got, list):
        return [*map(meant, edit, shown, got), *edit[min(len(shown), len(got)) :]]
    if isinstance(edit, dict) and isinstance(shown, dict) and isinstance(got, dict):
        edited = {key: meant(item, shown.get(key), got.get(key)) for key, item in edit.items()}
        return {key: item for key, item in shown.items() if key in got} | edited
    return edit


def typed(value, key=""):
    """Without nulls, and with numbers and paths read as such. Other text stays exactly as it is."""
    if isinstance(value, dict):
        return {name: typed(item, name) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [typed(item, key) for item in value]
    if key in ("amount", "price") and value is not None:
        return Decimal(str(value))
    return os.path.normpath(value) if key in ("path", "file") else value


class Wrapper(Tool):
    """Only borrows the schema."""

    def __init__(self, inner):
        self.inner, self.name, self.description, self.parameters = inner, inner.name, "", inner.parameters

    async def execute(self, input, ctx):
        return await self.inner.execute(input, ctx)


class Forwarding(Wrapper):
    def validate(self, input):
        return self.inner.validate(input)


class Copying(Wrapper):
    def validate(self, input):
        return json.loads(json.dumps(self.inner.validate({**input})))

    async def execute(self, input, ctx):
        return await self.inner.execute({**input}, ctx)


class Opaque(Wrapper):
    """Gives no sign of the function inside it."""

    def __init__(self, inner):
        super().__init__(inner)
        self.parameters = copy.deepcopy(inner.parameters)


def make_tool(case, received):
    def act(**arguments):
        received.append(plain(arguments.get("whole", arguments)))

    fields, form = case["fields"], case["form"]
    if case["whole"]:
        typed = {
            name: (hint, ... if default is REQUIRED else default) for name, (hint, default) in fields.items()
        }
        fields = {"whole": (create_model("Whole", **typed), REQUIRED)}
    act.__annotations__ = {name: hint for name, (hint, _) in fields.items()}
    kind = inspect.Parameter.KEYWORD_ONLY
    act.__signature__ = inspect.Signature(
        [inspect.Parameter(name, kind, default=default) for name, (_, default) in fields.items()]
    )
    paths = ["path"] if case["fields"].get("path", [None])[0] is str else []
    tool = define_tool(act, paths=paths)
    if form != "mcp":
        return form(tool) if form else tool

    class Remote(_McpTool):
        paths = "path"

        async def execute(self, input, ctx):
            received.append(input)

    listed = Listed(name="act", input_schema=json.loads(json.dumps(tool.parameters)))
    return Remote(SimpleNamespace(name="remote"), listed)


class Rewriting(Middleware):
    def __init__(self, changes):
        self.changes = changes

    async def wrap_tool_call(self, ctx, next):
        arguments = json.dumps(ctx.call.input | self.changes)
        return await next(ctx.replace(call=dataclasses.replace(ctx.call, arguments=arguments)))


def fitting(name, hint):
    """The values that the type takes, so that most calls get as far as the gate."""

    def fits(value):
        try:
            create_model("Fits", it=(hint, ...)).model_validate_json(json.dumps({"it": value}))
        except ValueError:
            return False
        return True

    return list(filter(fits, ARGUMENTS[name][2]))


VALUES = {(name, hint): fitting(name, hint) for name, (hints, _, _) in ARGUMENTS.items() for hint in hints}


@st.composite
def cases(draw):
    def pick(options):
        return draw(st.sampled_from(options))

    def change():
        name = pick(names)
        return {name: pick(VALUES[name, fields[name][0]])}

    names = draw(st.lists(st.sampled_from(list(ARGUMENTS)), min_size=1, max_size=3, unique=True))
    fields = {name: (pick(ARGUMENTS[name][0]), pick(ARGUMENTS[name][1])) for name in names}
    sent = [name for name in names if fields[name][1] is REQUIRED or draw(st.booleans())]
    relevant = [rule for rule in RULES if rule[0].partition(".")[0] in names]
    return {
        "fields": fields,
        "whole": draw(st.booleans()),
        "form": pick([None, Wrapper, Forwarding, Copying, Opaque, "mcp"]),
        "input": {name: pick(VALUES[name, fields[name][0]]) for name in sent},
        "rules": [(decision, *rule) for rule in relevant if (decision := pick(["deny", "ask", None]))],
        "asks": draw(st.booleans()),
        "gate": pick(["policy", "first layer", "last layer"]),
        "rewrite": change() if pick([False, False, True]) else {},
        "edit": change() if draw(st.booleans()) else {},
    }


async def check(case):
    global serial
    serial = itertools.count()
    received, judged, agreed = [], [], []
    tool = make_tool(case, received)
    listed = [Rule("*", decision, when={path: condition}) for decision, path, condition, _ in case["rules"]]
    rules = policy(rules=listed, default="ask" if case["asks"] else "allow")

    def spy(call):
        judged.append(call.input)
        return rules.check(call)

    async def approver(request):
        edit = {} if agreed else case["edit"]
        agreed.append((request.input, edit))
        return Approval(True, input=request.input | edit)

    watched, layers = SimpleNamespace(check=spy), [Rewriting(case["rewrite"])]
    if case["gate"] != "policy":
        layers.insert(case["gate"] == "last layer", permission(watched))
    parts = {"policy": watched if case["gate"] == "policy" else None, "approval_handler": approver}
    agent = scripted(tool_call(tool.name, **case["input"]), "done", tools=[tool], middleware=layers, **parts)
    await agent.send("go")

    [result] = await agent.logged("tool_result")
    assert len(received) == (result.status == "completed"), result
    if not received:
        return result.status
    [got] = received
    assert got == judged[-1], "the tool received what was not judged"
    for decision, path, _, holds in case["rules"]:
        if (name := path.partition(".")[0]) in got and holds(got[name]):
            assert decision == "ask" and agreed, "a forbidden value reached the tool"
    if not agreed:
        assert not case["asks"], "nobody was asked"
        return "allowed"
    shown, edit = agreed[-1]
    if case["form"] is Opaque:  # It is shown as it was sent, without its schema's null defaults.
        got, shown, edit = map(typed, (got, shown | edit, edit))
    assert loosely(got) == loosely(meant(shown | edit, shown, got)), "the tool received what was not shown"
    assert got | edit == shown | edit, "the tool received what was not shown"
    return "edited" if edit else "approved"


def run(examples):
    outcomes = Counter()

    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # A case is small as drawn, and shrinking one takes a minute.
        report_multiple_bugs=False,
    )
    @given(cases())
    def draw(case):
        outcomes[asyncio.run(check(case))] += 1

    draw()
    return outcomes


@pytest.mark.parametrize(
    "examples", [100, pytest.param(2000, marks=[pytest.mark.system, pytest.mark.timeout(600)])]
)
def test_what_runs_is_what_was_judged_and_shown(examples):
    outcomes = run(examples)
    assert all(outcomes[each] for each in ("allowed", "approved", "edited", "denied")), outcomes


def skip_the_last_stage(patch):
    async def lax(ctx):
        if ctx.plan.last_gate:
            return await gate.authorise(ctx)
        return ctx.with_prepared(gate.revised(ctx.prepared, ctx.tool, ctx.call))

    patch(call_tool, "authorise", lax)


def parse_again_for_the_tool(patch):
    bind = signatures.Signature.bind
    patch(
        signatures.Signature,
        "bind",
        lambda self, _, ctx: bind(self, self.parse(json.loads(ctx.prepared.sent))[0], ctx),
    )


def take_an_approval_for_any_arguments(patch):
    patch(
        gate,
        "as_approved",
        lambda call, given, prepared, _: gate.Approved(prepared, given[-1]) if given else None,
    )


def let_what_cannot_be_compared_pass(patch):
    compile_all = conditions._compile_all

    def lax(operators, path, negated):
        test = compile_all(operators, path, negated)
        return test if negated else lambda item, whole: bool(test(item, whole))

    patch(conditions, "_compile_all", lax)


@pytest.mark.system
@pytest.mark.parametrize(
    ("breakage", "words"),
    [
        (skip_the_last_stage, "not judged"),
        (parse_again_for_the_tool, "not judged"),
        (take_an_approval_for_any_arguments, "not shown"),
        (let_what_cannot_be_compared_pass, "a forbidden value"),
    ],
)
def test_the_property_fails_when_the_gate_is_broken(monkeypatch, breakage, words):
    breakage(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=words):
        run(2000)
