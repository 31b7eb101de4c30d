"""Steps and sleeps as spans."""

from perdure.kernel import StepError, ToolContext, define_tool, tool_call
from tests.telemetry.test_middleware import SECRET, seen  # noqa: F401 - A fixture.


@define_tool(resumable=True)
async def order(ctx: ToolContext) -> str:
    """Takes a step on each side of two waits."""
    await ctx.step("charge", lambda: SECRET)
    await ctx.sleep("cool-off", 0.05)
    await ctx.wait_for("rated")
    try:
        return await ctx.step("book", int, SECRET, retry_safe=True)
    except StepError:
        return "not booked"


async def test_each_step_and_wait_has_one_span_however_many_passes_there_are(seen):  # noqa: F811
    agent = seen.agent(["Hello.", tool_call("order"), "Done."])
    agent.tools = [order]
    await agent.send("Hello.")
    await agent.signal("rated", SECRET)
    await agent.send("One mug.")

    (charge, book), (sleep, signal), passes = map(seen.named, ("step ", "wait ", "execute_tool"))
    assert [it.name for it in (charge, sleep, signal, book)] == [
        "step charge",
        "wait sleep",
        "wait signal",
        "step book",
    ]
    assert (charge.parent.span_id, book.parent.span_id) == (
        passes[0].context.span_id,
        passes[-1].context.span_id,
    )
    assert seen.failed == ["step book"] and book.attributes["error.type"] == "ValueError"
    assert [it.attributes["perdure.outcome"] for it in (sleep, signal)] == ["expired", "signalled"]
    assert (sleep.attributes["perdure.wait.name"], signal.attributes["perdure.wait.topic"]) == (
        "cool-off",
        "rated",
    )
    assert charge.end_time <= sleep.end_time <= book.start_time
    assert SECRET not in repr([dict(span.attributes) for span in seen.started])
