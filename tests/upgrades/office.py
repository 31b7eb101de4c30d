"""The agent of the stored sessions. A prompt is one word, which says what its model does first."""

import asyncio
import uuid

from perdure.kernel import (
    Agent,
    Escalation,
    Middleware,
    ProviderError,
    Rule,
    ToolContext,
    define_tool,
    policy,
)
from perdure.kernel.testing.fake import FakeProvider, tool_call

CONFIG = """
[budgets.daily]
per = "user"
window = "day"
max_tokens = 1

[agents.default]
agent = "office:agent"
subagents = ["clerk"]
client_tools = true

[agents.clerk]
agent = "office:agent"
"""
_FIRST_REPLIES = {
    "refund": ["I will refund it.", tool_call("refund", order=9007199254740993)],
    "book": tool_call("book"),
    "note": tool_call("note"),
    "survey": tool_call("survey"),
    "wire": tool_call("wire"),
    "order": tool_call("order"),
    "payout": tool_call("payout"),
    "locate": tool_call("locate"),
    "delegate": tool_call("subagent", agent="clerk", prompt="refund"),
    "mumble": "",
    "fail": ProviderError("The request was refused.", 400),
    "chat": "Naïve 日本語 \U0001f600 and a NUL \0. " * 40,
}


def refund(order: int) -> str:
    """Needs approval."""
    return f"refunded {order}"


@define_tool(retry_safe=True)
async def book(ctx: ToolContext) -> str:
    """Asks a question."""
    return f"booked for {await ctx.ask('When?', ['18:00', '20:00'])}"


def note(ctx: ToolContext) -> str:
    """Logs events of its own."""
    ctx.emit("plan", ["refund"])
    ctx.warn("The plan is short.", "short_plan")
    return "noted"


def survey() -> str:
    """Returns more than a row of the log holds."""
    return "0123456789" * 30_000


async def wire() -> str:
    """Is still running when its daemon dies."""
    await asyncio.Event().wait()


@define_tool(resumable=True)
async def order(ctx: ToolContext) -> str:
    """Its first step has another result if it runs again."""
    charge = await ctx.step("charge", lambda: str(uuid.uuid4()))
    await ctx.callback("shipped")
    await ctx.sleep("cool-off", 3600)
    return f"{charge} has {await ctx.wait_for('rated')} stars"


def payout() -> str:
    """Needs two people, and is escalated at once."""
    return "paid out"


class Closing(Middleware):
    async def after_agent(self, ctx, done):
        ctx.emit("closed", done.reason)


def reply(request):
    last = request.messages[-1]
    if last.tool_results:
        return f"Result: {last.tool_results[0].content[:200]}"
    return _FIRST_REPLIES.get(last.text, "Understood.")


def new_agent(**options):
    tools = [refund, book, note, survey, wire, order, payout]
    two = Rule("payout", "ask", approvers=["finance"], quorum=2, escalate=[Escalation(0.01, ["managers"])])
    rules = policy(ask=["refund"], rules=[two])
    return Agent(FakeProvider(reply), tools=tools, middleware=[Closing()], policy=rules, **options)


agent = new_agent()
