"""`perdure chat`."""

import asyncio
import signal
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import platformdirs
from prompt_toolkit import ANSI, PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings

from perdure.cli.common import NewId, connect, unless_not_found
from perdure.cli.display.asking import Asker
from perdure.cli.display.keyboard import InterruptError
from perdure.cli.display.markdown import MarkdownScreen
from perdure.cli.display.output import is_interactive, note, paint
from perdure.cli.display.terminal import tell_above_prompt
from perdure.cli.display.transcript import Narrator, failure
from perdure.cli.display.wording import queued_lines
from perdure.cli.failures import CommandError
from perdure.client import Client, ClientError, Conversation, PendingRequest, RefusedError, Session
from perdure.client.racing import first_of
from perdure.kernel import events as e

_REPLAYED_EVENTS = 300
_LAST_SENDS_WAIT_S = 3.0
_KEYS = "Type while it works to steer. Ctrl-C cancels, Alt-Enter adds a line, Ctrl-D leaves."


async def chat(*, agent: str = "", session: NewId = None) -> None:
    """Talk with an agent.

    Args:
        agent: The agent of a new session.
        session: A session to resume, or the id for a new one.
    """
    if not is_interactive():
        raise CommandError("chat needs a terminal. In a script, use `perdure run`.")
    async with connect(tell_above_prompt) as client:
        found = await _existing_or_new(client, session, agent)
        after_seq = max(found.head - _REPLAYED_EVENTS, 0)
        async with client.converse(session, agent=found.agent, after_seq=after_seq, whole=True) as talk:
            note(f"{found.agent} · {talk.session}", "bold")
            note(_KEYS)
            if after_seq:
                note(f"`perdure log {talk.session}` has the {after_seq:,} earlier events.")
            view = _Chat(client, talk, found)
            await view.run()
    if view.working:
        note("The run carries on.")
    if view.started:
        note(f"Resume with `perdure chat --session {talk.session}`.")


async def _existing_or_new(client: Client, session: str | None, agent: str) -> Session:
    found = None
    with unless_not_found():
        found = await client.session(session) if session else None
    if found and agent not in ("", found.agent):
        raise CommandError(f"Session {found.id} belongs to the agent {found.agent!r}. Leave out --agent.")
    if found:
        return found
    catalog = await client.catalog()
    names = [each.name for each in catalog.agents]
    if (agent or catalog.default_agent) not in names:
        problem = f"There is no agent {agent!r}" if agent else "The daemon has several agents"
        raise CommandError(f"{problem}. Give --agent one of: {', '.join(names)}.")
    return Session("", agent or catalog.default_agent)


class _Chat:
    """The screen shows only what the log says, so a message looks the same wherever it was typed."""

    def __init__(self, client: Client, talk: Conversation, found: Session) -> None:
        self.working = found.status != "idle"
        self.started = False
        self._client = client
        self._replayed_seq = found.head
        self._talk = talk
        self._screen = MarkdownScreen()
        self._asker = Asker(client, self._screen.line, transcribed=talk.session)
        self._commands: set[asyncio.Task[None]] = set()
        self._draft = ""
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._prompt: PromptSession[str] = PromptSession(
            self._above_the_cursor,
            history=_history(),
            key_bindings=keys,
            erase_when_done=True,
            interrupt_exception=InterruptError,
        )
        self._prompt.app.min_redraw_interval = 0.03
        self._line_changed = asyncio.Event()
        self._prompt.default_buffer.on_text_changed += lambda _: self._line_changed.set()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._interrupt)  # For Ctrl-C between two prompts.
        try:
            await first_of(
                self._show_events(), self._read_input(), self._asker.follow(session=self._talk.session)
            )
            if self._commands and (await asyncio.wait(self._commands, timeout=_LAST_SENDS_WAIT_S))[1]:
                note("The daemon has not confirmed your last message.", "red")
        finally:
            loop.remove_signal_handler(signal.SIGINT)
            self._screen.end_reply()

    async def _show_events(self) -> None:
        narrator = Narrator(self._screen)
        async for event in self._talk:
            narrator.show(event)
            if isinstance(event, e.Event):
                self.started = True
                self._asker.shown(event.seq)
            if isinstance(event, e.RunStart | e.Done | e.Forked):
                self.working = isinstance(event, e.RunStart)
            if isinstance(event, e.Done):
                self._screen.line(f"The run {why}.\n" if (why := failure(event)) else "", "red")
            if self._may_leave_input_queued(event):
                self._in_background(self._tell_queued())
            self._prompt.app.invalidate()

    async def _read_input(self) -> None:
        while True:
            try:
                request = await first_of(self._read_line(), self._request_between_lines())
                if request:
                    try:
                        await self._asker.ask(request)
                    except InterruptError:
                        self._asker.dismiss(request)
                        raise
            except InterruptError:
                self._interrupt()
            except EOFError:
                return

    def _may_leave_input_queued(self, event: e.AgentEvent) -> bool:
        if isinstance(event, e.Done) and event.seq > self._replayed_seq:
            return event.reason == "aborted"
        return isinstance(event, e.Event) and event.seq == self._replayed_seq and not self.working

    async def _tell_queued(self) -> None:
        for line, style in queued_lines(
            await self._client.queued(self._talk.session), "/withdraw takes it back."
        ):
            self._screen.line(line, style)

    async def _withdraw(self) -> None:
        if not (self.started and await self._client.withdraw(self._talk.session)):
            self._screen.line("Nothing is queued.", "dim")

    async def _request_between_lines(self) -> PendingRequest:
        """A request never takes the prompt from a line in progress, whose end would otherwise answer it."""
        while True:
            request = await self._asker.next_request()
            self._line_changed.clear()
            if self._prompt.default_buffer.text:
                self._prompt.app.invalidate()
                await self._line_changed.wait()
            elif self._commands:  # The line just sent may retract the call, and belongs on its card.
                await asyncio.wait(self._commands)
            else:
                return request

    async def _read_line(self) -> None:
        try:
            typed = await self._prompt.prompt_async(default=self._draft, handle_sigint=False)
        except BaseException:  # What was being typed comes back after a cancel.
            self._draft = self._prompt.default_buffer.text
            raise
        self._draft = ""
        if typed.strip() in ("/exit", "/quit"):
            raise EOFError
        if typed.strip() == "/withdraw":
            self._in_background(self._withdraw())
        elif typed.strip():
            self._in_background(self._talk.send(typed))

    def _interrupt(self) -> None:
        if self._draft and not self.working:
            self._draft = ""
        else:
            self._in_background(self._cancel())

    async def _cancel(self) -> None:
        if not (
            (self.started or self.working or len(self._commands) > 1)
            and await self._talk.cancel(withdraw=True)
        ):
            self._screen.line("Nothing is running. Ctrl-D leaves.", "dim")

    def _in_background(self, command: Coroutine[Any, Any, object]) -> None:
        """The keyboard stays alive while the daemon is away. Commands still apply in order."""

        async def run() -> None:
            try:
                await command
            except RefusedError as refusal:
                self._screen.line(f"Refused: {refusal}", "red")
            except ClientError as error:
                self._screen.line(f"That may not have arrived: {error}", "red")

        task = asyncio.create_task(run())
        self._commands.add(task)
        task.add_done_callback(self._commands.discard)

    def _above_the_cursor(self) -> ANSI:
        status = [paint("Working…", "dim")] if self.working else []
        if self._asker.waiting and self._prompt.default_buffer.text:
            status = [paint("A request is waiting. Send this line, or clear it with Ctrl-U.", "yellow")]
        return ANSI("\n".join([*self._screen.preview(), *status, paint("› ", "cyan")]))


def _history() -> History:
    path = Path(platformdirs.user_state_dir("perdure"), "chat-history")
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError as error:
        note(f"What you type will not be remembered. Cannot write {path}: {error.strerror}.")
        return InMemoryHistory()
    return FileHistory(path)
