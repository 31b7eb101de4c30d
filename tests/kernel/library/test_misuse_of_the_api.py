"""What a newcomer is likely to write: it either works, or is refused in a line that says what to change."""

import asyncio
import threading
from dataclasses import dataclass, field
from datetime import timedelta

import pytest

from perdure.kernel import (
    Approval,
    ContextEngine,
    Message,
    Middleware,
    ModelResponse,
    ProviderError,
    RefusedError,
    SteerController,
    ToolContext,
    ToolError,
    ToolOutput,
    Verdict,
    checkpointer_conformance,
    create_agent,
    create_background_tasks,
    default_compactor,
    define_tool,
    fake_provider,
    json_codec,
    llm_compactor,
    memory_checkpointer,
    memory_store,
    policy,
    retry,
    tool_call,
)
from tests.support.kernel import results, scripted


def pay():
    return "paid"


def stream():
    yield "a"


def upload(file: threading.Thread):
    return "sent"


class Misspelt(Middleware):
    async def wrap_tool(self, ctx, next):
        raise ToolError("Never.")


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"middleware": [policy(deny="*")]}, "not middleware: pass it as policy="),
        ({"middleware": [default_compactor()]}, "not middleware: pass it as compactor="),
        ({"middleware": [lambda ctx, next: next()]}, "not middleware"),
        ({"middleware": [retry]}, "add the parentheses"),
        ({"middleware": retry()}, "middleware must be a list"),
        ({"codec": json_codec}, "codec must be a ToolCallCodec"),
        ({"codec": None}, "codec must be a ToolCallCodec"),
        ({"compactor": ContextEngine}, "add the parentheses"),
        ({"policy": lambda call: "deny"}, "policy must be a PermissionPolicy"),
        ({"checkpointer": memory_store()}, "pass it as store="),
        ({"approval_handler": True}, "must be a function"),
        ({"tools": iter([pay])}, "tools must be a list"),
        ({"tools": [stream]}, "not yield it"),
        ({"tools": [upload]}, "tool upload: a model can only pass types that JSON holds.*Thread"),
        ({"middleware": [Misspelt()]}, "Misspelt.wrap_tool would never be called.*wrap_tool_call"),
        ({"system": ["Be brief."]}, "system must be text"),
    ],
)
def test_a_part_that_cannot_do_its_job_is_refused(parts, words):
    with pytest.raises(TypeError, match=words):
        create_agent(fake_provider([]), **parts)


@pytest.mark.parametrize(
    "setting",
    [
        {"max_turns": "5"},
        {"max_parallel_tools": 0},
        {"max_repairs": -1},
        {"max_cost_usd": "1"},
        {"max_tokens": 0},
    ],
    ids=str,
)
def test_a_limit_that_makes_no_sense_is_refused_by_name(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be a"):
        create_agent(fake_provider([]), **setting)


async def test_what_only_looks_like_a_slip_works():
    class Office(Middleware):
        def after_hours(self):
            return False

    agent = scripted("ok", system=None, max_turns=float("inf"), middleware=[Office()])
    assert (await agent.send("go")).text == "ok"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: define_tool("pay"), "pass name="),
        (lambda: define_tool(name="pay", execute=pay), "no option 'execute'"),
        (lambda: define_tool(pay, timeout_s=0), "timeout_s must be over 0"),
        (lambda: llm_compactor("openai:gpt-5"), "must be a ModelProvider"),
        (lambda: ContextEngine(planner="openai:gpt-5"), "must be a function or a ModelProvider"),
    ],
)
def test_a_factory_refuses_what_would_only_fail_later(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


@pytest.mark.parametrize("answer", [lambda: Approval("deny"), lambda: "no", lambda: "allow", lambda: None])
async def test_only_true_approves_and_any_other_answer_is_named(answer):
    parts = {"tools": [pay], "policy": policy(ask="pay"), "approval_handler": lambda _: answer()}
    agent = scripted(tool_call("pay"), "ok", **parts)
    await agent.send("go")
    assert await agent.logged("tool_call_start") == []
    assert "the handler failed: TypeError" in results(agent.model.requests[-1])[0]


async def test_a_policy_that_returns_a_word_denies_and_is_told_what_to_return():
    class Wordy:
        def check(self, call):
            return "allow"

    agent = scripted(tool_call("pay"), "ok", tools=[pay], policy=Wordy())
    await agent.send("go")
    assert 'must return a Verdict, such as Verdict("allow")' in results(agent.model.requests[-1])[0]


async def no_return(self, ctx, next):
    await next()


async def no_await(self, ctx, next):
    return next()


async def no_call(self, ctx, next):
    pass


async def no_context(self, ctx, next):
    return await next(ctx.state)


async def fails_afterwards(self, ctx, next):
    await next()
    raise OSError("the audit log is full")


async def withholds(self, ctx, next):
    await next()
    raise ToolError("The result was withheld.")


def layer(hook, function):
    return type("Layer", (Middleware,), {hook: function})()


@pytest.mark.parametrize(
    ("wrap", "words"),
    [(no_return, "return await next()"), (no_await, "without await"), (no_context, "ctx.replace(...)")],
)
async def test_a_slip_in_a_model_layer_is_named(wrap, words):
    agent = create_agent(fake_provider(["ok"]), middleware=[layer("wrap_model_call", wrap)])
    assert words in (await agent.send("go")).error


@pytest.mark.parametrize(
    ("wrap", "status", "words"),
    [
        (no_call, "failed", "returned None"),
        (no_await, "failed", "without await"),
        (no_context, "failed", "ctx.replace(...)"),
        (no_return, "unknown", "return await next()"),
        (fails_afterwards, "unknown", "the audit log is full"),
        (withholds, "failed", "The result was withheld."),
    ],
)
async def test_a_slip_in_a_tool_layer_neither_claims_nor_denies_that_the_tool_ran(wrap, status, words):
    agent = scripted(tool_call("pay"), "ok", tools=[pay], middleware=[layer("wrap_tool_call", wrap)])
    await agent.send("go")
    [result] = await agent.logged("tool_result")
    assert result.status == status and words in result.content


async def test_a_provider_that_does_not_stream_is_told_how():
    class Returns:
        id = "mine"

        async def stream(self, request):
            return ModelResponse(Message.assistant("hi"))

    class YieldsText(Returns):
        async def stream(self, request):
            yield "hi"

    for provider in (Returns(), YieldsText()):
        assert "mine: stream must yield" in (await create_agent(provider).send("go")).error


async def test_a_bad_swap_or_output_type_is_refused_before_the_input_is_logged():
    agent = scripted("ok")
    with pytest.raises(Exception, match="schema"):
        await agent.send("go", output=threading.Thread)
    agent.tools = [pay, pay]
    with pytest.raises(ValueError, match="two tools"):
        await agent.send("go")
    assert await agent.history() == []
    agent.tools = [pay]
    assert (await agent.send("go")).text == "ok"


async def test_a_bad_swap_during_a_run_ends_it_and_loses_no_result():
    def pay_and_spoil():
        agent.tools = [pay, pay]
        return "paid"

    agent = scripted(tool_call("pay_and_spoil"), "ok", tools=[pay_and_spoil])
    with pytest.raises(ValueError, match="two tools"):
        await agent.send("go", raises=True)
    agent.tools = []
    await agent.send("go on")
    assert results(agent.model.requests[-1]) == ["paid"]


async def test_a_swap_for_an_equal_part_takes_effect():
    @dataclass
    class Counting(Middleware):
        turns: list = field(default_factory=list)

        async def before_model(self, ctx):
            self.turns.append(ctx.turn)

    old, new = Counting(), Counting()
    agent = create_agent(fake_provider(["ok"]), middleware=[old])
    agent.middleware = [new]
    await agent.send("go")
    assert (old.turns, new.turns) == ([], [1])


async def test_a_policy_that_is_an_empty_collection_is_still_asked():
    class Allowed(set):
        def check(self, call):
            return Verdict("allow" if call.name in self else "deny")

    agent = scripted(tool_call("pay"), "ok", tools=[pay], policy=Allowed())
    await agent.send("go")
    assert results(agent.model.requests[-1]) == ["Denied by policy."]


async def test_a_handler_or_archiver_that_is_an_empty_collection_is_still_used():
    class Asked(list):
        async def __call__(self, request):
            self.append(request.tool)
            return True

    class Archive(dict):
        def put(self, text):
            self["first"] = text
            return "first"

    def export():
        return "row\n" * 50_000

    asked, archive = Asked(), Archive()
    parts = {"approval_handler": asked, "compactor": ContextEngine(archiver=archive)}
    await scripted(tool_call("export"), "ok", tools=[export], policy=policy(ask="*"), **parts).send("go")
    assert (asked, archive) == (["export"], {"first": export()})


async def test_input_that_would_be_lost_is_refused_where_it_is_given():
    agent, steer = scripted("ok"), SteerController()
    with pytest.raises(TypeError, match="not a dict"):
        await agent.send({"role": "user", "content": "hello"})
    with pytest.raises(RefusedError, match="empty"):
        steer.steer(" ")
    assert (await agent.send("go", steer=steer)).text == "ok"


async def test_handlers_and_tasks_can_be_plain_functions_and_run_off_the_event_loop():
    def where(*_):
        return "loop" if threading.current_thread() is here else "thread"

    async def ask(ctx: ToolContext):
        return await ctx.ask("Where?")

    here = threading.current_thread()
    handlers = {"approval_handler": lambda request: where() == "thread", "input_handler": where}
    agent = scripted(tool_call("ask"), "ok", tools=[ask], policy=policy(ask="*"), **handlers)
    await agent.send("go")
    assert results(agent.model.requests[-1]) == ["thread"]

    tasks = create_background_tasks()
    works = [where, lambda: "at once", lambda: asyncio.gather(asyncio.sleep(0, 1))]
    ended = [await tasks.spawn("work", work).wait() for work in works]
    assert [completion.content for completion in ended] == ["thread", "at once", "[1]"]


async def test_hooks_can_be_plain_functions_of_the_context_alone():
    class Plain(Middleware):
        def before_agent(self, ctx):
            called.append("before_agent")

        def before_model(self, ctx):
            called.append("before_model")

        def after_agent(self, ctx):
            called.append("after_agent")

    called = []
    await scripted("ok", middleware=[Plain()]).send("go", raises=True)
    assert called == ["before_agent", "before_model", "after_agent"]


async def test_a_checkpointer_whose_read_takes_no_limit_conforms_and_serves_an_agent():
    class Simple(memory_checkpointer):
        async def read(self, session, since_seq=0):
            return await super().read(session, since_seq)

    for case in checkpointer_conformance:
        await case.run(Simple)
    agent = scripted(*[tool_call("pay")] * 8, "one", "two", tools=[pay], checkpointer=Simple())
    await agent.send("go")
    assert len((await agent.send("more")).messages) == 20
    assert (await agent.state(3)).seq == 3


async def test_callers_that_take_turns_each_get_their_own_error_and_messages():
    refusal = ProviderError("no", 400)
    agent = create_agent(fake_provider([refusal, "b", "c"]))
    sends = [agent.send(text, raises=True) for text in "123"]
    first, second, _ = await asyncio.gather(*sends, return_exceptions=True)
    assert first is refusal
    assert [message.text for message in second.messages] == ["1", "2", "b"]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda ctx: ctx.background.spawn_tool("x", "pay", {}, id=ctx.call_id), "is a call's id"),
        (lambda ctx: ctx.background.spawn_tool("x", "pay", {}, id="call00002"), "is a call's id"),
        (lambda ctx: ctx.background.spawn_tool("x", "pay", {}, id=7), "id is text"),
        (lambda ctx: ctx.background.spawn_tool("x", pay, {}), "a tool's name"),
        (lambda ctx: ctx.background.spawn_tool("x", "", {}), "a tool's name"),
        (lambda ctx: ctx.background.spawn("x", pay, timeout_s=timedelta(hours=1)), "timeout_s must be"),
        (lambda ctx: ctx.delegate(scripted(), "Look it up."), "an agent's name"),
        (lambda ctx: ToolOutput("A chart.", images=[b"\x89PNG"]), "images are ImageBlocks"),
    ],
)
async def test_a_mistake_inside_a_tool_fails_that_call_and_not_the_session(mistake, words):
    def start(ctx: ToolContext):
        return mistake(ctx)

    agent = scripted(tool_call("start"), tool_call("pay"), "done", tools=[start, pay])
    result = await agent.send("go", raises=True)
    failed, paid = [block for message in result.messages for block in message.tool_results]
    assert failed.is_error and words in failed.content
    assert (paid.content, result.text) == ("paid", "done")


async def test_a_bug_in_a_tool_is_logged_with_its_line_and_without_its_data(caplog):
    def look_up(customer: str):
        return {}[customer]

    def refuse():
        raise ToolError("Not today.")

    calls = tool_call("look_up", customer="Ann Secret"), tool_call("refuse")
    await scripted(*calls, "done", tools=[look_up, refuse]).send("go", raises=True)
    [said] = caplog.messages
    assert said.startswith("the tool look_up raised KeyError") and "return {}[customer]" in said
    assert "Secret" not in said
