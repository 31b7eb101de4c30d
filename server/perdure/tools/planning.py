"""Tools for keeping a plan and for asking a person."""

import json
from typing import Annotated, Literal

from pydantic import Field
from typing_extensions import TypedDict

from perdure.kernel import ToolContext, define_tool

_MARKS = {"pending": "[ ]", "in_progress": "[>]", "done": "[x]"}


class Task(TypedDict):
    text: Annotated[str, Field(max_length=500)]
    status: Literal["pending", "in_progress", "done"]


@define_tool(retry_safe=True)
async def task_list(
    ctx: ToolContext, tasks: Annotated[list[Task], Field(max_length=100)] | None = None
) -> str:
    """Keep your to-do list. Pass the whole list to replace it, or nothing to read it."""
    if tasks is not None:
        ctx.emit("task_list", tasks)
    current = json.loads(ctx.state.custom.get("task_list", "[]"))
    return "\n".join(f"{_MARKS[task['status']]} {task['text']}" for task in current) or "The list is empty."


@define_tool(retry_safe=True)
async def ask_user(
    ctx: ToolContext,
    question: Annotated[str, Field(min_length=1, max_length=10_000)],
    options: Annotated[tuple[str, ...], Field(max_length=20)] = (),
) -> str:
    """Ask the user a question and wait for the answer."""
    return await ctx.ask(question, options)
