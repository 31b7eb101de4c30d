"""The job that runs a background task's function."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from perdure.kernel.events import BackgroundCompleted
from perdure.kernel.interfaces.background import BackgroundRunResult, BackgroundTask
from perdure.kernel.interfaces.calling import call_without_blocking
from perdure.kernel.runtime.effect import Effect
from perdure.kernel.tools.functions import to_output
from perdure.kernel.types.errors import describe
from perdure.kernel.types.text import clean_text

_LOST = "The process stopped while this task was running, so it may be partly done."


async def run_task(effect: Effect) -> None:
    await effect.commit()
    tasks, task_id = effect.tasks, effect.job.key
    task, work = tasks.handle(task_id), tasks.work.pop(task_id, None)
    if task:
        result = await _outcome(effect, task, *work) if work else BackgroundRunResult(_LOST, "failed")
        effect.record(BackgroundCompleted(task.id, task.label, clean_text(result.content), result.status))


async def _outcome(
    effect: Effect, task: BackgroundTask, run: Any, timeout_s: float | None
) -> BackgroundRunResult:
    timeout_s = timeout_s or effect.plan.task_timeout_s
    timeout = asyncio.timeout(timeout_s)
    try:
        async with timeout:
            result = await _call(run, *([task] if _takes_handle(run) else []))
        if isinstance(result, BackgroundRunResult):
            return result
        return BackgroundRunResult(to_output(result).content)
    except asyncio.CancelledError as error:
        effect.reraise_cancellation(error)
        return BackgroundRunResult("Cancelled.", "cancelled")
    except (Exception, SystemExit) as error:
        return BackgroundRunResult(
            f"Timed out after {timeout_s:g} s." if timeout.expired() else describe(error), "failed"
        )


async def _call(run: Callable[..., Any], *arguments: BackgroundTask) -> object:
    if getattr(run, "__name__", "") != "<lambda>":
        return await call_without_blocking(run, *arguments)
    result = run(*arguments)  # As in `lambda: asyncio.gather(...)`, which fails in any other thread.
    return await result if inspect.isawaitable(result) else result


def _takes_handle(run: Callable[..., Any]) -> bool:
    required = (p for p in inspect.signature(run).parameters.values() if p.default is p.empty)
    return any(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in required)
