"""Waiting for whichever of several things ends first."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")


async def first_of(*work: Coroutine[Any, Any, _T], grace_s: float | None = None) -> _T:
    """Run all until one ends, give the rest `grace_s` to stop, and return or raise what that one did."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait([asyncio.gather(*tasks, return_exceptions=True)], timeout=grace_s)
    return next(task for task in tasks if task in done).result()
