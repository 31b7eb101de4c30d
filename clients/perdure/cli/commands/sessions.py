"""`perdure sessions`, `session` and `log`."""

import dataclasses
import time
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter

from perdure.cli.common import (
    PLAIN_SESSION,
    POSITIVE,
    Json,
    Labels,
    NewId,
    NewSession,
    Seq,
    SessionId,
    Text,
    connect,
)
from perdure.cli.display import output
from perdure.cli.display.output import note_if_incomplete, span
from perdure.cli.display.wording import awaited, gist, summary
from perdure.client import Session, SessionState
from perdure.kernel import Entry, MessageEvent, SessionCreated
from perdure.kernel.internal import credit_parent, labels_by_key, shorten
from perdure.wire import event_to_json

_TABLE_ROWS = 50
_WAIT_NAME_CHARS = 24

app = App(name="session")


def _is_named(_: object, user: str | None) -> None:
    if user == "":  # Most likely a shell variable that is not set, which would list everyone's.
        raise ValueError("Give a user's id.")


async def sessions(
    *,
    agent: str = "",
    status: Literal["idle", "queued", "running", "waiting", "stopping", "stuck", "failed", "cancelled"]
    | None = None,
    search: Text = "",
    parent: str | None = None,
    user: Annotated[str | None, Parameter(validator=_is_named)] = None,
    label: Labels = (),
    limit: Annotated[int | None, POSITIVE] = None,
    json: Json = False,
) -> None:
    """List sessions, the most recently active first.

    Args:
        agent: Only this agent's.
        status: Only those with this status.
        search: Only those with all of these words in their messages, or this text in their title or id.
        parent: Only this session's subagents, or with "" no subagents.
        user: Only those of the user with this id.
        label: Only those with this KEY=VALUE. It can be repeated.
        limit: At most this many. By default the table has 50, and JSON has all.
    """
    most = limit or (None if json else _TABLE_ROWS)
    async with connect() as client:
        note_if_incomplete(
            bool(search) and (await client.sessions_page(search=search, page_size=1)).incomplete
        )
        found = await client.sessions(
            agent=agent,
            status=status or "",
            parent=parent,
            search=search,
            user=user or "",
            labels=labels_by_key(label),
            limit=most and most + 1,
        )
    if json:
        for session in found[:most]:
            output.print_json(session)
        return
    rows = [
        (it.id, it.agent, _status(it), output.ago(it.active_at), output.spent(it.usage), _title(it))
        for it in found[:most]
    ]
    output.print_table(
        ("id", "agent", "status", "active", "usage", "title"), rows, empty="There are no such sessions."
    )
    if len(found) > len(rows):
        output.note("There are more. Raise --limit to see them.")


async def log(session: SessionId, /, *, after: Seq = 0, json: Json = False) -> None:
    """Print a session's stored events.

    Args:
        after: The last event that you have already seen.
    """
    created = None
    async with connect() as client:
        async for event in client.read_log(session, after, whole=json):
            if json:
                output.print_json(event_to_json(event))
            else:
                created = event if isinstance(event, SessionCreated) else created
                event = credit_parent(event, created) if isinstance(event, MessageEvent) else event
                place = output.paint(
                    f"{event.seq:>5}  {time.strftime('%m-%d %X', time.localtime(event.time))}", "dim"
                )
                print(f"{place}  {event.type:<20} {output.one_line(summary(event))}".rstrip())


@app.command
async def show(session: SessionId, /, *, json: Json = False) -> None:
    """Show a session's status and usage."""
    async with connect() as client:
        found = await client.session(session)
        if json:
            return output.print_json(found)
        unmetered = (await client.state(session)).unmetered_calls
    output.print_fields(
        {
            "id": found.id,
            "title": found.title,
            "user": found.user.name if found.user else "",
            "labels": ", ".join(f"{key}={value}" for key, value in sorted(found.labels.items())),
            "agent": found.agent,
            "model": found.model,
            "status": _status(found),
            "waiting": "; ".join(awaited(it.kind, it.name, it.topic, it.deadline) for it in found.waits),
            "problem": found.problem,
            "parent": found.parent,
            "forked from": found.forked_from and f"{found.forked_from} at event {found.forked_at_seq}",
            "runs": found.runs,
            "events": found.head,
            "pending": found.pending_requests or "",
            "usage": "at least " * bool(unmetered) + output.spent(found.usage),
            "created": output.ago(found.created_at),
            "active": output.ago(found.active_at),
        }
    )


@app.command
async def state(session: SessionId, /, *, at: Seq = 0, json: Json = False) -> None:
    """Show the conversation as the model sees it.

    Args:
        at: Show it as it was just after this event.
    """
    async with connect() as client:
        found = await client.state(session, at)
    if json:
        return output.print_json(_state_as_json(found))
    window = f" of {found.context_window:,}" if found.context_window else ""
    output.print_fields(
        {
            "event": found.seq,
            "agent": found.agent,
            "run": "open" if found.run_open else "none open",
            "context": f"{found.tokens:,}{window} tokens",
            "usage": output.spent(found.usage),
        }
    )
    rows: list[tuple[int, str, str]] = [(entry.seq, entry.origin, _words(entry)) for entry in found.entries]
    rows += [(entry.seq, "queued", _words(entry)) for entry in found.queued]
    rows += [(event.seq, event.type, summary(event)) for event in (*found.requests, *found.tasks)]
    print()
    output.print_table(("seq", "from", "content"), rows, empty="The conversation is empty.")


@app.command
async def create(
    session: NewId = None,
    /,
    *,
    agent: str = "",
    model: str = "",
    new: NewSession = PLAIN_SESSION,
    json: Json = False,
) -> None:
    """Make an idle session and print its id.

    Args:
        session: The id to give it.
        agent: Its agent.
        model: One of the daemon's models, in place of the agent's.
    """
    async with connect(user=new.acts_for) as client:
        created = await client.create_session(session, agent=agent, model=model, **new.details)
    output.print_json({"session": created}) if json else output.say(created)


def _title(session: Session) -> str:
    return f"(fork of {session.forked_from}) " * bool(session.forked_from) + session.title


def _status(session: Session) -> str:
    if session.problem and session.status != "stuck":
        return f"{session.status} (stuck)"
    if session.status == "waiting" and session.waits:
        first, others = session.waits[0], len(session.waits) - 1 + session.pending_requests
        left = "" if first.deadline is None else f", {span(first.deadline - time.time())} left"
        name = shorten(first.topic if first.kind == "signal" else first.name, _WAIT_NAME_CHARS)
        return f"waiting ({first.kind} {name}{left}{f', and {others} more' * bool(others)})"
    ended_badly = session.status == "idle" and session.stop_reason not in ("", "stop")
    return f"idle ({session.stop_reason})" if ended_badly else session.status


def _words(entry: Entry) -> str:
    message = entry.message
    calls = [f"{call.name} {call.arguments}" for call in message.tool_calls]
    return gist(" ".join([message.text, *calls, *(result.content for result in message.tool_results)]))


def _state_as_json(found: SessionState) -> dict[str, Any]:
    def entry_as_json(entry: Entry) -> dict[str, Any]:
        return vars_of(entry) | {"message": event_to_json(MessageEvent(entry.message))["message"]}

    def vars_of(record: Any) -> dict[str, Any]:
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}

    return vars_of(found) | {
        "usage": vars_of(found.usage),
        "entries": [entry_as_json(entry) for entry in found.entries],
        "queued": [entry_as_json(entry) for entry in found.queued],
        "requests": [event_to_json(event) for event in found.requests],
        "tasks": [event_to_json(event) for event in found.tasks],
    }
