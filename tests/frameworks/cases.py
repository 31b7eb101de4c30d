"""Tests that import the frameworks. test_frameworks.py runs them where those are installed."""

import ast
import asyncio
import base64
import itertools
import re
import threading
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated

import agents
import pydantic
import pydantic.v1
import pydantic_ai
import pytest
from langchain_core import tools as lc
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableConfig
from langgraph.prebuilt import InjectedState, ToolRuntime
from langgraph.types import Command, interrupt
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from perdure.kernel import Approval, ImageBlock, Rule, define_tool, policy, to_tool_spec, tool_call
from tests.support.kernel import scripted

PNG = ImageBlock("image/png", b"\x89PNG")
BASE64 = base64.b64encode(PNG.data).decode()
SESAME = SecretStr("sesame")
SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}, "n": {"type": "integer", "default": 5}}}

each_framework = pytest.mark.parametrize(
    "make", [lc.tool, agents.function_tool, pydantic_ai.Tool], ids=["langchain", "openai", "pydantic"]
)


async def call(tool, input=None, **parts):
    """The result of one call."""
    agent = scripted(tool_call(tool.name, **input or {}), "Done.", tools=[tool], **parts)
    await agent.send("Go.")
    [result] = await agent.logged("tool_result")
    return result


def approver(answer=True):
    async def approve(request):
        approve.shown.append(request.input)
        return answer

    approve.shown = []
    return approve


def plain(n: int = 1) -> str:
    """Count."""
    return f"Got {n}."


class Address(BaseModel):
    city: str
    country: str = "NL"


async def test_the_manuals_example():
    page = (Path(__file__).parents[2] / "docs/frameworks.md").read_text()
    [code] = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    await eval(compile(code, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {"__name__": "__main__"})


@each_framework
async def test_validators_and_defaults_run_once_and_the_tool_gets_what_was_shown(make):
    got, ids, approve = [], itertools.count(), approver()

    def ship(
        cents: Annotated[int, AfterValidator(lambda euros: euros * 100)],
        to: Address,
        day: date,
        id: int = Field(default_factory=lambda: next(ids)),
        fast: bool = False,
    ) -> dict:
        """Ship a parcel."""
        got.append((cents, to, day, id, fast, threading.current_thread() is threading.main_thread()))
        return {"ok": True}

    input = {"cents": "3", "to": {"city": "Delft"}, "day": "2026-01-02"}
    result = await call(make(ship), input, policy=policy(ask="ship"), approval_handler=approve)

    [shown] = approve.shown
    assert shown == input | {
        "cents": 300,
        "to": {"city": "Delft", "country": "NL"},
        "id": shown["id"],
        "fast": False,
    }
    assert got == [(300, Address(city="Delft"), date(2026, 1, 2), shown["id"], False, False)]
    assert (result.status, result.content.replace(" ", "")) == ("completed", '{"ok":true}')


@each_framework
async def test_an_async_tool_is_described_and_runs_on_the_loop(make):
    async def where(n: int) -> str:
        """Say where."""
        return threading.current_thread().name

    spec = to_tool_spec(make(where))

    assert (spec.name, spec.description) == ("where", "Say where.")
    assert '"required":["n"]' in spec.parameters
    assert (await call(make(where), {"n": 1})).content == "MainThread"


@each_framework
async def test_a_rule_sees_a_default_and_an_edit_reaches_the_tool(make):
    rules = policy(rules=[Rule("plain", "ask", when={"n": {"equals": 1}})])
    result = await call(
        make(plain), policy=rules, approval_handler=approver(Approval(True, input={"n": "2"}))
    )

    assert result.content == "Got 2."


@each_framework
@pytest.mark.parametrize("input", [{"n": "many"}, {"m": 2}])
async def test_bad_arguments_fail_before_anyone_is_asked(make, input):
    approve = approver()
    result = await call(make(plain), input, policy=policy(ask="*"), approval_handler=approve)

    assert (result.status, approve.shown) == ("failed", [])
    assert result.content.startswith("Invalid arguments for plain: ")


@each_framework
async def test_an_exception_fails_the_call(make):
    def broken() -> str:
        """Fail."""
        raise KeyError("gone")

    result = await call(make(broken))

    assert (result.status, result.content) == ("failed", "KeyError: 'gone'")


@each_framework
async def test_a_default_secret_reaches_the_tool_and_not_the_approver(make):
    def sign(word: SecretStr = SESAME) -> str:
        """Sign."""
        return word.get_secret_value().upper()

    approve = approver()
    result = await call(make(sign), policy=policy(ask="*"), approval_handler=approve)

    assert result.content == "SESAME" and "sesame" not in str(approve.shown)


@each_framework
async def test_define_tool_adds_options(make):
    def read(path: str) -> str:
        """Read."""
        return path

    tool = define_tool(make(read), name="cat", paths="path", retry_safe=True)

    assert (await call(tool, {"path": "a/../b"})).content == "b" and tool.retry_safe


@pytest.mark.parametrize(
    "tool",
    [
        agents.function_tool(plain, needs_approval=True),
        pydantic_ai.Tool(plain, requires_approval=True),
        define_tool(pydantic_ai.Tool(plain, requires_approval=True), retry_safe=True),
    ],
)
@pytest.mark.parametrize(
    ("rules", "answer", "asked", "status"),
    [
        (None, True, 1, "completed"),
        (None, False, 1, "denied"),
        (None, None, 0, "denied"),
        (policy(allow="plain"), False, 1, "denied"),
        (policy(ask="plain"), True, 1, "completed"),
        (policy(deny="plain"), True, 0, "denied"),
    ],
)
async def test_a_tool_that_needs_approval_never_runs_without_one(tool, rules, answer, asked, status):
    approve = approver(answer)
    result = await call(tool, policy=rules, approval_handler=None if answer is None else approve)

    assert (result.status, len(approve.shown)) == (status, asked)


@pytest.mark.parametrize("make", [agents.function_tool, pydantic_ai.Tool])
async def test_a_tools_own_timeout_holds(make):
    async def hang() -> None:
        await asyncio.Event().wait()

    assert (await call(make(hang, timeout=0.01))).status == "unknown"


def send(**arguments):
    return str(sorted(arguments.items()))


async def send_json(ctx, text):
    return send(**pydantic.TypeAdapter(dict).validate_json(text))


@pytest.mark.parametrize(
    "tool",
    [
        lc.StructuredTool(name="send", description="Send.", args_schema=SCHEMA, func=send),
        agents.FunctionTool("send", "Send.", SCHEMA, send_json, strict_json_schema=False),
        pydantic_ai.Tool.from_schema(send, "send", "Send.", SCHEMA),
    ],
)
async def test_a_tool_with_only_a_json_schema_gets_its_defaults(tool):
    approve = approver()
    result = await call(tool, {"to": "x"}, policy=policy(ask="*"), approval_handler=approve)

    assert (approve.shown, result.content) == ([{"to": "x", "n": 5}], "[('n', 5), ('to', 'x')]")


def with_state(n: int, state: Annotated[dict, InjectedState]): ...
def with_user(n: int, user: Annotated[str, lc.InjectedToolArg] = "admin"): ...
def with_runtime(n: int, runtime: ToolRuntime): ...
def with_config(n: int, config: RunnableConfig): ...
def with_wrapper(ctx: agents.RunContextWrapper, n: int): ...
def with_run_context(ctx: pydantic_ai.RunContext[int], n: int): ...


class Old(pydantic.v1.BaseModel):
    n: int


@dataclass(init=False)
class LaterTool(pydantic_ai.Tool):
    async def prepare_tool_def(self, ctx):
        return None


def langchain_tool(function, **options):
    return lc.tool(function, description="A tool.", **options)


GUARD = agents.tool_input_guardrail(lambda data: None)
REFUSED = [
    (langchain_tool(with_state), "injected argument 'state'"),
    (langchain_tool(with_user), "injected argument 'user'"),
    (langchain_tool(with_user, args_schema=SCHEMA), "injected argument 'user'"),
    (langchain_tool(with_runtime), "injected argument 'runtime'"),
    (langchain_tool(with_config), "injected argument 'config'"),
    (langchain_tool(plain, return_direct=True), "return_direct"),
    (langchain_tool(plain, args_schema=Old), "pydantic 1"),
    (agents.function_tool(with_wrapper), "RunContextWrapper"),
    (agents.function_tool(plain, is_enabled=False), "is_enabled"),
    (agents.function_tool(plain, is_enabled=lambda *_: True), "is_enabled"),
    (agents.function_tool(plain, needs_approval=lambda *_: False), "needs_approval is a function"),
    (agents.function_tool(plain, tool_input_guardrails=[GUARD]), "tool_input_guardrails"),
    (agents.function_tool(plain, tool_output_guardrails=[GUARD]), "tool_output_guardrails"),
    (agents.function_tool(plain, allowed_callers=["programmatic"]), "allowed_callers"),
    (agents.Agent(name="helper").as_tool("helper", "Helps."), "subagent"),
    (agents.WebSearchTool(), "is not a tool"),
    (pydantic_ai.Tool(with_run_context), "RunContext"),
    *(
        (function, "only another framework can supply")
        for function in (with_state, with_user, with_runtime, with_config, with_wrapper, with_run_context)
    ),
    (pydantic_ai.Tool(plain, prepare=lambda *_: None), "prepare"),
    (pydantic_ai.Tool(plain, args_validator=lambda *_: None), "args_validator"),
    (pydantic_ai.Tool(plain, sequential=True), "max_parallel_tools"),
    (pydantic_ai.Tool(plain, ui_visibility="private"), "ui_visibility"),
    (LaterTool(plain), "prepare_tool_def"),
    (pydantic_ai.FunctionToolset([plain]), "is not a tool"),
]


@pytest.mark.parametrize(("tool", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_what_cannot_be_honoured_is_refused_when_the_agent_is_made(tool, cause):
    with pytest.raises(TypeError, match=cause):
        scripted(tools=[tool])


async def test_a_langchain_class_keeps_its_state_and_its_callbacks():
    class Counter(lc.BaseTool):
        name: str = "counter"
        description: str = "Counts."
        total: int = 0

        def _run(self, by: int = 2, run_manager=None, **kwargs):
            self.total += by
            return f"{self.total} {kwargs}"

    class Listener(BaseCallbackHandler):
        def on_tool_end(self, output, **_):
            heard.append(output.content)

    heard, tool = [], Counter(callbacks=[Listener()])
    await call(tool)
    await call(tool, {"by": 3})

    assert (tool.total, heard) == (5, ["2 {}", "5 {}"])


async def test_a_langchain_tool_of_one_string():
    assert (await call(lc.Tool("shout", str.upper, "Shouts."), {"tool_input": "hi"})).content == "HI"


def raises(error):
    def act():
        """Act."""
        raise error

    return act


def returns(value):
    def act():
        """Act."""
        return value

    return act


async def apologise(ctx, error):
    return f"Sorry: {ctx.tool_name} {error}"


async def reads_context(ctx, text):
    return "Refused." if ctx.context and ctx.context.read_only else "Written."


RESULTS = [
    (
        lc.StructuredTool.from_function(raises(lc.ToolException("No.")), handle_tool_error=True),
        "failed",
        "No.",
    ),
    (lc.tool(returns(("Short.", "long")), response_format="content_and_artifact"), "completed", "Short."),
    (lc.tool(returns(["a", "b"])), "completed", '["a","b"]'),
    (lc.tool(returns(Command(goto="end"))), "failed", "The tool ran, but returned a Command.*"),
    (langchain_tool(lambda: interrupt("May I?")), "failed", ".*"),
    (agents.function_tool(raises(OSError("x")), failure_error_function=apologise), "failed", "Sorry: act x"),
    (agents.function_tool(returns(agents.ToolOutputText(text="Hi."))), "completed", "Hi."),
    (agents.function_tool(returns([{"type": "file", "size": 1}])), "completed", '.{"type":"file","size":1}.'),
    (
        agents.function_tool(returns(agents.ToolOutputFileContent(file_id="f"))),
        "completed",
        ".*cannot be shown.*",
    ),
    (agents.FunctionTool("act", "", {}, reads_context), "failed", "This tool reads the context.*"),
    (pydantic_ai.Tool(raises(pydantic_ai.ModelRetry("Give a city."))), "failed", "Give a city."),
    (pydantic_ai.Tool(raises(pydantic_ai.ToolFailed("Gone."))), "failed", "Gone."),
    (pydantic_ai.Tool(raises(pydantic_ai.ApprovalRequired())), "failed", ".*ApprovalRequired, which only.*"),
    (pydantic_ai.Tool(returns(pydantic_ai.ToolReturn(7, metadata="private"))), "completed", "7"),
    (pydantic_ai.Tool(returns(None)), "completed", "Done."),
]


@pytest.mark.parametrize(("tool", "status", "content"), RESULTS)
async def test_results_and_errors_for_the_model(tool, status, content):
    result = await call(define_tool(tool, name="act"))

    assert result.status == status
    assert result.content == content or re.fullmatch(content, result.content)


@pytest.mark.parametrize(
    "tool",
    [
        lc.tool(
            returns(
                [
                    {"type": "text", "text": "See."},
                    {"type": "image", "base64": BASE64, "mime_type": "image/png"},
                ]
            )
        ),
        agents.function_tool(
            returns(
                [
                    agents.ToolOutputText(text="See."),
                    agents.ToolOutputImage(image_url=f"data:image/png;base64,{BASE64}"),
                ]
            )
        ),
        pydantic_ai.Tool(
            returns(
                pydantic_ai.ToolReturn(
                    "See.", content=[pydantic_ai.BinaryContent(PNG.data, media_type="image/png")]
                )
            )
        ),
    ],
)
async def test_an_image_reaches_the_model(tool):
    result = await call(tool)

    assert (result.content, result.images) == ("See.", (PNG,))


async def test_pydantic_ais_ways_to_take_arguments():
    def whole(address: Address) -> str:
        return address.country

    def aliased(sender: Annotated[str, Field(alias="from")], /, **more: int) -> str:
        return f"{sender} {more}"

    rules = policy(rules=[Rule("aliased", "allow", when={"from": {"equals": "me"}})], default="deny")

    assert (await call(pydantic_ai.Tool(whole), {"city": "Delft"})).content == "NL"
    assert (
        await call(pydantic_ai.Tool(aliased), {"from": "me", "x": "1"}, policy=rules)
    ).content == "me {'x': 1}"
