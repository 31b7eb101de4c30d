"""Tools with which a model waits for a time or a signal. The session holds nothing meanwhile."""

from datetime import UTC, datetime
from typing import Annotated

from pydantic import AwareDatetime, Field

from perdure.kernel import ToolContext, ToolError, WaitTimeoutError, define_tool
from perdure.kernel.internal import dump_json


@define_tool(retry_safe=True)
async def sleep(
    ctx: ToolContext, seconds: Annotated[float, Field(ge=0)] | None = None, until: AwareDatetime | None = None
) -> str:
    """Wait for any length of time, then carry on. A message from the user ends the wait early.

    Args:
        seconds: How long to wait.
        until: Or when to wake, in ISO 8601 with an offset, such as 2030-01-31T09:00:00+01:00.
    """
    if seconds is not None and until is None:
        is_over = await ctx.sleep("sleep", seconds, ends_on_steer=True)
    elif until is not None and seconds is None:
        is_over = await ctx.sleep_until("sleep", until, ends_on_steer=True)
    else:
        raise ToolError("Give either seconds or until.")
    now = datetime.fromtimestamp(ctx.effect.now() + ctx.state.clock_offset_s, UTC).isoformat(
        timespec="seconds"
    )
    return f"The wait is over. It is {now}." if is_over else f"A new message ended the wait early, at {now}."


@define_tool(retry_safe=True)
async def wait_for_signal(
    ctx: ToolContext, topic: str, timeout_s: Annotated[float, Field(ge=0)] | None = None
) -> str:
    """Wait for a signal from another system, and get its data. A message from the user ends the wait early.

    Args:
        topic: The signal's topic. One that was sent before this call counts too.
        timeout_s: When to give up, in seconds.
    """
    try:
        data = await ctx.wait_for(topic, timeout_s=timeout_s, ends_on_steer=True)
    except WaitTimeoutError as timeout:
        return str(timeout)
    return f"The signal came, with this data: {dump_json(data)}"
