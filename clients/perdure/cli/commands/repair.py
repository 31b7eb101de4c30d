"""Time travel and repair: `perdure fork`, `rewind`, `hide`, `compact`, `reconfigure` and `delete`."""

from typing import Annotated

from cyclopts import Parameter

from perdure.cli.common import POSITIVE, Json, NewId, Seq, SessionId, Text, confirm, connect
from perdure.cli.display.output import is_interactive, note, one_line, print_json, say
from perdure.cli.failures import CommandError


async def fork(
    session: SessionId,
    /,
    *,
    at: Seq,
    into: Annotated[NewId, Parameter(name="--as")] = None,
    restore_files: bool = False,
    json: Json = False,
) -> None:
    """Copy a session up to an event, and print the copy's id.

    Args:
        at: The last event to copy.
        into: The id to give the copy.
        restore_files: Give it the workspace files as they were then.
    """
    async with connect() as client:
        made = await client.fork(session, at, into=into, restore_files=restore_files)
    print_json(made) if json else say(made.session)
    _warn_of(made.unrecorded_files)


async def rewind(
    session: SessionId,
    /,
    *,
    to: Seq,
    head: Seq | None = None,
    restore_files: bool = False,
    json: Json = False,
) -> None:
    """Take a session back to an event.

    Args:
        to: The last event that the model is to know of.
        head: The last event that you have seen. It is refused if the log has grown since.
        restore_files: Put the workspace files back too.
    """
    async with connect() as client:
        done = await client.rewind(session, to, restore_files=restore_files, expected_head=head)
    print_json(done) if json else say(f"Rewound {session} to event {to}.")
    _warn_of(done.unrecorded_files)


async def hide(session: SessionId, seq: Seq, /, *, json: Json = False) -> None:
    """Stop showing the model one event.

    Args:
        seq: A message or a tool result, as `perdure session state` numbers it.
    """
    async with connect() as client:
        logged = await client.hide(session, seq)
    _report(session, logged, f"The model no longer sees event {seq} of {session}.", json)


async def compact(session: SessionId, /, *, instructions: Text = "", json: Json = False) -> None:
    """Make a session's context smaller.

    Args:
        instructions: What a summary should keep.
    """
    async with connect() as client:
        logged = await client.compact(session, instructions)
    _report(session, logged, f"{session} will be compacted before its next turn.", json)


async def reconfigure(
    session: SessionId,
    /,
    *,
    agent: str = "",
    model: str = "",
    max_tokens: Annotated[int | None, POSITIVE] = None,
    max_cost_usd: Annotated[float | None, POSITIVE] = None,
    json: Json = False,
) -> None:
    """Change a session's agent, model or budget.

    Args:
        agent: The agent to go on with.
        model: One of the models that `perdure agents` lists.
        max_tokens: The tokens that the session may use in all.
        max_cost_usd: What the session may cost in all.
    """
    if not (agent or model) and max_tokens is None and max_cost_usd is None:
        raise CommandError("Nothing to change. Give --agent, --model, --max-tokens or --max-cost-usd.")
    async with connect() as client:
        logged = await client.reconfigure(
            session, agent=agent, model=model, max_tokens=max_tokens, max_cost_usd=max_cost_usd
        )
    _report(session, logged, f"Changed {session}, from its next turn.", json)


def delete(session: SessionId, /, *, yes: bool = False, json: Json = False) -> None:
    """Erase a session and its subagents.

    Args:
        yes: Do not ask first. With no terminal it never asks.
    """
    from perdure.client import SyncClient

    with SyncClient() as client:
        if is_interactive() and not yes:
            question = (
                f"Erase {session} ({client.session(session).head} events), its workspace and subagents?"
            )
            if not confirm(question):
                raise CommandError("Nothing was erased.")
        deleted: list[str] = client.delete(session)
    for each in deleted:
        print_json({"session": each}) if json else say(f"Erased {each}.")


def _report(session: str, seq: int, words: str, json: bool) -> None:
    print_json({"session": session, "seq": seq}) if json else say(words)


def _warn_of(unrecorded_files: tuple[str, ...]) -> None:
    for path in unrecorded_files:
        note(f"Could not restore {one_line(path)}: the log does not hold its content.", "yellow")
