"""What a newcomer is likely to write: it either works, or is refused in a line that says what to change."""

import asyncio
import threading
from dataclasses import dataclass, field

import pytest

from perdure.kernel import (
    ContextEngine,
    Middleware,
    ProviderError,
    RefusedError,
    SteerController,
    ToolContext,
    Verdict,
    checkpointer_conformance,
    create_agent,
    create_background_tasks,
    default_compactor,
    fake_provider,
    json_codec,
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
    ],
)
def test_a_part_that_cannot_do_its_job_is_refused(parts, words):
    with pytest.raises(TypeError, match=words):
        create_agent(fake_provider([]), **parts)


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
