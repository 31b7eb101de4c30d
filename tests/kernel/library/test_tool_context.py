"""Testing a tool with no agent."""

import pytest

from perdure.kernel import RefusedError, StepError, WaitTimeoutError, tool_context


def test_a_plain_tool_needs_no_event_loop():
    ctx = tool_context("pool", user="ann", context={"plan": "pro"}, labels={"a": "b"}, answers=["yes"])
    ctx.emit("seen", 1)
    ctx.write("ignored")

    assert (ctx.deps, ctx.user.id, ctx.context, ctx.labels) == ("pool", "ann", {"plan": "pro"}, {"a": "b"})
    assert (ctx.state.custom, ctx.in_background) == ({"seen": "1"}, False)
    assert ctx.idempotency_key == ctx.idempotency_key != tool_context().idempotency_key
    assert ctx.step_blocking("pair", lambda: (1, 2)) == [1, 2]
    assert ctx.ask_blocking("Sure?") == "yes"
    with pytest.raises(AssertionError, match="no answer left for 'Really"):
        ctx.ask_blocking("Really?")


async def test_steps_run_and_waits_follow_the_script():
    ctx = tool_context(signals={"paid": {"cents": 5}, "shipped": "parcel"})

    assert await ctx.step("key", lambda: ctx.idempotency_key) != ctx.idempotency_key
    with pytest.raises(StepError, match="division"):
        await ctx.step("fail", lambda: 1 / 0)
    assert await ctx.sleep("a week", 604_800)
    assert await ctx.wait_for("paid") == {"cents": 5}
    assert await (await ctx.callback("shipped")).wait() == "parcel"
    with pytest.raises(WaitTimeoutError):
        await ctx.wait_for("returned", timeout_s=60)
    with pytest.raises(AssertionError, match="would wait for ever"):
        await ctx.wait_for("returned")
    assert [it.name for it in await ctx.read_log() if it.type == "step_ended"] == ["key", "fail"]


async def test_a_background_task_runs_and_a_bad_user_is_refused():
    ctx = tool_context()
    task = ctx.background.spawn("sum", lambda: "3")
    assert (await task.wait()).content == "3"
    with pytest.raises(RefusedError):
        tool_context(user="")
