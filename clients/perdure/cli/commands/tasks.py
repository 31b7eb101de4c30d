"""`perdure tasks`."""

from typing import Annotated, TypeAlias

from cyclopts import App, Parameter

from perdure.cli.common import Json, JsonObject, SessionId, Text, connect
from perdure.cli.display.output import ago, note, print_json, print_table, say
from perdure.cli.display.transcript import PlainScreen
from perdure.cli.display.wording import gist
from perdure.cli.failures import CommandError
from perdure.client import Task
from perdure.kernel import BackgroundCompleted, TaskKind

TaskId: TypeAlias = Annotated[str, Parameter(help="The task's id.")]

app = App(name="tasks")


@app.default
@app.command(name="list")
async def list_tasks(session: SessionId, /, *, json: Json = False) -> None:
    """List a session's tasks, oldest first."""
    async with connect() as client:
        tasks = await client.tasks(session)
    if json:
        for task in tasks:
            print_json(task)
    else:
        rows = [(it.id, gist(it.label), it.status, ago(it.started_at), gist(it.content)) for it in tasks]
        print_table(("id", "label", "status", "started", "result"), rows, empty=f"{session} has no tasks.")


@app.command
async def start(
    session: SessionId,
    tool: str,
    /,
    *,
    input: JsonObject = None,
    agent: str = "",
    label: Text = "",
    joinable: bool = False,
    json: Json = False,
) -> None:
    """Run one of the agent's tools in the background, and print the task's id.

    Args:
        tool: The tool's name.
        input: Its arguments, as a JSON object.
        agent: The agent, if the session is new.
        label: What to call the task.
        joinable: Hold the run open until the task ends.
    """
    async with connect() as client:
        kind: TaskKind = "joinable" if joinable else "detached"
        started = await client.start_task(session, tool, input, agent=agent, label=label, kind=kind)
    print_json(started) if json else say(started.task_id)


@app.command
async def watch(session: SessionId, task: TaskId, /, *, filter: Text = "", json: Json = False) -> None:
    """Follow a task's output until it ends.

    Args:
        filter: Show only the lines that match this RE2 expression.
    """
    screen = PlainScreen(replies_only=True)
    last: Task | None = None
    had_output = bool(filter)  # The daemon then sends what matches of the result.
    async with connect(screen.line) as client:
        async for update in client.watch_task(session, task, filter=filter):
            last, had_output = update.task or last, had_output or bool(update.output)
            if json:
                print_json(update)
                continue
            if update.dropped:
                screen.line(f"{update.dropped:,} characters were not kept.", "yellow")
            screen.write(update.output)
        if last and last.status == "completed" and not (json or had_output):
            ending = await client.event(session, last.completed_seq)
            screen.write(ending.content if isinstance(ending, BackgroundCompleted) else last.content)
        elif last and not (json or had_output):
            screen.write(last.tail)
    screen.end_reply()
    if last and last.status != "completed":
        raise CommandError(f"Task {task} ended as {last.status}: {gist(last.content)}")
    if not json:
        note(f"Task {task} completed.")


@app.command
async def cancel(session: SessionId, task: TaskId, /, *, json: Json = False) -> None:
    """Stop one task."""
    async with connect() as client:
        seq = await client.cancel_task(session, task)
    print_json({"session": session, "seq": seq}) if json else say(f"Asked task {task} to stop.")
