"""The subagent tool, in a real daemon."""

import pytest
from opentelemetry.sdk.trace import TracerProvider

from perdure.kernel import ToolOutput, tool_call
from perdure.kernel.core.state import Call as OpenCall, State
from perdure.kernel.events import SubagentCompleted
from perdure.tools.subagents import subagent_tool
from tests.support.daemon import agent_table, eventually
from tests.support.model_server import Call, Hold, HttpError, Reply, by_turn


def delegation(agent="helper", **more):
    return Call("subagent", {"agent": agent, "prompt": "Do it.", **more})


def by_agent(**scripts):
    """Each agent's system prompt is its name."""
    return lambda request: by_turn(*scripts[request.system])(request)


def team(model_server, helper=None, **boss):
    return agent_table(model_server, "boss", system="boss", subagents=["helper"], **boss) + agent_table(
        model_server, "helper", system="helper", **(helper or {})
    )


async def results(client, session):
    return [(e.status, e.content) for e in await client.log(session) if e.type == "tool_result"]


async def test_a_child_waits_on_its_parents_rule_across_a_kill_and_then_answers(start_daemon, model_server):
    helper = {"tools": ["write_file", "delete_file"], "allow": ["*"]}
    daemon = start_daemon(
        team(model_server, helper, ask=["write_file"], deny=["delete_file"], max_subagents=1)
    )
    write, delete = Call("write_file", {"path": "a", "content": "x"}), Call("delete_file", {"path": "a"})
    model_server.always(
        by_agent(boss=[delegation(), delegation(), "Over."], helper=[write, delete, "Written."])
    )

    async with daemon.client() as client:
        await client.start("Go", session="s", agent="boss")
        [request] = await eventually(client.approvals)
        daemon.restart()
        await client.approve(request.id)
        [_ async for _ in client.watch("s", until_idle=True)]

        assert (request.agent, request.ancestors, request.event.rule) == ("helper", ("s",), "ask:write_file")
        assert [status for status, _ in await results(client, request.session)] == ["completed", "denied"]
        first, second = await results(client, "s")
        assert first == ("completed", "Written.")
        assert second[0] == "failed" and "max_subagents" in second[1]


async def test_a_background_child_runs_beside_its_parent_and_reports_once(start_daemon, model_server):
    daemon, hold = start_daemon(team(model_server)), Hold()
    model_server.always(
        by_agent(boss=[delegation(background=True), "Waiting.", "Got it."], helper=[["It is ", hold, "42."]])
    )

    async with daemon.client() as client:
        await client.start("Go", session="s", agent="boss")
        await hold.reached()
        await eventually(lambda: any(r.system == "boss" and r.turn == 1 for r in model_server.requests))
        hold.release()
        events = [event async for event in client.watch("s", until_idle=True)]

    assert [event.content for event in events if event.type == "background_completed"] == ["It is 42."]
    assert sum("It is 42." in text for text in model_server.requests[-1].user_texts) == 1


async def test_depth_and_count_are_limited_and_a_childs_failure_is_a_result(start_daemon, model_server):
    daemon = start_daemon(team(model_server, {"subagents": ["boss"]}, max_subagents=2, max_subagent_depth=1))
    calls = [delegation("boss"), delegation(), delegation(), delegation()]
    model_server.always(
        by_agent(boss=[calls, "Over."], helper=[delegation("boss"), HttpError(400, "No good")])
    )

    async with daemon.client() as client:
        assert (await client.send("Go", session="s", agent="boss")).text == "Over."
        told = [content for _, content in await results(client, "s")]

    phrases = ("no subagent named 'boss'", "No good", "max_subagents")
    assert [sum(phrase in content for content in told) for phrase in phrases] == [1, 2, 1]
    nested = [r.tool_results[0].content for r in model_server.requests if r.system == "helper" and r.turn]
    assert ["max_subagent_depth" in content for content in nested] == [True] * 4  # Each tried one repair.


class Delegating:
    """Stands in for a call's context, with a child that ends at once."""

    call_id, in_background = "c", False

    def __init__(self, reason):
        self.reason, self.state = reason, State(calls={"c": OpenCall(tool_call("subagent"), 0)})

    async def delegate(self, agent, prompt, *, traceparent):
        self.traceparent = traceparent
        return SubagentCompleted("c", "child", self.reason)


@pytest.mark.parametrize(
    ("reason", "output"),
    [
        ("stop", ToolOutput("helper finished without an answer.")),
        ("max_turns", ToolOutput("helper used all its turns before it finished.", "failed")),
        ("aborted", ToolOutput("helper was cancelled before it finished.", "cancelled")),
    ],
)
async def test_the_child_joins_the_current_trace_and_its_ending_is_told(reason, output):
    ctx = Delegating(reason)

    with TracerProvider(shutdown_on_exit=False).get_tracer("test").start_as_current_span("call") as span:
        assert await subagent_tool({"helper": ""})(ctx, "helper", "Do it.") == output

    ids = span.get_span_context()
    assert ctx.traceparent.startswith(f"00-{ids.trace_id:032x}-{ids.span_id:016x}-")


async def test_a_childs_answer_that_stays_cut_off_is_not_passed_on_as_whole(start_daemon, model_server):
    daemon = start_daemon(team(model_server))
    boss = by_turn(delegation(), "Over.")
    model_server.always(lambda it: boss(it) if it.system == "boss" else Reply("Drop it", finish="length"))
    async with daemon.client() as client:
        await client.send("Go", session="s", agent="boss")
        [(status, content)] = await results(client, "s")
    assert status == "failed" and "cut off" in content
