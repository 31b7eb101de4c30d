"""Tools for daemon tests. Each journals what it does outside the log, and can be held by a test."""

import asyncio
import os
import time
from pathlib import Path

from perdure.kernel import BackgroundRunResult, ToolContext, define_tool

FOLDER = Path(os.environ.get("SHOP_FOLDER", "."))


def journal(ctx, text):
    with (FOLDER / f"{ctx.session_id}.journal").open("a") as file:
        print(text, file=file)


async def released(gate):
    while gate and not (FOLDER / gate).exists():
        await asyncio.sleep(0.01)


@define_tool
async def refund(ctx: ToolContext, amount: int, order: int = 0, token: str = "") -> str:
    """Needs approval."""
    journal(ctx, f"refund {amount} {order} {token}".strip())
    return f"refunded {amount}"


@define_tool
async def deploy(ctx: ToolContext, gate: str = "") -> str:
    """Has its effect, then waits at the gate."""
    journal(ctx, "deploy")
    await released(gate)
    return "deployed"


@define_tool(ask_if_unknown=True)
async def wire(ctx: ToolContext, gate: str = "") -> str:
    """Like deploy, but a person settles it after a crash."""
    journal(ctx, "wire")
    await released(gate)
    return "wired"


@define_tool(retry_safe=True)
async def lookup(ctx: ToolContext, gate: str = "") -> str:
    """Safe to repeat."""
    journal(ctx, f"lookup {ctx.idempotency_key}")
    ctx.write("looking\n")
    await released(gate)
    ctx.write("found\n")
    return "found it"


@define_tool
async def hog(ctx: ToolContext, seconds: float) -> str:
    """Blocks the event loop, as careless tools do."""
    journal(ctx, "hog")
    time.sleep(seconds)
    return "done hogging"


@define_tool
async def build(ctx: ToolContext, gate: str, kind: str = "detached") -> str:
    """Starts a task that lives only in memory."""

    async def work(task):
        task.write("compiling\n")
        await released(gate)
        return BackgroundRunResult("built")

    return ctx.background.spawn("build", work, kind).id


@define_tool
def awkward(kind: str, size: int = 0) -> object:
    """Returns what databases and protobuf dislike."""
    return {
        "nul": "a\x00b",
        "nul_key": {"k\x00": 1},
        "nan": {"x": float("nan")},
        "surrogate": b"caf\xe9.txt".decode(errors="surrogateescape"),
        "build_log": "compiling\n" * 1000 + "\x1b[31mFAILED\x1b[0m\n[exit code 1]",
        "big": "0123456789" * (size // 10),
    }[kind]
