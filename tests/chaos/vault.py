"""The tools that the workers serve. They write to the same journal as the daemons' own."""

import asyncio
import json
import os
import random
import time

from perdure.kernel import ToolContext, define_tool

_JOURNAL = os.open(os.environ["CHAOS_JOURNAL"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def _journal(ctx, operation):
    os.write(_JOURNAL, json.dumps([ctx.call.name, ctx.session_id, ctx.call_id, operation]).encode() + b"\n")


async def _act(ctx, operation):
    await asyncio.sleep(random.uniform(0, 0.2))
    _journal(ctx, operation)
    await asyncio.sleep(random.uniform(0, 0.4))
    return operation


async def wire(ctx: ToolContext, operation: str) -> str:
    """Must never be repeated."""
    return await _act(ctx, operation)


async def payout(ctx: ToolContext, operation: str) -> str:
    """Must never be repeated, nor run without approval."""
    return await _act(ctx, operation)


@define_tool(retry_safe=True)
async def peek(ctx: ToolContext, operation: str) -> str:
    """May be repeated."""
    return await _act(ctx, operation)


@define_tool(ask_if_unknown=True)
def transfer(ctx: ToolContext, operation: str) -> str:
    """Runs in a thread, and may be repeated only if a person says so."""
    time.sleep(random.uniform(0, 0.2))
    _journal(ctx, operation)
    time.sleep(random.uniform(0, 0.4))
    return operation
