"""The tools of a worker process. Each notes its run in the folder that `SHOP_FOLDER` names."""

import asyncio
import os
import time
from os.path import join  # noqa: F401 (an imported function must not become a tool)
from pathlib import Path

from perdure.kernel import ToolContext, define_tool


def _note(ctx, line):
    with Path(os.environ["SHOP_FOLDER"], f"{ctx.session_id}.journal").open("a") as journal:
        journal.write(line + "\n")


def _is_open(gate):
    return not gate or Path(os.environ["SHOP_FOLDER"], gate).exists()


async def charge(amount: int, ctx: ToolContext, gate: str = "") -> str:
    """Take money."""
    _note(ctx, f"charge {amount}")
    try:
        while not _is_open(gate):
            await asyncio.sleep(0.01)
    except asyncio.CancelledError:
        _note(ctx, "cancelled")
        raise
    return f"charged {amount}"


@define_tool(retry_safe=True)
def balance(ctx: ToolContext, gate: str = "") -> str:
    """Read a balance."""
    _note(ctx, f"balance {ctx.idempotency_key}")
    while not _is_open(gate):
        time.sleep(0.01)
    return "42"


@define_tool(ask_if_unknown=True)
def wire(ctx: ToolContext, gate: str = "") -> str:
    """Send money."""
    _note(ctx, "wire")
    while not _is_open(gate):
        time.sleep(0.01)
    return "wired"


async def hog(seconds: float) -> str:
    """Block the event loop."""
    time.sleep(seconds)
    return "done"
