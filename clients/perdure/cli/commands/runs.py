"""`perdure run`, `watch`, `steer`, `cancel` and `withdraw`."""

import asyncio
import contextlib
import dataclasses
import sys
import uuid
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from perdure.cli.commands.files import read_attachment, read_schema
from perdure.cli.common import (
    PLAIN_SESSION,
    Json,
    NewId,
    NewSession,
    Seq,
    SessionId,
    Text,
    connect,
    unless_not_found,
)
from perdure.cli.display.output import is_interactive, note, print_json, say, spent
from perdure.cli.display.transcript import Narrator, PlainScreen, failure
from perdure.cli.display.wording import awaited, queued_lines, waiting_line, wanted
from perdure.cli.failures import CommandError
from perdure.client import (
    Client,
    ClientError,
    EventStream,
    IfBusy,
    PendingRequest,
    RefusedError,
    Session,
    Until,
    Waiting,
)
from perdure.client.racing import first_of
from perdure.kernel import Input, events as e
from perdure.wire import event_to_json

_STDIN_BYTES_MAX = 16 << 20
_SILENCE_S = 3.0
_WAITING_STATUS = 3


def run(
    prompt: Text,
    /,
    *,
    agent: str = "",
    session: NewId = None,
    if_busy: Annotated[IfBusy, Parameter(show_default=True)] = "steer",
    file: tuple[Path, ...] = (),
    output_schema: Path | None = None,
    new: NewSession = PLAIN_SESSION,
    until: Until = "done",
    detach: bool = False,
    json: Json = False,
) -> int:
    """Send a prompt and follow the run.

    Args:
        prompt: What to send, or `-` to read it from standard input.
        agent: The agent of a new session.
        session: The session to send it to, which is created if it is new.
        if_busy: What to do if that session has a run open.
        file: A document or an image to send with it. Repeat it for more.
        output_schema: A file with a JSON Schema that the answer must fit. Only that answer is printed.
        until: With `waiting`, say what is pending and exit with status 3 once the run can only wait.
        detach: Print the session's id and exit, as soon as the prompt is in the log.
    """
    files = list(map(read_attachment, file))
    schema = read_schema(output_schema) if output_schema else None
    text = _read_stdin() if prompt == "-" else prompt  # Inside the event loop, Ctrl-C would not end this.
    return asyncio.run(
        _run([text, *files], agent, session, if_busy, new, schema, until, detach=detach, json=json)
    )


async def _run(
    input: Input,
    agent: str,
    session: str | None,
    if_busy: IfBusy,
    new: NewSession,
    schema: dict[str, Any] | None,
    until: Until,
    *,
    detach: bool,
    json: bool,
) -> int:
    command_id = uuid.uuid4().hex
    asks, typed = is_interactive() and not json and until == "done", schema is not None
    view = _RunView(json=json, replies_only=True, own_command=command_id, asks=asks, typed=typed)
    async with connect(view.tell, new.acts_for) as client:
        if detach:
            receipt = await client.start(
                input, session=session, agent=agent, if_busy=if_busy, output=schema, **new.details
            )
            print_json(receipt) if json else say(receipt.session)
            return 0
        if session and is_interactive():
            with unless_not_found():
                for line, style in queued_lines(await client.queued(session)):
                    note(line, style)
        stream = client.run(
            input,
            session=session,
            agent=agent,
            if_busy=if_busy,
            output=schema,
            until=until,
            whole=True,
            on_nested=view.show_nested,
            command_id=command_id,
            **new.details,
        )
        try:
            await view.follow(client, stream)
        except (asyncio.CancelledError, KeyboardInterrupt):
            id = stream.session
            view.tell(f"The run carries on: `perdure watch {id}` follows it, `perdure cancel {id}` stops it.")
            raise
    if stream.waiting:
        view.show_waiting(stream.session, stream.waiting)
        return _WAITING_STATUS
    if view.done and (why := failure(view.done)):
        raise CommandError(f"The run in {stream.session} {why}.")
    if view.done and (not session or sys.stderr.isatty()):
        note(f"Session {stream.session} · {spent(view.done.usage)}")
    return 0


async def watch(session: SessionId, /, *, after: Seq = 0, follow: bool = False, json: Json = False) -> None:
    """Follow a session until no run is open.

    Args:
        after: The last event that you have already seen.
        follow: Keep on watching, through later runs.
    """
    view = _RunView(json=json, replies_only=False)
    async with connect(view.tell) as client:
        view.head = (await client.session(session)).head
        view.open_requests = {request.id for request in await client.approvals(session=session)}
        stream = client.watch(session, after, not follow, whole=True, on_nested=view.show_nested)
        await view.follow(client, stream)
    if view.done and view.done.reason in ("error", "max_turns"):
        raise CommandError(f"The run in {session} {failure(view.done)}.")


async def steer(session: SessionId, text: Text, /, *, json: Json = False) -> None:
    """Give the model a message before its next call.

    Args:
        text: The message. An idle session starts a run with it.
    """
    async with connect() as client:
        seq = await client.steer(session, text)
    print_json({"session": session, "seq": seq}) if json else say(f"Sent to {session} as event {seq}.")


async def cancel(
    session: SessionId, /, *, reason: Text = "", withdraw: bool = False, json: Json = False
) -> None:
    """Stop a run, its tasks and its subagents.

    Args:
        reason: Why, for the log.
        withdraw: Also take back queued input, which otherwise goes to the model with the next message.
    """
    async with connect() as client:
        seq = await client.cancel(session, reason, withdraw=withdraw)
        queued = await client.queued(session)
    if json:
        return print_json({"session": session, "seq": seq, "queued": [*map(dataclasses.asdict, queued)]})
    stopped = f"Asked {session} to stop{', and withdrew all queued input' * withdraw}."
    say(stopped if seq else f"Nothing is running in {session}.")
    for line, style in queued_lines(queued, f"`perdure withdraw {session}` takes it back."):
        say(line, style)


async def withdraw(session: SessionId, /, *, seq: Seq | None = None, json: Json = False) -> None:
    """Take back input that the model has not read.

    Args:
        seq: The event that queued it. Without this, all queued input is withdrawn.
    """
    async with connect() as client:
        logged = await client.withdraw(session, seq)
    if json:
        return print_json({"session": session, "seq": logged})
    what = "all queued input" if seq is None else f"event {seq}"
    say(f"Withdrew {what} of {session}." if logged else f"Nothing was left to withdraw in {session}.")


class _RunView:
    """Shows a stream. If it `asks`, requests are put to the user; otherwise it says how to answer them."""

    def __init__(
        self,
        *,
        json: bool,
        replies_only: bool,
        own_command: str | None = None,
        asks: bool = False,
        typed: bool = False,
    ):
        self.done: e.Done | None = None
        self.head = 0  # A request up to here has been closed, unless it is among `open_requests`.
        self.open_requests: set[str] = set()
        self._json = json
        self._asks = asks
        self._screen = PlainScreen(replies_only=replies_only or json)
        self._narrator = Narrator(self._screen, own_command=own_command, typed=typed)
        self._requests_seen: set[str] = set()
        self._waits_seen: set[tuple[str, float]] = set()
        self._quiet = True

    def tell(self, text: str, style: str = "dim") -> None:
        self._screen.end_reply()
        if self._asks:
            from perdure.cli.display.terminal import tell_above_prompt

            tell_above_prompt(text, style)
        else:
            note(text, style)

    async def follow(self, client: Client, stream: EventStream) -> None:
        explaining = asyncio.create_task(self._explain_silences(client, stream))
        try:
            async with stream:
                if self._asks:
                    await self._follow_and_ask(client, stream)
                else:
                    async for event in stream:
                        self._show(event)
        finally:
            explaining.cancel()

    async def _explain_silences(self, client: Client, stream: EventStream) -> None:
        """No event says that a run has no replica, so the session's status is asked for."""
        told = ""
        while True:
            self._quiet = True
            await asyncio.sleep(_SILENCE_S)
            if self._quiet and client.online:
                with contextlib.suppress(ClientError, RefusedError):  # The stream reports these itself.
                    reason = _why_no_replica(await client.session(stream.session))
                    if reason and reason != told:
                        self.tell(reason, "yellow")
                    told = reason

    def show_nested(self, requests: tuple[PendingRequest, ...]) -> None:
        for request in requests:
            if not self._asks and request.id not in self._requests_seen:
                self._requests_seen.add(request.id)
                self._screen.line(f"Subagent {request.agent}: {waiting_line(request.event)}", "yellow")

    def show_waiting(self, session: str, waiting: Waiting) -> None:
        if self._json:
            requests = [{"session": it.session} | event_to_json(it.event) for it in waiting.requests]
            waits = [*map(dataclasses.asdict, waiting.waits)]
            pending = {"requests": requests, "has_more": waiting.has_more, "waits": waits}
            return print_json({"type": "waiting", "session": session} | pending)
        for request in waiting.requests:
            if request.id not in self._requests_seen:
                self._screen.line(waiting_line(request.event), "yellow")
        for wait in waiting.waits:
            if (wait.name, wait.since) not in self._waits_seen:
                self.tell(f"Waiting {awaited(wait.kind, wait.name, wait.topic, wait.deadline)}.", "yellow")
        self.tell(f"The run is waiting: `perdure watch {session}` follows it.")

    def _show(self, event: e.AgentEvent) -> None:
        self._quiet = False
        if not self._json:
            self._narrator.show(event)
        elif isinstance(event, e.Event):
            print_json(event_to_json(event))
        if isinstance(event, e.Request) and event.seq <= self.head and event.id not in self.open_requests:
            self._screen.line(f"Request {event.id}: {wanted(event)}", "dim")
        elif isinstance(event, e.Request) and not self._asks:
            self._requests_seen.add(event.id)
            self._screen.line(waiting_line(event), "yellow")
        elif isinstance(event, e.WaitStarted):
            self._waits_seen.add((event.name, event.time))
        elif isinstance(event, e.RunStart) and self.done and (why := failure(self.done)) and not self._json:
            self._screen.line(f"The run before this one {why}.", "red")
        elif isinstance(event, e.Done):
            self.done = event

    async def _follow_and_ask(self, client: Client, stream: EventStream) -> None:
        self._show(first := await anext(stream))  # The run is under way while the prompt's library loads.
        from perdure.cli.display.asking import Asker
        from perdure.cli.display.keyboard import InterruptError

        asker = Asker(client, self.tell, transcribed=stream.session)
        asker.shown(first.seq if isinstance(first, e.Event) else 0)
        screen_in_use = asyncio.Lock()

        async def show() -> None:
            async for event in stream:
                async with screen_in_use:
                    self._show(event)
                if isinstance(event, e.Event):
                    asker.shown(event.seq)

        async def ask() -> None:
            while True:
                request = await asker.next_request()
                async with screen_in_use:
                    await asker.ask(request)

        try:
            await first_of(show(), ask(), asker.follow(session=stream.session))
        except (InterruptError, EOFError):
            raise KeyboardInterrupt from None


def _why_no_replica(session: Session) -> str:
    if session.status == "queued":
        return "The run is queued. It goes on as soon as a replica has a place for it."
    return f"The session is stuck: {session.problem}" if session.status == "stuck" else ""


def _read_stdin() -> str:
    data = sys.stdin.buffer.read(_STDIN_BYTES_MAX + 1)
    if len(data) > _STDIN_BYTES_MAX:
        raise CommandError(f"Standard input is over {_STDIN_BYTES_MAX >> 20} MB. Send less.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise CommandError(f"Standard input is not UTF-8 text (byte {error.start}). Convert it.") from None
