"""The shell tools."""

import asyncio
from contextlib import suppress
from typing import Annotated

from pydantic import Field

from perdure.kernel import BackgroundTask, TaskOutput, ToolContext, ToolError, ToolOutput, define_tool
from perdure.kernel.internal import shorten
from perdure.tools.patterns import LineFilter
from perdure.tools.processes import OUTPUT_CHARS_MAX, run_command
from perdure.tools.workspace import workspace_path

_DEFAULT_TIMEOUT_S = 120.0
_LABEL_CHARS_MAX = 80


@define_tool(timeout_s=None, commands="command")
async def bash(
    ctx: ToolContext,
    command: str,
    timeout_s: Annotated[float, Field(gt=0, le=86_400)] | None = None,
    background: bool = False,
) -> ToolOutput:
    """Run a shell command in the workspace.

    Args:
        timeout_s: 120 unless set.
        background: Return at once and leave it running.
    """
    if background and not ctx.in_background:
        task_id = ctx.move_to_background(shorten(command, _LABEL_CHARS_MAX))
        return ToolOutput(f"Started {task_id}. You will be told when it ends.")
    if not ctx.in_background:
        timeout_s = timeout_s or _DEFAULT_TIMEOUT_S
    folder = await workspace_path(ctx)
    try:
        result = await run_command(ctx.sandbox, folder, command, timeout_s, on_output=ctx.write)
    except ValueError as error:
        raise ToolError(f"The command was not run: {error}.") from None
    lines = [result.output.removesuffix("\n")] if result.output else []
    if result.timed_out:
        lines.append(f"[stopped after {timeout_s:g} s]")
    lines.append(f"[exit code {result.exit_code}]")
    return ToolOutput("\n".join(lines), "failed" if result.exit_code or result.timed_out else "completed")


@define_tool(retry_safe=True)
async def bash_output(
    ctx: ToolContext,
    id: str,
    cursor: int = 0,
    wait_s: Annotated[float, Field(ge=0, le=300)] = 0,
    filter: str = "",
) -> str:
    """Read a background command's output after `cursor`, waiting up to `wait_s` for some.

    Args:
        filter: A regular expression. Only the lines that match it are waited for and returned.
    """
    task = _task(ctx, id)
    with suppress(TimeoutError):
        async with asyncio.timeout(wait_s):
            await _wait_for_output(task, cursor, filter)
    await workspace_path(ctx)  # So that what the command has changed so far is recorded.
    is_last, output = task.output.closed, task.read(cursor)
    if filter:
        matching = LineFilter(filter)
        text = await asyncio.to_thread(matching.feed, output.text, last=is_last)
        output = TaskOutput(text, output.cursor - len(matching.held), output.dropped)
    text = output.text[-OUTPUT_CHARS_MAX:]
    cut_chars = output.dropped + len(output.text) - len(text)
    lines = [f"[{cut_chars:,} characters were cut]" if cut_chars else "", text.removesuffix("\n")]
    lines.append(f"[{task.completion.status if task.completion else 'running'}; cursor {output.cursor}]")
    return "\n".join(line for line in lines if line)


@define_tool(retry_safe=True)
async def bash_stop(ctx: ToolContext, id: str) -> str:
    """Stop a background command."""
    task = _task(ctx, id)
    if task.completion:
        return f"{id} had already ended."
    task.cancel()
    await task.wait()
    return f"Stopped {id}."


async def _wait_for_output(task: BackgroundTask, cursor: int, filter: str) -> None:
    matching = LineFilter(filter) if filter else None
    await task.output.wait_past(cursor)
    while matching and not task.output.closed:
        output = task.read(cursor)
        if await asyncio.to_thread(matching.feed, output.text):
            return
        await task.output.wait_past(cursor := output.cursor)


def _task(ctx: ToolContext, id: str) -> BackgroundTask:
    running = [id for id, task in ctx.state.tasks.items() if task.start.tool == bash.name]
    task = ctx.background.get(id)
    if task is None or (id in ctx.state.tasks and id not in running):
        raise ToolError(f"No background command {id!r} is running. Running: {', '.join(running) or 'none'}.")
    return task
