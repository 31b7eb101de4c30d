"""The agent that the daemons host. Its tools and its model journal what they do in a file, outside the log.

A prompt is `plan NAME STEP...`, and the model takes one step a turn.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import random

from perdure.kernel import Agent, ToolContext, WaitTimeoutError, define_tool, policy
from perdure.kernel.testing.fake import FakeProvider, tool_call

_JOURNAL = os.open(os.environ["CHAOS_JOURNAL"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def journal(*fields):
    os.write(_JOURNAL, json.dumps(fields).encode() + b"\n")


async def act(ctx, operation):
    await asyncio.sleep(random.uniform(0, 0.05))
    journal(ctx.call.name, ctx.session_id, ctx.call_id, operation)
    await asyncio.sleep(random.uniform(0, 0.15))
    return operation


@define_tool
async def pay(ctx: ToolContext, operation: str) -> str:
    """Must never be repeated."""
    return await act(ctx, operation)


@define_tool
async def refund(ctx: ToolContext, operation: str) -> str:
    """Must never be repeated, nor run without approval."""
    return await act(ctx, operation)


@define_tool(retry_safe=True)
async def look(ctx: ToolContext, operation: str) -> str:
    """May be repeated."""
    return await act(ctx, operation)


@define_tool(resumable=True)
async def order(ctx: ToolContext, operation: str) -> str:
    """Has a step that must never be repeated on each side of a sleep, a signal and a callback."""
    await ctx.step("charge", act, ctx, f"{operation}:charge")
    await ctx.sleep("cool-off", random.uniform(0, 0.5))
    with contextlib.suppress(WaitTimeoutError):  # The signal races the deadline.
        await ctx.wait_for("news", timeout_s=random.uniform(0, 0.4))
    hook = await ctx.callback("shipped")
    await ctx.step("book", journal, "url", ctx.session_id, hook.id, hook.url, retry_safe=True)
    assert await hook.wait() == hook.id
    return await ctx.step("thank", act, ctx, f"{operation}:thank")


@define_tool
async def crash(ctx: ToolContext, operation: str) -> str:
    """Kills the daemon."""
    journal(ctx.call.name, ctx.session_id, ctx.call_id, operation)
    os._exit(9)


async def reply(request):
    messages = request.messages
    start = max(n for n, message in enumerate(messages) if message.text.startswith("plan "))
    _, name, *steps = messages[start].text.split()
    journal("model", name, len(messages), hashlib.sha256(repr(request).encode()).hexdigest()[:16])
    await asyncio.sleep(random.uniform(0, 0.1))
    taken = sum(bool(message.tool_calls) for message in messages[start:])
    if taken == len(steps):
        return f"All of {name} is done."
    operation = f"{name}.{taken}"
    if steps[taken] == "delegate":
        return tool_call("subagent", agent="clerk", prompt=f"plan {operation} pay+wire refund")
    tools = enumerate(steps[taken].split("+"))
    return ["On it.", *(tool_call(tool, operation=f"{operation}/{n}") for n, tool in tools)]


agent = Agent(
    FakeProvider(reply), tools=[pay, refund, look, order, crash], policy=policy(ask=["refund", "payout"])
)
