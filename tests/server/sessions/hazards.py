"""Tools that kill, hang or dawdle. A daemon loads this file as a module."""

import asyncio
import gc
import os
import time
from pathlib import Path

from perdure.kernel import ImageBlock, ToolContext, define_tool

FOLDER = Path(os.environ.get("SHOP_FOLDER", "."))


def die() -> str:
    """Ends the process."""
    os._exit(9)


@define_tool(retry_safe=True)
async def die_later(seconds: float) -> str:
    """Ends the process, as a slow leak would."""
    await asyncio.sleep(seconds)
    os._exit(9)


async def parse(file: str) -> str:
    """Ends the process for one file only."""
    return os._exit(9) if file == "bad" else "parsed"


async def nop() -> str:
    """Does nothing."""
    return "ok"


async def pause(tag: str, seconds: float) -> str:
    """Has its effect, then takes a while."""
    with (FOLDER / "pauses.journal").open("a") as file:
        print(tag, file=file)
    await asyncio.sleep(seconds)
    return "ok"


@define_tool(retry_safe=True)
async def wait_for(gate: str) -> str:
    """Takes as long as the test wants."""
    while not (FOLDER / gate).exists():
        await asyncio.sleep(0.05)
    return "ok"


@define_tool(timeout_s=0.05)
def hang(ctx: ToolContext, gate: str) -> str:
    """Outlives its timeout in a thread, then notes how much of the conversation it can still see."""
    while not (FOLDER / gate).exists():
        time.sleep(0.2)
    with (FOLDER / "hangs.journal").open("a") as file:
        print(len(ctx.messages), file=file)
    return "late"


def plain() -> str:
    """Needs a thread, and returns."""
    return "ok"


async def image_bytes_held() -> int:
    """Counts what the process holds, whether the collector has yet to free it or not."""
    return sum(len(each.data) for each in gc.get_objects() if isinstance(each, ImageBlock))
